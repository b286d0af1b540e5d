"""Pilots that are processes on this machine."""

import asyncio
from collections.abc import Sequence

from pilotage.config.sites import Site
from pilotage.errors import SubmitError, describe_exit
from pilotage.processes.family import Child, Family
from pilotage.sites.dispatcher import OnEnd, PilotJob
from pilotage.sites.script import write_script


class LocalDispatcher:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._family = Family()
        self._jobs: dict[str, Child] = {}

    async def submit(self, job: PilotJob, on_end: OnEnd) -> str:
        if job.spec.nodes > 1:
            raise SubmitError(f"Site {self._site.name!r} has one node. Submit several pilots.")
        write_script(self._site, job)
        child = self._family.start(
            ["/bin/sh", str(job.script)],
            lambda code: on_end(f"its process {describe_exit(code)}"),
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
