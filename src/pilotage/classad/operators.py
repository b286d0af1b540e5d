"""What the operators do to values. ``&&``, ``||`` and ``?:`` are lazy, and are compiled instead."""

import math
import operator
from collections.abc import Callable

from pilotage.classad.values import (
    ERROR,
    NUMBERS,
    UNDEFINED,
    Special,
    Value,
    to_bytes,
    truth,
    wrap,
)

Binary = Callable[[Value, Value], Value]


def _failure(left: Value, right: Value) -> Value:
    """The result for operands that an operator cannot work on."""
    if left is ERROR or right is ERROR:
        return ERROR
    return UNDEFINED if left is UNDEFINED or right is UNDEFINED else ERROR


def _arithmetic(on_integers: Binary, on_reals: Binary) -> Binary:
    def apply(left: Value, right: Value) -> Value:
        if type(left) not in NUMBERS or type(right) not in NUMBERS:
            return _failure(left, right)
        if type(left) is float or type(right) is float:
            result = on_reals(float(left), float(right))
            return ERROR if result == math.inf else result  # HTCondor lets minus infinity pass.
        result = on_integers(int(left), int(right))
        return result if result is ERROR else wrap(result)

    return apply


def _divide_integers(left: int, right: int) -> Value:
    if not right:
        return ERROR
    quotient = abs(left) // abs(right)
    return min(quotient, 2**63 - 1) if (left < 0) == (right < 0) else -quotient


def _divide_reals(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _remainder(left: int, right: int) -> Value:
    return abs(left) % abs(right) * (-1 if left < 0 else 1) if right else ERROR


def _comparison(compare: Binary) -> Binary:
    def apply(left: Value, right: Value) -> Value:
        if type(left) is str and type(right) is str:
            return compare(to_bytes(left).lower(), to_bytes(right).lower())
        if type(left) not in NUMBERS or type(right) not in NUMBERS:
            return _failure(left, right)
        if type(left) is float or type(right) is float:
            return compare(float(left), float(right))
        return compare(left, right)

    return apply


def _identical(left: Value, right: Value) -> Value:
    if not (isinstance(left, type(right)) or isinstance(right, type(left))):
        return False
    if type(left) in (*NUMBERS, str, Special):
        return type(left) is type(right) and left == right
    return ERROR


def _not_identical(left: Value, right: Value) -> Value:
    return _not(_identical(left, right))


def _bitwise(on_integers: Binary) -> Binary:
    def apply(left: Value, right: Value) -> Value:
        if type(left) is int and type(right) is int:
            return wrap(on_integers(left, right))
        return _failure(left, right)

    return apply


# Counts outside 0 to 63 do what they do in HTCondor on x86-64.
def _shift_right(number: int, count: int) -> int:
    return number >> (count % 64 if number >= 0 else min(max(count, 0), 64))


def _shift_in_zeros(number: int, count: int) -> int:
    return number >> count % 64 if number >= 0 else number % 2**64 >> 1 >> (count - 1) % 64


def _not(value: Value) -> Value:
    condition = truth(value)
    return not condition if type(condition) is bool else condition


def _unary(apply: Callable[[Value], Value], *types: type) -> Callable[[Value], Value]:
    return lambda value: apply(value) if type(value) in types else _failure(value, value)


BINARY: dict[str, Binary] = {
    "+": _arithmetic(operator.add, operator.add),
    "-": _arithmetic(operator.sub, operator.sub),
    "*": _arithmetic(operator.mul, operator.mul),
    "/": _arithmetic(_divide_integers, _divide_reals),
    "%": _arithmetic(_remainder, lambda left, right: ERROR),
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "=?=": _identical,
    "=!=": _not_identical,
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "<<": _bitwise(lambda number, count: number << count % 64),
    ">>": _bitwise(_shift_right),
    ">>>": _bitwise(_shift_in_zeros),
}
UNARY: dict[str, Callable[[Value], Value]] = {
    "!": _not,
    "+": _unary(operator.pos, int, float),
    "-": _unary(lambda number: wrap(-number) if type(number) is int else -number, int, float),
    "~": _unary(operator.invert, int),
}
