"""Calls a user's layer as Caffe would, and keeps its blobs coherent around each call."""

import inspect
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from grouphead.backends.base import Backend
from grouphead.compiler.gradients import LayerGradients
from grouphead.compiler.graph import Node
from grouphead.errors import InputError, LayerError
from grouphead.host import scripts
from grouphead.ir.wiring import Value
from grouphead.layers.external import Python
from grouphead.runtime.blob import Blob, blob_over, slot_of
from grouphead.runtime.memory import HostCopies, SyncedMemory, hook_access, hook_device
from grouphead.runtime.python import generators
from grouphead.runtime.python.diffs import BottomDiff, Hooks, LayerParameter
from grouphead.runtime.python.layer import BlobList, Layer, LayerContext, describe_missing_hook
from grouphead.runtime.segment import LayerProgress
from grouphead.runtime.slot import Slot
from grouphead.spec.net import LayerSpec
from grouphead.user_code.loading import import_user_object, known_fix, message_of, user_traceback

_SETUP, _FORWARD, _BACKWARD = range(3)


class PythonLayer:
    """The layer sees its bottoms and parameters with private diffs, which the engine passes on.

    If `caffe_bottoms` are given, it sees those very blobs, and all that it writes to them counts.
    """

    def __init__(
        self,
        node: Node,
        slots: Mapping[Value, Slot],
        backend: Backend,
        python_path: Sequence[str],
        seed: int,
        caffe_bottoms: Sequence[Slot] | None = None,
    ) -> None:
        assert isinstance(node.layer, Python)
        self.node, self.nodes = node, (node,)
        self.copies = HostCopies()
        self._is_gpu, self._seed = backend.device.is_gpu, seed
        self._user_code = backend.user_code
        self._as_caffe = caffe_bottoms is not None
        self._sources = list(caffe_bottoms or [slots[bottom] for bottom in node.bottoms])
        self._tops = [slots[top] for top in node.tops]
        self._bottoms = list(map(self._own_bottom, node.bottoms, self._sources))
        self._stand_ins = [
            (index, own, source, own in self._tops)
            for index, (own, source) in enumerate(zip(self._bottoms, self._sources, strict=True))
            if own is not source
        ]
        self._hooks = Hooks()
        self._restore_generators: Callable[[], None] | None = None
        self._bottom_diffs = {
            own: BottomDiff(self._hooks, is_private=not self._as_caffe)
            for own in self._bottoms
            if own not in self._tops
        }
        for own, watcher in self._bottom_diffs.items():
            own.diff.on_lend = watcher
        blobs = {slot: blob_over(slot) for slot in self._bottoms + self._tops}
        self._bottom_blobs = [blobs[slot] for slot in self._bottoms]
        self._top_blobs = [blobs[slot] for slot in self._tops]
        self._own: list[Slot] = []
        self._parameters: list[LayerParameter] = []
        self._parameter_blobs: list[Blob] | None = None
        # Of several tops, one may get no gradient. In place, it must not inherit its bottom's.
        self._spare_diffs = {
            own.diff: SyncedMemory(backend, 0)
            for _, own, _, in_place in self._stand_ins
            if in_place and len(self._tops) > 1
        }
        self._wanted: LayerGradients | None = None
        self._weight_is_unchecked = any(weight not in (0, 1) for weight in node.loss_weights)
        self._context = LayerContext(
            node.name,
            node.layer.param_str,
            node.phase,
            backend.xp,
            backend.device,
            BlobList(backend),
        )
        layer_class = find_class(node.spec, node.layer, python_path)
        self._seed_generators(_SETUP)
        self.instance: Layer = self.call(instantiate, layer_class, self._context, node.spec)
        if node.layer.sharded is not None:
            self.instance.sharded = node.layer.sharded
        self._take_bottoms()
        self._run("setup", "reshape")
        self._refuse_hidden_parameters()
        self._own = [self._parameter_slot(blob) for blob in self._context.blobs]
        self._parameters = [LayerParameter(own, self._hooks) for own in self._own]
        self._parameter_blobs = list(self._context.blobs)
        self._context.blobs._is_set_up = True

    @property
    def initial_parameters(self) -> Sequence[Slot]:
        """The blobs that the layer made for itself."""
        return self._own

    def connect(self, stored: Sequence[Slot], wanted: LayerGradients | None) -> None:
        """Points the layer's own blobs at the net's parameters."""
        self._wanted = wanted
        for parameter, slot in zip(self._parameters, stored, strict=True):
            parameter.connect(slot)

    def require_hooks(self) -> None:
        """Finds a missing method without a pass. A job for GPUs may be checked on a CPU."""
        for hook in ("forward", "backward") if self._wanted else ("forward",):
            method = getattr(self.instance, self._variant(hook))
            if getattr(method, "__func__", None) is not getattr(Layer, hook):
                continue
            message = describe_missing_hook(self.instance, hook)
            if not hasattr(self.instance, f"{hook}_gpu"):
                raise self.node.spec.error(message, "layer")
            logging.getLogger("grouphead").warning(f'layer "{self.node.name}": {message}')

    def begin_pass(self, step: int, shard: int, num_shards: int) -> None:
        self._context.step, self._context.shard = step, shard
        self._context.num_shards = num_shards

    def reshape(self) -> None:
        self._seed_generators(_SETUP)
        self._take_bottoms()
        self._run("reshape")

    def forward(self) -> None:
        self._seed_generators(_FORWARD)
        self._take_bottoms()
        self._run("reshape", self._variant("forward"))

    def backward(self, progress: LayerProgress | None) -> None:
        wanted = self._wanted
        if wanted is None:
            return
        for slot, watcher in self._bottom_diffs.items():
            watcher.before_backward(slot.diff)
        for parameter in self._parameters:
            parameter.before_backward()
        for diff, spare in self._spare_diffs.items():
            spare.resize(diff.size)
            spare.assign(diff)
        self._seed_generators(_BACKWARD)
        self._run(self._variant("backward"), kind="backward")
        for index, own, source, _ in self._stand_ins:
            if wanted.propagate_down[index]:
                self._check_size(index)
                source.diff.assign(own.diff, add=wanted.adds[index])
        for diff, spare in self._spare_diffs.items():
            diff.assign(spare)
        for parameter, is_wanted in zip(self._parameters, wanted.param_diffs, strict=True):
            if is_wanted:
                parameter.stored.diff.assign(parameter.diff, add=True)
        if self._weight_is_unchecked:
            self._check_weight_was_read()
        if progress:
            progress(self.node.position)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs user code, and turns what it raises into an error that names the layer."""
        with self._user_code():
            return self._call(function, arguments)

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        outer = hook_device.set(self._context.device)
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            hook = getattr(function, "__name__", "a hook").replace("instantiate", "__init__")
            frames = user_traceback(error)
            is_ours = isinstance(error, InputError) and not frames
            cause = "" if is_ours else f"{hook} raised {type(error).__name__}: "
            raise LayerError(
                f"{cause}{message_of(error)}{known_fix(error)}",
                layer=self.node.name,
                user_traceback=frames,
            ) from error
        finally:
            hook_device.reset(outer)

    def _run(self, *hooks: str, kind: str = "early") -> None:
        for parameter in self._parameters:
            parameter.before_hooks()
        self._hooks.running = kind
        try:
            if self._hooks.kept:
                self._hooks.open_kept()
            with hook_access(self._memories, self.copies) if self._is_gpu else nullcontext():
                self._call_hooks(hooks)
        finally:
            self._hooks.running = ""
            if self._restore_generators:
                self._restore_generators()
                self._restore_generators = None
            for parameter in self._parameters:
                parameter.after_hooks()
            if self._hooks.opened:
                self._hooks.close()
        if self._parameter_blobs is not None and self._context.blobs != self._parameter_blobs:
            raise self.node.spec.error(
                "parameters can be added or replaced only in setup; move add_blob there, and "
                "change a value through self.blobs[i].data"
            )

    def _call_hooks(self, hooks: Sequence[str]) -> None:
        for hook in hooks:
            bottom, top = list(self._bottom_blobs), list(self._top_blobs)
            if self._wanted and hook.startswith("backward"):
                arguments: Sequence[Any] = (top, list(self._wanted.propagate_down), bottom)
            else:
                arguments = (bottom, top)
            self.call(getattr(self.instance, hook), *arguments)

    def _memories(self) -> set[SyncedMemory]:
        slots = self._bottoms + self._tops + self._own
        return {memory for slot in slots for memory in (slot.data, slot.diff)}

    def _variant(self, hook: str) -> str:
        return f"{hook}_gpu" if self._is_gpu and hasattr(self.instance, f"{hook}_gpu") else hook

    def _own_bottom(self, bottom: Value, source: Slot) -> Slot:
        """In place, as in Caffe, the bottom is the very blob that the top is."""
        for top, slot in zip(self.node.tops, self._tops, strict=True):
            if top.name == bottom.name:
                return slot
        if self._as_caffe:
            return source
        private = SyncedMemory(source.data.backend, source.data.size)
        return Slot(source.shape, source.data, private, "it is a bottom; reshape a top instead")

    def _take_bottoms(self) -> None:
        for _, own, source, in_place in self._stand_ins:
            own.reshape(source.shape)
            if in_place:
                own.data.assign(source.data)

    def _refuse_hidden_parameters(self) -> None:
        assigned = vars(self.instance).get("blobs")
        if isinstance(assigned, list | tuple) and any(
            isinstance(blob, Blob) and blob not in self._context.blobs for blob in assigned
        ):
            raise self.node.spec.error(
                "self.blobs was assigned, so nothing in it would learn; add to it with "
                "self.blobs.add_blob or self.blobs.extend"
            )

    def _parameter_slot(self, blob: object) -> Slot:
        if not isinstance(blob, Blob):
            raise self.node.spec.error(
                f"self.blobs holds a {type(blob).__name__}; add to it with self.blobs.add_blob"
            )
        if blob.device != self._context.device:
            raise self.node.spec.error(
                f'self.blobs holds a blob on "{blob.device}", but the net is on '
                f'"{self._context.device}"; make it with self.blobs.add_blob'
            )
        return slot_of(blob)

    def _seed_generators(self, purpose: int) -> None:
        # Python hashes a tuple of integers alike in every process.
        context = self._context
        turn = context.step, context.shard, self.node.random_stream, purpose
        key = hash((self._seed, *turn))
        if not (self._as_caffe and scripts.group):
            self._restore_generators = generators.keep() if scripts.group else None
            random.seed(key)
            np.random.seed(key & 0xFFFFFFFF)
        elif context.num_shards > 1 and (self.node.bottoms or self.instance.sharded):
            # A script's layers share its generators, as in Caffe. But this pass may be one that
            # other workers skip, and their generators must stay alike.
            self._restore_generators = generators.branch(turn)
        if self._is_gpu:
            context.xp.random.seed(key & 0xFFFFFFFF)

    def _check_size(self, index: int) -> None:
        if self._bottoms[index].diff.size != self._sources[index].diff.size:
            raise self.node.spec.error(
                f'bottom "{self.node.bottoms[index].name}" has another size than in forward, so '
                "its gradient cannot flow; a layer that resizes a blob cannot work in place",
                "top",
            )

    def _check_weight_was_read(self) -> None:
        self._weight_is_unchecked = False
        for top, weight in zip(self._tops, self.node.loss_weights, strict=True):
            if weight not in (0, 1) and not top.diff.was_lent:
                logging.getLogger("grouphead").warning(
                    f'layer "{self.node.name}" has loss_weight {weight:g}, but its backward never '
                    "reads top.diff, so its gradient is not weighted; multiply it by top[i].diff"
                )


def find_class(spec: LayerSpec, options: Python, python_path: Sequence[str]) -> type[Layer]:
    found = options.layer
    if isinstance(found, str):
        where = spec.origin.locate("module")
        found = import_user_object(options.module, found, python_path, where, spec.name)
    if not (isinstance(found, type) and issubclass(found, Layer)):
        name = getattr(options.layer, "__name__", options.layer)
        raise spec.error(
            f'"{name}" is not a layer class; declare it as `class {name}(grouphead.Layer)`, or '
            "derive it from grouphead.TracedLayer",
            "layer",
        )
    return found


def instantiate(layer_class: type[Layer], context: LayerContext, spec: LayerSpec) -> Layer:
    """The context is there before `__init__`, which may take Caffe's one argument or none."""
    layer = layer_class.__new__(layer_class)
    layer._grouphead_context = context
    parameters = list(inspect.signature(layer_class.__init__).parameters.values())[1:]
    wants_spec = any(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in parameters
    )
    layer_class.__init__(layer, *[spec] * wants_spec)
    return layer
