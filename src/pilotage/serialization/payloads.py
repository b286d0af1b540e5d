"""Users' values as payloads, which agents carry without opening."""

import io
import pickle
from typing import Any

from pilotage.serialization import buffers
from pilotage.serialization.buffers import LARGE, Buffer
from pilotage.serialization.pickler import Pickler

#: Types that plain pickle handles, that hold nothing else and that nobody can change.
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})


class Parcel:
    """A large pickle, or one with large buffers. Pickling a parcel copies none of its parts."""

    __slots__ = ("parts",)

    def __init__(self, *parts: Buffer) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, tuple(map(pickle.PickleBuffer, self.parts))


Payload = bytes | Parcel


def dump(value: object, *, snapshot: bool = False) -> Payload:
    """Pickle a value. Without ``snapshot``, the payload shares the value's large buffers."""
    if type(value) in ATOMS:
        return wrap(pickle.dumps(value, 5))
    large: list[Buffer] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= LARGE:
            large.append(buffers.snapshot(view) if snapshot else view)
        return len(view) < LARGE

    file = io.BytesIO()
    Pickler(file, 5, keep_in_band).dump(value)
    return Parcel(file.getvalue(), *large) if large else wrap(file.getvalue())


def wrap(data: bytes) -> Payload:
    return data if len(data) < LARGE else Parcel(data)


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    """A call's arguments as they stand now. ``load`` gives back ``(args, kwargs)``."""
    if ATOMS.issuperset(map(type, args)) and (
        not kwargs or ATOMS.issuperset(map(type, kwargs.values()))
    ):
        payload: Payload = pickle.dumps((args, kwargs), 5)
        if len(payload) < LARGE:
            return payload
        payload = Parcel(payload)  # type: ignore[arg-type]
    else:
        payload = dump((args, kwargs), snapshot=True)
    if isinstance(payload, bytes) or len(payload.parts[0]) < LARGE:
        return payload
    # Tasks that are given the same large value share its pickle while they wait.
    return Parcel(buffers.snapshot(memoryview(payload.parts[0])), *payload.parts[1:])


def load(payload: Payload, *, private: bool = False) -> Any:
    """Unpickle. With ``private``, writing to the value leaves the payload as it was."""
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    data, *large = payload.parts
    writable = [buffers.copy(b) if private or memoryview(b).readonly else b for b in large]
    return pickle.loads(data, buffers=writable)
