"""Condor-G: HTCondor's grid universe, which hands the job on to another batch system or pool."""

import math
import string

from pilotage.errors import SubmitError
from pilotage.sites import lsf_resources, slurm
from pilotage.sites.condor_queue import CondorQueue
from pilotage.sites.dispatcher import PilotJob

#: The gateway pastes names and paths into shell scripts without quoting them.
_UNSAFE = "".join(set(string.punctuation + " ") - set("/._-+@"))


class CondorGDispatcher(CondorQueue):
    system = "Condor-G"

    def universe_settings(self, job: PilotJob) -> dict[str, str]:
        spec, resource = job.spec, self.site.grid_resource or ""
        settings = {
            "universe": "grid",
            "grid_resource": self.literal("grid_resource", resource),
            "initialdir": self.refuse("the run's directory", job.log.parent, _UNSAFE),
        }
        kind, *words = resource.lower().split()
        if kind == "batch":
            return settings | self._batch_settings(job, words[0] if words else "")
        if spec.nodes > 1:
            raise SubmitError(f"A job for grid_resource {kind!r} has one node. Submit several.")
        settings["request_cpus"] = str(spec.cores or 1)
        if spec.gpus:
            settings["request_gpus"] = str(spec.gpus)
        if kind == "condor":
            settings |= {
                "+remote_jobuniverse": "5",
                "+remote_requirements": "True",
                "+remote_ShouldTransferFiles": '"YES"',
                "+remote_WhenToTransferOutput": '"ON_EXIT"',
            }
        return settings

    def _batch_settings(self, job: PilotJob, system: str) -> dict[str, str]:
        spec, settings = job.spec, {}
        if queue := spec.queue or self.site.queue:
            settings["batch_queue"] = self.refuse("a queue", queue, _UNSAFE)
        if account := spec.account or self.site.account:
            settings["batch_project"] = self.refuse("an account", account, _UNSAFE)
        if spec.walltime:
            settings["batch_runtime"] = str(math.ceil(spec.walltime))
        # request_cpus is ignored on the way, so the shape goes in the other system's own words.
        options = []
        if system == "slurm":
            options = slurm.shape_options(spec)
        elif system == "lsf":
            options = lsf_resources.slot_options(job)
            for section in lsf_resources.resource_sections(self.site, job):
                options += "-R", section
        else:
            settings["+NodeNumber"] = str(spec.nodes * (spec.cores or 1))
            settings["+SMPGranularity"] = str(spec.cores or 1)
        if given := self.split_submit_args()[1].get("batch_extra_submit_args"):
            options.append(given)
        if options:
            settings["batch_extra_submit_args"] = " ".join(options)
        return settings
