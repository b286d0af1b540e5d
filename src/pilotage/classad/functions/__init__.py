"""The built-in functions that evaluate all their arguments.

HTCondor's functions differ from one another in what they make of ``undefined``, ``error`` and
wrong types. Each one here follows its original, and the tests compare the two.
"""

from collections.abc import Callable

from pilotage.classad.functions import lists, numeric, patterns, strings
from pilotage.classad.values import Value

_HAS_STAR_ARGS = 0x04


class Function:
    def __init__(self, apply: Callable[..., Value]) -> None:
        self.apply = apply

    def takes(self, count: int) -> bool:
        """Whether that many arguments suit it."""
        code = self.apply.__code__
        fewest = code.co_argcount - len(self.apply.__defaults__ or ())
        return fewest <= count and (
            count <= code.co_argcount or bool(code.co_flags & _HAS_STAR_ARGS)
        )


FUNCTIONS = {
    name: Function(apply)
    for module in (numeric, strings, lists, patterns)
    for name, apply in module.FUNCTIONS.items()
}
