"""Splitting ClassAd text into tokens, and saying where in it a mistake is."""

import re
from typing import NamedTuple

from pilotage.classad.syntax import KEYWORDS, NAME, WORD_OPERATORS
from pilotage.classad.values import ESCAPES, Value, from_bytes, to_bytes
from pilotage.errors import ConfigError

_TOKEN = re.compile(
    rf"""
      (?P<newline> \r\n? | \n )
    | (?P<skip> [ \t\f\v]+ | //[^\r\n]* | /\*.*?\*/ )
    | (?P<number> (?: [0-9]+ (?: \.[0-9]+ )? | \.[0-9]+ ) (?: [eE][-+]?[0-9]+ )? )
    | (?P<word> {NAME.pattern} )
    | (?P<string> " (?: [^"\\] | \\. )*+ " )
    | (?P<name> ' (?: [^'\\] | \\. )++ ' )
    | (?P<sign> =\?= | =!= | >>> | << | >> | [<>=!]= | && | \|\| | \?\s*: | /(?!\*)
              | [-+*%<>!~&|^?:.,;=()\[\]{{}}] )
    """,
    re.VERBOSE | re.DOTALL,
)
#: In the old syntax a backslash is itself, except before a quote that does not end the line.
_OLD_STRING = re.compile(r'(?P<old_string>"(?:\\"(?![ \t]*(?:[\r\n]|\Z))|[^"\r\n])*+")')
_HASH_COMMENT = re.compile(r"(?P<skip>#[^\r\n]*)")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|[0-7]{1,2}|.)", re.DOTALL)
_EXCERPT = 40


class Token(NamedTuple):
    #: ``literal``, ``name``, ``newline``, ``end``, or the sign itself.
    kind: str
    value: Value
    start: int
    end: int


def mistake(text: str, position: int, complaint: str) -> ConfigError:
    """An error that gives the line and column, and points at them."""
    *earlier, before = re.split(r"\r\n?|\n", text[:position])
    after = re.split(r"[\r\n]", text[position : position + _EXCERPT])[0]
    shown = before[-_EXCERPT:]
    excerpt = "".join(each if each.isprintable() else " " for each in shown + after)
    return ConfigError(
        f"line {len(earlier) + 1}, column {len(before) + 1}: {complaint}\n"
        f"    {excerpt}\n    {' ' * len(shown)}^"
    )


def tokenize(text: str, *, old_syntax: bool = False) -> list[Token]:
    """In the old syntax, a line's end outside all brackets is a token, and ``#`` a comment."""
    tokens: list[Token] = []
    position = depth = 0
    while position < len(text):
        pattern = _TOKEN
        if old_syntax:
            pattern = {'"': _OLD_STRING, "#": _HASH_COMMENT}.get(text[position], _TOKEN)
        found = pattern.match(text, position)
        if found is None:
            raise mistake(text, position, _unexpected(text[position]))
        kind, value = _read(found)
        depth += (kind in ("(", "[", "{")) - (kind in (")", "]", "}"))
        if kind != "skip" and (kind != "newline" or (old_syntax and not depth)):
            tokens.append(Token(kind, value, *found.span()))
        position = found.end()
    return [*tokens, Token("end", None, position, position)]


def _unexpected(character: str) -> str:
    opened = {'"': "string", "'": "quoted name", "/": "comment"}.get(character)
    return f"this {opened} is never closed." if opened else f"unexpected {character!r}."


def _read(found: re.Match[str]) -> tuple[str, Value]:
    text = found[0]
    match found.lastgroup:
        case "number":
            return "literal", _number(found)
        case "word" if text.lower() in KEYWORDS:
            return "literal", KEYWORDS[text.lower()]
        case "word":
            return WORD_OPERATORS.get(text.lower(), "name"), text
        case "string":
            return "literal", _unescape(text[1:-1])
        case "old_string":
            return "literal", text[1:-1].replace('\\"', '"')
        case "name":
            return "name", _unescape(text[1:-1])
        case "sign":
            return "".join(text.split()), None
    return str(found.lastgroup), None


def _number(found: re.Match[str]) -> int | float:
    text = found[0]
    if NAME.match(found.string, found.end()):
        complaint = "a number is decimal and takes no unit. Memory is in MiB, and Disk in KiB."
    elif not text.isdigit():
        return float(text)
    elif text.startswith("0") and text != "0":
        complaint = "a whole number cannot start with 0."
    elif len(text) > len(str(2**63)) or int(text) > 2**63:
        complaint = "this number does not fit in 64 bits. Write it as a real."
    else:
        return int(text)
    raise mistake(found.string, found.start(), complaint)


def _unescape(text: str) -> str:
    def replace(escape: re.Match[bytes]) -> bytes:
        if escape[1][0] in b"01234567":
            return bytes([int(escape[1], 8)])
        letter = escape[1].decode("latin-1")
        return ESCAPES.get(letter, letter).encode("latin-1")

    return from_bytes(_ESCAPE.sub(replace, to_bytes(text))) if "\\" in text else text
