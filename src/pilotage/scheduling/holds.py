"""Holding room back for a task that later ones would otherwise starve.

A task that cannot start claims nothing until the tasks that overtook it are all that stands in its
way. Before that they do it no harm, and holding cores back would only leave them idle.
"""

import itertools
from collections.abc import Callable

from pilotage.matching.demands import CORES
from pilotage.matching.match import spread_ranks
from pilotage.matching.slots import Lease, Slot
from pilotage.scheduling.line import Line
from pilotage.scheduling.pilots import SlotView
from pilotage.scheduling.search import Search
from pilotage.scheduling.tasks import Turn

#: Only so many of the backlogs ahead of a task are asked. The others' time will come.
_MAX_ASKED = 64


class Holds:
    def __init__(self, line: Line, on_freed: Callable[[SlotView], None]) -> None:
        self._line = line
        self._on_freed = on_freed
        #: The slots in which a backlog has first claim, and the same by slot.
        self.of_search: dict[Search, list[SlotView]] = {}
        self.of_view: dict[SlotView, list[Search]] = {}
        #: The last batch sent before a backlog first had to wait.
        self.waiting_since: dict[Search, int] = {}
        #: The turn of each batch that is out.
        self.turns: dict[int, Turn] = {}
        self._respite: dict[Search, int] = {}

    def claimed(self, view: SlotView, turn: Turn, now: float) -> set[str]:
        """What backlogs that are ahead of this turn keep it from taking in the slot."""
        tags: set[str] = set()
        for holder in self.of_view.get(view, ()):
            ahead = holder.backlog.turn()
            if ahead is not None and ahead < turn and holder.liking(view, now) is not None:
                need, spans = holder.need, len(self.of_search[holder]) > 1
                tags |= {CORES} if spans else view.slot.lacking(need, need.ranks)
        return tags

    def withholds(self, search: Search, turn: Turn, now: float, view: SlotView) -> bool:
        """Whether a task must leave the slot to an earlier one, which may stake its claim now."""
        if not self._line.places:
            return False
        if search.tags & self.claimed(view, turn, now):
            return True
        ahead = self._line.fitting(view, view.slot.room_when_empty(), now, before=turn)
        for earlier in itertools.islice(ahead, _MAX_ASKED):
            if earlier not in self.of_search and (views := self._stake(earlier, view, now)):
                self.of_search[earlier] = views
                for each in views:
                    self.of_view.setdefault(each, []).append(earlier)
                if search.tags & self.claimed(view, turn, now):
                    return True
        return False

    def review(self, view: SlotView) -> None:
        """Drop the holds on a slot that an earlier task has now made pointless."""
        for holder in list(self.of_view.get(view, ())):
            if not self._unblocked(holder, self.of_search[holder]):
                self.drop(holder)

    def drop(self, search: Search) -> None:
        for view in self.of_search.pop(search, ()):
            self.of_view[view].remove(search)
            if not self.of_view[view]:
                del self.of_view[view]
            self._on_freed(view)

    def forget(self, search: Search) -> None:
        """Its tasks have all gone."""
        self.drop(search)
        self.waiting_since.pop(search, None)
        self._respite.pop(search, None)

    def _stake(self, search: Search, view: SlotView, now: float) -> list[SlotView]:
        """The slots that it should hold, if any: this one, or several of this pilot's."""
        need = search.need
        if search.is_whole_in_one_slot():
            rightful = self._rightful(search, view)
            cores = view.slot.cores.bit_count() - sum(each.cores.bit_count() for each in rightful)
            is_worth_a_look = cores >= need.cores_per_rank * need.ranks
            if (
                is_worth_a_look
                and len(rightful) < len(view.leases)
                and self._unblocked(search, [view])
            ):
                return [view]
        if not search.can_span(view):
            return []
        # Looking at a whole pilot is slow, so a large one is not looked at for every task.
        self._respite[search] = respite = self._respite.get(search, 0) - 1
        if respite > 0:
            return []
        views = view.pilot.views
        self._respite[search] = len(views) // 4
        return self._unblocked(search, [v for v in views if search.liking(v, now) is not None])

    def _unblocked(self, search: Search, views: list[SlotView]) -> list[SlotView]:
        """Those of the slots that its task would take, had nothing overtaken it."""
        slots: dict[Slot, SlotView] = {}
        for view in views:
            slots[slot := view.slot.emptied()] = view
            for lease in self._rightful(search, view):
                slot.take(lease)
        return [slots[slot] for slot, _ in spread_ranks(search.need, slots)]

    def _rightful(self, search: Search, view: SlotView) -> list[Lease]:
        """The leases of tasks that were there before it had to wait, or are ahead of it."""
        since, turn = self.waiting_since[search], search.backlog.turn()
        return [
            lease
            for batch, lease in view.leases.items()
            if batch <= since or turn is None or self.turns[batch] < turn
        ]
