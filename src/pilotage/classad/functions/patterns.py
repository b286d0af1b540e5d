"""Functions of regular expressions.

These use ``regex`` rather than ``re``: it knows PCRE's ``[[:digit:]]``, and it can give up on a
pattern that backtracks without end, which would otherwise stop the whole session.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from pilotage.classad.ads import TooMuchWork
from pilotage.classad.functions.lists import DELIMITERS, string_list
from pilotage.classad.functions.strings import all_strings, among, concatenate
from pilotage.classad.values import ERROR, UNDEFINED, Value

MAX_MATCH_SECONDS = 1.0


@functools.lru_cache(256)
def _compiled(pattern: str, options: str) -> Any:
    import regex

    flags = "".join(set(options.lower()) & set("imsx"))
    try:
        return regex.compile(f"(?a{flags}){pattern}")
    except (regex.error, ValueError):
        return None


def _matches(pattern: str, text: str, options: str, most: int | None = 1) -> list[Any] | None:
    """``None`` if the pattern is not one."""
    if (compiled := _compiled(pattern, options)) is None:
        return None
    try:
        return list(itertools.islice(compiled.finditer(text, timeout=MAX_MATCH_SECONDS), most))
    except TimeoutError:
        raise TooMuchWork from None


def _refusal(*arguments: Value) -> Value:
    """The result if the arguments are not all strings, else ``None``."""
    if all_strings(*arguments):
        return None
    return UNDEFINED if among(UNDEFINED, *arguments) and not among(ERROR, *arguments) else ERROR


def _regexp(pattern: Value, text: Value, options: Value = "") -> Value:
    if (refusal := _refusal(pattern, text, options)) is not None:
        return refusal
    found = _matches(pattern, text, options)
    return ERROR if found is None else bool(found)


def _regexp_member(pattern: Value, items: Value, options: Value = "") -> Value:
    if not isinstance(items, list):
        return _refusal(pattern, None if type(items) is str else items, options)
    result = _refusal(pattern, options)
    if result is not None:
        return result
    result = False
    for item in items:
        if item is UNDEFINED:
            result = UNDEFINED
        elif type(item) is not str:
            return ERROR
        elif _matches(pattern, item, options):
            return True
    return result


def _listed_regexp_member(
    pattern: Value, text: Value, delimiters: Value = DELIMITERS, options: Value = ""
) -> Value:
    if not all_strings(pattern, text, delimiters, options) or _compiled(pattern, options) is None:
        return ERROR
    items = string_list(text, delimiters)
    return _regexp_member(pattern, items, options) if items else UNDEFINED


def _substituting(implied: str) -> Callable[..., Value]:
    """With the option ``f``, the text around the matches is kept. With ``g``, all of them count."""

    def apply(pattern: Value, text: Value, template: Value, options: Value = "") -> Value:
        if (refusal := _refusal(pattern, text, template, options)) is not None:
            return refusal
        options = options.lower() + implied
        found = _matches(pattern, text, options, None if "g" in options else 1)
        if found is None or ("g" in options and found and found[-1].start() == len(text)):
            return ERROR
        around = text if "f" in options else ""
        parts, position = [], 0
        for match in found:
            parts.append(around[position : match.start()])
            for index, piece in enumerate(re.split(r"\\([0-9])", template)):
                if index % 2 and int(piece) > len(match.groups()):
                    return ERROR
                parts.append(match[int(piece)] or "" if index % 2 else piece)
            position = match.end()
        return concatenate([*parts, around[position:]])

    return apply


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "regexp": _regexp,
    "regexpMember": _regexp_member,
    "stringList_regexpMember": _listed_regexp_member,
    "regexps": _substituting(""),
    "replace": _substituting("f"),
    "replaceAll": _substituting("fg"),
}
