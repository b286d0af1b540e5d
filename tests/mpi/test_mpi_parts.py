"""The parts that need no MPI."""

import itertools
import mmap
import os
import tempfile
import time

from hypothesis import given
from hypothesis import strategies as st

from pilotage.agent.mpi.launchers import Kind, launch_environment, launch_options
from pilotage.agent.mpi.plan import Plan, Seat
from pilotage.agent.mpi.reports import Raised, Reporter, Sieve
from pilotage.matching.node_names import node_order
from pilotage.processes.launched import without_launcher_variables
from pilotage.processes.segments import remove_abandoned_segments

SECRET = "0f" * 16


def plan_on(*nodes):
    return Plan(tuple(Seat(node, (), {}, ()) for node in nodes), (), crowded=False)


def lines_of(report, secret=SECRET):
    read, write = os.pipe()
    with open(read, "rb") as source:
        with open(write, "wb"):
            Reporter(secret, write).send(report)
        return source.readlines()


@given(
    st.lists(st.binary(max_size=20).map(lambda data: data * 100), max_size=3),
    st.lists(st.binary() | st.sampled_from([b"\x1e", b"\x1e0f0f", b"\n"])),
    st.randoms(),
)
def test_reports_are_parted_from_any_output_however_it_is_cut(payloads, printed, random):
    sources = [list(printed), *(lines_of(Raised(payload)) for payload in payloads)]
    stream = b""
    while sources := [source for source in sources if source]:
        stream += random.choice(sources).pop(0)
    sieve, text, reports = Sieve(SECRET), b"", []
    cuts = sorted({0, len(stream), *(random.randint(0, len(stream)) for _ in range(8))})
    for piece in [*(stream[a:b] for a, b in itertools.pairwise(cuts)), b""]:
        passed, found = sieve.feed(piece)
        text, reports = text + passed, reports + found
    assert text == b"".join(printed)
    assert sorted(reports) == sorted(map(Raised, payloads))


def test_another_launchs_report_is_only_text():
    foreign = b"".join(lines_of(Raised(b""), secret="ab" * 16))
    assert Sieve(SECRET).feed(foreign) == (foreign, [])


def test_each_launcher_is_told_the_hosts_in_its_own_words():
    plan, environment = plan_on("b", "b", "a"), {"PATH": "", "HOSTNAME": "", "f%%": ""}
    assert {kind: " ".join(launch_options(kind, plan, environment)) for kind in Kind} == {
        Kind.HYDRA: "-hosts b:2,a:1 -n 3",
        Kind.OPEN_MPI: "--host b:2,a:1 -x PATH -n 3",
        Kind.SRUN: "--overlap --kill-on-bad-exit --nodelist=b,b,a --distribution=arbitrary "
        "--cpu-bind=none -n 3",
        Kind.OTHER: "-n 3",
    }


def test_a_launch_forgets_the_outer_launch_and_keeps_the_users_settings():
    outer = ["PMI_RANK", "PMIX_NAMESPACE", "OMPI_MCA_ess", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID"]
    own = ["OMPI_MCA_btl", "HYDRA_LAUNCHER", "PMIX_MCA_gds", "SLURM_JOB_ID", "PATH"]
    environment = launch_environment(plan_on("a"), dict.fromkeys(outer + own, "7"))
    assert [name for name in outer + own if environment.get(name) == "7"] == own
    assert without_launcher_variables({"PMI_DEBUG": "1"}) == {"PMI_DEBUG": "1"}


def test_only_abandoned_segments_of_mpi_are_removed():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name in "mpich_shm_1_0", "vader_segment.2", "mpich_shm_held", "other":
            with open(os.path.join(folder, name), "wb") as file:
                file.write(b"x")
        with open(os.path.join(folder, "mpich_shm_held"), "r+b") as file:
            held = mmap.mmap(file.fileno(), 1)
        with held:
            remove_abandoned_segments(time.time() + 60, folder)
            assert len(os.listdir(folder)) == 4
            remove_abandoned_segments(0, folder)
            assert sorted(os.listdir(folder)) == ["mpich_shm_held", "other"]


def test_nodes_are_ordered_as_slurm_orders_them():
    assert sorted(["n10", "r1n20", "n2", "a9"], key=node_order) == ["a9", "n2", "n10", "r1n20"]
