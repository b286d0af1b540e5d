import concurrent.futures
import statistics
import time

import loky

import pilotage


def noop():
    pass


def rate(executor, count=10_000):
    start = time.perf_counter()
    for future in [executor.submit(noop) for _ in range(count)]:
        future.result()
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    executors = {
        "ProcessPoolExecutor": concurrent.futures.ProcessPoolExecutor(2),
        "loky": loky.ProcessPoolExecutor(2),
    }
    for executor in executors.values():
        rate(executor, 100)
    executors["Pilotage"] = pilotage.Executor(2)
    executors["Pilotage over TLS"] = pilotage.Executor(config={"pilots": [{"cores": 2}]})
    rounds = [{name: rate(executor) for name, executor in executors.items()} for _ in range(5)]
    medians = {name: statistics.median(r[name] for r in rounds) for name in executors}
    peer = max(medians["ProcessPoolExecutor"], medians["loky"])
    for name, executor in executors.items():
        print(f"{name:22}{medians[name]:9,.0f} tasks/s {medians[name] / peer:5.1f}x")
        executor.shutdown()
