import os
import pickle
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
from mpi_work import call, from_each, on_rank, program, world, world_sum

import pilotage
from helpers import PATIENCE, Gate, gather, is_gone, run_script, until

GPU_PILOT = {"pilots": [{"cores": 4, "resources": {"GPUs": [f"CUDA{n}" for n in range(4)]}}]}


def test_worlds_of_several_sizes_share_a_pilot_with_plain_tasks(ex):
    sizes = [2, None, 4, 1, None, 3, 2]
    futures = [
        ex.options(mpi_ranks=n).submit(world_sum, 10) if n else ex.submit(abs, -1) for n in sizes
    ]
    assert gather(futures) == [10 * n if n else 1 for n in sizes]


def test_two_worlds_run_at_once_and_apart(ex, gate):
    def meet(gate, x):
        gate()
        return world_sum(x)

    futures = [ex.options(mpi_ranks=2).submit(meet, gate, x) for x in (1, 100)]
    assert len({pid for _, pid in gate.wait_for(4)}) == 4
    beside = ex.submit(abs, -1)
    assert str(beside.explain()) and beside.state == "waiting"
    gate.open()
    assert gather([*futures, beside]) == [2, 200, 1]


def test_each_rank_has_its_context_and_variables(ex):
    def look():
        context = pilotage.context()
        names = "OMP_NUM_THREADS", "PILOTAGE_TASK_ID", "COLOUR"
        return context.rank, context.size, context.cores, *map(os.getenv, names)

    future = ex.options(mpi_ranks=2, cores=2, env={"COLOUR": "a: 'b'"}).submit(from_each, look)
    assert future.result(PATIENCE) == [(r, 2, 2, "2", future.task_id, "a: 'b'") for r in (0, 1)]


def test_only_the_first_ranks_result_is_pickled(ex):
    assert call(ex.options(mpi_ranks=2), lambda: threading.Lock() if world().rank else 7) == 7


def test_large_arrays_reach_every_rank_writable_and_come_back(ex):
    def add_up(array):
        array += world().rank
        return world().allreduce(array)

    array = np.arange(500_000.0)
    assert np.array_equal(call(ex.options(mpi_ranks=2), add_up, array), 2 * array + 1)


def test_a_world_stays_warm_for_many_short_tasks(ex):
    pair = ex.options(mpi_ranks=2)
    answers = gather([pair.submit(lambda x: (world_sum(x), os.getpid()), x) for x in range(500)])
    assert [total for total, _ in answers] == list(range(0, 1000, 2))
    assert len({pid for _, pid in answers}) <= 2


def test_an_idle_world_sleeps(ex):
    ranks = [psutil.Process(pid) for pid in call(ex.options(mpi_ranks=3), from_each, os.getpid)]

    def wake_ups():
        return [rank.num_ctx_switches() for rank in ranks]

    def asleep():
        before = wake_ups()
        time.sleep(0.2)
        return before == wake_ups() and {rank.status() for rank in ranks} == {"sleeping"}

    assert until(asleep)


def test_a_stray_message_does_not_reach_the_next_task(ex):
    def exchange(x):
        if world().rank:
            world().send(x, 0)
        elif x != 20:
            return world().recv()
        return None

    futures = [ex.options(mpi_ranks=2).submit(exchange, x) for x in range(60)]
    assert gather(futures) == [None if x == 20 else x for x in range(60)]


def test_a_receive_left_posted_does_not_take_the_next_tasks_message(ex):
    def exchange(leave_one):
        other, comm = 1 - world().rank, pickle.loads(pickle.dumps(world()))
        for n in range(100):
            request = comm.irecv(source=other)
            comm.send(n, other)
            assert request.wait() == n
        if leave_one:
            comm.irecv(source=other)
        return os.getpid(), comm.Split().allreduce(1)

    pair = ex.options(mpi_ranks=2, cores=2)
    first, second, third = (call(pair, exchange, leave) for leave in (False, True, False))
    assert first == second != third


def test_communicators_that_tasks_never_free_do_not_run_out(ex):
    def split():
        from mpi4py import MPI

        return world_sum(sum(MPI.COMM_SELF.Split().size for _ in range(25)))

    four = ex.options(mpi_ranks=2, cores=2)
    assert gather([four.submit(split) for _ in range(90)]) == [50] * 90


def test_a_task_may_finalize_mpi(ex):
    def as_a_script_would():
        from mpi4py import MPI

        total = world_sum()
        if world().rank == 0:
            MPI.Finalize()
        return total

    def as_a_library_would():
        import ctypes

        from mpi4py import MPI

        total = world_sum(), bytes(100_000)
        ctypes.CDLL(MPI.__file__).MPI_Finalize()
        assert MPI.Is_finalized()
        return total

    pair = ex.options(mpi_ranks=2)
    assert call(pair, as_a_script_would) == 2
    assert call(pair, as_a_library_would) == (2, bytes(100_000))
    assert call(pair, world_sum) == 2


def test_each_rank_has_its_own_gpus_and_an_idle_world_gives_way():
    def look():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], pilotage.context().assigned["GPUs"]

    with pilotage.Executor(config=GPU_PILOT) as ex:
        pair = ex.options(mpi_ranks=2, gpus=2)
        pids, visible, assigned = zip(*call(pair, from_each, look), strict=True)
        assert visible == ("0,1", "2,3")
        assert assigned == (("CUDA0", "CUDA1"), ("CUDA2", "CUDA3"))
        assert call(ex.options(gpus=1), os.getenv, "CUDA_VISIBLE_DEVICES") == "0"
        until(lambda: all(map(is_gone, pids)))
        done = pair.run(["echo", "$CUDA_VISIBLE_DEVICES"], expand=True).result(PATIENCE)
        assert sorted(done.stdout.split()) == ["0,1", "2,3"]


def test_ranks_are_pinned_to_the_cores_of_each_task(tmp_path):
    cpus, gate = sorted(os.sched_getaffinity(0)), Gate(tmp_path)
    with pilotage.Executor() as ex:
        one = ex.options(mpi_ranks=1)
        first = call(one, lambda: (os.getpid(), os.sched_getaffinity(0)))
        assert first[1] == {cpus[0]}
        if len(cpus) > 1:
            ex.submit(gate)
            gate.wait_for(1)
            moved = call(one, lambda: (os.getpid(), os.sched_getaffinity(0)))
            gate.open()
            assert moved == (first[0], {cpus[1]})
            assert call(ex.options(mpi_ranks=2), from_each, os.sched_getaffinity, 0) == [
                {cpu} for cpu in cpus[:2]
            ]


def test_the_initializer_runs_on_every_rank_and_worlds_can_be_single_use():
    with pilotage.Executor(2, None, os.umask, [0o27], max_tasks_per_child=1) as ex:
        pair = ex.options(mpi_ranks=2)
        first, second = (call(pair, from_each, lambda: (os.umask(0), os.getpid())) for _ in "12")
    assert [mask for mask, _ in first + second] == [0o27] * 4
    assert len({pid for _, pid in first + second}) == 4
    assert all(is_gone(pid) for _, pid in first + second)


def test_a_task_spans_static_slots():
    with pilotage.Executor(config={"pilots": [{"cores": 3, "static_slots": 3}]}) as ex:
        assert call(ex.options(mpi_ranks=3), world_sum) == 3


def test_a_script_in_an_environment_that_is_not_activated(tmp_path):
    (tmp_path / "beside.py").write_text("FACTOR = 5\n")
    source = """
        import sys
        import pilotage

        def speak():
            import beside
            from mpi4py import MPI

            print("rank", MPI.COMM_WORLD.rank)
            sys.stderr.write("aside\\n")
            return MPI.COMM_WORLD.allreduce(beside.FACTOR)

        with pilotage.Executor(2) as ex:
            print(ex.options(mpi_ranks=2).submit(speak).result())
        assert "mpi4py" not in sys.modules
    """
    out, err = run_script(tmp_path, source, env=os.environ | {"PATH": "/usr/bin:/bin"})
    *ranks, result = out.splitlines()
    assert (sorted(ranks), result, err) == (["rank 0", "rank 1"], "10", "aside\naside\n")


def test_a_function_launches_one_program_for_all_its_ranks(ex):
    argv = program("total = world.allreduce(1); world.rank or print(total)")
    pair = ex.options(mpi_ranks=2)
    assert call(pair, from_each, lambda: pilotage.run(argv).stdout) == ["2\n", "2\n"]
    assert call(pair, lambda: world().rank or pilotage.run(["seq", "99999"]).returncode) == 0
    assert call(pair, from_each, lambda: pilotage.run(["echo", "x"]).stdout) == ["x\nx\n"] * 2


def test_a_ranks_child_is_not_a_rank(ex):
    def serial():
        return world().rank or subprocess.check_output(program("print(world.size)"), text=True)

    assert call(ex.options(mpi_ranks=2), serial) == "1\n"


def test_ranks_that_disagree_on_the_program_are_told(ex):
    pair = ex.options(mpi_ranks=2)
    with pytest.raises(pilotage.PilotageError, match="Rank 0 ran `echo 0`, and rank 1 asked"):
        call(pair, lambda: pilotage.run(["echo", str(world().rank)]))
    with pytest.raises(pilotage.PilotageError, match="rank 0 returned without"):
        call(pair, lambda: world().rank and pilotage.run(["true"]))
    assert call(pair, on_rank, 0, pilotage.run, ["true"]) is None


def test_ranks_and_plain_tasks_never_hold_more_cores_than_there_are(ex):
    def hold():
        start = time.monotonic()
        time.sleep(0.02)
        context = pilotage.context()
        assert os.environ["OMP_NUM_THREADS"] == str(context.cores)
        return start, time.monotonic(), context.cores * context.size

    requests = [{"mpi_ranks": 2, "cores": 2}, {}, {"mpi_ranks": 2}, {"cores": 4}, {}, {}] * 4
    spans = gather([ex.options(**request).submit(hold) for request in requests])
    in_use = [sum(n for start, end, n in spans if start <= at < end) for at, _, _ in spans]
    assert max(in_use) == 4
