"""Whether a need could ever be met by a slot, by a pilot, or by a pilot not yet seen."""

from collections.abc import Iterable, Sequence

import msgspec

from pilotage.config.pilots import PilotSpec
from pilotage.config.requests import Need
from pilotage.matching.slots import Slot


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
    unmet = []
    if spec.cores is not None:
        per_node = min(spec.cores // need.cores_per_rank, need.ranks_per_node or need.ranks)
        if per_node * spec.nodes < need.ranks:
            wanted = need.cores_per_rank * need.ranks
            unmet.append(
                f"needs {wanted} cores, and the most on offer is {spec.cores * spec.nodes}"
            )
    return unmet
