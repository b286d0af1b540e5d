"""The GPU that is a pilot's ``cuda`` device serves groups or ``gpus``, never both at once."""

import pytest

from pilotage.config.requests import Need
from pilotage.matching.inventory import Inventory
from pilotage.matching.slots import slots_of

GROUP = Need(core_group=4, accelerator="cuda")


def slots(*gpus, **more):
    node = Inventory("p", "n", 8, units={"GPUs": gpus}, accelerators={"cuda": 16}, **more)
    return slots_of(node)


def take(slot, need):
    lease = slot.find(need, 1)
    slot.take(lease)
    return lease


@pytest.mark.parametrize("gpus", [1, 0.25])
@pytest.mark.parametrize("group_first", [True, False])
def test_each_kind_of_use_waits_for_the_other(gpus, group_first):
    [slot] = slots("CUDA0")
    first, second = (GROUP, Need(gpus=gpus))[:: 1 if group_first else -1]
    offered = slot.find(second, 1)
    held = take(slot, first)
    assert slot.find(second, 1) is None
    assert slot.lacking(second, 1) == {"gpus" if group_first else "cuda"}
    slot.release(held)
    assert slot.find(second, 1) == offered


def test_groups_share_the_gpu_and_leave_the_others_on_offer():
    [slot] = slots("CUDA0", "CUDA1")
    assert [take(slot, GROUP).group for _ in range(2)] == [("cuda", 0, 4), ("cuda", 4, 4)]
    assert take(slot, Need(gpus=1)).units == (("gpus", "CUDA1", 1000),)
    assert take(slot, GROUP).group == ("cuda", 8, 4)


def test_an_offline_gpu_takes_no_groups():
    [slot] = slots("CUDA0")
    slot.set_offline("GPUs", ["CUDA0"])
    assert slot.find(GROUP, 1) is None


def test_the_device_goes_to_the_static_slot_that_has_its_gpu():
    assert [s.room()["cuda"] for s in slots("CUDA0", "CUDA1", static_slots=2)] == [16_000, 0]
