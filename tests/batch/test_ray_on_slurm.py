"""Slurm pilots in a Ray session."""

import os
import subprocess

import pytest

import pilotage
from helpers import PATIENCE, Gate, gather, start_script, until

CONFIG = {"engine": "ray", "sites": {"hpc": {"dispatcher": "slurm"}}}


@pytest.fixture(autouse=True)
def modest_ray(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("ray")))
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(100 * 10**6))


def is_queued(job_id):
    queue = subprocess.run(["squeue", "-h", "-o", "%A"], capture_output=True, text=True, check=True)
    return job_id in queue.stdout.split()


def test_a_pilot_of_two_nodes_joins_and_runs_tasks_on_both(tmp_path):
    gate = Gate(tmp_path)

    def look():
        return gate() and (pilotage.context().node, os.environ["SLURM_JOB_ID"])

    def nodes_of_ranks():
        from mpi4py import MPI

        return MPI.COMM_WORLD.allgather(pilotage.context().node)

    with pilotage.Session(CONFIG) as session:
        pilot = session.submit_pilot("hpc", nodes=2, cores=1, walltime="10m")
        pilot.wait(PATIENCE)
        futures = [session.executor().submit(look) for _ in range(2)]
        gate.wait_for(2)
        gate.open()
        assert sorted(gather(futures)) == [("n1", pilot.job_id), ("n2", pilot.job_id)]
        ranks = session.executor().options(mpi_ranks=2).submit(nodes_of_ranks)
        assert sorted(ranks.result(PATIENCE)) == ["n1", "n2"]
    until(lambda: not is_queued(pilot.job_id))


def test_a_pilot_leaves_the_queue_when_its_driver_is_killed(tmp_path):
    source = f"""
        import pilotage
        session = pilotage.Session({CONFIG})
        session.submit_pilot("hpc", cores=1)
        script = "echo $SLURM_JOB_ID > new; mv new job; sleep 600"
        session.executor().run(["sh", "-c", script]).result()
    """
    with start_script(tmp_path, source) as driver:
        try:
            until((tmp_path / "job").exists)
            job_id = (tmp_path / "job").read_text().strip()
            assert is_queued(job_id)
        finally:
            driver.kill()
    until(lambda: not is_queued(job_id), 45)  # Ray alone would take a minute.
