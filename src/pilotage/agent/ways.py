"""Which way of running tasks serves which request."""

from pilotage.agent.jobs import Execution, Job
from pilotage.agent.node import LocalNode
from pilotage.agent.runners import Runners


class Ways:
    def __init__(self, node: LocalNode) -> None:
        self._runners = Runners(node)

    def start(self, job: Job) -> Execution:
        return self._runners.start(job)
