"""What jobs in HTCondor's queue have in common, whether they run in its pool or on a grid."""

import abc
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pilotage.errors import SubmitError, describe_exit
from pilotage.sites.batch import BatchDispatcher, Phase, Status, megabytes
from pilotage.sites.commands import Command, Reply
from pilotage.sites.dispatcher import PilotJob

_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,JobUniverse,ExitCode,ExitBySignal,ExitSignal,"
    "HoldReason,RemoveReason,LastRejMatchReason,GridJobStatus,GridResourceUnavailableTime"
)
_GRID_UNIVERSE = 9


class CondorQueue(BatchDispatcher):
    @abc.abstractmethod
    def universe_settings(self, job: PilotJob) -> dict[str, str]:
        """The lines of the submit file that say where, and with what, the job runs."""

    def submit_command(self, job: PilotJob) -> Command:
        settings = {
            "executable": self.literal("the run's directory", job.script),
            "output": self.literal("the run's directory", job.log),
            "error": self.literal("the run's directory", job.log),
            "batch_name": job.name,
            "notification": "never",
        }
        if job.spec.memory:
            settings["request_memory"] = f"{megabytes(job.spec.memory)}MB"
        options, given = self.split_submit_args()
        given.pop("batch_extra_submit_args", None)  # Condor-G adds it to its own.
        settings |= self.universe_settings(job) | given
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        return Command(["condor_submit", "-terse", *options, "-"], stdin=f"{lines}queue\n")

    def literal(self, what: str, value: object) -> str:
        """Text as the value of a line in a submit file."""
        text = self.refuse(what, value)
        if "$$(" in text or text != text.strip() or text.endswith("\\"):
            raise SubmitError(f"A submit file cannot hold {text!r} as {what}. Choose another.")
        return text.replace("$", "$(DOLLAR)")

    def split_submit_args(self) -> tuple[list[str], dict[str, str]]:
        """Options for ``condor_submit``, and the items that are lines for the submit file."""
        options: list[str] = []
        lines = {}
        for word in self.site.submit_args:
            setting = re.fullmatch(r"\s*([+\w.]+)\s*=\s*(.*)", self.refuse("submit_args", word))
            if setting and options[-1:] not in (["-a"], ["-append"]):
                name = setting[1] if setting[1].startswith(("+", "MY.")) else setting[1].lower()
                lines[name] = setting[2]
            else:
                options.append(word)
        return options, lines

    def parse_job_id(self, text: str) -> str | None:
        match = re.search(r"^(\d+\.\d+) - ", text, re.MULTILINE)
        return match[1] if match else None

    def status_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["condor_q", *self._schedd(), "-json", "-attributes", _ATTRIBUTES, *job_ids])

    def parse_status(self, reply: Reply) -> Mapping[str, Status] | None:
        if reply.code:
            return None
        ads = json.loads(reply.out.strip() or "[]")
        return {f"{ad['ClusterId']}.{ad['ProcId']}": _status(ad) for ad in ads}

    def cancel_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["condor_rm", *self._schedd(), *job_ids])

    def detail_command(self, job_id: str, status: Status | None) -> Command | None:
        query = ["-limit", "1", "-json", "-attributes", _ATTRIBUTES, job_id]
        return None if status else Command(["condor_history", *self._schedd(), *query])

    def parse_detail(self, text: str, status: Status | None) -> str | None:
        return _status(json.loads(text)[0]).detail

    def _schedd(self) -> list[str]:
        """The options with which ``submit_args`` picks another queue."""
        pairs = itertools.pairwise(self.site.submit_args)
        return [word for pair in pairs if pair[0] in ("-name", "-pool") for word in pair]


def _status(ad: Mapping[str, Any]) -> Status:
    state = ad["JobStatus"]
    if state == _IDLE:
        unreachable = "GridResourceUnavailableTime" in ad and "the grid resource cannot be reached"
        why = unreachable or ad.get("LastRejMatchReason") or ad.get("GridJobStatus")
        return Status(Phase.WAITING, f"idle ({str(why).strip()})" if why else "idle")
    if state == _HELD:
        return Status(Phase.DOOMED, f"was held: {ad.get('HoldReason', 'no reason is given')}")
    if state == _REMOVED:
        return Status(Phase.DOOMED, f"was removed: {ad.get('RemoveReason', 'no reason is given')}")
    if state != _COMPLETED:
        return Status(Phase.RUNNING)
    code = -int(ad["ExitSignal"]) if ad.get("ExitBySignal") else int(ad.get("ExitCode", 0))
    # Through a grid, a failure can be reported as 0.
    doubtful = not code and ad.get("JobUniverse") == _GRID_UNIVERSE
    return Status(Phase.DOOMED, "has ended" if doubtful else describe_exit(code))
