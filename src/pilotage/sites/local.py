"""Pilots that are processes on this machine."""

import asyncio
from collections.abc import Sequence

from pilotage.config.pilots import PilotSpec
from pilotage.config.sites import Site
from pilotage.errors import SubmitError, describe_exit
from pilotage.processes.family import Child, Family
from pilotage.sites.dispatcher import Dispatcher, JobEvents, PilotJob
from pilotage.sites.script import write_job_files


class LocalDispatcher(Dispatcher):
    def __init__(self, site: Site) -> None:
        self._site = site
        self._family = Family()
        self._jobs: dict[str, Child] = {}

    async def resolve(self, spec: PilotSpec) -> PilotSpec:
        if spec.nodes > 1:
            raise SubmitError(f"Site {self._site.name!r} has one node. Submit several pilots.")
        return spec

    async def submit(self, job: PilotJob, events: JobEvents) -> str:
        write_job_files(self._site, job)
        child = self._family.start(
            self._site.script_command(job.script),
            lambda code: events.ended(f"its process {describe_exit(code)}"),
            log=str(job.log),
        )
        job_id = str(await child.started)
        self._jobs[job_id] = child
        return job_id

    async def cancel(self, job_ids: Sequence[str]) -> None:
        children = [self._jobs.pop(job_id) for job_id in job_ids if job_id in self._jobs]
        for child in children:
            child.kill()
        if children:
            await asyncio.wait([child.exited for child in children], timeout=10)

    async def close(self) -> None:
        await self._family.close()
