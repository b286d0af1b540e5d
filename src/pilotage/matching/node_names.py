"""The order of a pilot's nodes."""

import re


def node_order(name: str) -> list[str]:
    """Sorts ``n2`` before ``n10``, as Slurm does. Under it, MPI's ranks follow that order."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
