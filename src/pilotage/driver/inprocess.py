"""An agent on the session's own loop, which is what a bare ``Executor()`` has.

It needs no engine, opens no port, and is handed its messages unpickled.
"""

import asyncio
import socket
from typing import Any

from pilotage.agent.agent import Agent
from pilotage.agent.discovery import discover
from pilotage.config.sites import Site
from pilotage.engine import Accept, Peer
from pilotage.scheduling.pilots import PilotRecord


class _ToAgent:
    agent: Agent

    def send(self, message: Any) -> None:
        self.agent.receive(message)

    def close(self) -> None:
        self.agent.link_ended("the driver closed the link")


class _ToDriver:
    def __init__(self, driver: Peer) -> None:
        self._driver = driver
        self._loop = asyncio.get_running_loop()

    def send(self, message: Any) -> None:
        # Through the loop, so that the driver's answer never finds the agent half-way through.
        self._loop.call_soon(self._driver.receive, message)

    def close(self) -> None:
        self._loop.call_soon(self._driver.link_ended, "the agent closed the link")


def start_agent(pilot: PilotRecord, site: Site, accept: Accept) -> None:
    inventory = discover(pilot.id, socket.gethostname(), pilot.spec, quick=True)
    link = _ToAgent()
    link.agent = Agent(_ToDriver(accept(link)), inventory, site)
