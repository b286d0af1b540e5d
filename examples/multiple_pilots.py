"""RADICAL-Pilot's "Using Multiple Pilots" walk-through, on Pilotage.

Three pilots share tasks in turn, a fourth gets a task by name, a task waits for a pilot that never
comes, and backfilling fills whatever room there is. Run it with no arguments.
"""

import collections
import time

import pilotage


def work():
    pilot = pilotage.context().pilot_id
    time.sleep(0.05)
    return pilot


with pilotage.Session({}) as session:
    # Local pilots may claim more cores than the machine has. On a cluster, add site="...".
    pilots = [
        session.submit_pilot(cores=4, walltime="10m"),
        session.submit_pilot(cores=2, walltime="7m"),
        session.submit_pilot(cores=3, walltime="7m"),
    ]

    # Round-robin binds each task as it is submitted, though no pilot is active yet.
    in_turn = session.executor("round_robin")
    tasks = [in_turn.run(["echo", "pilot_id=$RP_PILOT_ID"], expand=True) for _ in range(4)]
    for task, pilot in zip(tasks, [*pilots, pilots[0]], strict=True):
        print(task.task_id, task.result().stdout.strip())
        assert task.result().stdout == f"pilot_id={pilot.id}\n"

    # A task can name its pilot.
    late = session.submit_pilot(cores=2, walltime="5m")
    pinned = in_turn.options(pilot=late.id)
    task = pinned.run(["echo", "task is assigned to $RP_PILOT_ID"], expand=True)
    print(task.task_id, task.result().stdout.strip())
    assert task.result().stdout == f"task is assigned to {late.id}\n"

    # If there is no such pilot, the task waits for it, and says so.
    orphan = in_turn.options(pilot="unknown_pilot_id").run(["true"])
    print(orphan.task_id, orphan.explain())
    assert orphan.state == "waiting"

    # Backfilling sends a task only to an active pilot that has room for it now.
    backfill = session.executor("backfill")
    futures = [backfill.submit(work) for _ in range(44)]
    shares = collections.Counter(future.result() for future in futures)
    print("Backfilled:", dict(sorted(shares.items())))
    assert shares.keys() == {pilot.id for pilot in session.pilots}

# Closing the session has ended the pilots, and the task that was still waiting.
assert orphan.cancelled()
assert [pilot.state for pilot in session.pilots] == ["cancelled"] * 4
