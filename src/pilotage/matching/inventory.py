"""What one node of a pilot has to offer."""

import msgspec

from pilotage.config.expressions import FrozenAd
from pilotage.config.resource_config import Resource


class Inventory(msgspec.Struct, frozen=True):
    pilot_id: str
    #: Unique within the pilot, even where two nodes share a host name.
    node: str
    cores: int
    #: Fungible resources by tag, ``Memory`` and ``Disk`` (in bytes) among them.
    amounts: dict[str, float] = {}
    #: The ids of named units, by tag.
    units: dict[str, tuple[str, ...]] = {}
    offline: dict[str, tuple[str, ...]] = {}
    #: The number of cores of each device other than ``host``.
    accelerators: dict[str, int] = {}
    static_slots: int | None = None
    #: The pilot's own additions to each slot's ad.
    attributes: FrozenAd = ()
    start: str | None = None
    #: What was found on the node: its system, its GPUs' properties, inventory scripts' output.
    reported: FrozenAd = ()
    #: The variables that the configuration wants for each lower-case tag.
    configured: dict[str, Resource] = {}
    #: The variable that chooses a task's GPUs, and what others must hold for it to mean our ids.
    gpu_variable: str = "CUDA_VISIBLE_DEVICES"
    gpu_settings: dict[str, str | None] = {}
