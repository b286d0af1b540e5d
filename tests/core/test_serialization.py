import functools
import pickle
import socket
import threading

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pilotage.errors import PilotageError
from pilotage.processes.framing import BlockingChannel
from pilotage.serialization import functions, payloads
from pilotage.serialization.failures import Failure
from pilotage.serialization.functions import FunctionCache, FunctionReceiver, FunctionSender


def in_main(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


def call_as_sent(cache, function):
    return payloads.load(cache.get(function).payload)()


def test_an_unchanged_function_is_pickled_once(monkeypatch):
    main = in_main("import math\nN = (1, 'a')\ndef g(): return N\ndef f(x=2): return math.pi, g()")
    cache, dumps = FunctionCache(), []
    monkeypatch.setattr(
        functions, "dump", lambda *a, **k: dumps.append(a) or payloads.dump(*a, **k)
    )
    assert len({cache.get(main["f"]) for _ in range(5)}) == len(dumps) == 1


def test_every_kind_of_change_reaches_the_pickle():
    main = in_main(
        "A, B = 1, [1]\n"
        "def inner(): return A\n"
        "def f(x=0, *, y=0): return x + y + inner() + getattr(f, 'z', 0)\n"
        "def mutable(): return sum(B)\n"
        "def later(): return C\n"
        "class K: v = 1\n"
        "def of_class(): return K.v\n"
    )
    cache, f = FunctionCache(), main["f"]
    changes = ["", "A = 2", "f.__defaults__ = (1,)", "f.__kwdefaults__['y'] = 1", "f.z = 1"]
    changes += ["f.z = 2", "inner.__code__ = (lambda: 3).__code__"]
    for expected, change in enumerate(changes, 1):
        exec(change, main)
        assert call_as_sent(cache, f) == expected

    for name, change in ("mutable", "B.append(1)"), ("later", "C = 2"), ("of_class", "K.v = 2"):
        before = cache.get(main[name])
        exec(change, main)
        assert cache.get(main[name]) is not before and call_as_sent(cache, main[name]) == 2

    partial = functools.partial(dict, a=1)
    cache.get(partial)
    partial.keywords["b"] = 2
    assert call_as_sent(cache, partial) == {"a": 1, "b": 2}


def test_a_function_that_rebinds_its_closure_is_loaded_afresh():
    count = 0

    def counts():
        nonlocal count
        count += 1

    assert not FunctionCache().get(counts).reusable
    assert FunctionCache().get(lambda: count).reusable


@given(st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=5), max_size=20))
def test_both_ends_of_a_stream_agree_on_its_functions(batches):
    known = [functions.Function(n, "f", b"", True) for n in range(3001)]
    sender, receiver = FunctionSender(), FunctionReceiver()
    for batch in [range(1020), *batches]:
        sent = [known[n] for n in batch]
        assert receiver.unpack(sender.pack(sent)) == sent


def test_waiting_tasks_share_one_copy_of_a_large_argument():
    array, text = np.zeros(500_000), "x" * 500_000
    first, second = (payloads.dump_arguments((array, text), {}) for _ in range(2))
    assert all(a is b for a, b in zip(first.parts, second.parts, strict=True))
    array[12345] = 1
    assert payloads.load(payloads.dump_arguments((array,), {}))[0][0].sum() == 1
    assert payloads.load(first)[0][0].sum() == 0


def test_a_message_with_large_buffers_crosses_a_socket():
    arrays = [np.arange(n) for n in (0, 10, 100_000, 1_000_000)]
    left, right = socket.socketpair()
    with left, right:
        writer = threading.Thread(target=BlockingChannel(left).send, args=[payloads.dump(arrays)])
        writer.start()
        received = payloads.load(BlockingChannel(right).receive())
        writer.join()
    assert all(map(np.array_equal, arrays, received))


def test_an_exception_that_cannot_be_rebuilt_arrives_as_text():
    class Stubborn(Exception):
        def __reduce__(self):
            return int, ("nonsense",)

    error = pickle.loads(pickle.dumps(Failure.raised(Stubborn("the real cause")))).exception()
    assert isinstance(error, PilotageError) and "Stubborn: the real cause" in str(error)
