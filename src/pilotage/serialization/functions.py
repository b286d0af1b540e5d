"""Functions are pickled once and sent once, for as long as that cannot change what they do."""

import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from pilotage.serialization.payloads import ATOMS, Parcel, Payload, dump
from pilotage.serialization.pickler import CachedFunction

_MISSING = object()
_MAX_CACHED = 1024
_MAX_SENT_BYTES = 256 * 2**20
_numbers = itertools.count()


class Function:
    """A pickled callable."""

    __slots__ = ("__weakref__", "id", "name", "payload", "reusable")

    def __init__(self, id: int, name: str, payload: Payload, reusable: bool) -> None:
        self.id = id
        #: ``module.qualname``, for people and for estimates of run time.
        self.name = name
        self.payload = payload
        #: Whether a runner may unpickle it once for many tasks: no call can alter its closure.
        self.reusable = reusable

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.id, self.name, self.payload, self.reusable)


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


class Fingerprint:
    """The bindings that a callable's pickle depends on, if all of them hold immutable objects."""

    __slots__ = ("_cells", "_entries", "_functions", "_seen", "_sizes")

    def __init__(self) -> None:
        self._functions: list[tuple[types.FunctionType, object, object, object]] = []
        self._sizes: list[tuple[dict[str, Any], int]] = []
        self._entries: list[tuple[dict[str, Any], str, object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._seen: set[int] = set()

    @classmethod
    def of(cls, function: object) -> "Fingerprint | None":
        fingerprint = cls()
        return fingerprint if fingerprint._cover(function) else None

    def holds(self) -> bool:
        for function, code, defaults, kwdefaults in self._functions:
            if (
                function.__code__ is not code
                or function.__defaults__ is not defaults
                or function.__kwdefaults__ is not kwdefaults
            ):
                return False
        for table, size in self._sizes:
            if len(table) != size:
                return False
        for namespace, name, value in self._entries:
            if namespace.get(name, _MISSING) is not value:
                return False
        return not self._cells or all(_contents(cell) is value for cell, value in self._cells)

    def _cover(self, value: Any) -> bool:
        """Watch all that ``value`` reaches. False if some of it could change unseen."""
        kind = type(value)
        if kind in ATOMS or value is _MISSING or id(value) in self._seen or _by_reference(value):
            return True
        self._seen.add(id(value))
        if kind is tuple or kind is frozenset:
            return all(map(self._cover, value))
        if kind is CachedFunction:
            return self._cover(value.__wrapped__)
        if kind is functools.partial:
            return (
                self._cover((value.func, *value.args))
                and self._cover_table(value.keywords)
                and self._cover_table(vars(value))
            )
        return kind is types.FunctionType and self._cover_function(value)

    def _cover_function(self, function: types.FunctionType) -> bool:
        names, rebinds_closure = _inspect(function.__code__)
        kwdefaults = function.__kwdefaults__
        self._functions.append((function, function.__code__, function.__defaults__, kwdefaults))
        cells = [(cell, _contents(cell)) for cell in function.__closure__ or ()]
        self._cells += cells
        return (
            not rebinds_closure
            and self._cover(function.__defaults__)
            and all(self._cover(value) for _, value in cells)
            and (kwdefaults is None or self._cover_table(kwdefaults))
            and self._cover_table(vars(function))
            and self._cover_entries(function.__globals__, names)
        )

    def _cover_table(self, table: dict[str, Any]) -> bool:
        self._sizes.append((table, len(table)))
        return self._cover_entries(table, table)

    def _cover_entries(self, namespace: dict[str, Any], names: Iterable[str]) -> bool:
        entries = [(namespace, name, namespace.get(name, _MISSING)) for name in names]
        self._entries += entries
        return all(self._cover(value) for _, _, value in entries)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@functools.lru_cache(_MAX_CACHED)
def _inspect(code: types.CodeType) -> tuple[frozenset[str], bool]:
    """The globals that code names, and whether it assigns to a variable of an enclosing scope."""
    names, rebinds = set(), False
    for instruction in dis.get_instructions(code):
        if (
            instruction.opname.endswith(("_GLOBAL", "_GLOBALS"))
            or instruction.opname == "LOAD_NAME"
        ):
            names.add(instruction.argval)
        elif instruction.opname in ("STORE_DEREF", "DELETE_DEREF"):
            rebinds |= instruction.argval in code.co_freevars
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, inner_rebinds = _inspect(inner)
            names |= inner_names
            rebinds |= inner_rebinds and not set(inner.co_freevars).isdisjoint(code.co_freevars)
    return frozenset(names), rebinds


def _by_reference(value: Any) -> bool:
    """Whether ``value`` is pickled as a name to import."""
    if isinstance(value, types.ModuleType):
        module_name, path = value.__name__, []
    elif callable(value) and isinstance(getattr(value, "__qualname__", None), str):
        module_name, path = getattr(value, "__module__", ""), value.__qualname__.split(".")
    else:
        return False
    if not isinstance(module_name, str) or module_name == "__main__":
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module_name}.".startswith(f"{package}.") for package in by_value):
        return False
    found: object = sys.modules.get(module_name)
    for name in path:
        found = getattr(found, name, None)
    return found is value


class FunctionCache:
    """Turns callables into ``Function``s; equal pickles get the same one. Safe in any thread."""

    def __init__(self) -> None:
        # The entry keeps its callable alive, so the id is not reused.
        self._unchanged: dict[int, tuple[Fingerprint, Function, object]] = {}
        self._by_pickle: weakref.WeakValueDictionary[object, Function] = (
            weakref.WeakValueDictionary()
        )

    def get(self, target: Callable[..., Any]) -> Function:
        entry = self._unchanged.get(id(target))
        if entry is not None and entry[0].holds():
            return entry[1]
        fingerprint = Fingerprint.of(target)
        payload = dump(target, snapshot=True)
        key: object = payload
        if isinstance(payload, Parcel):  # Equal snapshots are one object.
            key = payload.parts[0], *map(id, payload.parts[1:])
        function = self._by_pickle.get(key)
        if function is None:
            function = Function(next(_numbers), name_of(target), payload, fingerprint is not None)
            self._by_pickle[key] = function
        if fingerprint is not None and isinstance(payload, bytes):
            if len(self._unchanged) >= _MAX_CACHED:
                self._unchanged.clear()
            self._unchanged[id(target)] = fingerprint, function, target
        return function


#: Whether to forget all earlier functions, the new ones, and the id of each task's function.
FunctionTable = tuple[bool, list[Function], list[int]]


class FunctionSender:
    """One end of a stream that carries each function once, and remembers a bounded number."""

    def __init__(self) -> None:
        self._sent: set[int] = set()
        self._bytes = 0

    def pack(self, functions: list[Function]) -> FunctionTable:
        distinct = set(functions)
        new = [function for function in distinct if function.id not in self._sent]
        forget = bool(new) and (len(self._sent) > _MAX_CACHED or self._bytes > _MAX_SENT_BYTES)
        if forget:
            self._sent, self._bytes, new = set(), 0, list(distinct)
        for function in new:
            self._sent.add(function.id)
            self._bytes += len(function.payload)
        return forget, new, [function.id for function in functions]


class FunctionReceiver:
    """The other end."""

    def __init__(self) -> None:
        self._known: dict[int, Function] = {}

    def unpack(self, table: FunctionTable) -> list[Function]:
        forget, new, ids = table
        if forget:
            self._known.clear()
        for function in new:
            self._known[function.id] = function
        return list(map(self._known.__getitem__, ids))
