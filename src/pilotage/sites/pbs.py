"""PBS Professional and OpenPBS."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pilotage.sites.batch import BatchDispatcher, Phase, Status, describe_code, megabytes
from pilotage.sites.commands import Command, Reply
from pilotage.sites.dispatcher import PilotJob

#: The exit statuses with which PBS says that it ended a job itself.
_LIMITS = {-27: "exceeded its memory", -29: "exceeded its walltime"}
_FORGOTTEN = re.compile(r"Unknown Job Id|Job has finished")


class PbsDispatcher(BatchDispatcher):
    system = "PBS"
    #: Lists ended jobs too, at sites that keep them.
    _history: Sequence[str] = ("-x",)

    def submit_command(self, job: PilotJob) -> Command:
        spec, cores = job.spec, job.spec.cores or 1
        select = f"select={spec.nodes}:ncpus={cores}:mpiprocs={cores}"
        if spec.memory:
            select += f":mem={megabytes(spec.memory)}mb"
        if spec.gpus:
            select += f":ngpus={spec.gpus}"
        log = self.refuse("the run's directory", job.log, ":,\"'`$\\")
        shell = self.site.script_command(job.script)[0]
        argv = ["qsub", "-N", job.name, "-S", shell, "-V", "-r", "n", "-j", "oe", "-o", log]
        argv += *self.queue_and_account(job, "-q", "-A"), "-l", select
        if spec.nodes > 1:
            argv += "-l", "place=scatter"
        if spec.walltime:
            minutes, seconds = divmod(math.ceil(spec.walltime), 60)
            argv += "-l", f"walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        return Command([*argv, *self.site.submit_args, str(job.script)])

    def parse_job_id(self, text: str) -> str | None:
        found: list[str] = re.findall(r"^(\d+(?:\.\S+)?)\s*$", text, re.MULTILINE)
        return found[-1] if found else None

    def status_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["qstat", *self._history, "-f", "-F", "json", *job_ids])

    def parse_status(self, reply: Reply) -> Mapping[str, Status] | None:
        if "not configured to maintain job history" in reply.err:
            self._history = ()
        complaints = reply.err.strip().splitlines()
        if reply.code and not (complaints and all(map(_FORGOTTEN.search, complaints))):
            return None
        jobs = _load(reply.out).get("Jobs", {}) if reply.out.strip() or not reply.code else {}
        # qstat may spell the server's name, after the dot, in another way than qsub did.
        ours = {job_id.partition(".")[0]: job_id for job_id in self._jobs}
        return {ours.get(id.partition(".")[0], id): _status(job) for id, job in jobs.items()}

    def cancel_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["qdel", *job_ids])


def _load(text: str) -> dict[str, Any]:
    """qstat does not escape the job's variables properly, so they are cut out first."""
    text = re.sub(r'(?ms)^( +)"Variable_List":\{$.*?^\1\}', '"Variable_List":{}', text)
    return dict(json.loads(text, strict=False))


def _status(job: Mapping[str, Any]) -> Status:
    state, comment = job["job_state"], job.get("comment")
    remark = f" ({comment})" if comment else ""
    if state in ("Q", "H", "W", "T"):
        return Status(Phase.WAITING, f"state {state}{remark}")
    if state not in ("F", "X"):
        return Status(Phase.RUNNING)
    if "Exit_status" not in job:
        return Status(Phase.ENDED, f"was deleted{remark}")
    code = int(job["Exit_status"])
    if code < 0:
        return Status(Phase.ENDED, f"{_LIMITS.get(code, 'was ended by PBS')}, code {code}{remark}")
    return Status(Phase.ENDED, describe_code(code, signal_base=256) + remark)
