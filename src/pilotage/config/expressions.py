"""Checks for the keywords that hold ClassAd expressions and attributes.

The language is loaded on first use, since most programs never write an expression.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pilotage.config import checks

if TYPE_CHECKING:
    from pilotage.classad.ads import Ad

#: Names, each with the text of its expression. Unlike Python's values, text can be hashed, survives
#: JSON, and keeps ``1``, ``1.0`` and ``true`` apart.
FrozenAd = tuple[tuple[str, str], ...]


def expression(value: object) -> str:
    from pilotage.classad.compiler import expression_from

    expression_from(text := checks.text(value))
    return text


def attributes(value: object) -> FrozenAd:
    """A table of Python values, or an ad from ``parse_ad`` with the expressions in it."""
    from pilotage.classad.ads import Ad, tree_of
    from pilotage.classad.syntax import write

    if isinstance(value, Ad):
        return tuple(sorted(freeze(value)))
    table: Mapping[str, str] = checks.named(lambda each: expression(write(tree_of(each))))(value)
    return tuple(sorted(table.items()))


def freeze(ad: Ad) -> FrozenAd:
    from pilotage.classad.syntax import write

    trees = ad.tree().attributes
    return tuple((name, checks.within(name, expression, write(tree))) for name, tree in trees)
