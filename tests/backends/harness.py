"""Runs a case on a back end and on a float64 model of its memory, and compares every element."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from grouphead.backends.base import ALIGNMENT
from grouphead.ir import ops
from grouphead.ir.tensors import Tensor
from tests.backends.oracles import ORACLES
from tests.backends.oracles_layers import LAYER_TOLERANCES
from tests.emulator import rounding

SENTINEL = 12352
"""Fills all that no tensor covers. Reading it spoils a result, and adding to it changes it."""

TOLERANCES = {
    ops.Map: 2e-6,
    ops.Reduce: 2e-5,
    ops.MatMul: 2e-5,
    ops.Scan: 2e-5,
    ops.SoftmaxForward: 1e-5,
    ops.Uniform: 0,
    ops.UpdateWeights: 2e-6,
    ops.ConvForward: 3e-5,
    ops.ConvBackwardData: 3e-5,
    ops.ConvBackwardWeights: 3e-5,
    ops.PoolForward: 5e-6,
    ops.PoolBackward: 2e-6,
    ops.Normalize: 5e-5,
    ops.NormalizeBackward: 5e-5,
    **LAYER_TOLERANCES,
}
"""The float32 error allowed, as a share of an element's size plus that of a small one nearby."""

BFLOAT16_ERROR = 2**-8
"""Half of the last place, which one rounding may cost."""


@dataclass(frozen=True)
class Case:
    """Ops to run in order. Inputs are standard normal, unless `given` says how to draw them.

    `inner_roundings` is how often the ops may round to bfloat16 on the way to a result.
    """

    name: str
    ops: tuple[ops.Op, ...]
    given: Mapping[Tensor, Callable] = field(default_factory=dict)
    inner_roundings: int = 0

    @property
    def steps(self):
        """The ops, with each loop's members in its place."""
        return [step for op in self.ops for step in getattr(op, "members", [op])]

    @property
    def storages(self):
        """Each storage, with its type if that is not the back end's own."""
        keys = {op.key.storage for op in self.ops if isinstance(op, ops.Uniform)}
        keys |= {op.random_key.storage for op in self.ops if getattr(op, "random_key", None)}
        used = (tensor.storage for op in self.steps for _, tensor in op.operands())
        types = {1: np.uint8, 8: np.uint8, 16: np.uint16}
        return {each: np.uint64 if each in keys else types.get(each.bits) for each in used}

    @property
    def unstored(self):
        """The storages that fused ops stand in for, and must leave alone."""
        return {op.unstored.storage for op in self.ops if hasattr(op, "unstored")}


def fixed(values):
    """A way to draw an input that always gives `values`."""
    return lambda _rng, _shape: values


def normal(mean=0.0, deviation=1.0):
    return lambda rng, shape: rng.normal(mean, deviation, shape)


def _sentinel(storage):
    return 1 if storage.is_integer else SENTINEL


def _integers(bits):
    return lambda rng, shape: rng.integers(2**bits, size=shape)


def _between_guards(change, values):
    inside = change(values[ALIGNMENT:-ALIGNMENT], bitorder="little")
    return np.concatenate([values[:ALIGNMENT], inside, values[-ALIGNMENT:]])


def _addresses(tensor):
    """Where each element lies in its storage's guarded buffer."""
    addresses = np.full(tensor.shape, ALIGNMENT + tensor.offset)
    for index, stride in zip(np.indices(tensor.shape, sparse=True), tensor.strides, strict=True):
        addresses = addresses + index * stride
    return addresses


def _updates_in_place(op):
    return isinstance(op, ops.UpdateWeights | ops.ConvBackwardWeights) or getattr(
        op, "accumulate", False
    )


class Trial:
    """A case, bound once to buffers that have a guard zone on either side."""

    def __init__(self, backend, case):
        self._backend, self._case = backend, case
        with backend.activate():
            self._buffers = {
                storage: backend.allocate(storage.nbytes // storage.itemsize + 2 * ALIGNMENT, dtype)
                for storage, dtype in case.storages.items()
            }
            self._upload(self._blank())
            memory = {key: self.unguarded(buffer) for key, buffer in self._buffers.items()}
            self._launches = [backend.bind(op, memory) for op in case.ops]
            for storage, values in self._download().items():
                assert (values == _sentinel(storage)).all(), f"binding wrote to {storage.name}"

    @staticmethod
    def unguarded(values):
        return values[ALIGNMENT:-ALIGNMENT]

    def inputs(self, seed):
        """The memory before a run: inputs drawn, and NaN in all that is to be overwritten."""
        rng = np.random.default_rng([zlib.crc32(self._case.name.encode()), seed])
        state = self._blank()
        # Backwards, so that a tensor's first use decides; and within an op, reading wins.
        for op in reversed(self._case.steps):
            overwritten = () if _updates_in_place(op) else op.outputs
            for name, tensor in sorted(op.operands(), key=lambda pair: pair[0] not in overwritten):
                draw = (
                    fixed(np.nan) if name in overwritten else self._case.given.get(tensor, normal())
                )
                if tensor.storage.is_integer:
                    draw = _integers(tensor.storage.bits)
                state[tensor.storage][_addresses(tensor)] = draw(rng, tensor.shape)
        return {
            s: rounding.to_bfloat16(each) if s.is_bfloat16 else each for s, each in state.items()
        }

    def run(self, state):
        with self._backend.activate():
            self._upload(state)
            for launch in self._launches:
                launch()
            return self._download()

    def check(self, seed):
        before = self.inputs(seed)
        after = self.run(before)
        model = {
            storage: values.astype(np.float64) if values.dtype.kind == "f" else values
            for storage, values in before.items()
        }
        written = {storage: np.zeros(len(values), bool) for storage, values in before.items()}
        for op in self._case.steps:
            with np.errstate(all="ignore"):
                results = ORACLES[type(op)](op, lambda x: np.array(model[x.storage][_addresses(x)]))
            for tensor, expected in results.items():
                addresses = _addresses(tensor)
                model[tensor.storage][addresses] = expected
                if tensor.storage in self._case.unstored:
                    if tensor.storage.is_bfloat16:
                        model[tensor.storage][addresses] = rounding.to_bfloat16(expected)
                    continue
                written[tensor.storage][addresses] = True
                if tensor == getattr(op, "notes", None):
                    continue
                actual = after[tensor.storage][addresses]
                _compare(op, tensor, actual, expected, self._case.inner_roundings)
                if tensor.storage.is_bfloat16:
                    # Later ops must see the rounded value.
                    model[tensor.storage][addresses] = after[tensor.storage][addresses]
        for storage, changed in written.items():
            np.testing.assert_array_equal(
                after[storage][~changed],
                before[storage][~changed],
                f"an input, a gap or a guard zone of {storage.name} changed",
            )

    def _blank(self):
        return {
            storage: np.full(
                storage.size + 2 * ALIGNMENT,
                _sentinel(storage),
                np.float32 if storage.bits < 32 else buffer.dtype,
            )
            for storage, buffer in self._buffers.items()
        }

    def _upload(self, state):
        for storage, values in state.items():
            stored = np.empty(len(values), self._buffers[storage].dtype)
            rounding.write(stored, values)
            if storage.bits == 1:
                stored = _between_guards(np.packbits, stored)
            self._backend.upload(self._buffers[storage], stored)

    def _download(self):
        state = {}
        for storage, buffer in self._buffers.items():
            values = rounding.read(self._backend.download(buffer))
            if storage.bits == 1:
                values = _between_guards(np.unpackbits, values)
            state[storage] = values.astype(np.float32) if storage.is_integer else values
        return state


def _compare(op, tensor, actual, expected, inner_roundings=0):
    precision = np.finfo(actual.dtype)
    tolerance = TOLERANCES[type(op)] * float(precision.eps / np.finfo(np.float32).eps)
    with np.errstate(over="ignore"):
        expected = np.asarray(expected).astype(actual.dtype).astype(np.float64)
    sizes = abs(expected[np.isfinite(expected) & (expected != 0)])
    small = np.quantile(sizes, 0.25, method="lower") if sizes.size else 0
    inner = inner_roundings * BFLOAT16_ERROR * sizes.max(initial=0)
    np.testing.assert_allclose(
        actual,
        expected,
        rtol=tolerance + BFLOAT16_ERROR * tensor.storage.is_bfloat16,
        # A GPU flushes subnormal numbers to zero.
        atol=tolerance * small + inner + float(precision.smallest_normal),
        err_msg=f"{type(op).__name__} gave a wrong {tensor.storage.name}",
    )
