import pytest


@pytest.fixture(autouse=True)
def no_inherited_gpus(monkeypatch):
    for name in "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    for name in "CUDA_DEVICE_ORDER", "_CONDOR_AssignedGPUs":
        monkeypatch.delenv(name, raising=False)
