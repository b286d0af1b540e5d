"""Pilots on the nodes of the batch job that the driver already runs in."""

import os

from msgspec.structs import replace

from pilotage.config.allocation import find_allocation
from pilotage.config.pilots import PilotSpec
from pilotage.errors import SubmitError
from pilotage.sites.local import LocalDispatcher


class AllocationDispatcher(LocalDispatcher):
    """Runs the script here. It starts an agent on each node, as it would in a job of its own."""

    async def resolve(self, spec: PilotSpec) -> PilotSpec:
        allocation = find_allocation(os.environ)
        if allocation is None:
            raise SubmitError(
                f"Site {self._site.name!r} is the batch job that this script runs in, and it runs "
                "in none. Start the script with sbatch, salloc, bsub or qsub, or use another site."
            )
        nodes = len(allocation.nodes) if spec.every_node and spec.nodes == 1 else spec.nodes
        if nodes > len(allocation.nodes):
            raise SubmitError(
                f"The pilot asks for {nodes} nodes, and job {allocation.job_id} has "
                f"{len(allocation.nodes)}. Ask for fewer, or leave nodes out to use them all."
            )
        return replace(spec, nodes=nodes, every_node=False)
