"""``python -m pilotage.agent TICKET``: what a pilot's script runs on each node."""

import sys
from pathlib import Path

import msgspec

from pilotage.agent.spread import spread
from pilotage.engine import Ticket, load_engine
from pilotage.errors import PilotageError, PilotFailedError

_TICKET_VERSION = 1


def read_ticket(path: Path) -> Ticket:
    try:
        ticket = msgspec.json.decode(path.read_bytes(), type=Ticket)
        if ticket.version != _TICKET_VERSION:
            raise msgspec.ValidationError(f"it has version {ticket.version}")
    except OSError as error:
        raise PilotFailedError(
            f"{path} cannot be read: {error.strerror}. Either the session has closed, or this "
            "node does not share that folder: set directory to one that it does."
        ) from None
    except msgspec.DecodeError as error:
        raise PilotFailedError(
            f"{path} is not a ticket that this Pilotage can read: {error}. "
            f"Install the driver's version of Pilotage for {sys.executable}."
        ) from None
    if ticket.python != sys.version_info[:2]:
        here, there = (f"{major}.{minor}" for major, minor in (sys.version_info[:2], ticket.python))
        raise PilotFailedError(
            f"{sys.executable} is Python {here}, and the driver runs {there}. "
            "Set the site's python to one of the driver's version."
        )
    return ticket


def main() -> int:
    path = Path(sys.argv[1])
    try:
        ticket = read_ticket(path)
        code = spread(ticket, path)
        return load_engine(ticket.engine).serve(ticket) if code is None else code
    except PilotageError as error:
        print(f"pilotage: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
