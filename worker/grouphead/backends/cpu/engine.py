"""oneDNN's objects, each freed when the last launch that needs it is."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, Packable, aligned_zeros, view
from grouphead.backends.cpu.library import ArgumentRole, Dims, Enumerator, ExecArg, UnsupportedError
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor

_T = TypeVar("_T")

_SLOW_IMPLEMENTATIONS = ("ref", "nspc_bnorm")
_STEEPEST = float(np.finfo(np.float32).max)


class Handle(ctypes.c_void_p):
    """A pointer to one of oneDNN's objects."""


@dataclass(frozen=True)
class Attributes:
    """What a primitive does besides its own work, in this order.

    A `quick` ReLU turns minus infinity into NaN, and saves an exponential for each result.
    """

    add: bool = False
    ceiling: float | None = None
    relu: bool = False
    quick: bool = False


_PLAIN = Attributes()


class Scratch:
    """Memory that all launches share, since they run one at a time. Only they keep it alive."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()

    def take(self, size: int) -> HostArray:
        """A float32 block of `size` elements or more. Hold the block itself, not only a view."""
        for length, block in self._blocks.items():
            if length >= size:
                return block
        # Earlier launches keep their smaller blocks; powers of two bound those by the largest.
        length = 1 << (size - 1).bit_length()
        block = self._blocks[length] = aligned_zeros(length, np.dtype(np.float32))
        return block


class Engine:
    """One back end's engine, stream and scratch memory. Nothing here is shared between back ends.

    `staging` carries values between the primitives of one launch; `scratchpad` serves within one.
    oneDNN's own scratchpad would tie each primitive to the thread that made it.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.handle: Handle | None = None
        self.handle = self.create("engine", "engine_create", Enumerator.CPU, 0)
        self.stream = self.create(
            "stream", "stream_create", self.handle, Enumerator.STREAM_IN_ORDER
        )
        self.staging = Scratch()
        self.scratchpad = Scratch()
        self._known_attributes: dict[Attributes, Handle] = {}
        self._shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def create(self, kind: str, constructor: str, *arguments: object) -> Handle:
        """A new object. The engine and its arguments, arrays and objects too, all outlive it."""
        handle = Handle()
        getattr(self.library, f"dnnl_{constructor}")(ctypes.byref(handle), *arguments)
        destroy = getattr(self.library, f"dnnl_{kind}_destroy")
        # Unlike __del__, this keeps that order even when the collector frees a cycle.
        finalizer = weakref.finalize(
            handle, _destroy, destroy, handle.value, (arguments, self.handle)
        )
        finalizer.atexit = False
        return handle

    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gave for an equal key, as long as that is still in use."""
        made: _T | None = self._shared.get(key)
        if made is None:
            made = self._shared[key] = make()
        return made

    def layout(self, tensor: Tensor) -> Handle:
        """The memory descriptor of a tensor as it lies."""
        shape, strides = tensor.shape, tensor.strides

        def make() -> Handle:
            arguments = (len(shape), Dims(*shape), Enumerator.F32, Dims(*strides))
            return self.create("memory_desc", "memory_desc_create_with_strides", *arguments)

        return self.shared((shape, strides), make)

    def any_layout(self, shape: Shape) -> Handle:
        """A memory descriptor that leaves the layout to the primitive."""

        def make() -> Handle:
            arguments = (len(shape), Dims(*shape), Enumerator.F32, Enumerator.FORMAT_TAG_ANY)
            return self.create("memory_desc", "memory_desc_create_with_tag", *arguments)

        return self.shared((shape, None), make)

    def plan(
        self, kind: str, *arguments: object, attributes: Attributes = _PLAIN
    ) -> PrimitiveDescriptor:
        """Calls `dnnl_<kind>_primitive_desc_create`, and refuses code that NumPy outruns."""
        plan = self._plan(kind, self.handle, *arguments, self._attributes(attributes))
        if plan.implementation.startswith(_SLOW_IMPLEMENTATIONS):
            raise UnsupportedError(f"oneDNN has only {plan.implementation} for this {kind}")
        if attributes.add and plan.implementation.endswith(":sse41"):
            raise UnsupportedError("oneDNN's SSE4.1 code can crash as it adds to its output")
        return plan

    def reorder(self, source: Handle, target: Handle, *, add: bool = False) -> PrimitiveDescriptor:
        """A copy from `SRC` to `DST` that changes the layout."""
        attributes = self._attributes(Attributes(add=add))
        return self._plan("reorder", source, self.handle, target, self.handle, attributes)

    def _plan(self, kind: str, *arguments: object) -> PrimitiveDescriptor:
        handle = self.create("primitive_desc", f"{kind}_primitive_desc_create", *arguments)
        return PrimitiveDescriptor(self, handle)

    def _attributes(self, attributes: Attributes) -> Handle:
        if handle := self._known_attributes.get(attributes):
            return handle
        library = self.library
        post_ops = self.create("post_ops", "post_ops_create")
        if attributes.add:
            library.dnnl_post_ops_append_sum(post_ops, 1, 0, Enumerator.DATA_TYPE_UNDEF)
        append = library.dnnl_post_ops_append_eltwise
        # oneDNN's own ReLU turns a NaN into zero. An ELU whose lower branch is zero keeps it.
        if attributes.relu and not attributes.quick:
            append(post_ops, Enumerator.ELTWISE_ELU, 0, 0)
        if attributes.ceiling is not None:
            # A NaN becomes the lower bound, of which the next step makes a NaN again.
            append(post_ops, Enumerator.ELTWISE_CLIP, -np.inf, attributes.ceiling)
        if attributes.relu and (attributes.quick or attributes.ceiling is not None):
            # This is x * clip(_STEEPEST * x, 0, 1).
            append(post_ops, Enumerator.ELTWISE_HARDSWISH, _STEEPEST, 0)
        if attributes.relu:
            # This clears the sign of a zero.
            append(post_ops, Enumerator.ELTWISE_ABS, 0, 0)
        handle = self.create("primitive_attr", "primitive_attr_create")
        library.dnnl_primitive_attr_set_post_ops(handle, post_ops)
        library.dnnl_primitive_attr_set_scratchpad_mode(handle, Enumerator.SCRATCHPAD_MODE_USER)
        self._known_attributes[attributes] = handle
        return handle


@dataclass(frozen=True)
class PrimitiveDescriptor:
    """A primitive descriptor: an implementation, chosen for given shapes and layouts."""

    engine: Engine
    handle: Handle
    _layouts: dict[int, Handle] = field(default_factory=dict, init=False)

    @property
    def implementation(self) -> str:
        name = ctypes.c_char_p()
        query = self.engine.library.dnnl_primitive_desc_query
        query(self.handle, Enumerator.QUERY_IMPL_INFO_STR, 0, ctypes.byref(name))
        return (name.value or b"").decode()

    def layout(self, argument: int) -> Handle:
        """The memory descriptor of one argument. It belongs to the plan, and dies with it."""
        if (layout := self._layouts.get(argument)) is None:
            query = self.engine.library.dnnl_primitive_desc_query_md
            layout = Handle(query(self.handle, Enumerator.QUERY_EXEC_ARG_MD, argument))
            self._layouts[argument] = layout
        return layout

    def size(self, argument: ArgumentRole) -> int:
        """How many float32 elements hold one argument, with its padding."""
        size: int = self.engine.library.dnnl_memory_desc_get_size(self.layout(argument))
        return -(-size // 4)

    def packed(self, weights: Tensor, constant: Packable) -> HostArray:
        """Constant weights, in the layout that this plan has chosen for them."""
        engine = self.engine

        def pack(plain: HostArray, out: HostArray) -> Launch:
            reorder = engine.reorder(engine.layout(weights), self.layout(ArgumentRole.WEIGHTS))
            source = view(weights, {weights.storage: plain})
            return reorder.bind({ArgumentRole.SRC: source, ArgumentRole.DST: out})

        form = (
            weights.shape,
            weights.strides,
            weights.offset,
            ChosenLayout(self, ArgumentRole.WEIGHTS),
        )
        packed: HostArray = constant.packed(form, self.size(ArgumentRole.WEIGHTS), pack)
        return packed

    def bind(self, arrays: Mapping[int, HostArray]) -> Launch:
        """Fixes where each argument starts. All of a plan's launches share its code."""
        engine, (primitive, scratchpad) = self.engine, self._primitive
        roles, library = {**arrays, **scratchpad}, engine.library
        table, made = (ExecArg * len(roles))(), Handle()
        execute = library.dnnl_primitive_execute
        launch = functools.partial(execute, primitive, engine.stream, len(roles), table)
        # One finaliser for all the memories: making those is most of what a new shape costs.
        weakref.finalize(launch, _destroy_memories, self, table, roles).atexit = False
        for entry, (role, array) in zip(table, roles.items(), strict=True):
            start = array.ctypes.data
            library.dnnl_memory_create(ctypes.byref(made), self.layout(role), engine.handle, start)
            entry.arg, entry.memory = role, made
        return launch

    @functools.cached_property
    def _primitive(self) -> tuple[Handle, dict[int, HostArray]]:
        """The generated code, and the scratchpad if it needs one."""
        engine, size = self.engine, self.size(ArgumentRole.SCRATCHPAD)
        primitive = engine.create("primitive", "primitive_create", self.handle)
        return primitive, {ArgumentRole.SCRATCHPAD: engine.scratchpad.take(size)} if size else {}


def _destroy_memories(plan: PrimitiveDescriptor, table: Iterable[ExecArg], _needs: object) -> None:
    for entry in table:
        if entry.memory:
            plan.engine.library.dnnl_memory_destroy(entry.memory)


class ChosenLayout:
    """Equal for plans whose weights lie alike, as those for different image sizes mostly do."""

    def __init__(self, plan: PrimitiveDescriptor, role: ArgumentRole) -> None:
        # A copy, since the plan's own would keep its code alive.
        self._library = plan.engine.library
        self.handle = plan.engine.create("memory_desc", "memory_desc_clone", plan.layout(role))

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        equal = self._library.dnnl_memory_desc_equal
        return isinstance(other, ChosenLayout) and bool(equal(self.handle, other.handle))


def views(tensors: Mapping[ArgumentRole, Tensor | None], memory: Buffers) -> dict[int, HostArray]:
    """The arrays for `PrimitiveDescriptor.bind`, of those tensors that are present."""
    return {role: view(tensor, memory) for role, tensor in tensors.items() if tensor is not None}


def _destroy(destroy: Callable[[int | None], object], address: int | None, _needs: object) -> None:
    destroy(address)
