"""Slurm."""

import os
import re
from collections.abc import Mapping, Sequence

from pilotage.config.pilots import PilotSpec
from pilotage.errors import describe_exit
from pilotage.sites.batch import BatchDispatcher, Phase, Status, megabytes, minutes
from pilotage.sites.commands import Command, Reply
from pilotage.sites.dispatcher import PilotJob

_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
#: While a job is COMPLETING, which can take long, its reason already tells how it will end.
_ENDINGS = {"TimeLimit": "TIMEOUT", "OutOfMemory": "OUT_OF_MEMORY", "NodeDown": "NODE_FAIL"}


def shape_options(spec: PilotSpec) -> list[str]:
    # A task for each core, so that srun can start that many MPI ranks.
    options = [f"--nodes={spec.nodes}"]
    if spec.cores:
        options.append(f"--ntasks-per-node={spec.cores}")
    if spec.gpus:
        options.append(f"--gres=gpu:{spec.gpus}")
    return options


class SlurmDispatcher(BatchDispatcher):
    system = "Slurm"
    #: Says which cluster has the jobs, if ``submit_args`` sends them to another.
    _cluster: Sequence[str] = ()

    def submit_command(self, job: PilotJob) -> Command:
        spec = job.spec
        log = self.refuse("the run's directory", job.log, "\\").replace("%", "%%")
        argv = ["sbatch", "--parsable", f"--job-name={job.name}", f"--output={log}", "--no-requeue"]
        argv += *self.queue_and_account(job, "--partition", "--account"), *shape_options(spec)
        if spec.memory:
            argv.append(f"--mem={megabytes(spec.memory)}M")
        if spec.walltime:
            argv.append(f"--time={minutes(spec.walltime)}")
        return Command([*argv, *self.site.submit_args, str(job.script)])

    def parse_job_id(self, text: str) -> str | None:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", text, re.MULTILINE)
        if not found:
            return None
        job_id, cluster = found[-1]
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        return str(job_id)

    def status_command(self, job_ids: Sequence[str]) -> Command:
        return Command([*self._squeue(job_ids), "-o", "%i|%T|%r"])

    def parse_status(self, reply: Reply) -> Mapping[str, Status] | None:
        if reply.code:
            return {} if "Invalid job id specified" in reply.err else None
        rows = re.findall(r"^\s*(\d+)\|(\w+)\|(.*)$", reply.out, re.MULTILINE)
        if not rows and re.sub(r"CLUSTER: \S+", "", reply.out).strip():
            return None
        return {job_id: _status(state, reason.strip()) for job_id, state, reason in rows}

    def cancel_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["scancel", *self._cluster, *job_ids])

    def detail_command(self, job_id: str, status: Status | None) -> Command | None:
        if status is None:
            return Command(["sacct", *self._cluster, "-nPX", "-j", job_id, "-o", "State,ExitCode"])
        if "as FAILED" in status.detail:
            return Command([*self._squeue([job_id]), "-O", "exit_code"])
        return None

    def parse_detail(self, text: str, status: Status | None) -> str | None:
        if status:
            wait_status = int(text.split()[-1])
            return f"{status.detail}: it {describe_exit(os.waitstatus_to_exitcode(wait_status))}"
        match = re.match(r"(\w+).*\|(\d+):(\d+)", text)
        if not match or match[1] not in _ENDED:
            return None
        return f"ended as {match[1]}: it {describe_exit(-int(match[3]) or int(match[2]))}"

    def _squeue(self, job_ids: Sequence[str]) -> list[str]:
        return ["squeue", *self._cluster, "-h", "-t", "all", "-j", ",".join(job_ids)]


def _status(state: str, reason: str) -> Status:
    remark = "" if reason in ("None", "") else f" ({reason})"
    if state in _WAITING:
        return Status(Phase.WAITING, state + remark)
    if state in _ENDED:
        return Status(Phase.ENDED, f"ended as {state}{remark}")
    if state == "COMPLETING" and reason in _ENDINGS:
        return Status(Phase.DOOMED, f"ended as {_ENDINGS[reason]}{remark}")
    return Status(Phase.RUNNING)
