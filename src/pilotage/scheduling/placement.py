"""Finding room for waiting tasks among the slots of active pilots.

After each round, no waiting task fits any slot. So a round needs to look only at what has changed
since: backlogs that are new try every open slot, and the others try the slots that gained room.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator

from pilotage.matching.demands import CORES, demand_of
from pilotage.matching.match import Match, match, spread_ranks
from pilotage.matching.slots import Slot
from pilotage.scheduling.batches import Placement
from pilotage.scheduling.pilots import Node, PilotRecord, SlotView
from pilotage.scheduling.tasks import Backlog, TurnOrder


class _Pool:
    """Slots by shape. Within a shape, the one that was added longest ago comes first."""

    def __init__(self) -> None:
        self.by_shape: dict[Hashable, dict[SlotView, None]] = {}

    def __bool__(self) -> bool:
        return bool(self.by_shape)

    def __contains__(self, view: SlotView) -> bool:
        return view in self.by_shape.get(view.shape, ())

    def add(self, view: SlotView) -> None:
        self.by_shape.setdefault(view.shape, {})[view] = None

    def discard(self, view: SlotView) -> None:
        if view in self:
            del self.by_shape[view.shape][view]
            if not self.by_shape[view.shape]:
                del self.by_shape[view.shape]


class Placer:
    def __init__(self, pilots: dict[str, PilotRecord]) -> None:
        self._pilots = pilots
        self._order: TurnOrder[Backlog] = TurnOrder()
        self._new: set[Backlog] = set()
        self._holders: set[Backlog] = set()
        self._open, self._gained = _Pool(), _Pool()
        self._shapes: dict[Hashable, int] = {}
        self._last_batch = 0
        #: The cores of all the slots in use.
        self.cores = 0

    def add_slots(self, views: Iterable[SlotView]) -> None:
        for view in views:
            view.shape = self._shapes.setdefault(view.slot.shape(), len(self._shapes))
            self.cores += view.slot.cores.bit_count()
            self._gain(view)

    def remove_slots(self, views: Iterable[SlotView]) -> None:
        for view in views:
            if view.shape is not None:
                self._open.discard(view)
                self._gained.discard(view)
                self.cores -= view.slot.cores.bit_count()
                view.shape = None
        for backlog in list(self._holders):
            self._drop_hold(backlog)

    def add_backlog(self, backlog: Backlog, *, was_empty: bool) -> None:
        """Tasks have joined this backlog, perhaps ahead of those in it."""
        self._order.add(backlog)
        if was_empty:
            backlog.overtaken_after = None
        if was_empty or self._holders:
            self._new.add(backlog)

    def take(self, batch: int, placement: Placement) -> None:
        self._last_batch = batch
        for view, lease in placement:
            view.slot.take(lease)
            view.leases[batch] = lease
            self._open.discard(view)
            if view.slot.is_open:
                self._open.add(view)  # At the back, which spreads tasks over pilots.
            if view in self._gained:
                self._gained.discard(view)
                self._gain(view)

    def release(self, batch: int, placement: Placement) -> None:
        for view, lease in placement:
            view.slot.release(lease)
            del view.leases[batch]
            self._gain(view)

    def round(self, now: float) -> Iterator[tuple[Backlog, Placement]]:
        """Backlogs in turn, each with room for its first task. ``take`` it before asking again."""
        for backlog in [backlog for backlog in self._holders if not backlog.size]:
            self._drop_hold(backlog)
        passed: list[Backlog] = []
        while self._open and (self._gained or self._new):
            first = self._order.pop()
            if first is None:
                self._new.clear()
                break
            if placement := self._place(first, passed, now):
                first.overtaken_after = None
                self._drop_hold(first)
                yield first, placement
                self._order.add(first)
            else:
                if first.overtaken_after is None:
                    first.overtaken_after = self._last_batch
                passed.append(first)
            if not (placement and first.size):
                self._new.discard(first)
        for backlog in passed:
            self._order.add(backlog)
        self._gained.by_shape.clear()

    def has_room_elsewhere(self, backlog: Backlog, node: Node, now: float) -> bool:
        placement = self._find(backlog, self._open, node.views, now)
        return bool(placement) and not placement[0][0].node.crowded

    def _gain(self, view: SlotView) -> None:
        if view.shape is not None and view.slot.is_open:
            self._open.add(view)
            self._gained.add(view)

    def _place(self, backlog: Backlog, passed: list[Backlog], now: float) -> Placement:
        pool = self._open if backlog in self._new else self._gained
        withheld: set[SlotView] = set()
        while (placement := self._find(backlog, pool, withheld, now)) and passed:
            tags = demand_of(backlog.need, backlog.need.ranks).tags
            claimed = {
                view
                for view, _ in placement
                if any(tags & self._claim(earlier, view, now) for earlier in passed)
            }
            if not claimed:
                break
            withheld |= claimed
        return placement

    def _find(
        self, backlog: Backlog, pool: _Pool, skipped: Collection[SlotView], now: float
    ) -> Placement:
        need = backlog.need
        groups: Iterable[Iterable[SlotView]] = pool.by_shape.values()
        if backlog.pilots is not None:
            pilots = (self._pilots[id] for id in sorted(backlog.pilots) if id in self._pilots)
            groups = [[view] for pilot in pilots for view in pilot.views if view in pool]
        best: Placement = []
        best_score = None
        spanning: dict[PilotRecord, None] = {}
        for views in groups:
            for view in views:
                matched = self._match(backlog, view)
                if not matched.ranks:
                    break
                if view in skipped or not self._may_use(backlog, view.pilot, now):
                    continue
                lease = view.slot.find(need, need.ranks) if matched.ranks == need.ranks else None
                if lease is None:
                    if need.ranks > 1 and len(view.pilot.views) > 1:
                        spanning[view.pilot] = None
                    continue
                score = matched.preference, not view.node.crowded, -view.slot.leases
                if best_score is None or score > best_score:
                    best, best_score = [(view, lease)], score
                if not view.node.crowded:
                    break
        for pilot in () if best else spanning:
            usable = {v.slot: v for v in self._suitable(backlog, pilot.views) if v not in skipped}
            if shares := spread_ranks(need, usable):
                return [(usable[s], lease) for s, ranks in shares if (lease := s.find(need, ranks))]
        return best

    def _match(self, backlog: Backlog, view: SlotView) -> Match:
        matched = backlog.matches.get(view.shape)
        if matched is None:
            matched = backlog.matches[view.shape] = match(backlog.need, view.slot)
        return matched

    def _suitable(self, backlog: Backlog, views: Iterable[SlotView]) -> list[SlotView]:
        return [view for view in views if self._match(backlog, view).ranks]

    def _may_use(self, backlog: Backlog, pilot: PilotRecord, now: float) -> bool:
        allowed = backlog.pilots is None or pilot.id in backlog.pilots
        return allowed and now + (backlog.need.duration or 0) <= pilot.deadline

    def _claim(self, backlog: Backlog, view: SlotView, now: float) -> set[str]:
        """What a backlog that could not start keeps later ones from taking in this slot.

        It claims nothing until the tasks that overtook it are all that stands in its way. Before
        that they do it no harm, and holding cores back would only leave them idle.
        """
        need = backlog.need
        if not self._may_use(backlog, view.pilot, now):
            return set()
        if not backlog.held and (ranks := self._match(backlog, view).ranks):
            views = [view] if ranks == need.ranks else self._suitable(backlog, view.pilot.views)
            if spread_ranks(need, [_without_overtakers(backlog, view) for view in views]):
                backlog.held = views
                self._holders.add(backlog)
        if view not in backlog.held:
            return set()
        return view.slot.lacking(need, need.ranks) if len(backlog.held) == 1 else {CORES}

    def _drop_hold(self, backlog: Backlog) -> None:
        self._holders.discard(backlog)
        for view in backlog.held:
            self._gain(view)
        backlog.held = []


def _without_overtakers(backlog: Backlog, view: SlotView) -> Slot:
    slot = view.slot.emptied()
    for batch, lease in view.leases.items():
        if batch <= (backlog.overtaken_after or 0):
            slot.take(lease)
    return slot
