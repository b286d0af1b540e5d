"""What every engine does to start an agent in a pilot's job."""

import asyncio
import math
import socket
import time

from pilotage.agent.agent import Agent
from pilotage.agent.discovery import discover
from pilotage.engine import Link, Ticket
from pilotage.processes.warden import END_SIGNALS


class Startup:
    """Looks at the node, which may block or fail, before there is a link to serve."""

    def __init__(self, ticket: Ticket, node: str | None = None) -> None:
        self._site = ticket.site
        self._deadline = time.monotonic() + (ticket.spec.walltime or math.inf)
        self.inventory = discover(ticket.pilot_id, node or socket.gethostname(), ticket.spec)

    def start(self, link: Link) -> Agent:
        return Agent(link, self.inventory, self._site, self._deadline - time.monotonic())


def heed_signals(agent: Agent) -> None:
    """Take a batch system's warnings as the word to finish up. Only in the main thread."""
    for number in END_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, agent.signalled, number.name)
