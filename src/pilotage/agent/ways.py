"""Which way of running tasks serves which request."""

import functools
from typing import TYPE_CHECKING

from pilotage.agent.jobs import Execution, Job
from pilotage.agent.node import LocalNode
from pilotage.agent.runners import Runners

if TYPE_CHECKING:
    from pilotage.agent.mpi.worlds import Worlds


class Ways:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._runners = Runners(node)

    def start(self, job: Job) -> Execution:
        if job.request.need.mpi_ranks:
            return self._worlds.start(job)
        return self._runners.start(job)

    @functools.cached_property
    def _worlds(self) -> "Worlds":
        from pilotage.agent.mpi.worlds import Worlds  # Most pilots never need it.

        return Worlds(self._node)
