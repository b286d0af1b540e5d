"""A session's pilots: their jobs, their agents' links, and how each one ends. On the loop."""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Coroutine, Sequence
from typing import Any

import msgspec

from pilotage import messages
from pilotage.agent.agent import HEARTBEAT_SECONDS
from pilotage.config.pilots import PilotSpec
from pilotage.config.settings import Settings
from pilotage.config.sites import Site
from pilotage.driver import inprocess
from pilotage.driver.connection import Connection
from pilotage.driver.coordinator import Coordinator
from pilotage.driver.directory import RunDirectory, describe_log, write_private
from pilotage.engine import Engine, Link, Ticket, load_engine
from pilotage.errors import ConfigError, SubmitError
from pilotage.scheduling.pilots import FINAL, PilotRecord, PilotState
from pilotage.sites.dispatcher import Dispatcher, PilotJob
from pilotage.sites.local import LocalDispatcher

logger = logging.getLogger("pilotage")

#: An agent that misses this many heartbeats is lost. Counting them, not seconds, forgives the
#: time for which the driver itself was suspended.
_SILENT_BEATS = 15
#: How long an agent has to leave by itself, and a site has to say why a job ended.
_GRACE_SECONDS = 3.0


class Fleet:
    def __init__(
        self, settings: Settings, coordinator: Coordinator, directory: RunDirectory
    ) -> None:
        self.settings = settings
        self.coordinator = coordinator
        self.directory = directory
        self.pilots = coordinator.binder.pilots
        #: Notified whenever a pilot changes state.
        self.changed = threading.Condition()
        self.connections: set[Connection] = set()
        self._engine: Engine | None = None
        self._dispatchers: dict[str, Dispatcher] = {}
        self._jobs: dict[PilotRecord, PilotJob] = {}
        self._job_ends: dict[PilotRecord, asyncio.Future[str]] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        self._ids = (f"pilot.{number:04d}" for number in itertools.count())
        self._watch: asyncio.TimerHandle | None = None
        self._closed = False

    async def engine(self) -> Engine:
        if self._engine is None:
            self._engine = load_engine(self.settings.engine)(self.directory.path, self.accept)
        return self._engine

    def add_site(self, site: Site, dispatcher: Dispatcher) -> None:
        """A site that no configuration can describe, such as the other ranks of an MPI job."""
        self.settings.sites[site.name] = site
        self._dispatchers[site.name] = dispatcher

    def accept(self, link: Link) -> Connection:
        connection = Connection(self, link)
        self.connections.add(connection)
        return connection

    def connections_of(self, pilot: PilotRecord) -> list[Connection]:
        return [each for each in self.connections if each.node and each.node.pilot is pilot]

    async def submit(self, spec: PilotSpec, id: str | None = None) -> PilotRecord:
        """Return once the site has taken the job."""
        self.settings.site(spec.site)
        pilot = self._register(spec, id)
        await self.start_chore(self._submit(pilot))
        return pilot

    async def start_in_process(self, spec: PilotSpec) -> PilotRecord:
        pilot = self._register(spec, None)
        pilot.job_id = str(os.getpid())
        inprocess.start_agent(pilot, self.settings.site(spec.site), self.accept)
        await asyncio.sleep(0)  # Its hello is next on the loop.
        return pilot

    def drain(self, pilot: PilotRecord, reason: str) -> None:
        if pilot.state is PilotState.QUEUED:
            self.end(pilot, PilotState.CANCELLED, f"{reason} before it was active")
            return
        with self.coordinator.event() as binder:
            changed = binder.drain(pilot, reason)
        if changed:
            self.announce(pilot)

    def end(self, pilot: PilotRecord, state: PilotState, reason: str) -> None:
        """Give a pilot its final state, move its tasks on, and see that its job goes."""
        if self._mark_ended(pilot, state, reason) and not self._closed:
            self.start_chore(self._remove([pilot]))

    async def cancel(self, pilot: PilotRecord) -> None:
        if self._mark_ended(pilot, PilotState.CANCELLED, "it was cancelled"):
            await self.start_chore(self._remove([pilot]))

    def announce(self, pilot: PilotRecord) -> None:
        for observer in self.coordinator.observers:
            observer.pilot_changed(pilot)
        with self.changed:
            self.changed.notify_all()

    def connection_ended(self, connection: Connection, reason: str) -> None:
        self.connections.discard(connection)
        if connection.node is None or connection.node.pilot.state in FINAL:
            return
        pilot, farewell = connection.node.pilot, connection.farewell
        if farewell is None:
            with self.coordinator.event() as binder:
                binder.suspend(pilot)
            self.start_chore(self._investigate(pilot, reason))
        elif farewell.failed:
            self.end(pilot, PilotState.FAILED, farewell.reason)
        elif pilot.batches or not self.connections_of(pilot):
            drained = pilot.state is PilotState.DRAINING and not pilot.batches
            self.end(pilot, PilotState.DONE, pilot.reason if drained else farewell.reason)

    def start_chore(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something that ``close`` must wait for."""
        chore = asyncio.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    async def close(self) -> None:
        self._closed = True
        if self._watch:
            self._watch.cancel()
        cancelled = [
            pilot
            for pilot in self.pilots.values()
            if self._mark_ended(pilot, PilotState.CANCELLED, "its session was closed")
        ]
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._remove(cancelled)
        for dispatcher in self._dispatchers.values():
            await dispatcher.close()
        if self._engine:
            await self._engine.close()

    def _register(self, spec: PilotSpec, id: str | None) -> PilotRecord:
        if self._closed:
            raise RuntimeError("The session is closed.")
        if id in self.pilots:
            raise ConfigError(f"There is already a pilot {id!r}. Give this one another id.")
        pilot = PilotRecord(id or next(id for id in self._ids if id not in self.pilots), spec)
        with self.coordinator.event() as binder:
            binder.add_pilot(pilot)
        self.announce(pilot)
        return pilot

    async def _submit(self, pilot: PilotRecord) -> None:
        site = self.settings.site(pilot.site)
        files = (
            self.directory.pilot_file(pilot.number, pilot.id, s) for s in ("json", "sh", "log")
        )
        ended = self._job_ends[pilot] = asyncio.get_running_loop().create_future()
        ended.add_done_callback(lambda _: self._job_ended(pilot, ended.result()))
        try:
            job = self._jobs[pilot] = PilotJob(pilot.id, pilot.spec, os.getcwd(), *files)
            contact = dict(await (await self.engine()).contact(site))
            ticket = Ticket(pilot.id, pilot.spec, site, self.settings.engine, contact)
            write_private(job.ticket, msgspec.json.encode(ticket))
            write_private(job.log, b"")
            if site.name not in self._dispatchers:
                self._dispatchers[site.name] = LocalDispatcher(site)
            pilot.job_id = await self._dispatchers[site.name].submit(job, ended.set_result)
        except Exception as error:
            self._mark_ended(
                pilot, PilotState.FAILED, f"it could not be submitted: {error}", warn=False
            )
            if isinstance(error, OSError):
                raise SubmitError(f"{pilot.id} could not be submitted: {error}") from error
            raise
        if not self._watch:
            self._check_heartbeats()

    def _job_ended(self, pilot: PilotRecord, how: str) -> None:
        # While an agent's link is open, its last results and its farewell may still be on it.
        if pilot.state is PilotState.QUEUED:
            self.end(pilot, PilotState.FAILED, f"{how}. {describe_log(self._jobs[pilot].log)}")

    async def _investigate(self, pilot: PilotRecord, reason: str) -> None:
        """An agent has gone without a word. Its site may know why."""
        if pilot in self._jobs:
            with contextlib.suppress(TimeoutError):
                reason = await asyncio.wait_for(
                    asyncio.shield(self._job_ends[pilot]), _GRACE_SECONDS
                )
            reason = f"{reason}. {describe_log(self._jobs[pilot].log)}"
        self.end(pilot, PilotState.FAILED, reason)

    def _mark_ended(
        self, pilot: PilotRecord, state: PilotState, reason: str, *, warn: bool = True
    ) -> bool:
        with self.coordinator.event() as binder:
            if not binder.end_pilot(pilot, state, reason, time.monotonic()):
                return False
        if state is PilotState.FAILED and warn:
            logger.warning("%s failed: %s", pilot.id, reason)
        self.announce(pilot)
        return True

    async def _remove(self, pilots: Sequence[PilotRecord]) -> None:
        connections = [each for pilot in pilots for each in self.connections_of(pilot)]
        for connection in connections:
            connection.link.send(messages.Stop())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                for connection in connections:
                    await connection.ended.wait()
        for connection in connections:
            connection.link.close()
        for name, dispatcher in list(self._dispatchers.items()):
            job_ids = [p.job_id for p in pilots if p.site == name and p.job_id and p in self._jobs]
            await dispatcher.cancel(job_ids)

    def _check_heartbeats(self) -> None:
        for connection in list(self.connections):
            connection.silence += 1
            if connection.node and connection.silence > _SILENT_BEATS:
                silent = f"its agent was silent for {_SILENT_BEATS * HEARTBEAT_SECONDS:.0f} seconds"
                self.end(connection.node.pilot, PilotState.FAILED, silent)
        if not self._closed:
            loop = asyncio.get_running_loop()
            self._watch = loop.call_later(HEARTBEAT_SECONDS, self._check_heartbeats)
