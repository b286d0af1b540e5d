import codecs

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilotage import ConfigError
from pilotage.config.pilots import PilotSpec, parse_pilot
from pilotage.config.resource_config import Resource, Variable, read_resource_config

SITE = r"""# Résumé of this machine
CONDOR_HOST = $(FULL_HOSTNAME)
use ROLE : Execute
START = (Owner == "ann") && \
        $$(Busy) =!= True
LOOP = $(LOOP2)
LOOP2 = $(LOOP)
CARDS = CUDA0, \
# CUDA7, \
        CUDA1
Cards = $(CARDS) CUDA2
MACHINE_RESOURCE_GPUs = $(cards)   # three of them
machine_resource_Bandwidth=$(LINKS:2) * 500
STARTD.MACHINE_RESOURCE_Licences = 0
MACHINE_RESOURCE_Dropped = 4
MACHINE_RESOURCE_Dropped =
Offline_Machine_Resource_gpus = CUDA1
ENVIRONMENT_FOR_AssignedGPUs = GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
if $(DETECTED_MEMORY) > 1000
  UNRELATED = 1
endif
POLICY @=end
  anything at all
@end
"""
VARIABLES = Variable("GPU_DEVICE_ORDINAL", "(CUDA|OCL)"), Variable("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "condor_config"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {each.tag: each for each in read_resource_config(path).resources}

    return read


@pytest.mark.parametrize(
    "content",
    [
        SITE,
        SITE.replace("\n", "\r\n"),
        SITE.replace("\n", " \t\n").rstrip(),
        codecs.BOM_UTF8 + SITE.encode(),
        SITE.encode("utf-16"),
        SITE.encode("latin-1"),
    ],
    ids=["plain", "crlf", "trailing-space", "bom", "utf-16", "latin-1"],
)
def test_a_file_as_people_save_it(read, content):
    assert read(content) == {
        "GPUs": Resource("GPUs", ("CUDA0", "CUDA1", "CUDA2"), None, ("CUDA1",), VARIABLES, "10000"),
        "Bandwidth": Resource("Bandwidth", 1000),
        "Licences": Resource("Licences", 0),
    }


@pytest.mark.parametrize(
    ("text", "quantity"),
    [
        ("a b,c ,  d", ("a", "b", "c", "d")),
        ('"a, b"', ("a", "b")),
        ("0, 1", ("0", "1")),
        ("0 1", ("0", "1")),
        ("GPU-1a-2b", ("GPU-1a-2b",)),
        ("/scratch/a /scratch/b", ("/scratch/a", "/scratch/b")),
        ("2.5", 2.5),
        ('"4"', 4),
        ("4,", ("4",)),
        ("$INT(N)", 6),
        ("$ENV(PILOTAGE_TEST_IDS)", ("x", "y")),
    ],
)
def test_a_number_is_an_amount_and_anything_else_is_ids(read, monkeypatch, text, quantity):
    monkeypatch.setenv("PILOTAGE_TEST_IDS", "x,y")
    assert read(f"N = 2 * 3\nMACHINE_RESOURCE_X = {text}")["X"].quantity == quantity


def test_the_gpu_feature_expands_and_can_be_amended(read):
    gpus = read(
        "USE Feature:PartitionableSlot, GPUs\nGPU_DISCOVERY_EXTRA = -extra\n"
        "ENVIRONMENT_FOR_AssignedGPUs = $(ENVIRONMENT_FOR_AssignedGPUs), MINE=|^(.)|\\1\\||"
    )["GPUs"]
    assert gpus.inventory == "/condor_gpu_discovery -properties -extra"
    assert gpus.variables == (*VARIABLES, Variable("MINE", "^(.)", r"\g<1>|"))
    assert gpus.unassigned == "10000"


def test_conditions_includes_and_the_list_of_names(read, tmp_path):
    (tmp_path / "more").write_text("MACHINE_RESOURCE_B = 2\nMACHINE_RESOURCE_Unlisted = 1")
    found = read(
        """
        BIG = yes
        if defined SMALL
            MACHINE_RESOURCE_A = 1
        elif $(BIG)
            if version < 8.1
                error : too old
            endif
            MACHINE_RESOURCE_A = 9
        else
            MACHINE_RESOURCE_A = 5
        endif
        include : more
        include ifexist : absent
        MACHINE_RESOURCE_NAMES = a, b
        """
    )
    assert {tag: each.quantity for tag, each in found.items()} == {"A": 9, "B": 2}


DOUBLING = "".join(f"M{n} = $(M{n + 1})$(M{n + 1})\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("A = 1\n  MACHINE_RESOURCE_X 4", "line 2, column 22: expected NAME = value"),
        ("\nMACHINE_RESOURCE_X = -1", "line 2, column 22: MACHINE_RESOURCE_X: .* not negative"),
        ("MACHINE_RESOURCE_X = a, a", "listed twice"),
        ("MACHINE_RESOURCE_X = 1,000", "may be an amount or ids"),
        ("MACHINE_RESOURCE_X = 1000 Mbps", "may be an amount or ids"),
        ("MACHINE_RESOURCE_X = 1 / 0", "expected a number"),
        ("MACHINE_RESOURCE_X = $(A", "not closed"),
        ("MACHINE_RESOURCE_X = $(DETECTED_CPUS)", "not known here"),
        ("MACHINE_RESOURCE_X = $RANDOM_CHOICE(1,2)", "not supported"),
        ("MACHINE_RESOURCE_Memory = 4", "built in"),
        ("MACHINE_RESOURCE_ = 4", "not a name"),
        ("MACHINE_RESOURCE_INVENTORY_X = 'open", "not a command"),
        ("ENVIRONMENT_FOR_AssignedX = V=/(//", "substitution for V is wrong"),
        ("ENVIRONMENT_FOR_AssignedX = V=/a/", "expected NAME or NAME=/regex/replacement/"),
        ("A = $(B)\nB = $(A)\nMACHINE_RESOURCE_X = $(A)", "circular: .* A -> B -> A"),
        (DOUBLING + "M40 = x\nMACHINE_RESOURCE_X = $(M0)", "100,000 characters"),
        ("A = x\n" + "A = $(A)$(A)\n" * 60, "100,000 characters"),
        ("include : condor_config", "circular"),
        ("if $(NUM_CPUS) > 1\nelse\nMACHINE_RESOURCE_X = 1\nendif", "cannot be judged"),
        ("include : absent", "cannot be read"),
        ("include command : hostname", "cannot be included"),
        ("if true\nA = 1", "no 'endif'"),
        ("A @=end\nB = 1", "no '@end'"),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
        (b"\x7fELF\0\0", "not text"),
    ],
    ids=lambda each: repr(each[:30]),
)
def test_mistakes_are_named(read, content, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        read(content)
    assert len(str(caught.value)) < 1000


def test_a_missing_file_is_refused_at_the_call(tmp_path):
    with pytest.raises(ConfigError, match=r"resource_config: .*absent cannot be read"):
        parse_pilot({"resource_config": tmp_path / "absent"})


def test_a_spec_survives_its_journey_as_json(tmp_path):
    (tmp_path / "file").write_text(SITE)
    attributes = {"Tags": ["a", 1, True, 1.0], "Room": {"Floor": -2}}
    spec = parse_pilot({"resource_config": tmp_path / "file", "attributes": attributes}).spec
    assert {msgspec.json.decode(msgspec.json.encode(spec), type=PilotSpec)} == {spec}


PIECES = ["MACHINE_RESOURCE_X", "ENVIRONMENT_FOR_AssignedX", "A", "if ", "else", "endif", "use"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, *'=:\n\\ #,/"()1-', "$(A)", "$(", " = ", "@="])))
def test_any_file_is_read_or_refused_by_name(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "generated"
    path.write_text("".join(pieces))
    try:
        assert all(each.tag.startswith("X") for each in read_resource_config(path).resources)
    except ConfigError as error:
        assert str(error).startswith(str(path))
