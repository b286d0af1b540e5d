"""``python -m pilotage.agent TICKET``: what a pilot's script runs on each node."""

import sys
from pathlib import Path

import msgspec

from pilotage.engine import Ticket, load_engine
from pilotage.errors import PilotageError


def main() -> int:
    ticket = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Ticket)
    try:
        return load_engine(ticket.engine).serve(ticket)
    except PilotageError as error:
        print(f"pilotage: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
