"""From text to a syntax tree, with HTCondor's precedence."""

import re
from collections.abc import Mapping

from pilotage.classad import syntax
from pilotage.classad.syntax import Node
from pilotage.classad.tokens import Token, mistake, tokenize
from pilotage.classad.values import wrap
from pilotage.errors import ConfigError, suggest

MAX_EXPRESSION_LENGTH = 100_000
MAX_AD_LENGTH = 1_000_000
MAX_DEPTH = 120

#: Binary operators, loosest first. ``?:`` binds more tightly than even the unary ones.
_LEVELS = ("||", "&&", "|", "^", "&", "== != =?= =!=", "< <= > >=", "<< >> >>>", "+ -", "* / %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_UNARY = ("-", "+", "!", "~")
_HINTS = {
    "=": " To compare, write ==.",
    "and": " Write && for 'and'.",
    "or": " Write || for 'or'.",
    "in": " Write member(value, list) for 'in'.",
}
_BRACKETED = re.compile(r"(?:\s|//[^\n]*|/\*.*?\*/)*+\[", re.DOTALL)
_LEADING_COMMENTS = re.compile(r"(?:\s*#[^\r\n]*)*+")


def parse_expression(text: str, functions: Mapping[str, str]) -> Node:
    """``functions`` has the spelling of each function that may be called, by lower-case name."""
    _check_length(text, MAX_EXPRESSION_LENGTH, "an expression")
    parser = _Parser(text, tokenize(text), functions)
    node = parser.expression()
    parser.expect("end", "an operator or the end")
    return node


def parse_record(text: str, functions: Mapping[str, str]) -> syntax.Record:
    """An ad: ``Name = value`` on each line, or ``[Name = value; ...]``."""
    _check_length(text, MAX_AD_LENGTH, "an ad")
    text = text.removeprefix("\ufeff")
    # Blanked rather than cut, so that positions stay right.
    bare = _LEADING_COMMENTS.sub(lambda found: re.sub(r"\S", " ", found[0]), text, count=1)
    if not _BRACKETED.match(bare):
        return _Parser(text, tokenize(text, old_syntax=True), functions).record("end")
    parser = _Parser(text, tokenize(bare), functions)
    parser.expect("[", "'['")
    record = parser.record("]")
    parser.expect("end", "the end of the ad")
    return record


def _check_length(text: str, limit: int, what: str) -> None:
    if len(text) > limit:
        raise ConfigError(f"{what} may have {limit:,} characters, and this has {len(text):,}.")


class _Parser:
    def __init__(self, text: str, tokens: list[Token], functions: Mapping[str, str]) -> None:
        self._text = text
        self._tokens = tokens[::-1]
        self._functions = functions
        self._depth = 0

    def expression(self) -> Node:
        node = self._binary(0)
        if self._accept("?"):
            self._descend()
            then = self.expression()
            self.expect(":", "':'")
            node = syntax.Conditional(node, then, self.expression())
            self._depth -= 1
        return node

    def record(self, closer: str) -> syntax.Record:
        attributes: dict[str, tuple[str, Node]] = {}
        while not self._accept(closer):
            if self._accept(";") or self._accept("newline"):
                continue
            name = self.expect("name", "an attribute's name").value
            self.expect("=", f"'=' after {name}")
            attributes[name.lower()] = name, self.expression()
            if self._next.kind not in (";", "newline", closer):
                raise self._unexpected("';' or ']'" if closer == "]" else "the end of the line")
        return syntax.Record(tuple(attributes.values()))

    def expect(self, kind: str, what: str) -> Token:
        if self._next.kind != kind:
            raise self._unexpected(what)
        return self._tokens.pop()

    @property
    def _next(self) -> Token:
        return self._tokens[-1]

    def _accept(self, kind: str) -> bool:
        return self._next.kind == kind and bool(self._tokens.pop())

    def _unexpected(self, wanted: str) -> ConfigError:
        token = self._next
        spelt = self._text[token.start : token.end][:40]
        found = {"end": "the end", "newline": "the end of the line"}.get(token.kind, repr(spelt))
        hint = _HINTS.get(spelt.lower(), "")
        return mistake(self._text, token.start, f"expected {wanted}, not {found}.{hint}")

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            complaint = f"this is nested more than {MAX_DEPTH} deep, which is the limit."
            raise mistake(self._text, self._next.start, complaint)

    def _binary(self, loosest: int) -> Node:
        outer = self._depth
        node = self._operand()
        while (level := _PRECEDENCE.get(self._next.kind, -1)) >= loosest:
            self._descend()
            operators, operands = [], [node]
            while _PRECEDENCE.get(self._next.kind) == level:
                operators.append(self._tokens.pop().kind)
                operands.append(self._binary(level + 1))
            node = syntax.Chain(tuple(operators), tuple(operands))
        self._depth = outer
        return node

    def _operand(self) -> Node:
        outer = self._depth
        self._descend()
        if self._next.kind in _UNARY:
            node: Node = syntax.Unary(self._tokens.pop().kind, self._operand())
        else:
            node = self._primary()
            while self._next.kind in (".", "[", "?:"):
                self._descend()
                node = self._postfix(node)
        self._depth = outer
        return node

    def _postfix(self, base: Node) -> Node:
        if self._accept("."):
            return syntax.Select(base, self.expect("name", "an attribute's name").value)
        if self._accept("?:"):
            return syntax.Chain(("?:",), (base, self._operand()))
        self.expect("[", "'['")
        index = self.expression()
        self.expect("]", "']'")
        return syntax.Subscript(base, index)

    def _primary(self) -> Node:
        if self._next.kind == "literal":
            return self._literal()
        if self._accept("("):
            inner = self.expression()
            self.expect(")", "')'")
            return syntax.Group(inner)
        if self._accept("{"):
            return syntax.List(self._items("}"))
        if self._accept("["):
            return self.record("]")
        if self._accept("."):
            return syntax.Name(self.expect("name", "an attribute's name").value, absolute=True)
        name = self.expect("name", "a value")
        if not self._accept("("):
            return syntax.Name(name.value)
        if name.value.lower() not in self._functions:
            advice = suggest(name.value, self._functions.values())
            complaint = f"the function {name.value}() is not supported.{advice}"
            raise mistake(self._text, name.start, complaint)
        return syntax.Call(name.value, self._items(")"))

    def _literal(self) -> Node:
        value = self._tokens.pop().value
        while type(value) is str and self._next.kind == "literal" and type(self._next.value) is str:
            value += self._tokens.pop().value
        return syntax.Literal(wrap(value) if type(value) is int else value)

    def _items(self, closer: str) -> tuple[Node, ...]:
        items: list[Node] = []
        while not self._accept(closer):
            if items:
                self.expect(",", f"',' or '{closer}'")
            items.append(self.expression())
        return tuple(items)
