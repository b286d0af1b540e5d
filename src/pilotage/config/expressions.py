"""Checks for the keywords that hold ClassAd expressions and attributes."""

import numbers
from collections.abc import Mapping

from pilotage.config import checks
from pilotage.errors import ConfigError

#: An ad in a form that can be hashed: sorted pairs of name and value.
FrozenAd = tuple[tuple[str, object], ...]


def expression(value: object) -> str:
    return checks.text(value)


def attributes(value: object) -> FrozenAd:
    return tuple(sorted(checks.named(_attribute)(value).items()))


def _attribute(value: object) -> object:
    if isinstance(value, str | numbers.Real):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_attribute, value))
    if isinstance(value, Mapping):
        return attributes(value)
    raise ConfigError(f"expected a number, text, a boolean, a list or a table, not {value!r}.")
