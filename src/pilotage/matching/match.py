"""Whether a need could ever be met by a slot or by a pilot."""

import math
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from pilotage.config.pilots import PilotSpec
from pilotage.config.requests import GPUS, Need
from pilotage.matching.inventory import Inventory
from pilotage.matching.slots import Slot, slots_of


class Match(msgspec.Struct, frozen=True):
    #: The most ranks that the slot could take when empty; 0 if it does not suit the need.
    ranks: int
    #: The value of ``prefer``.
    preference: float = 0.0


def match(need: Need, slot: Slot) -> Match:
    return Match(most_ranks(need, slot.emptied(), need.ranks))


def most_ranks(need: Need, slot: Slot, wanted: int) -> int:
    """How many of ``wanted`` ranks the slot has room for now."""
    if need.ranks_per_node:
        ranks = min(wanted, need.ranks_per_node)
        return ranks if slot.find(need, ranks) else 0
    most = min(wanted, slot.free_cores.bit_count() // need.cores_per_rank)
    return next((ranks for ranks in range(most, 0, -1) if slot.find(need, ranks)), 0)


def spread_ranks(need: Need, slots: Iterable[Slot]) -> list[tuple[Slot, int]]:
    """How many ranks go in each of these suitable slots of one pilot. Empty if they do not fit."""
    shares: list[tuple[Slot, int]] = []
    nodes, left = set(), need.ranks
    for slot in sorted(slots, key=lambda slot: -slot.free_cores.bit_count()):
        if need.ranks_per_node and slot.inventory.node in nodes:
            continue
        if ranks := most_ranks(need, slot, left):
            shares.append((slot, ranks))
            nodes.add(slot.inventory.node)
            left -= ranks
            if not left:
                return shares
    return []


def fits(need: Need, slots: Sequence[Slot]) -> bool:
    """Whether a pilot with these slots could run the task, once empty."""
    suitable = []
    for slot in slots:
        ranks = match(need, slot).ranks
        if ranks == need.ranks:
            return True
        if ranks:
            suitable.append(slot.emptied())
    return bool(spread_ranks(need, suitable))


def unmet_by_spec(need: Need, spec: PilotSpec) -> list[str]:
    """What a pilot of this kind is sure to lack. What it has yet to report may still fit."""
    slots = slots_of(_at_best(need, spec))
    nodes = [
        Slot(replace(s.inventory, node=str(n)), s.index)
        for n in range(min(spec.nodes, need.ranks))
        for s in slots
    ]
    if fits(need, nodes):
        return []
    wanted = need.cores_per_rank * need.ranks
    if spec.cores and wanted > spec.cores * spec.nodes:
        return [f"needs {wanted} cores, and the most on offer is {spec.cores * spec.nodes}"]
    return [f"has too little {tag}" for tag in sorted(slots[0].lacking(need, need.ranks))]


def unpromised_by_spec(need: Need, spec: PilotSpec) -> list[str]:
    """What the need asks for that a pilot of this kind may have, but is not asked to have."""
    listed = {tag.lower() for tag, _ in spec.resources}
    unpromised = [tag for tag, _ in need.resources if tag.lower() not in listed]
    if need.gpus and not spec.gpus and GPUS.lower() not in listed:
        unpromised.append(GPUS)
    return unpromised


def _at_best(need: Need, spec: PilotSpec) -> Inventory:
    """A node of this kind that has plenty of whatever the spec leaves open."""
    parts = spec.static_slots or 1
    amounts: dict[str, float] = {
        "memory": spec.memory or need.memory * parts,
        "disk": need.disk * parts,
    }
    units = {}
    for tag, value in spec.resources:
        if isinstance(value, tuple):
            units[tag.lower()] = value
        else:
            amounts[tag.lower()] = value
    if GPUS.lower() not in amounts | units:
        plenty = math.ceil(need.gpus) * need.ranks * parts
        amounts[GPUS.lower()] = plenty if spec.gpus is None else spec.gpus
    for tag, amount in need.resources if spec.resource_config else ():
        if tag.lower() not in units:
            amounts.setdefault(tag.lower(), amount * parts)
    cores = spec.cores or need.cores_per_rank * need.ranks * parts
    devices = dict.fromkeys(spec.accelerators, (need.core_group or 0) * parts)
    return Inventory("", "", cores, amounts, units, {}, devices, spec.static_slots)
