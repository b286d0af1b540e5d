"""Finding out what this node's share of the job holds."""

import os
import shutil

from pilotage.config.pilots import PilotSpec
from pilotage.matching.inventory import Inventory


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def discover(pilot_id: str, node: str, spec: PilotSpec) -> Inventory:
    """Look at the node. This may block. ``spec`` has been narrowed to what the job was granted."""
    memory = spec.memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    amounts: dict[str, float] = {"Memory": memory, "Disk": shutil.disk_usage(os.curdir).free}
    units = {}
    for tag, value in spec.resources:
        if isinstance(value, tuple):
            units[tag] = value
        else:
            amounts[tag] = value
    return Inventory(
        pilot_id,
        node,
        spec.cores or len(usable_cpus()),
        amounts,
        units,
        static_slots=spec.static_slots,
        attributes=spec.attributes,
        start=spec.start,
    )
