import pytest
from matching_helpers import need_of, slots_with

from pilotage import ConfigError
from pilotage.classad import parse_ad
from pilotage.config.expressions import freeze
from pilotage.matching.ads import ad_of_slot
from pilotage.matching.match import match

TWO = {"GPUs": ["CUDA0", "CUDA1"]}
FLAT = """
CUDADriverVersion = 12.4
CUDA1Capability = 7.0
CUDA10Capability = 9.0
"""
NESTED = """
Common = [ DriverVersion = 12.4; Capability = 7.0; ]
GPU_a0 = [ id = "GPU-a0"; DevicePciBusId = "0000:40:00.0"; ]
GPU_b1 = [ id = "GPU-b1"; Capability = 9.0; ]
"""


def values(ad, names):
    return [ad.get(name) for name in names.split()]


def test_static_slots_share_amounts_and_run_out_of_units():
    slots = slots_with(cores=4, memory="8GB", static_slots=4, resources={"Bandwidth": 1000, **TWO})
    ads = [ad_of_slot(slot) for slot in slots]
    bandwidth = "Bandwidth DetectedBandwidth TotalBandwidth TotalSlotBandwidth"
    assert values(ads[3], bandwidth) == [250, 1000, 1000, 250]
    assert values(ads[1], "GPUs DetectedGPUs TotalGPUs TotalSlotGPUs") == [1, 2, 2, 1]
    assert values(ads[1], "Name SlotID Cpus Memory TotalMemory") == ["slot2@node", 2, 1, 2048, 8192]
    assert [ad.get("assignedgpus") for ad in ads] == ["CUDA0", "CUDA1", None, None]
    assert [ad["GPUs"] for ad in ads] == [1, 1, 0, 0]
    assert ads[0]["MachineResources"] == "Cpus Memory Disk Bandwidth GPUs"


def test_a_partitionable_slot_shows_what_is_free_but_is_matched_as_if_empty():
    [slot] = slots_with(cores=4, resources=TWO)
    slot.take(slot.find(need_of(cores=3, gpus=1), 1))
    assert values(ad_of_slot(slot), "Cpus TotalSlotCpus GPUs TotalSlotGPUs") == [1, 4, 1, 2]
    assert match(need_of(requirements="Cpus == 4 && GPUs == 2"), slot).ranks == 1


def test_offline_units_are_detected_but_not_counted():
    [slot] = slots_with(resources=TWO)
    assert match(need_of(gpus=2), slot).ranks == 1
    slot.set_offline("gpus", ["CUDA0"])
    names = "GPUs TotalGPUs DetectedGPUs AssignedGPUs OfflineGPUs"
    assert values(ad_of_slot(slot), names) == [1, 1, 2, "CUDA1", "CUDA0"]
    assert match(need_of(gpus=2), slot).ranks == 0


@pytest.mark.parametrize(
    ("text", "ids"), [(FLAT, ["CUDA1", "CUDA10"]), (NESTED, ["GPU-a0", "GPU-b1"])]
)
def test_require_gpus_picks_the_device_in_either_form(text, ids):
    [slot] = slots_with(dict(freeze(parse_ad(text))), resources={"GPUs": ids})

    def picked(condition, **more):
        lease = slot.find(need_of(**{"gpus": 1, "require_gpus": condition} | more), 1)
        return lease and [unit for _, unit, _ in lease.units]

    assert (
        picked("Capability >= 8 && DriverVersion > 12") == picked("CUDACapability > 8") == ids[1:]
    )
    assert picked("Capability < Most", attributes={"Most": 8}) == ids[:1]
    assert picked(f'Id == "{ids[1]}" && TotalCpus == 4') == ids[1:]
    assert picked("Capability >= 8", gpus=2) is picked("Missing > 1") is None
    counting = "countMatches(Capability >= 7, AvailableGPUs) == 2 && GPUs_DriverVersion > 12"
    assert match(need_of(requirements=counting), slot).ranks == 1


def test_require_gpus_holds_for_a_plain_count_too():
    [slot] = slots_with({"CUDACapability": "7.0"}, resources={"GPUs": 2})
    assert slot.find(need_of(gpus=1, require_gpus="Capability >= 7"), 1)
    assert not slot.find(need_of(gpus=1, require_gpus="Capability >= 8"), 1)


def test_each_side_sees_the_other():
    start = 'TARGET.Team == "a" && RequestCpus <= 2 && RequestMemory <= MY.Memory / 2'
    [slot] = slots_with(
        memory="8GB", start=start, attributes={"Tags": ["ssd"], "Room": {"Floor": 2}}
    )
    mine = {"attributes": {"team": "A", "Floor": 2}}
    wish = 'member("SSD", Tags) && Room.Floor == MY.Floor'
    assert match(need_of(**mine, memory="4GB", requirements=wish), slot).ranks == 1
    for refused in need_of(), need_of(**mine, cores=3), need_of(**mine, memory="5GB"):
        assert match(refused, slot).ranks == 0


@pytest.mark.parametrize(
    ("prefer", "value"),
    [("Mips * 2", 6), ("Mips > 1", 1), ("Missing", 0), ('"a"', 0), ("0.0/0", 0)],
)
def test_prefer_is_a_number_or_counts_as_zero(prefer, value):
    [slot] = slots_with(attributes={"Mips": 3})
    assert match(need_of(prefer=prefer), slot).preference == value


@pytest.mark.parametrize("wish", ["Second", "SlotID == 2", 'TARGET[strcat("Slot", "ID")] == 2'])
def test_slots_are_told_apart_by_all_that_an_expression_reaches(wish):
    slots = slots_with({"Second": "Number == 2", "Number": "SlotID"}, static_slots=3)
    assert [match(need_of(requirements=wish), slot).ranks for slot in slots] == [0, 1, 0]


def test_slots_that_differ_only_in_what_is_not_read_have_one_shape():
    small, large = (slots_with(memory=size, attributes={"A": 1})[0] for size in ("8000M", "8001M"))
    assert small.ad.shape(frozenset({"a"})) == large.ad.shape(frozenset({"a"}))
    assert small.ad.shape(frozenset({"memory"})) != large.ad.shape(frozenset({"memory"}))


def test_needs_keep_types_apart():
    assert len({need_of(attributes={"A": value}) for value in (1, 1.0, True, "1")}) == 4


@pytest.mark.parametrize("keyword", ["requirements", "prefer", "require_gpus"])
def test_a_wrong_expression_is_refused_at_once(keyword):
    with pytest.raises(ConfigError, match=f"{keyword}: line 1, column 4"):
        need_of(**{keyword: "a >"})


def test_even_shares_fit():
    static = slots_with(cores=3, static_slots=3, resources={"Bandwidth": 1000})
    assert all(slot.find(need_of(resources={"Bandwidth": 1000 / 3}), 1) for slot in static)
    [slot] = slots_with(resources={"Link": 1, "FPGAs": ["f0"]})
    third = need_of(resources={"Link": 1 / 3, "FPGAs": 1 / 3})
    for _ in range(3):
        slot.take(slot.find(third, 1))
    assert slot.lacking(third, 1) == {"link", "fpgas"}
