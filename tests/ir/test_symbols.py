"""Whatever code does with a symbol, a replay gives what that code would, or else refuses."""

import functools
import itertools
import math

import numpy as np
import pytest

from grouphead.ir.expressions import Constant, Position
from grouphead.ir.forms import recomputed, take_apart
from grouphead.ir.ops import Load, Map
from grouphead.ir.shapes import broadcast_shapes, contiguous_strides
from grouphead.ir.symbols import Tape, computed, distinct
from grouphead.ir.tensors import Tensor

RECORDED = {
    "arithmetic": lambda a, b: (a + 2 * b - 1) // 3 + a % b - -b,
    "a share": lambda a, b: 1 / (a * b),
    "a root": lambda a, b: a**-0.5 * b,
    "rounding": lambda a, b: math.ceil(a / 2) + round(b / 3) + math.trunc(-a / b),
    "divmod": lambda a, b: divmod(a, 4) + divmod(100, b),
    "a function": lambda a, b: computed(math.gcd, a, b),
    "NumPy's number": lambda a, b: np.float32(0.1) * a + b * np.int64(3),
    "strides": lambda a, b: contiguous_strides((a, 3, b)),
}
GUARDED = {
    "a branch": lambda a, b: a if a > b else 2 * b,
    "equality": lambda a, b: a + b if a == b else a - b,
    "a constant": lambda a, b: a * b if a == 4 else 0,
    "divisibility": lambda a, b: 8 if a * b % 8 == 0 else 1,
    "truth": lambda a, b: a - 4 or b,
    "sorting": lambda a, b: tuple(sorted([a, b, 5])),
    "distinct": lambda a, b: len(distinct([(a, 1), (b, 1), (4, 1)])),
    "a loop": lambda a, b: sum(b for _ in range(a)),
    "a set": lambda a, b: a in {3, 5},
    "a dictionary": lambda a, b: len({a: 0, b: 0}),
    "a cache": functools.cache(lambda a, b: a * b),
    "conversion": lambda a, b: float(a) + int(b / 2),
    "the math module": lambda a, b: math.sqrt(a) + b,
    "NumPy": lambda a, b: int(np.prod((a, b))) + int(np.arange(b).sum()),
    "an array": lambda a, b: int((np.ones(2) * a + b * np.ones(2)).sum()),
    "text": lambda a, b: f"{a} {b!r} " + str(b),
    "a method": lambda a, b: a.bit_length(),
    "repetition": lambda a, b: len([0] * a + b * [0]),
    "an index": lambda a, b: tuple(range(20))[a:][b],
    "its type": lambda a, b: a if isinstance(a, int) and isinstance(a / b, float) else 0,
}
PAIRS = list(itertools.product([3, 4, 5, 8], repeat=2))


def replays(function, first):
    tape = Tape(first)
    place = tape.place(function(*tape.inputs()))
    tape.close()
    return {pair: values[place] for pair in PAIRS if (values := tape.replay(pair))}


@pytest.mark.parametrize("name", RECORDED)
def test_arithmetic_serves_all_inputs(name):
    assert replays(RECORDED[name], (4, 5)) == {pair: RECORDED[name](*pair) for pair in PAIRS}


@pytest.mark.parametrize("name", GUARDED)
def test_no_look_at_a_value_goes_unrecorded(name):
    for first in PAIRS:
        served = replays(GUARDED[name], first)
        assert first in served
        assert served == {pair: GUARDED[name](*pair) for pair in served}


def test_shapes_broadcast_as_in_numpy():
    shapes = [shape for rank in range(3) for shape in itertools.product([0, 1, 2], repeat=rank)]
    for given in itertools.product(shapes, repeat=3):
        try:
            want = np.broadcast_shapes(*given)
        except ValueError:
            with pytest.raises(ValueError, match="do not broadcast"):
                broadcast_shapes(*given)
        else:
            assert broadcast_shapes(*given) == want


def scaled(factor, shape=(2, 3)):
    return Map(Tensor.new("y", shape), Tensor.new("x", shape) + factor)


def test_ops_have_one_form_if_only_their_storages_differ():
    x = Tensor.new("x", (2, 3))
    others = [scaled(-0.0), scaled(0.0, (3, 2)), Map(x, x + 0.0), Map(x, Position((2, 3)))]
    forms = [take_apart(op)[0] for op in (scaled(0.0), scaled(0.0), *others)]
    assert forms[0] is forms[1]
    assert len(set(forms)) == 5


def test_an_op_may_hold_nothing_in_which_a_length_could_hide():
    with pytest.raises(TypeError, match="cannot hold a function"):
        take_apart(Load(Tensor.new("y", (1,)), lambda: b""))


def test_code_that_sees_plain_numbers_runs_again_and_is_held_to_its_form():
    def lowered(out):
        (length,) = out.shape
        assert type(length) is int
        table = Load(out, np.arange(length, dtype=np.float32).tobytes())
        return (table, Map(out, out + Constant(math.sqrt(length)))) if length < 8 else (table,)

    tape = Tape([3])
    out = Tensor.new("y", tuple(tape.inputs()))
    form, numbers, storages = take_apart(recomputed(lowered, out))
    places = list(map(tape.place, numbers))
    tape.close()
    assert storages == [out.storage]
    values = tape.replay([4])
    (table, added), _ = form.build([values[place] for place in places])
    assert np.frombuffer(table.table, np.float32).tolist() == [0, 1, 2, 3]
    assert (added.out.shape, added.expression.operands[1].value) == ((4,), 2)
    assert tape.replay([8]) is None
