"""What the fleet needs from a site."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from pilotage.config.pilots import PilotSpec


class PilotJob(msgspec.Struct, frozen=True):
    pilot_id: str
    spec: PilotSpec
    #: The folder in which the job starts.
    folder: str
    ticket: Path
    script: Path
    log: Path


#: Hears how a job ended, as a phrase such as "its job exited with code 1".
OnEnd = Callable[[str], None]


class Dispatcher(Protocol):
    async def submit(self, job: PilotJob, on_end: OnEnd) -> str:
        """Return the job's id, or raise ``SubmitError``."""

    async def cancel(self, job_ids: Sequence[str]) -> None:
        """End these jobs, if they have not ended."""

    async def close(self) -> None: ...
