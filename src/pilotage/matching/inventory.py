"""What one node of a pilot has to offer."""

import msgspec

from pilotage.config.expressions import FrozenAd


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
    attributes: FrozenAd = ()
    start: str | None = None
