"""An ONNX model as layers and their weights."""

import dataclasses
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from grouphead.errors import InputError, Location
from grouphead.formats.onnx import attention
from grouphead.formats.onnx.files import (
    Node,
    array_of,
    dtype_of,
    load_model,
    needed,
    nodes_of,
    notes_of,
    opset_of,
)
from grouphead.formats.onnx.initializers import Initializers, is_made_up
from grouphead.formats.onnx.lengths import Length, Sizes, quotient
from grouphead.formats.onnx.matrix_operators import is_training_norm
from grouphead.formats.onnx.net import Net
from grouphead.formats.onnx.samples import NotPerSampleError, Samples
from grouphead.formats.onnx.step import Step
from grouphead.formats.onnx.translation import Translator, Workspace
from grouphead.formats.onnx.values import Blob, Weight, is_integer
from grouphead.formats.pretrained_model import Pretrained
from grouphead.formats.translation.drafts import Computed, Draft, Unavailable, finish
from grouphead.formats.translation.operator import one_line_each
from grouphead.spec.base import Origin
from grouphead.spec.files import StrPath
from grouphead.spec.net import NetSpec, check_layer_count
from grouphead.spec.validation import validate

_RESERVED = ("data", "scores", "label", "loss", "accuracy")
"""A job that fine-tunes the model has blobs of these names."""

_AFTER_HEAD = ("Reshape", "Split", "Pooling", "ReLU", "Dropout", "Softmax")
_IMAGE_SIDE, _SEQUENCE_LENGTH, _LONGEST_TRIED = 224, 16, 1024
_SIZE_BLIND = {"Convolution", "BatchNormalization", "InnerProduct", "Eltwise", "Concat", "Scale"}
_SIZE_BLIND |= {"ReLU", "Clip", "Sigmoid", "Dropout", "Input", "Softmax", "PReLU", "GELU", "Swish"}


def read_onnx(path: StrPath, where: Location | None = None) -> Pretrained:
    """`where` is the place that names the file."""
    model, origin = load_model(Path(path), where), Origin(file=str(path))
    try:
        return _Reader(model, origin, any_batch=True).read()
    except NotPerSampleError:
        return _Reader(model, origin, any_batch=False).read()


class _Reader:
    """With `any_batch`, a batch size that the model has fixed is made free."""

    def __init__(self, model: Any, origin: Origin, any_batch: bool) -> None:
        self._model, self._origin, self._any_batch = model, origin, any_batch
        self._inputs = self._declared_inputs()
        first = next((each.shape[0] for each in self._inputs if each.shape), None)
        samples = Samples(first if isinstance(first, Length) else None)
        if any_batch and isinstance(first, int) and first:
            samples = Samples(Length.free("batch"), first)
            self._inputs = [
                dataclasses.replace(x, shape=(samples.count, *x.shape[1:]))
                if x.shape[:1] == (first,)
                else x
                for x in self._inputs
            ]
        self._nodes = nodes_of(model.graph.node, opset_of(model), origin)
        self._initializers = Initializers(model, self._nodes)
        # A BatchNorm that keeps no statistics is in training mode in any export.
        norms = (x for x in self._nodes if is_training_norm(x) and x.inputs[3:])
        self._net = Net(samples, was_training=any(not is_made_up(x.inputs[3]) for x in norms))
        if self._inputs:
            self._net.append(Draft("data", "Input", (), self._inputs, {}, origin), self._inputs)

    def read(self) -> Pretrained:
        outputs = self._outputs()
        names = self._names(outputs)
        drafts = _with_sharing(_live(self._net.drafts, outputs))
        check_layer_count(len(drafts), self._origin)
        sizes = self._example_sizes(drafts)
        if self._inputs:
            shapes = [[*map(sizes, each.shape)] for each in self._inputs]
            declared = dataclasses.replace(drafts[0], options={"shape": shapes})
            drafts[:1] = [declared, *self._guard(drafts)]
        read = {bottom for draft in drafts for bottom in draft.bottoms}
        if spare := [
            x for draft in drafts for x in draft.tops if x not in read and x not in outputs
        ]:
            drafts.append(Draft("unused", "Silence", spare, (), {}, self._origin))
        layers, weights = finish(drafts, names)
        settings = {"name": Path(str(self._origin.file)).stem, "layers": layers}
        net = validate(NetSpec, settings | {"origin": self._origin}, self._origin)
        task, head = self._task(outputs, sizes)
        trained = {
            x.name for each in self._net.weights_of.values() for x in each if isinstance(x, Weight)
        }
        places = [at for at, draft in enumerate(drafts) if head in draft.tops]
        return Pretrained(
            net,
            weights,
            tuple(names[each] for each in outputs),
            task,
            layers[places[0]].name if places else None,
            _class_names(self._model, [y.shape[1] for y in outputs if len(y.shape) > 1]),
            files=_tokenizer(Path(str(self._origin.file))) if task == "language" else {},
            own_channel_order=_own_channel_order(self._model),
            normalizes=self._initializers.normalize(),
            fixed_scalars=tuple(x for x in self._initializers.scalars() if x not in trained),
        )

    def _error(self, message: str) -> InputError:
        return InputError(message, self._origin.locate())

    def _declared_inputs(self) -> list[Blob]:
        graph, free, inputs = self._model.graph, dict[str, Length](), []
        stored = {each.name for each in graph.initializer}
        for each in (each for each in graph.input if each.name not in stored):
            tensor, shape = each.type.tensor_type, list[Any]()
            if not tensor.HasField("shape"):
                raise self._error(
                    f'the input "{each.name}" must be a tensor that declares its axes'
                )
            for axis, dim in enumerate(tensor.shape.dim):
                is_named = dim.dim_param not in ("", "?", "None")
                name = dim.dim_param if is_named else f"{each.name}_{axis}"
                is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                shape.append(
                    dim.dim_value if is_fixed else free.setdefault(name, Length.free(name))
                )
            try:
                inputs.append(Blob(each.name, tuple(shape), dtype_of(tensor.elem_type)))
            except ValueError as error:
                raise self._error(f'the input "{each.name}": {error}') from None
        return inputs

    def _outputs(self) -> list[Blob]:
        graph, initializers = self._model.graph, self._initializers
        workspace: Workspace = {each.name: each for each in self._inputs}
        for tensor in graph.initializer:
            try:
                workspace[tensor.name] = initializers.add(tensor.name, array_of(tensor))
            except (ValueError, TypeError) as error:
                fault = self._error(f'the initializer "{tensor.name}" cannot be read: {error}')
                workspace[tensor.name] = Unavailable(fault)
        names, opset = [each.name for each in graph.output], opset_of(self._model)
        translator = Translator(self._net, initializers)
        translator.run(needed(self._nodes, names), workspace)
        if translator.unsupported:
            raise self._error(
                "these operators are not supported; export the model without them, and do their "
                "work before or after it:" + one_line_each(translator.unsupported)
            )
        outputs: list[Blob] = []
        for name in names:
            if name not in workspace:
                raise self._error(f'nothing makes the output "{name}"')
            op = Node("Output", name, (name,), (name,), {}, self._origin, None, opset, "", {})
            step = Step(op, [workspace[name]], net=self._net, stored=[])
            if isinstance(step.value(), list):
                raise self._error(f'the output "{name}" is a sequence, but must be a tensor')
            outputs.append(step.blob(step.value()))
        # Each is a top of its own that nothing reads, since that is what makes it an output.
        read = {x for draft in _live(self._net.drafts, outputs) for x in draft.bottoms}
        for at, blob in enumerate(outputs):
            if blob in read or blob in (*self._inputs, *outputs[:at], *outputs[at + 1 :]):
                outputs[at] = step.layer("Split", blob)
                read.add(blob)
        samples = self._net.samples
        if samples.exported and any(x.shape[:1] != (samples.count,) for x in outputs):
            raise NotPerSampleError
        return outputs

    def _names(self, outputs: Sequence[Blob]) -> dict[Computed, str]:
        names: dict[Computed, str] = {x: x.name for x in self._inputs}
        if len(self._inputs) == 1:
            names[self._inputs[0]] = "data"
        for blob, declared in zip(outputs, self._model.graph.output, strict=True):
            name = "scores" if len(outputs) == 1 else declared.name
            names[blob] = f"{name}#out" if name in names.values() else name
        return names | {Computed(name): name for name in _RESERVED}

    def _example_sizes(self, drafts: Sequence[Draft]) -> Sizes:
        """Lengths for the free axes that the model can take. The Input layer declares them."""
        samples, equal = self._net.samples, self._net.equal
        firsts = {x.shape[0] for x in self._inputs if x.shape}
        known = dict.fromkeys(firsts, samples.exported or 1)
        axes = {n for x in self._inputs for n in x.shape if isinstance(n, Length)}
        for (a, b), axis in itertools.product([*equal, *(pair[::-1] for pair in equal)], axes):
            # An exporter may have written the example's length into a reshape.
            if isinstance(b, int) and isinstance(times := quotient(a, axis), int):
                known |= {axis: b // times} if 0 < times <= b else {}
        tops: Iterator[Any] = (top for draft in drafts for top in draft.tops)
        free = {length for top in tops for length in top.shape if isinstance(length, Length)}
        is_image = any(len(each.shape) == 4 for each in self._inputs)
        usual = _IMAGE_SIDE if is_image else _SEQUENCE_LENGTH
        for length in (usual, *range(2, _LONGEST_TRIED), *(2**n for n in range(10, 17)), usual):
            sizes = Sizes(defaultdict(itertools.repeat(length).__next__, known).__getitem__)
            try:
                if all(sizes(a) == sizes(b) for a, b in equal) and all(sizes(n) > 0 for n in free):
                    break
            except (ArithmeticError, ValueError, TypeError):
                continue
        return sizes

    def _guard(self, drafts: Sequence[Draft]) -> list[Draft]:
        """The layers may rely on every length that the model fixes, and would not all notice."""
        is_blind = self._any_batch and all(map(_is_size_blind, drafts))
        shapes = [[n if isinstance(n, int) else str(n) for n in x.shape] for x in self._inputs]
        named = [n for shape in shapes for n in shape if isinstance(n, str)]
        if is_blind or len(set(named)) == sum(map(len, shapes)):
            return []
        reason = "the model was exported for that; export it with dynamic axes to feed it others"
        if not self._any_batch:
            reason = (
                "the model was exported for that, and cannot be shown to treat each sample by "
                "itself; export it with a dynamic batch axis, or make batches of that size"
            )
        options = {"shape": shapes, "reason": reason}
        return [Draft("shapes", "RequireShape", self._inputs, (), options, self._origin)]

    def _task(
        self, outputs: Sequence[Blob], sizes: Sizes
    ) -> tuple[Literal["classify", "language"] | None, Blob | None]:
        """Also the top of the layer that scores the classes. They may come with their softmax."""
        makers = [self._net.layer_of[y] for y in outputs]
        if sorted(each.type for each in makers) == ["Softmax", "Split"]:
            is_one = makers[0].bottoms[0] is makers[1].bottoms[0]
            outputs = outputs[:1] if is_one else outputs
        if len(outputs) != 1 or len(self._inputs) != 1:
            return None, None
        (x,), (y,), layer_of = self._inputs, outputs, self._net.layer_of
        head: Any = y
        while _may_follow_head(layer_of[head]):
            if layer_of[head].bottoms[0].shape[:2] != head.shape[:2]:  # type: ignore[attr-defined]
                break
            head = layer_of[head].bottoms[0]
        last = layer_of[head]
        if len(y.shape) == 2 and y.shape[0] == x.shape[0] and y.shape[1] != 1:
            is_pooled = last.type == "Convolution" and last.options["group"] == 1
            ends_in_relu = layer_of[y].type == "ReLU"
            if (last.type == "InnerProduct" or is_pooled) and not ends_in_relu:
                return "classify", head
        if len(y.shape) == len(x.shape) > 3 and last.type == "Convolution":
            is_plain = last.options["group"] == 1 and layer_of[y].type != "ReLU"
            return None, head if is_plain else None
        tables = [each.options["input_dim"] for each in layer_of.values() if each.type == "Embed"]
        is_scored = len(y.shape) == 3 and y.shape[2] in tables and last.type == "InnerProduct"
        if is_scored and is_integer(x) and attention.hides_later_keys(self._net, sizes):
            return "language", None
        return None, None


def _may_follow_head(draft: Draft) -> bool:
    return draft.type in _AFTER_HEAD or draft.options.get("formula") == "log_softmax(x0, 1)"


def _live(drafts: Sequence[Draft], outputs: Sequence[Blob]) -> list[Draft]:
    wanted: set[Computed] = set(outputs)
    found = []
    for draft in reversed(drafts):
        if draft.type == "Input" or wanted.intersection(draft.tops):
            found.append(draft)
            wanted.update(draft.bottoms)
    return found[::-1]


def _with_sharing(drafts: Sequence[Draft]) -> list[Draft]:
    """Only the parameters that several layers use keep their names."""
    uses = Counter(each.get("name") for draft in drafts for each in draft.param)

    def settings(param: Mapping[str, Any]) -> Mapping[str, Any]:
        if "name" not in param:
            return param
        return {**param, "share_mode": "PERMISSIVE"} if uses[param["name"]] > 1 else {}

    def needed_part(draft: Draft) -> list[Mapping[str, Any]]:
        from_last = map(settings, reversed(draft.param))
        return list(itertools.dropwhile(lambda each: not each, from_last))[::-1]

    return [dataclasses.replace(draft, param=needed_part(draft)) for draft in drafts]


def _is_size_blind(draft: Draft) -> bool:
    """Whether the layer means the same for an image of any size, or else refuses it."""
    bottoms: Any = draft.bottoms
    tops: Any = draft.tops
    if draft.type == "Reshape":
        return math.prod(bottoms[0].shape[2:]) == 1 and not any(draft.options["shape"])
    if draft.type == "Expression":
        return not any(word in draft.options["formula"] for word in ("[", "full(", "_to(", "tile("))
    if draft.type == "Pooling":
        # An adaptive pooling is exported as an ordinary one.
        is_whole = math.prod(tops[0].shape[2:]) == 1
        is_sliding = draft.options["pool"] == "MAX" and not is_whole
        return bool(is_sliding or draft.options.get("global_pooling"))
    return draft.type in _SIZE_BLIND


def _tokenizer(model: Path) -> dict[str, Path]:
    """Repositories on the hub keep it beside the model, or beside a folder named onnx."""
    folders = model.parents[: 1 + (model.parent.name == "onnx")]
    found = (path for each in folders if (path := each / "tokenizer.json").is_file())
    return {path.name: path for path in itertools.islice(found, 1)}


def _class_names(model: Any, counts: Sequence[int]) -> tuple[str, ...]:
    """Grouphead's own exports list them."""
    try:
        names = json.loads(notes_of(model).get("classes", "[]"))
    except (ValueError, RecursionError):
        return ()
    return tuple(map(str, names)) if isinstance(names, list) and len(names) in counts else ()


def _own_channel_order(model: Any) -> str | None:
    """Grouphead's own exports say so in their description."""
    if model.producer_name != "grouphead":
        return None
    return "bgr" if "takes colours in the order BGR" in model.doc_string else "rgb"
