"""IBM Spectrum LSF 10.1."""

import re
from collections.abc import Mapping, Sequence

from pilotage.sites.batch import BatchDispatcher, Phase, Status, describe_code, megabytes, minutes
from pilotage.sites.commands import Command, Reply
from pilotage.sites.dispatcher import PilotJob
from pilotage.sites.lsf_resources import resource_sections, slot_options
from pilotage.sites.script import script_text

_WAITING = {"PEND", "PROV", "WAIT", "PSUSP"}
_ENDED = {"DONE", "PDONE", "EXIT", "PERR", "ZOMBI"}
_FIELDS = "jobid stat exit_code exit_reason pend_reason delimiter='|'"


class LsfDispatcher(BatchDispatcher):
    system = "LSF"

    def submit_command(self, job: PilotJob) -> Command:
        spec = job.spec
        self.refuse("the current folder", job.folder)  # bsub reads options from any line.
        log = self.refuse("the run's directory", job.log, "%\"'`$\\")
        requirements, others = _split_requirements(self.site.submit_args)
        argv = ["bsub", "-J", job.name, "-o", log, *self.queue_and_account(job, "-q", "-P")]
        argv += *slot_options(job), "-R", " ".join(resource_sections(self.site, job, requirements))
        if spec.memory:
            argv += "-M", f"{megabytes(spec.memory)}MB"
        if spec.walltime:
            argv += "-W", str(minutes(spec.walltime))
        return Command([*argv, *others], stdin=script_text(self.site, job))

    def parse_job_id(self, text: str) -> str | None:
        # Never 0, which to bkill means every job.
        match = re.search(r"Job <([1-9]\d*)> is submitted", text)
        return match[1] if match else None

    def status_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["bjobs", "-noheader", "-o", _FIELDS, *job_ids])

    def parse_status(self, reply: Reply) -> Mapping[str, Status] | None:
        statuses = {}
        for line in reply.out.splitlines():
            job_id, *fields = (field.strip() for field in line.split("|", 4))
            if job_id.isdecimal() and fields:
                statuses[job_id] = _status(*("" if field == "-" else field for field in fields))
        # Every id gets a row or a complaint, so a reply with neither is a fault.
        said = f"{reply.out}\n{reply.err}"
        if re.search(r"Job <\d+> is not found", said) or (statuses and not reply.code):
            return statuses
        return None

    def cancel_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["bkill", *job_ids])


def _split_requirements(submit_args: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of ``-R``, and all the other arguments."""
    requirements, others = [], []
    words = iter(submit_args)
    for word in words:
        if word.startswith("-R"):
            requirements.append(word[2:] or next(words, ""))
        else:
            others.append(word)
    return requirements, others


def _status(state: str, code: str = "", exit_reason: str = "", pend_reason: str = "") -> Status:
    if state in _WAITING:
        return Status(Phase.WAITING, f"{state} ({pend_reason})" if pend_reason else state)
    if state not in _ENDED:  # UNKWN among them: its host may come back.
        return Status(Phase.RUNNING)
    remark = f" ({exit_reason})" if exit_reason else ""
    how = f": it {describe_code(int(code))}" if code.isdecimal() else ""
    return Status(Phase.ENDED, f"ended as {state}{remark}{how}")
