"""Why one task's round trip over TLS is what it is: an empty echo on the same kind of comm."""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from distributed.comm import CommClosedError, connect, listen

import pilotage
from benchmarks.harness import interleave, show
from pilotage_dask.keys import security_from, write_key

TRIPS = 300


def serve(key, addresses):
    async def echo(comm):
        try:
            while True:
                await comm.write(await comm.read())
        except CommClosedError:
            pass

    async def forever():
        arguments = security_from(key).get_listen_args("scheduler")
        listener = await listen("tls://127.0.0.1:0", echo, allow_offload=False, **arguments)
        addresses.put(listener.listen_address)
        await asyncio.Event().wait()

    asyncio.run(forever())


async def echo_trip(address, key):
    comm = await connect(address, **security_from(key).get_connection_args("worker"))
    comm.allow_offload, times = False, []
    for _ in range(TRIPS):
        start = time.perf_counter()
        await comm.write([b""])
        await comm.read()
        times.append(time.perf_counter() - start)
    await comm.close()
    return 1000 * statistics.median(times)


def task_trip(executor):
    times = []
    for _ in range(TRIPS):
        start = time.perf_counter()
        executor.submit(int).result()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main():
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        pilotage.Executor(2) as bare,
        pilotage.Executor(config={"pilots": [{"cores": 2}]}) as remote,
    ):
        key, addresses = f"{folder}/key.pem", spawn.Queue()
        write_key(Path(key))
        spawn.Process(target=serve, args=(key, addresses), daemon=True).start()
        address = addresses.get()
        trips = {
            "An empty echo on Dask's TLS comm": lambda: asyncio.run(echo_trip(address, key)),
            "A task, bare": lambda: task_trip(bare),
            "A task, over TLS": lambda: task_trip(remote),
        }
        show("Round trips", "ms", interleave(trips, rounds=9))


if __name__ == "__main__":
    main()
