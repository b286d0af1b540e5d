import os
import signal
import subprocess

import pytest
from mpi_work import program, world_sum

import pilotage
from helpers import PATIENCE, gather, is_gone, until


def run(ex, ranks, argv, **kw):
    return ex.options(mpi_ranks=ranks).run(argv, **kw).result(PATIENCE)


def test_a_program_is_launched_once(ex):
    argv = program("total = world.allreduce(1); world.rank or print(total)")
    done = run(ex, 3, argv)
    assert (done.args, done.returncode, done.stdout, done.stderr) == (argv, 0, "3\n", "")


def test_arguments_arrive_as_given(ex):
    words = [":", "-n", "", "a b", "$HOME", "*", "'\"", "é"]
    assert run(ex, 1, ["printf", "[%s]", *words]).stdout == "".join(f"[{w}]" for w in words)


def test_folder_input_files_and_variables(ex, tmp_path):
    script = 'echo "$(wc -c) $PILOTAGE_TASK_ID $OMP_NUM_THREADS $(pwd -P)${_PILOTAGE_MPI_PLAN-}"'
    future = ex.options(mpi_ranks=2, cores=2).run(
        ["sh", "-c", script], cwd=tmp_path, input="x" * 1_000_000, stdout="out.txt"
    )
    assert future.result(PATIENCE).stdout is None
    assert sorted((tmp_path / "out.txt").read_text().splitlines()) == [
        f"{size} {future.task_id} 2 {tmp_path}" for size in (0, 1_000_000)
    ]


@pytest.mark.parametrize(
    ("fault", "code"),
    [("os._exit(3)", 3), ("os.kill(os.getpid(), 11)", -signal.SIGSEGV), ("world.Abort(5)", 5)],
)
def test_the_code_is_that_of_the_rank_that_failed(ex, fault, code):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run(ex, 2, program(f"world.barrier(); world.rank and {fault}; world.barrier()"))
    assert raised.value.returncode == code
    assert code > 0 or "MPI rank 1 of 2 was killed by SIGSEGV" in raised.value.stderr


def test_a_missing_program_is_an_error_as_it_is_without_mpi(ex):
    with pytest.raises(FileNotFoundError, match="no-such-solver"):
        run(ex, 2, ["no-such-solver"])


def test_kill_ends_every_rank(ex, tmp_path):
    future = ex.options(mpi_ranks=2).run(["sh", "-c", "touch $$; exec sleep 600"], cwd=tmp_path)
    until(lambda: len(os.listdir(tmp_path)) == 2)
    future.kill()
    assert isinstance(future.exception(PATIENCE), pilotage.TaskKilledError)
    assert all(is_gone(int(name)) for name in os.listdir(tmp_path))


def test_programs_and_functions_share_a_queue(ex):
    pair = ex.options(mpi_ranks=2, cores=2)
    futures = [pair.submit(world_sum) if n % 3 else pair.run(["echo"]) for n in range(9)]
    assert [getattr(r, "stdout", r) for r in gather(futures)] == ["\n\n", 2, 2] * 3
