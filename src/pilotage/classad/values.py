"""The values of the ClassAd language, and how they are written.

Booleans, integers, reals, strings and lists are Python's own. Ads are in ``ads.py``.
"""

import enum
import math
from typing import Any, Final

#: ``bool``, ``int``, ``float``, ``str``, ``list``, ``Ad`` or ``Special``. ``True`` is not ``1`` in
#: this language, so code here tells them apart by ``type()``, which no static type can follow.
Value = Any

MIN_INTEGER, MAX_INTEGER = -(2**63), 2**63 - 1
NUMBERS: Final = (bool, int, float)
ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


class Special(enum.Enum):
    UNDEFINED = "undefined"
    ERROR = "error"

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"classad.{self.name}"

    def __str__(self) -> str:
        return self.value


UNDEFINED: Final = Special.UNDEFINED
ERROR: Final = Special.ERROR


def truth(value: Value) -> bool | Special:
    """What a value counts as in a condition."""
    if type(value) in NUMBERS:
        return bool(value)
    return UNDEFINED if value is UNDEFINED else ERROR


def wrap(integer: int, bits: int = 64) -> int:
    """Integers have 64 bits, and positions in lists and strings have 32."""
    half = 1 << bits - 1
    return (integer + half) % (2 * half) - half


def to_bytes(text: str) -> bytes:
    """HTCondor measures and orders strings as bytes, and knows the case of ASCII letters only."""
    return text.encode(errors="surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="replace")


def quote(text: str, mark: str = '"') -> str:
    escaped = {code: f"\\{code:03o}" for code in (*range(32), 127)}
    escaped |= {ord(character): f"\\{letter}" for letter, character in ESCAPES.items()}
    escaped |= {ord(mark): f"\\{mark}", ord("\\"): "\\\\"}
    return f"{mark}{text.translate(escaped)}{mark}"


def write_scalar(value: Value, *, as_htcondor: bool = False) -> str:
    """A literal that reads back as this value. HTCondor writes reals with 16 digits, always."""
    if type(value) is str:
        return quote(value)
    if type(value) is not float:
        return str(value).lower()
    if not math.isfinite(value):
        return f'real("{"NaN" if math.isnan(value) else str(value).upper()}")'
    return f"{value:.15E}" if as_htcondor and value else repr(value)
