"""The order in which a composite tries its sites. Each call of ``order`` stands for one job."""

from collections.abc import Callable, Mapping
from typing import Protocol

from pilotage.config.sites import Site


class Chooser(Protocol):
    def order(self, queued: Mapping[str, int]) -> list[str]: ...


class First:
    def __init__(self, site: Site) -> None:
        self._members = site.sites

    def order(self, queued: Mapping[str, int]) -> list[str]:
        return list(self._members)


class Weighted:
    """Takes turns in proportion to the weights, as evenly as it can. No weights means equal."""

    def __init__(self, site: Site) -> None:
        self._weights = dict(zip(site.sites, site.weights or [1] * len(site.sites), strict=True))
        self._credit = dict.fromkeys(site.sites, 0.0)

    def order(self, queued: Mapping[str, int]) -> list[str]:
        for member, weight in self._weights.items():
            self._credit[member] += weight
        order = sorted(self._credit, key=lambda m: (not self._weights[m], -self._credit[m]))
        self._credit[order[0]] -= sum(self._weights.values())
        return order


class LeastQueued:
    def __init__(self, site: Site) -> None:
        self._members = site.sites

    def order(self, queued: Mapping[str, int]) -> list[str]:
        return sorted(self._members, key=lambda member: queued.get(member, 0))


CHOOSERS: dict[str, Callable[[Site], Chooser]] = {
    "first": First,
    "round_robin": Weighted,
    "weighted": Weighted,
    "least_queued": LeastQueued,
}
