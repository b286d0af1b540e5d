"""A stand-in for NVML's library, behind the real bindings' names and errors."""

import functools
from types import SimpleNamespace

import pynvml


def card(name, capability, gigabytes, uuid, parts=None):
    return SimpleNamespace(
        name=name, capability=capability, bytes=gigabytes << 30, uuid=uuid, parts=parts
    )


def install(monkeypatch, cards):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def or_unsupported(read, *arguments):
        return unsupported() if (answer := read(*arguments)) is None else answer

    answers = {
        "nvmlInit": lambda: 0,
        "nvmlShutdown": lambda: 0,
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(total=card.bytes),
        "nvmlDeviceGetMigMode": lambda card: None if card.parts is None else [1, 1],
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(card.parts),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, index: card.parts[index],
        "nvmlDeviceGetNumGpuCores": lambda card: 6912,
        "nvmlDeviceGetPowerUsage": lambda card: 50_000,
    }
    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            monkeypatch.setattr(pynvml, name, unsupported)
    for name, read in answers.items():
        monkeypatch.setattr(pynvml, name, functools.partial(or_unsupported, read))
