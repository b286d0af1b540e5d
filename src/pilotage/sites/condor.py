"""HTCondor's own pool."""

import math

from pilotage.config.pilots import PilotSpec
from pilotage.errors import SubmitError
from pilotage.sites.condor_queue import CondorQueue
from pilotage.sites.dispatcher import PilotJob

#: The agent leaves at its walltime. HTCondor steps in this much later, if it has not.
_OVERRUN_SECONDS = 60


class CondorDispatcher(CondorQueue):
    system = "HTCondor"

    async def resolve(self, spec: PilotSpec) -> PilotSpec:
        if spec.nodes > 1:
            raise SubmitError(
                f"A job at site {self.site.name!r} is one HTCondor slot, so it has one node. "
                "Submit several pilots."
            )
        return await super().resolve(spec)

    def universe_settings(self, job: PilotJob) -> dict[str, str]:
        spec = job.spec
        settings = {
            "universe": "vanilla",
            "should_transfer_files": "NO",
            "transfer_executable": "false",
            "getenv": "true",
            "request_cpus": str(spec.cores or 1),
        }
        if spec.gpus:
            settings["request_gpus"] = str(spec.gpus)
        if account := spec.account or self.site.account:
            settings["accounting_group"] = self.literal("an account", account)
        if spec.walltime:
            limit = math.ceil(spec.walltime) + _OVERRUN_SECONDS
            settings["periodic_remove"] = (
                f"JobStatus == 2 && time() - EnteredCurrentStatus > {limit}"
            )
        return settings
