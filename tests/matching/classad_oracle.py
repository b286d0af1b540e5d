"""Random expressions, and what HTCondor's own library makes of them."""

import math
from collections.abc import Mapping

import classad2
import htcondor2  # noqa: F401  (It registers countMatches and the string-list functions.)

from pilotage import classad
from pilotage.classad.functions import FUNCTIONS
from pilotage.classad.operators import BINARY

MY = """[
    Cpus = 4; Load = 0.75; Name = "slot1@Node-7"; Fast = true; Tags = {"ssd", "ib", 3};
    Twice = cpus * 2; Theirs = TARGET.Size + 1; Both = "mine"; Borrowed = Owner;
    Wanted = Capability >= 7; Common = [Capability = 8.0; Cores = Cpus; Own = MY.Capability];
    Devices = {[Capability = 6.1], [Capability = 8; Id = "b"], [Other = 1]}
]"""
TARGET = '[Size = 10; Owner = "ann"; Both = "theirs"; Back = TARGET.Cpus - MY.Size; Zero = 0]'

NAMES = """
    Cpus cpus LOAD Name Fast Twice Theirs Both Borrowed Size Owner Back Zero Missing Wanted
    MY.Cpus my.Both MY.Owner TARGET.Both target.Size TARGET.Cpus TARGET.Back Common.Capability
    Common.Cores Common.Own Common.Missing Capability
""".split()  # noqa: SIM905
NUMBERS = "0 1 2 3 7 64 -1 -5 1000 0.0 0.5 2.5 -3.5 1e3 1e-3 true false".split()  # noqa: SIM905
EXTREMES = ["9223372036854775807", "(-9223372036854775807 - 1)", "1e308", 'real("NaN")']
STRINGS = [
    f'"{text}"'
    for text in (
        *("", "a", "A", "abc", "ABC", "b", "_", "12", " 3.5x", "-2", "true", "1.10", "1.9"),
        *("a,b", "a, B c", "1,2, 4", "1;2.5", ",a,, b,", ",", ";", "i", "<", "is", "=="),
        *("^a", "c$", "(a)(b)?", "[[:digit:]]+", "(", r"\\1-", r"q\"\n"),
    )
]
COLLECTIONS = ["Tags", "Devices", "Common", "{}", "{1, 2.5}", "{3, 1, undefined}", '{"a", "B"}']
ATOMS = [NAMES, NUMBERS, NUMBERS, STRINGS, COLLECTIONS, ["undefined", "error", *EXTREMES]]
OPERATORS = [*BINARY, "&&", "||", "&&", "||", "is", "isnt"]


def random_expression(random, depth):
    """Text with few parentheses, so that precedence decides."""

    def sub():
        return random_expression(random, random.randrange(depth))

    if not depth:
        return random.choice(random.choice(ATOMS))
    return random.choice(
        [
            lambda: f"{sub()} {random.choice(OPERATORS)} {sub()}",
            lambda: f" {random.choice(OPERATORS)} ".join([sub(), sub(), sub()]),
            lambda: f"{random.choice('-+!~')} {sub()}",
            lambda: f"({sub()})",
            lambda: f"{sub()} ? {sub()} : {sub()}",
            lambda: f"ifThenElse({sub()}, {sub()}, {sub()})",
            lambda: f"{sub()} ?: ({sub()})",
            lambda: f"{{{sub()}, {sub()}}}[{sub()}]",
            lambda: f"[x = {sub()}; y = x].{random.choice(['x', 'Y', 'Cpus'])}",
            lambda: f"countMatches(({sub()}), {random.choice(['Devices', sub()])})",
            lambda: f"countMatches({random.choice(['Wanted', 'MY.Wanted', 'Fast'])}, Devices)",
            lambda: random_call(random, random.choice(list(FUNCTIONS)), sub),
        ]
    )()


def random_call(random, name, argument):
    counts = [count for count in range(5) if FUNCTIONS[name].takes(count)]
    return f"{name}({', '.join(argument() for _ in range(random.choice(counts)))})"


def comparable(value):
    """A form in which values are equal only if their types are too."""
    if isinstance(value, classad2.Value | type(classad.ERROR)):
        return value.name.lower()
    if isinstance(value, classad2.ExprTree):
        return comparable(value.eval())
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, Mapping):
        return {name.lower() for name in value}
    if isinstance(value, str) and "[ " in value:  # HTCondor writes an ad in no fixed order.
        return sorted(value)
    return type(value), "nan" if isinstance(value, float) and math.isnan(value) else value


def theirs(text):
    my = classad2.ClassAd(MY)
    my["Result"] = classad2.ExprTree(text)
    return comparable(classad2.ExprTree("Result").eval(my, classad2.ClassAd(TARGET)))


def ours(text, my=classad.parse_ad(MY), target=classad.parse_ad(TARGET)):  # noqa: B008
    return comparable(classad.evaluate(text, my, target))
