"""Custom resources and named GPUs, declared as for HTCondor. The GPUs are simulated."""

import os
from pathlib import Path

import pilotage

CONFIG = Path(__file__).with_suffix(".config")


def gpu_variables():
    names = "_CONDOR_AssignedGPUs", "CUDA_VISIBLE_DEVICES"
    return tuple(os.environ.get(name) for name in names)


def show(ad, word):
    """Like ``condor_status -long | grep -i word``."""
    found = {name: ad[name] for name in sorted(ad) if name.endswith(word) and "Avail" not in name}
    for name, value in found.items():
        print(f'  {name} = "{value}"' if isinstance(value, str) else f"  {name} = {value}")
    return found


with pilotage.Session({"unmatched_timeout": "0s"}) as session:
    pilot = session.submit_pilot(cores=4, static_slots=4, resource_config=CONFIG)
    pilot.wait(60)
    executor = session.executor()

    print("Four static slots share the bandwidth evenly:")
    assert show(pilot.ads()[0], "Bandwidth")["Bandwidth"] == 250
    executor.options(resources={"Bandwidth": 200}).submit(int).result()

    print("GPUs are given out until they are gone:")
    assert show(pilot.ads()[0], "GPUs")["TotalGPUs"] == 2
    assert [ad["GPUs"] for ad in pilot.ads()] == [1, 1, 0, 0]

    on_gpu = executor.options(gpus=1, require_gpus="GlobalMemoryMb >= 1024")
    seen = on_gpu.submit(gpu_variables).result()
    print("A task with a GPU sees", seen)
    assert seen in [("CUDA0", "0"), ("CUDA1", "1")]

    seen = executor.submit(gpu_variables).result()
    print("A task without one sees", seen)
    assert seen == (None, "10000")

    pilot.set_offline("GPUs", ["CUDA0"])
    seen = {on_gpu.submit(gpu_variables).result() for _ in range(3)}
    print("With CUDA0 offline, tasks see", *seen)
    assert seen == {("CUDA1", "1")}

    error = executor.options(requirements="CUDACapability >= 8").submit(int).exception()
    print(error)
    assert isinstance(error, pilotage.UnmatchedError)
