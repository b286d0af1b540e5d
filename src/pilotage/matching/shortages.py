"""Which amounts stand between a need and some slots, in words."""

from collections.abc import Iterator, Sequence

from pilotage.config.requests import GPUS, Need
from pilotage.config.units import format_size
from pilotage.errors import suggest
from pilotage.matching.demands import CORES, WHOLE, demand_of, fewest_ranks
from pilotage.matching.match import match
from pilotage.matching.slots import Slot, at_once

_WORDS = {CORES: "cores", "memory": "of memory", "disk": "of disk", GPUS.lower(): GPUS}


def describe_lasting(
    need: Need, slots: Sequence[Slot], tags: Sequence[str], *, can_span: bool
) -> Iterator[str]:
    """What the slots lack even when empty. ``tags`` are those of all pilots."""
    ranks = fewest_ranks(need) if can_span or need.ranks_per_node else need.ranks
    empty = [slot.emptied() for slot in slots]
    for tag, short in _shortages(need, ranks, empty).items():
        if _is_absent(tag, short):
            yield _describe_absent(need, ranks, tag, tags, len(short), len(slots))
            continue
        best = max(_free(need, slot, tag) for slot in short)
        yield (
            f"needs {_wanted(need, ranks, tag)}, and the most on offer is {_amount(tag, best)}"
            f"{_offline(tag, short)}: too little on {len(short)} of {len(slots)} slots."
        )


def describe_span(need: Need, pilots: Sequence[Sequence[Slot]]) -> Iterator[str]:
    """Why ranks that each fit a slot do not all fit one pilot."""
    most = max(_ranks_in(need, slots) for slots in pilots)
    if 0 < most < need.ranks:
        spread = f", {need.ranks_per_node} on each node" if need.ranks_per_node else ""
        yield (
            f"needs {need.ranks} ranks in one pilot{spread} ({_everything(need)} in all), "
            f"and the most on offer is {most} ranks."
        )


def describe_busy(need: Need, slots: Sequence[Slot]) -> Iterator[str]:
    """What is in use, in slots that would suit the need if they were empty."""
    whole = [slot for slot in slots if match(need, slot).ranks == need.ranks]
    if not whole:
        free = sum(slot.free_cores.bit_count() for slot in slots if slot.is_open)
        yield (
            f"fits, but is busy: its {need.ranks} ranks need {_everything(need)} at once, "
            f"and {free} cores are free in {len(slots)} slots."
        )
        return
    for index, (tag, short) in enumerate(_shortages(need, need.ranks, whole).items()):
        best = max(_free(need, slot, tag) for slot in short)
        lead_in = "It also" if index else "fits, but is busy:"
        yield (
            f"{lead_in} needs {_wanted(need, need.ranks, tag)}, and the most that is free "
            f"is {_amount(tag, best)}{_offline(tag, short)}: in use on {len(short)} of "
            f"{len(whole)} slots."
        )
    if held := sum(bool(slot.find(need, need.ranks)) for slot in whole):
        yield f"fits, but room is held back for an earlier task on {held} of {len(whole)} slots."


def _shortages(need: Need, ranks: int, slots: Sequence[Slot]) -> dict[str, list[Slot]]:
    short: dict[str, list[Slot]] = {}
    for slot in slots:
        for tag in sorted(slot.lacking(need, ranks)):
            short.setdefault(tag, []).append(slot)
    return short


def _ranks_in(need: Need, slots: Sequence[Slot]) -> int:
    by_node: dict[str, int] = {}
    for slot in slots:
        before, ranks = by_node.get(slot.inventory.node, 0), match(need, slot).ranks
        by_node[slot.inventory.node] = max(before, ranks) if need.ranks_per_node else before + ranks
    return sum(by_node.values())


def _is_absent(tag: str, slots: Sequence[Slot]) -> bool:
    has = (tag in slot.tags or tag in slot.devices for slot in slots)
    return tag not in (CORES, GPUS.lower()) and not any(has)


def _describe_absent(
    need: Need, ranks: int, tag: str, tags: Sequence[str], count: int, total: int
) -> str:
    if need.core_group and tag == need.accelerator:
        advice = f" Add accelerators = [{tag!r}] to the pilot."
    else:
        advice = "" if tag in map(str.lower, tags) else suggest(tag, tags)
    return f"needs {_wanted(need, ranks, tag)}, and {count} of {total} slots have none.{advice}"


def _free(need: Need, slot: Slot, tag: str) -> int:
    if tag in slot.units:
        return at_once(slot.usable_units(need, tag).values())
    return slot.room().get(tag, 0)


def _wanted(need: Need, ranks: int, tag: str) -> str:
    spelt = {name.lower(): name for name, _ in need.resources} | _WORDS
    word = spelt.get(tag, f"cores of a {tag} device")
    if need.core_group and tag == (CORES if need.accelerator == "host" else need.accelerator):
        word = f"adjacent {word}"
    if tag == GPUS.lower() and need.require_gpus:
        word += " meeting require_gpus"
    amount = _amount(tag, demand_of(need, ranks).totals[tag])
    return f"{amount} {word.replace('cores', 'core', 1) if amount == '1' else word}"


def _everything(need: Need) -> str:
    return ", ".join(_wanted(need, need.ranks, tag) for tag in demand_of(need, need.ranks).totals)


def _amount(tag: str, thousandths: int) -> str:
    number = thousandths / WHOLE
    return format_size(number) if tag in ("memory", "disk") else f"{number:.15g}"


def _offline(tag: str, slots: Sequence[Slot]) -> str:
    ids = {id for s in slots for id in s.units.get(tag, ()) if id in s.offline.get(tag, ())}
    return f" (offline: {', '.join(sorted(ids))})" if ids else ""
