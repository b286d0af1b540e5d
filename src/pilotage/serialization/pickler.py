"""Cloudpickle, mended where a script's functions and classes would not act as in a process pool."""

import functools
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
from tblib import pickling_support

#: In a runner: the globals that the executor's initializer set up, by module name.
initialized_globals: dict[str, dict[str, Any]] = {}
#: In a runner: its ``__main__``, which gets the script's names so that plain pickle finds them.
script_module = types.ModuleType("__main__")

CachedFunction = type(functools.cache(id))
_SetState = tuple[Callable[[Any, Any], object], Any]
#: Frames kept from each end of a traceback. Pickling one recurses for each of its frames.
_FRAMES_KEPT = 30
#: For each class that has travelled by value, whether it was defined in this process.
_defined_here: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, BaseException):
            return _reduce_exception(obj)
        if kind is types.TracebackType:
            return pickling_support.pickle_traceback(_shortened(obj))
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is CachedFunction and self._by_value(obj):
            return _cache, (obj.__wrapped__, obj.cache_parameters())
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, set_state = reduced
        if kind is types.FunctionType:
            return make, arguments, (set_state, state), None, None, _restore_function
        _defined_here.setdefault(obj, True)
        return make, arguments, (set_state, state), None, None, _restore_class

    @staticmethod
    def _by_value(function: Any) -> bool:
        return function.__module__ == "__main__" or "<locals>" in function.__qualname__


def _reduce_exception(error: BaseException) -> Any:
    kind = type(error)
    if isinstance(kind.__init__, types.FunctionType):
        return pickling_support.pickle_exception(error)
    # Built-in constructors fill fields that only a call restores, such as a SyntaxError's line.
    return pickling_support.pickle_exception(error, builtin_inits=(kind.__init__,))


def _shortened(full: types.TracebackType) -> types.TracebackType | None:
    frames = list(traceback.walk_tb(full))
    if len(frames) <= 2 * _FRAMES_KEPT:
        return full
    short = None
    for frame, line in reversed(frames[:_FRAMES_KEPT] + frames[-_FRAMES_KEPT:]):
        short = types.TracebackType(short, frame, -1, line)
    return short


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return _publish(functools.lru_cache(**parameters)(function))


def _restore_function(function: Any, packed: _SetState) -> None:
    set_state, state = packed
    set_state(function, state)
    # A function sent by value brings its own globals. In a process pool it would see the ones
    # that the initializer set, so those win.
    function.__globals__.update(initialized_globals.get(function.__module__, ()))
    _publish(function)


def _restore_class(cls: type, packed: _SetState) -> None:
    # A class that comes home, with a result, must keep its own methods and attributes.
    if not _defined_here.setdefault(cls, False):
        set_state, state = packed
        set_state(cls, state)
        _publish(cls)


def _publish(value: Any) -> Any:
    if value.__module__ == "__main__" and value.__qualname__.isidentifier():
        setattr(script_module, value.__qualname__, value)
    return value
