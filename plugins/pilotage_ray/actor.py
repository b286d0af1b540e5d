"""The agent as a Ray actor. The driver calls ``deliver`` to speak, and ``collect`` to listen."""

import asyncio
import os
import pickle
import socket
import traceback
from typing import Any

import ray

from pilotage.agent.agent import Agent
from pilotage.agent.startup import Startup
from pilotage.engine import Outbox, Ticket
from pilotage.processes.channel import Channel
from pilotage.serialization.buffers import from_frames, to_frames
from pilotage_ray.job import JOB_SOCKET


class AgentActor:
    _agent: Agent
    _outbox: Outbox

    async def serve_job(self) -> None:
        """Start on a node that a pilot's job has brought, with that job's own environment."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ[JOB_SOCKET])
        started = asyncio.get_running_loop().create_future()

        def hear(message: tuple[Startup, dict[str, str]] | str) -> None:
            if isinstance(message, str):
                self._agent.signalled(message)
                return
            startup, environment = message
            os.environ.clear()
            os.environ.update(environment)
            try:
                self._start(startup)
            except Exception as error:
                job.send(traceback.format_exc())
                started.set_exception(error)
            else:
                started.set_result(None)

        job = Channel(connection, hear)
        await started
        self._agent.finished.add_done_callback(lambda finished: job.send(finished.result()))

    async def serve_cluster(self, ticket: Ticket, node: str) -> None:
        """Start on a node of a running cluster, with the GPUs that Ray has given this actor."""
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ.pop("PYTHONBREAKPOINT", None)
        self._start(Startup(ticket, node))

    async def deliver(self, data: bytes, parts: list[Any]) -> None:
        """Each part is bytes, or a reference into the object store."""
        large = [part if isinstance(part, bytes) else memoryview(await part) for part in parts]
        for message in from_frames([data, *large]):
            self._agent.receive(message)

    async def collect(self) -> tuple[bytes, list[pickle.PickleBuffer], bool]:
        """Ray returns a large answer through its object store."""
        messages, last = await self._outbox.take()
        data, *large = to_frames(messages)
        return data, list(map(pickle.PickleBuffer, large)), last

    async def hang_up(self) -> None:
        self._agent.link_ended("the driver closed the link")

    def _start(self, startup: Startup) -> None:
        self._outbox = Outbox()
        self._agent = startup.start(self._outbox)
