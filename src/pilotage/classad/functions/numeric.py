"""Type tests, conversions and rounding."""

import math
import re
from collections.abc import Callable

from pilotage.classad.ads import Ad
from pilotage.classad.operators import BINARY
from pilotage.classad.values import (
    ERROR,
    MAX_INTEGER,
    MIN_INTEGER,
    NUMBERS,
    UNDEFINED,
    Value,
    truth,
)

#: As much of a string as C's ``strtod`` reads.
_LEADING_NUMBER = re.compile(
    r"\s*[-+]?(?:(?P<hex>0x[0-9a-f]{1,200})|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)",
    re.IGNORECASE | re.ASCII,
)


def real(value: Value) -> Value:
    if type(value) in NUMBERS:
        return float(value)
    if type(value) is str and (found := _LEADING_NUMBER.match(value)):
        return float.fromhex(found[0]) if found["hex"] else float(found[0])
    return UNDEFINED if value is UNDEFINED else ERROR


def _whole(number: float, rounding: Callable[[float], int]) -> int:
    """One that does not fit becomes the lowest integer, as it does in HTCondor on x86-64."""
    fits = math.isfinite(number) and MIN_INTEGER <= number <= MAX_INTEGER
    return rounding(number) if fits else MIN_INTEGER


def _rounded(rounding: Callable[[float], int], *, strict: bool = True) -> Callable[[Value], Value]:
    def apply(value: Value) -> Value:
        if type(value) is int:
            return value
        number = real(value)
        if type(number) is float:
            return _whole(number, rounding)
        return ERROR if strict else number

    return apply


def _boolean(value: Value) -> Value:
    if type(value) is str:
        return {"true": True, "false": False}.get(value.lower(), UNDEFINED)
    return truth(value)


def _power(base: Value, exponent: Value) -> Value:
    x, y = real(base), real(exponent)
    if type(x) is not float or type(y) is not float:
        return ERROR
    try:
        result = math.pow(x, y)
    except (OverflowError, ValueError):
        is_complex = x < 0 and not y.is_integer()
        result = math.nan if is_complex else math.copysign(math.inf, x if y % 2 == 1 else 1)
    if type(base) is int and type(exponent) is int and exponent >= 0:
        return _whole(result + 0.5, math.trunc)  # As HTCondor does: pow(-5, 1) is -4.
    return result


def _quantize(value: Value, step: Value) -> Value:
    """The least multiple of ``step``, or the first item of that list, that is not below it."""
    number = real(value)
    if type(number) is not float:
        return ERROR
    if isinstance(step, list):
        steps, step = step, 0
        for step in steps:
            if type(size := real(step)) is not float:
                return ERROR
            if size >= number:
                return step
    if type(size := real(step)) is not float:
        return ERROR
    if abs(size) <= 1e-8:
        return value
    if type(value) is int and type(step) is int:
        return _ceil_to_multiple(value, step)
    steps_taken = number / size
    if math.isfinite(steps_taken):
        steps_taken = math.copysign(math.ceil(steps_taken), steps_taken)
    return steps_taken * size


def _ceil_to_multiple(value: int, step: int) -> Value:
    return BINARY["*"](BINARY["/"](BINARY["+"](value, step - 1), step), step)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "isUndefined": lambda value: value is UNDEFINED,
    "isError": lambda value: value is ERROR,
    "isBoolean": lambda value: type(value) is bool,
    "isInteger": lambda value: type(value) is int,
    "isReal": lambda value: type(value) is float,
    "isString": lambda value: type(value) is str,
    "isList": lambda value: isinstance(value, list),
    "isClassAd": lambda value: isinstance(value, Ad),
    "bool": _boolean,
    "int": _rounded(math.trunc, strict=False),
    "real": real,
    "floor": _rounded(math.floor),
    "ceiling": _rounded(math.ceil),
    "ceil": _rounded(math.ceil),
    "round": _rounded(round),
    "pow": _power,
    "quantize": _quantize,
}
