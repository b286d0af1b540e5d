"""Why a task waits, in words."""

from collections.abc import Sequence

import msgspec

from pilotage.config.pilots import PilotSpec
from pilotage.config.requests import Need
from pilotage.config.units import format_time
from pilotage.matching.demands import CORES
from pilotage.matching.match import fits, unmet_by_spec
from pilotage.matching.slots import Slot


class Offer(msgspec.Struct, frozen=True):
    """A pilot, or a kind of pilot that could be requested."""

    #: ``None`` for one that has not been requested.
    pilot_id: str | None
    #: ``active``, ``queued`` or ``requestable``.
    state: str
    spec: PilotSpec
    #: Its own slots, or those of another of its kind, or none if no such pilot has reported.
    slots: Sequence[Slot]
    seconds_left: float
    #: What its site says about it, such as why it is still queued.
    remark: str = ""


class Explanation(msgspec.Struct, frozen=True):
    """Its ``str()`` says why a task waits."""

    summary: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join((self.summary, *(f"  {line}" for line in self.details)))

    def __repr__(self) -> str:
        return str(self)


def could_fit(need: Need, offer: Offer) -> bool:
    if (need.duration or 0) > offer.seconds_left:
        return False
    return fits(need, offer.slots) if offer.slots else not unmet_by_spec(need, offer.spec)


def describe_offers(need: Need, offers: Sequence[Offer]) -> list[str]:
    """For each offer, what stands between it and the task."""
    return [
        f"{offer.pilot_id or offer.spec.site} ({offer.state}): {_obstacles(need, offer)}"
        for offer in offers
    ]


def _obstacles(need: Need, offer: Offer) -> str:
    if need.duration and need.duration > offer.seconds_left:
        return (
            f"needs a duration of {format_time(need.duration)}, "
            f"and has {format_time(offer.seconds_left)} of walltime"
        )
    if could_fit(need, offer):
        return (
            "fits, but is busy" if offer.state == "active" else f"may fit. {offer.remark}".strip()
        )
    if not offer.slots:
        return "; ".join(unmet_by_spec(need, offer.spec))
    best = max(offer.slots, key=lambda slot: slot.cores.bit_count())
    return "; ".join(
        f"needs {need.cores_per_rank * need.ranks} cores, "
        f"and the most on offer is {best.cores.bit_count()}"
        if tag == CORES
        else f"has too little {tag}"
        for tag in sorted(best.emptied().lacking(need, need.ranks))
    )
