"""Stands in for the cuDNN Frontend: one convolution to a graph, perhaps with a bias and a ReLU, or
one pass of attention in bfloat16.

It offers one engine, the worst that the caller allows: one that rounds to TF32, unless tensor cores
are deselected. Each writes all over its workspace. Tests may put others in `_ENGINES`. Its machine
has the runtimes of both CUDA 12 and 13, so a graph must be told the card's architecture.
"""

import ctypes
import itertools
from enum import Enum
from typing import NamedTuple

import numpy as np

from tests.emulator import attention, convolution, memory, queues, rounding
from tests.emulator.machine import MisuseError, machine

__version__ = "1.23.0"

data_type = Enum("data_type", "FLOAT BFLOAT16 INT32")
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum(
    "numerical_note",
    "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC "
    "FFT WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13",
)

_numbers = itertools.count(0x7D22_0000_0000, 0x10)
_queue_of_handle = {}

# Where x, the weights and y are among each pass's two operands and result.
_ROLES = {"fprop": (0, 1, 2), "dgrad": (2, 1, 0), "wgrad": (0, 2, 1)}


class _Engine(NamedTuple):
    """One that is not `deterministic` is off by a last bit, in places that differ between runs.

    `milliseconds` may be a function of the graph's arrays. `workspace` is by default the size of
    the first, up to 1 MiB. A `last_resort` is offered only where tensor cores are deselected.
    """

    name: str
    milliseconds: object = 0.01
    deterministic: bool = True
    runs: bool = True
    tensor_cores: bool = False
    workspace: int | None = None
    fuses: bool = True
    last_resort: bool = False


_ENGINES = (_Engine("eng1_k2=0", tensor_cores=True), _Engine("eng0", last_resort=True))


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    return 91900


def create_handle():
    handle = next(_numbers)
    _queue_of_handle[handle] = queues.find(0)
    return handle


def destroy_handle(handle, /):
    # The collector may come to a handle of an earlier test, whose cards are gone.
    if handle not in _queue_of_handle or _queue_of_handle[handle].card in machine.cards:
        _queue_of(handle)
    del _queue_of_handle[handle]


def set_stream(handle, stream):
    _queue_of(handle)
    machine.require_current(queues.find(stream).card, "the cuDNN stream")
    _queue_of_handle[handle] = queues.find(stream)


def _queue_of(handle):
    if handle not in _queue_of_handle:
        raise MisuseError(f"{handle} is no live cuDNN handle")
    machine.require_current(_queue_of_handle[handle].card, "the cuDNN handle")
    return _queue_of_handle[handle]


class tensor:
    def __init__(self):
        self._dim = self._stride = self._uid = self._type = None
        self._is_virtual, self._is_by_value = True, False

    def set_output(self, output, /):
        self._is_virtual = not output
        return self

    def set_dim(self, dim, /):
        self._dim = tuple(dim)
        return self

    def set_stride(self, stride, /):
        self._stride = tuple(stride)
        return self

    def set_data_type(self, data_type, /):
        self._type = data_type
        return self

    def get_uid(self):
        return self._uid or 0


class pygraph:
    def __init__(
        self, *, io_data_type, intermediate_data_type, compute_data_type, handle, sm_version=None
    ):
        self._handle, self._knows_card = handle, sm_version == 90
        self._stage = "described"
        self._type, self._attention = io_data_type, None
        self._bias, self._relu = (), False
        self._deselected, self._built = set(), set()

    def tensor(self, dim, stride, data_type=None, *, is_pass_by_value=False):
        made = tensor().set_output(True).set_dim(dim).set_stride(stride).set_data_type(data_type)
        made._is_by_value = is_pass_by_value
        return made

    def sdpa(
        self,
        q,
        k,
        v,
        *,
        attn_scale=None,
        bias=None,
        use_causal_mask=False,
        dropout=None,
        generate_stats=None,
    ):
        if not generate_stats or len(dropout or "ab") != 2:
            raise MisuseError("the stand-in makes stats, and takes dropout as a mask and a scale")
        given = {"q": q, "k": k, "v": v, "bias": bias}
        return self._attend(attention.forward, given, dropout, attn_scale, use_causal_mask, 2)

    def sdpa_backward(
        self,
        q,
        k,
        v,
        o,
        dO,
        stats,
        *,
        attn_scale=None,
        bias=None,
        use_padding_mask=False,
        seq_len_q=None,
        seq_len_kv=None,
        use_causal_mask=False,
        dropout=None,
        use_deterministic_algorithm=False,
    ):
        if len(dropout or "abc") != 3:
            raise MisuseError("the stand-in takes dropout as a mask, a scale and its inverse")
        given = {"q": q, "k": k, "v": v, "o": o, "do": dO, "stats": stats, "bias": bias}
        if not use_padding_mask == bool(seq_len_q) == bool(seq_len_kv):
            raise MisuseError("a padding mask and the two lengths go together")
        given |= {"seq_len_q": seq_len_q, "seq_len_kv": seq_len_kv}
        return self._attend(attention.backward, given, dropout, attn_scale, use_causal_mask, 3)

    def conv_fprop(self, image, weight, padding, stride, dilation):
        return self._add("fprop", image, weight, padding, stride, dilation)

    def conv_dgrad(self, loss, filter, padding, stride, dilation):
        return self._add("dgrad", loss, filter, padding, stride, dilation)

    def conv_wgrad(self, image, loss, padding, stride, dilation):
        return self._add("wgrad", image, loss, padding, stride, dilation)

    def bias(self, input, bias):
        self._bias = (bias,)
        return self._follow(input)

    def relu(self, input):
        self._relu = True
        return self._follow(input)

    def validate(self):
        self._advance("described", "validated")
        if any(t._is_virtual or t._dim is None or t._stride is None for t in self._tensors):
            raise MisuseError("the result needs set_output, set_dim and set_stride")

    def build_operation_graph(self):
        self._advance("validated", "lowered")
        (self._check_attention if self._attention else self._check_convolution)()
        for uid, each in enumerate(self._tensors + self._bias, start=1):
            each._uid = uid

    def _check_attention(self):
        q, k, v = self._tensors[:3]
        if any(each._type is not data_type.BFLOAT16 or each._dim[3] % 8 for each in (q, k, v)):
            raise cudnnGraphNotSupportedError("hidden_dim should be multiple of 8")
        if any(each._stride[3] != 1 for each in self._tensors):
            raise cudnnGraphNotSupportedError("The stride for the last dimension should be 1")

    def _check_convolution(self):
        x, weights, y = (self._tensors[role]._dim for role in _ROLES[self._kind])
        fits = len(x) in (4, 5) and x[1] % weights[1] == 0 and y[1] % (x[1] // weights[1]) == 0
        if not fits or y != convolution.output_shape(x, weights, *self._geometry):
            raise RuntimeError(f"CUDNN_STATUS_BAD_PARAM: {x} with {weights} does not give {y}")
        if any(bias._dim != (1, y[1], *[1] * (len(y) - 2)) for bias in self._bias):
            raise RuntimeError("CUDNN_STATUS_BAD_PARAM: the bias does not fit")

    def create_execution_plans(self, modes, /):
        self._advance("lowered", "listed")
        # As the real library's precompiled engines do, this fuses a ReLU only after a bias.
        if self._relu and not self._bias:
            raise cudnnGraphNotSupportedError("No valid engine configs")

    def deselect_numeric_notes(self, notes, /):
        self._advance("listed", "listed")
        self._deselected.update(notes)

    def check_support(self):
        self._advance("listed", "checked")
        if not self._knows_card:
            raise RuntimeError("Multiple libcudart libraries found: libcudart.so.12 and .13")
        if not any(map(self._allows, _ENGINES)):
            raise cudnnGraphNotSupportedError("No execution plans support the graph.")

    def get_execution_plan_count(self):
        self._advance("checked", "checked")
        return len(_ENGINES)

    def get_plan_name_at_index(self, index):
        return _ENGINES[index].name

    def build_plan_at_index(self, index):
        self._advance("checked", "checked")
        if not self._allows(_ENGINES[index]):
            raise cudnnGraphNotSupportedError("Deselecting execution plan")
        self._built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return self._workspace_bytes(self._engine(index))

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle):
        engine, queue, tensors = self._engine(index), _queue_of(handle), self._tensors + self._bias
        addresses = [tensor_to_device_buffer[each._uid] for each in tensors]
        on_device = [x for x, each in zip(addresses, tensors, strict=True) if not each._is_by_value]
        if any(type(address) is not int or address % 16 for address in (*on_device, workspace)):
            raise MisuseError("cuDNN needs addresses as ints, on 16-byte boundaries")
        if not engine.runs:
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        arrays = list(map(self._array, addresses, tensors))
        words = self._workspace_bytes(engine) // 4
        scratch = memory.floats(workspace, [max(words, 1)], "cuDNN's workspace")[:words]

        def run():
            time = engine.milliseconds
            queue.milliseconds += time(arrays) if callable(time) else time
            machine.engines[engine.name] += 1
            scratch.fill(np.nan)
            if self._attention:
                self._attention(arrays)
            else:
                rounding.write(arrays[2], self._compute(engine, *map(rounding.read, arrays)))
            scratch.fill(np.nan)

        queue.launch(run, "cuDNN")

    @np.errstate(all="ignore")
    def _compute(self, engine, first, second, out, bias=0):
        if engine.tensor_cores:
            first, second = rounding.to_tf32(first), rounding.to_tf32(second)
        result = np.empty(out.shape)
        x, weights, y = ((first, second, result)[role] for role in _ROLES[self._kind])
        convolution.compute(self._kind, x, weights, y, *self._geometry)
        if not engine.deterministic:
            result *= 1 + np.random.default_rng().integers(2, size=out.shape) * 2.0**-23
        return np.maximum(result + bias, 0) if self._relu else result + bias

    def _attend(self, compute, given, dropout, scale, causal, count):
        if dropout and not all(each._is_by_value for each in dropout[1:]):
            raise MisuseError("NVIDIA only ever passes dropout's scales by value")
        given |= zip(("mask", "scale", "scale_inv"), dropout or (), strict=False)
        given = {name: each for name, each in given.items() if each}
        results = [tensor() for _ in range(count)]

        @np.errstate(all="ignore")
        def run(arrays):
            inputs = dict(zip(given, map(rounding.read, arrays), strict=False))
            values = compute(**inputs, attn_scale=scale, causal=causal)
            for array, each in zip(arrays[len(given) :], values, strict=True):
                rounding.write(array, each)

        self._attention, self._tensors = run, (*given.values(), *results)
        return results

    def _array(self, address, tensor):
        """A scalar that is passed by value is read at the call, and a captured graph keeps that."""
        if tensor._is_by_value:
            return np.array(ctypes.c_float.from_address(address).value, np.float32)
        types = {data_type.BFLOAT16: np.uint16, data_type.INT32: np.int32}
        dtype = types.get(tensor._type or self._type, np.float32)
        return memory.floats(address, tensor._dim, "a cuDNN tensor", tensor._stride, dtype)

    def _allows(self, engine):
        is_exact = numerical_note.TENSOR_CORE in self._deselected
        return (
            (engine.deterministic or numerical_note.NONDETERMINISTIC not in self._deselected)
            and (engine.fuses or not self._bias)
            and not (engine.tensor_cores if is_exact else engine.last_resort)
        )

    def _engine(self, index):
        if index not in self._built:
            raise MisuseError(f"plan {index} was not built")
        return _ENGINES[index]

    def _follow(self, operand):
        if self._kind != "fprop" or operand is not self._tensors[2] or not operand._is_virtual:
            raise MisuseError("only the virtual result of a conv_fprop can be taken further")
        self._tensors = (*self._tensors[:2], tensor())
        return self._tensors[2]

    def _add(self, kind, first, second, *geometry):
        self._kind, self._geometry, self._tensors = kind, geometry, (first, second, tensor())
        return self._tensors[2]

    def _advance(self, expected, then):
        _queue_of(self._handle)
        if self._stage != expected:
            raise MisuseError(f"this call needs a graph that is {expected}, not {self._stage}")
        self._stage = then

    def _workspace_bytes(self, engine):
        if engine.workspace is not None:
            return engine.workspace
        return min(4 * int(np.prod(self._tensors[0]._dim)), 1 << 20)
