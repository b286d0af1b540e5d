"""The syntax tree of an expression, and its way back to text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import assert_never

from msgspec import Struct

from pilotage.classad.values import ERROR, UNDEFINED, Value, quote, write_scalar

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
KEYWORDS = {"true": True, "false": False, "undefined": UNDEFINED, "error": ERROR}
WORD_OPERATORS = {"is": "=?=", "isnt": "=!="}


class Literal(Struct, frozen=True):
    value: Value


class Name(Struct, frozen=True):
    name: str
    #: Written with a leading dot, it is looked up in the outermost ad.
    absolute: bool = False


class Select(Struct, frozen=True):
    base: Node
    name: str


class Subscript(Struct, frozen=True):
    base: Node
    index: Node


class Unary(Struct, frozen=True):
    operator: str
    operand: Node


class Chain(Struct, frozen=True):
    """Binary operators of one precedence. Flat, so that a thousand ``||`` need no deep stack."""

    operators: tuple[str, ...]
    operands: tuple[Node, ...]


class Conditional(Struct, frozen=True):
    condition: Node
    then: Node
    otherwise: Node


class Call(Struct, frozen=True):
    function: str
    arguments: tuple[Node, ...]


class Group(Struct, frozen=True):
    """Parentheses."""

    inner: Node


class List(Struct, frozen=True):
    items: tuple[Node, ...]


class Record(Struct, frozen=True):
    attributes: tuple[tuple[str, Node], ...]


Node = (
    Literal | Name | Select | Subscript | Unary | Chain | Conditional | Call | Group | List | Record
)


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Literal() | Name():
            return ()
        case Select(child) | Unary(_, child) | Group(child):
            return (child,)
        case Subscript(base, index):
            return base, index
        case Conditional(condition, then, otherwise):
            return condition, then, otherwise
        case Chain(_, nodes) | Call(_, nodes) | List(nodes):
            return nodes
        case Record(attributes):
            return tuple(value for _, value in attributes)
    assert_never(node)


def clauses(node: Node) -> Iterator[Node]:
    """The conditions that ``&&`` joins: the whole is true if all of them are."""
    match node:
        case Group(inner):
            yield from clauses(inner)
        case Chain(operators, operands) if operators[0] == "&&":
            for operand in operands:
                yield from clauses(operand)
        case _:
            yield node


def write_name(name: str) -> str:
    is_plain = NAME.fullmatch(name) and name.lower() not in (*KEYWORDS, *WORD_OPERATORS)
    return name if is_plain else quote(name, "'")


def write(node: Node, *, as_htcondor: bool = False) -> str:
    """The text of a tree: as people write it, or as HTCondor's ``string()`` does."""
    parts = [write(child, as_htcondor=as_htcondor) for child in children(node)]
    comma, pad = (",", " ") if as_htcondor else (", ", "")
    match node:
        case Literal(value):
            return write_scalar(value, as_htcondor=as_htcondor)
        case Name(name, absolute):
            return "." * absolute + write_name(name)
        case Select(_, name):
            return f"{parts[0]}.{write_name(name)}"
        case Subscript():
            return "{}[{}]".format(*parts)
        case Unary(operator):
            return f"{pad if operator in '+-~' else ''}{operator}{parts[0]}"
        case Chain(operators):
            spelling = {sign: word for word, sign in WORD_OPERATORS.items() if as_htcondor}
            signs = (f" {spelling.get(operator, operator)} " for operator in operators)
            return parts[0] + "".join(map(str.__add__, signs, parts[1:]))
        case Conditional():
            return "{} ? {} : {}".format(*parts)
        case Call(function):
            return f"{function}({comma.join(parts)})"
        case Group():
            return f"({parts[0]})"
        case List():
            return f"{{{pad}{comma.join(parts)}{pad}}}"
        case Record(attributes):
            names = (f"{write_name(name)} = " for name, _ in attributes)
            return f"[{pad}{'; '.join(map(str.__add__, names, parts))}{pad}]"
    assert_never(node)
