import pickle
import random

import numpy
import pytest
from classad_oracle import STRINGS, ours, random_call, random_expression, theirs
from hypothesis import given, settings
from hypothesis import strategies as st

from pilotage import ConfigError, classad
from pilotage.classad import ERROR, UNDEFINED, evaluate, parse_ad
from pilotage.classad.compiler import expression_from
from pilotage.classad.functions import FUNCTIONS, patterns


def disagreements(texts):
    return [(text, ours(text), theirs(text)) for text in texts if ours(text) != theirs(text)]


@pytest.mark.parametrize("seed", range(4))
def test_generated_expressions_agree_with_htcondor(seed):
    rng = random.Random(seed)
    assert disagreements(random_expression(rng, rng.randint(1, 4)) for _ in range(2000)) == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_agrees_with_htcondor(name):
    rng = random.Random(name)

    def argument():
        return rng.choice(STRINGS) if rng.random() < 0.4 else random_expression(rng, 0)

    assert disagreements(random_call(rng, name, argument) for _ in range(120)) == []


def test_rare_syntax_agrees_with_htcondor():
    texts = [
        *('"a" "b"', r'"\101\q\t"', "'Cpus'", "1 /* x */ + .5", "[a = 1;; A = 2].a", "5 ? : 1 + 2"),
        *("[Cpus = 9; x = parent.Cpus].x", 'Common["capability"]'),
        *("Devices.Capability", "[a = b; b = a].a", "size()", "ifThenElse(1)", 'size("é")'),
        *("evalInEachContext(Capability * 2, Devices)", "countMatches(Size > 1, Devices)"),
    ]
    assert disagreements(texts) == []


def test_an_expression_that_is_written_out_reads_back_the_same():
    rng = random.Random(0)
    for _ in range(500):
        expression = expression_from(random_expression(rng, 3))
        assert expression_from(str(expression)).tree == expression.tree


def test_python_values_go_in_and_come_out():
    ad = {"n": numpy.int64(2), "ok": numpy.True_, "none": None, "l": (1, [2.5]), "t": {"X": "y"}}
    assert evaluate("{n, ok, none, l}", ad) == [2, True, UNDEFINED, [1, [2.5]]]
    assert evaluate("ok", ad) is True
    assert evaluate("[n = 9; x = .n].x", ad) == 2
    assert evaluate("T", ad)["x"] == "y"
    assert evaluate("s", {"s": "1 + 1"}) == "1 + 1"
    assert not UNDEFINED and not ERROR and pickle.loads(pickle.dumps(ERROR)) is ERROR


@pytest.mark.parametrize(
    "arguments", [(None,), ("a", "a = 1"), ("a", {"a": object()}), ("a", {1: 2})]
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ConfigError):
        evaluate(*arguments)


@pytest.mark.parametrize(
    "text",
    [
        'Name = "a b"\nCount = 2\nTwice = count * 2\nSub = [ x = {1,\n 2} ]\n',
        '\ufeff# note\r\n\r\n  Name="a b"\r\nCount=2;\r\nTwice=Count*2 # note\r\nSub=[x={1,2};]',
        '# note\n// note\n[ Name = "a b"; Count = 2;\n Twice = Count * 2; Sub = [x = {1, 2}]; ]\n',
    ],
)
def test_both_syntaxes_of_an_ad(text):
    ad = parse_ad(text)
    assert list(ad) == ["Name", "Count", "Twice", "Sub"]
    assert (ad["NAME"], ad["twice"], ad["sub"]["X"]) == ("a b", 4, [1, 2])
    assert "COUNT" in ad and ad.get("missing") is None
    assert pickle.loads(pickle.dumps(ad)) == ad


def test_a_backslash_is_itself_in_the_old_syntax():
    assert dict(parse_ad('a = "C:\\new\\"\nb = "say \\"hi\\" now"')) == {
        "a": "C:\\new\\",
        "b": 'say "hi" now',
    }


def test_a_parsed_ad_keeps_its_expressions():
    assert evaluate("Fits", parse_ad("Fits = TARGET.Size < 3"), {"size": 2}) is True


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Memory >", "line 1, column 9: expected a value, not the end"),
        ("a &&\n  (b || )", "line 2, column 9"),
        ("Memory > 4GB", "column 10: a number .* takes no unit"),
        ('Arch = "X86_64"', "column 6: .* write =="),
        ("a and b", "column 3: .* Write &&"),
        ('a == "open', "column 6: this string is never closed"),
        ("a @ b", "column 3: unexpected '@'"),
        ('1 + regxp("a", b)', r"column 5: the function regxp\(\) .* Did you mean 'regexp'"),
        ("__import__('os')", "not supported"),
        ("9" * 5000, "64 bits"),
        ("(" * 5000 + "1" + ")" * 5000, "nested more than"),
        ("!" * 5000 + "a", "nested more than"),
        ("a" + ".b" * 5000, "nested more than"),
        ("a ? b : " * 5000 + "c", "nested more than"),
        ("1+" * 60_000 + "1", "100,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_give_their_place(text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        evaluate(text)


def test_a_mistake_in_an_ad_gives_its_line():
    with pytest.raises(ConfigError, match="line 2, column 9: expected '=' after Warning"):
        parse_ad("a = 1\r\nWarning no driver")


@pytest.mark.parametrize(("left", "right"), ["()", "{}", ("[a=", "]"), ("int(", ")"), ("1?", ":0")])
def test_the_deepest_expression_that_is_allowed_can_be_evaluated(left, right):
    expression = expression_from(left * 119 + "1" + right * 119)
    assert evaluate(str(expression)) is not ERROR and expression.names == set()


def test_a_long_flat_expression_is_not_deep():
    assert evaluate(" || ".join(f"n == {n}" for n in range(5000)), {"n": 4999}) is True


@pytest.mark.parametrize("rule", ["a{0} = a{1} + a{1}", "a{0} = {{a{1}, a{1}}}", "a{0} = a{1}"])
def test_runaway_attributes_are_an_error(rule):
    count = 5000 if rule.count("{1}") == 1 else 60
    assert parse_ad("\n".join(rule.format(n, n + 1) for n in range(count)))["a0"] is ERROR


def test_runaway_strings_and_patterns_are_an_error(monkeypatch):
    assert evaluate("strcat(a, a, a)", {"a": "x" * 400_000}) is ERROR
    monkeypatch.setattr(patterns, "MAX_MATCH_SECONDS", 0.05)
    assert evaluate('regexp("^(a|aa)+$", s)', {"s": "a" * 200 + "b"}) is ERROR


@settings(max_examples=400)
@given(st.text("ab1 .,;:?=!<>&|+-*/%()[]{}\"'\\#\n\0é", max_size=12))
def test_any_text_is_read_or_refused_with_its_place(text):
    for read in evaluate, lambda each: dict(classad.parse_ad(each)):
        try:
            read(text)
        except ConfigError as error:
            assert str(error).startswith("line ")
