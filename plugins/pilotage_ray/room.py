"""Which nodes of a running cluster a pilot takes, and how much of each. No I/O."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import msgspec

from pilotage.config.pilots import PilotSpec
from pilotage.errors import SubmitError


class Room(NamedTuple):
    cores: int = 0
    gpus: int = 0
    memory: int = 0

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> Self:
        return cls(*(int(resources.get(name, 0)) for name in ("CPU", "GPU", "memory")))

    def holds(self, other: "Room") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def __str__(self) -> str:
        return f"{self.cores} CPUs, {self.gpus} GPUs and {self.memory / 1e9:.3g} GB"


class ClusterNode(NamedTuple):
    id: str
    name: str
    total: Room
    free: Room

    def less(self, claims: Sequence[Room]) -> Self:
        """The node once these claims are met."""
        free = (max(0, have - sum(parts)) for have, *parts in zip(self.free, *claims, strict=True))
        return self._replace(free=Room(*free))


def expand(spec: PilotSpec, nodes: Sequence[ClusterNode]) -> list[PilotSpec]:
    """Without ``nodes``, a spec stands for a pilot on each node that has room for one."""
    if not spec.every_node:
        return [spec]
    least = _least(spec)
    able = [node for node in nodes if node.total.holds(least)]
    chosen = [node for node in able if node.free.holds(least)] or able
    # The largest first, which is the order in which ``choose`` finds each its own node again.
    rooms = sorted((_reservation(spec, node) for node in chosen), reverse=True)
    single = msgspec.structs.replace(spec, every_node=False)
    return [sized(single, room) for room in rooms] or [single]


def sized(spec: PilotSpec, room: Room) -> PilotSpec:
    return msgspec.structs.replace(spec, cores=room.cores, gpus=room.gpus)


def choose(spec: PilotSpec, nodes: Sequence[ClusterNode]) -> list[tuple[ClusterNode, Room]]:
    """A pilot's nodes, and what it reserves on each. If there is no room now, it will wait."""
    least = _least(spec)
    able = [node for node in nodes if node.total.holds(least)]
    if len(able) < spec.nodes:
        offers = "; ".join(sorted({str(node.total) for node in nodes}))
        raise SubmitError(
            f"The pilot needs {spec.nodes} node(s) with {least}, and the Ray cluster has "
            f"{len(able)}. Its nodes have {offers}. Ask for less, or add nodes."
        )

    def preference(node: ClusterNode) -> tuple[bool, int, int]:
        # The emptiest node spreads pilots out. GPUs stay free for the pilots that want them.
        spare_gpus = node.free.gpus - _reservation(spec, node).gpus
        return not node.free.holds(least), spare_gpus, -node.free.cores

    chosen = sorted(able, key=preference)[: spec.nodes]
    return [(node, _reservation(spec, node)) for node in chosen]


def _least(spec: PilotSpec) -> Room:
    return Room(spec.cores or 1, spec.gpus or 0, spec.memory or 0)


def _reservation(spec: PilotSpec, node: ClusterNode) -> Room:
    """What the spec leaves open is all that is free, but GPUs come only with a whole node."""
    least = _least(spec)
    if spec.cores:
        return least
    whole = node.free if node.free.holds(least) else node.total
    return Room(whole.cores, whole.gpus if spec.gpus is None else spec.gpus, least.memory)
