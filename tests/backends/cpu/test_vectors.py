import itertools
import platform

import numpy as np
import pytest
from llvmlite import binding

from grouphead.backends.cpu import jit
from grouphead.backends.cpu.vectors import DECLARATIONS, FLOATS, LANES, VectorCode
from grouphead.ir.expressions import Function
from tests.backends.oracles import FORMULAS

UNARY = [Function[name] for name in ("EXP", "EXPM1", "LOG", "LOG1P", "TANH", "ERF", "SIN", "COS")]
LIMITS = np.finfo(np.float32)
EDGES = [0, LIMITS.smallest_subnormal, LIMITS.tiny, 0.5, 1, 1 + LIMITS.eps, 1 - LIMITS.epsneg, 2, 3]
EDGES += [2.5, 87.4, 88.72283, 88.72284, 103.9, 104, 2**24 - 1, 2**24, LIMITS.max, np.inf, np.nan]
EDGES = np.float32([*EDGES, *np.negative(EDGES)])

LOOP = """
define void @fused_loop(ptr %data) {{
entry:
  %count = load i32, ptr %data
  br label %body
body:
  %i = phi i32 [1, %entry], [%next, %body]
  %first = getelementptr [2 x {kind}], ptr %data, i32 %i, i32 0
  %second = getelementptr [2 x {kind}], ptr %data, i32 %i, i32 1
  %x = load {kind}, ptr %first, align 4
  %y = load {kind}, ptr %second, align 4
  {lines}
  store {kind} {result}, ptr %first, align 4
  %next = add i32 %i, 1
  %goes = icmp ult i32 %i, %count
  br i1 %goes, label %body, label %done
done:
  ret void
}}
"""


def module_of(function):
    code = VectorCode()
    result = code.apply(function, *["%x", "%y"][: 1 + (function is Function.POWER)])
    return DECLARATIONS + LOOP.format(kind=FLOATS, lines="\n".join(code.lines), result=result)


@pytest.fixture(
    params=[None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("x86-64", "x86-64-v3"))]
)
def compile_kernel(request, monkeypatch):
    """The oldest x86-64 has no fused multiply-add, and so rounds more often."""
    if request.param is None:
        return jit.compile_kernel
    if platform.machine() != "x86_64" or not binding.get_host_cpu_features()["avx2"]:
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: request.param)
    monkeypatch.setattr(binding, "get_host_cpu_features", binding.FeatureMap)
    return jit.compile_kernel.__wrapped__


def errors(kernel, function, *operands):
    """In units in the last place. Zeros, infinities and NaN must be just what float64 gives."""
    size = len(operands[0])
    data = np.zeros((-(-size // LANES) + 1, 2, LANES), np.float32)
    data.view(np.int32)[0] = len(data) - 1
    for place, operand in enumerate(operands):
        data[1:, place] = np.resize(operand, data[1:, place].shape)
    kernel(data.ctypes)
    got = data[1:, 0].ravel()[:size]
    with np.errstate(all="ignore"):
        exact = FORMULAS[function](*(operand.astype(np.float64) for operand in operands))
        rounded = exact.astype(np.float32)
        ordinary = np.isfinite(rounded) & (exact != 0)
        np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
        np.testing.assert_array_equal(*(np.signbit(x[exact == exact]) for x in (got, exact)))
        unit = np.spacing(np.minimum(abs(rounded), np.nextafter(LIMITS.max, 0)))
        return np.where(ordinary, abs(got - exact) / unit, 0)


def any_numbers(rng, count):
    return rng.integers(0, 1 << 32, count, np.uint32).view(np.float32)


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.name)
def test_a_function_is_within_three_units_everywhere(compile_kernel, function):
    rng = np.random.default_rng(0)
    ranges = [rng.uniform(-bound, bound, 30_000) for bound in (1, 5, 110)]
    quarter_turns = np.arange(3000) * np.pi / 2
    x = np.concatenate([EDGES, any_numbers(rng, 90_000), *ranges, quarter_turns], dtype=np.float32)
    assert errors(compile_kernel(module_of(function)), function, x).max() <= 3


def test_a_power_is_within_three_units_everywhere(compile_kernel):
    rng, count = np.random.default_rng(0), 30_000
    wide, near_one = abs(any_numbers(rng, count)), np.float32(1 + rng.normal(0, 1e-4, count))
    ordinary = np.float32(rng.uniform(0.5, 2, count))
    with np.errstate(all="ignore"):
        pairs = [
            np.transpose(list(itertools.product(EDGES, EDGES))),
            (any_numbers(rng, count), any_numbers(rng, count)),
            (rng.uniform(-9, 9, count), rng.integers(-50, 50, count)),
            # Results from underflow to overflow.
            *((x, rng.uniform(-110, 95, count) / np.log(x)) for x in (wide, near_one, ordinary)),
        ]
        x, y = np.concatenate(pairs, axis=1, dtype=np.float32)
    assert errors(compile_kernel(module_of(Function.POWER)), Function.POWER, x, y).max() <= 3


@pytest.mark.slow
@pytest.mark.parametrize("function", [*UNARY, Function.POWER], ids=lambda function: function.name)
def test_arm_has_vector_instructions_for_all_of_a_function(function):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
    assembly = machine.emit_assembly(binding.parse_assembly(module_of(function)))
    assert "fmla\tv" in assembly
    assert "\tbl\t" not in assembly
