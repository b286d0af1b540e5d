"""No core, amount or unit is ever handed out twice, or lost."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from matching_helpers import need_of, slots_with

from pilotage.matching.demands import WHOLE
from pilotage.matching.match import match

GPUS = ["CUDA0", "CUDA1", "CUDA2"]
RESOURCES = {"GPUs": GPUS, "FPGAs": ["f0", "f1"], "Bandwidth": 10}
NEEDS = st.fixed_dictionaries(
    {},
    optional={
        "cores": st.integers(1, 3),
        "memory": st.sampled_from(["1GB", "3GB"]),
        "gpus": st.sampled_from([0.1, 1 / 3, 0.5, 1, 2]),
        "require_gpus": st.just("Capability > 7"),
        "resources": st.sampled_from([{"bandwidth": 3.3}, {"FPGAS": 1}, {"FPGAs": 0.5}]),
    },
).flatmap(
    lambda base: st.sampled_from([{}, {}, {"mpi_ranks": 2}, {"core_group": 2}]).map(
        lambda more: need_of(**base, **more)
    )
)


class Node(RuleBasedStateMachine):
    @initialize(static_slots=st.sampled_from([None, None, 2, 3]))
    def start(self, static_slots):
        reported = {"CUDACapability": "7.0", "CUDA2Capability": "8.0"}
        self.slots = slots_with(reported, cores=8, static_slots=static_slots, resources=RESOURCES)
        self.held, self.offline = [], set()

    @rule(need=NEEDS, index=st.integers(0, 2))
    def take(self, need, index):
        slot = self.slots[index % len(self.slots)]
        lease = slot.find(need, need.ranks)
        assert (lease is None) == bool(slot.lacking(need, need.ranks))
        if lease is None:
            assert slot.leases or match(need, slot).ranks < need.ranks
            return
        assert slot.has_room_for(lease)
        assert lease.cores.bit_count() == need.cores_per_rank * need.ranks
        gpus = [(unit, share) for tag, unit, share in lease.units if tag == "gpus"]
        assert sum(share for _, share in gpus) == int(need.gpus * WHOLE) * need.ranks
        for unit, _ in gpus:
            assert unit not in self.offline and (unit == "CUDA2" or not need.require_gpus)
        slot.take(lease)
        self.held.append(lease)

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 7))
    def release(self, index):
        lease = self.held.pop(index % len(self.held))
        self.slots[lease.slot].release(lease)

    @rule(ids=st.sets(st.sampled_from(GPUS)))
    def set_offline(self, ids):
        self.offline = ids
        for slot in self.slots:
            slot.set_offline("GPUs", ids)

    @invariant()
    def everything_is_either_free_or_held_once(self):
        count = Counter()
        for lease in self.held:
            count.update(lease.core_numbers())
            count.update(dict(lease.amounts))
            for _, unit, share in lease.units:
                count[unit] += share
        for slot in self.slots:
            count.update(core for core in range(8) if slot.free_cores >> core & 1)
            for free in slot.free_amounts, *slot.free_units.values():
                assert min(free.values(), default=0) >= 0
                count.update(free)
        parts = len(self.slots)
        amounts = {"memory": 8 * 2**30, "disk": 100 * 2**30, "bandwidth": 10}
        assert count == {
            **dict.fromkeys(range(8), 1),
            **dict.fromkeys([*GPUS, "f0", "f1"], WHOLE),
            **{tag: total * WHOLE // parts * parts for tag, total in amounts.items()},
        }


TestNode = Node.TestCase
TestNode.settings = settings(max_examples=60, stateful_step_count=40)
