"""A net that starts from a pretrained model: a hub's, a folder's or an ONNX file's."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.data_paths import input_path
from grouphead.formats.net_files import NetSource, SearchPath
from grouphead.formats.yaml_layers import read_layers
from grouphead.spec.base import Name, Origin, PositiveCount, Repeated, Spec
from grouphead.spec.documents import Document, from_python
from grouphead.spec.files import absolute_path, expand_path
from grouphead.spec.net import HUB_SCHEME, LayerSpec, ModelInfo, NetSpec
from grouphead.spec.validation import validate

if TYPE_CHECKING:
    from grouphead.formats.pretrained_model import Pretrained

_Value = TypeVar("_Value")
_REMEMBERED: ContextVar[dict[Hashable, Any] | None] = ContextVar("remembered", default=None)


class PretrainedNet(Spec):
    """A net that starts from a trained model, with `layers` added after its own.

    The model's last layer starts afresh if it has another number of `classes`. With
    `preprocess`, its own preprocessing fills in what the data's `transform` leaves out.
    """

    pretrained: Name
    classes: PositiveCount | None = None
    preprocess: bool = True
    layers: list[Any] | None = None
    name: str | None = None
    freeze: Repeated[Name] = ()
    python_path: Repeated[Name] = ()


@contextmanager
def reading_models_once() -> Iterator[None]:
    """For loading many jobs that start from the same model."""
    token = _REMEMBERED.set({})
    try:
        yield
    finally:
        _REMEMBERED.reset(token)


def once(key: Hashable, make: Callable[[], _Value]) -> _Value:
    """Outside `reading_models_once`, it makes the value each time."""
    if (remembered := _REMEMBERED.get()) is None:
        return make()
    if key not in remembered:
        remembered[key] = make()
    value: _Value = remembered[key]
    return value


def names_model(written: str, folder: Path = Path()) -> bool:
    """Whether it names a pretrained model, and not a net file or an output folder."""
    if written.lower().startswith(HUB_SCHEME) or written.lower().endswith(".onnx"):
        return True
    path = expand_path(written, folder)
    return os.path.lexists(path / "config.json") and not os.path.lexists(path / "job.yaml")


def as_pretrained(net: Document, folder: Path) -> Document | None:
    """The mapping that a job's `net` is, or is short for, if it has `pretrained`."""
    if isinstance(net.value, str) and names_model(net.value, folder):
        return Document({}, net.origin.with_parts({})).with_item("pretrained", net)
    return net if isinstance(net.value, dict) and "pretrained" in net.value else None


def load_pretrained(source: NetSource) -> "Pretrained | None":
    """The model that a name or a mapping like a job's `net` stands for, if it stands for one."""
    net = None
    if isinstance(source, str | os.PathLike) or (
        isinstance(source, Mapping) and "pretrained" in source
    ):
        net = as_pretrained(from_python(source, Origin()), Path())
    if net is None:
        return None
    spec, model = open_pretrained(net, Path())
    if spec.classes is not None:
        model = with_classes(model, spec.classes, None)
    if spec.layers is not None:
        model = replace(with_layers(model, net.at("layers")), outputs=())
    settled = spec.model_copy(update={"python_path": SearchPath().python_path(spec.python_path)})
    return replace(model, net=with_settings(model.net, settled, net.origin))


def open_pretrained(net: Document, folder: Path) -> tuple[PretrainedNet, "Pretrained"]:
    """The settings in `net`, and the model that they name, as its files have it."""
    spec = validate(PretrainedNet, net.with_text("pretrained", "name").value, net.origin)
    name, origin = spec.pretrained, net.origin.at("pretrained")
    return spec, once((name, folder), lambda: read_pretrained(name, origin, folder))


def read_pretrained(
    written: str, origin: Origin | None = None, folder: Path = Path()
) -> "Pretrained":
    origin = origin or Origin()
    source, where = _source(written, origin, folder), origin.locate()
    if os.path.isfile(source):  # noqa: PTH113
        from grouphead.formats.onnx.reading import read_onnx

        model = read_onnx(source, where)
    else:
        from grouphead.formats.hub.reading import read_hub

        model = read_hub(source, where)
    files = {name: absolute_path(path) for name, path in model.files.items()}
    info = ModelInfo(source=source, task=model.task, head=model.head, files=files)
    return replace(model, net=model.net.model_copy(update={"made_from": info}))


def _source(written: str, origin: Origin, folder: Path) -> str:
    """A hub's address, or the absolute path of a folder or an ONNX file."""
    if written.lower().startswith(HUB_SCHEME):
        return HUB_SCHEME + written[len(HUB_SCHEME) :]
    path = input_path(written, origin, folder)
    if os.path.lexists(path / "job.yaml") and not os.path.lexists(path / "config.json"):
        advice = (
            f'is a run\'s folder; to go on from it, give "{path}/weights.safetensors" as weights'
        )
    elif os.path.isdir(path) or (path.suffix.lower() == ".onnx" and os.path.isfile(path)):  # noqa: PTH112, PTH113
        return absolute_path(path)
    elif os.path.lexists(path):
        advice = (
            "is neither a model's folder nor an .onnx file; give the folder that has config.json, "
            "or export the model to ONNX"
        )
    else:
        name = written.partition("huggingface.co/")[2] or written.removeprefix("hf:").lstrip("/")
        is_a_name = name.count("/") == 1 and name[0] not in ".~" and path.suffix != ".onnx"
        hint = (
            f'for a model on the hub, write "{HUB_SCHEME}{name}"' if is_a_name else "check the path"
        )
        advice = f"does not exist; {hint}"
    raise InputError(f'"{written}" {advice}', origin.locate())


def with_classes(model: "Pretrained", classes: int, where: Location | None) -> "Pretrained":
    """The model with so many scores. A head of another size loses its weights."""
    if model.head is None or model.task == "language":
        raise InputError(
            "classes is for a model that ends in a layer of class scores, and this one does not; "
            "remove it, and add such a layer under layers",
            where,
        )
    layers, heads = list(model.net.layers), (model.head, *model.other_heads)
    for position, head in enumerate(layers):
        if head.name in heads:
            if head.options["num_output"] == classes:
                return model
            options = head.options | {"num_output": classes}
            layers[position] = head.model_copy(update={"options": options})
    return replace(
        model,
        net=model.net.model_copy(update={"layers": tuple(layers)}),
        weights={name: blobs for name, blobs in model.weights.items() if name not in heads},
        class_names=(),
    )


def with_layers(model: "Pretrained", layers: Document) -> "Pretrained":
    """The model with `layers` after its own, less those of its own that they do not need."""
    added = read_layers(layers, first_bottom=model.outputs[0])
    if any(x.type == "SoftmaxWithLoss" and x.bottom[:1] == ("scores",) for x in added):
        model = _without_softmax(model)
    own = {layer.name for layer in model.net.layers}
    made = {top for layer in (*model.net.layers, *added) for top in layer.top}
    for layer in added:
        if layer.name in own:
            raise layer.error("the model has a layer of this name; choose another", "name")
    if not (needed := _needed(model.net.layers, added)):
        wanted = next((name for layer in added for name in layer.bottom if name not in made), "")
        raise layers.error(f"no layer reads a blob of the model; {suggest(wanted, model.outputs)}")
    names = {layer.name for layer in needed}
    return replace(
        model,
        net=model.net.model_copy(update={"layers": (*needed, *added)}),
        weights={name: blobs for name, blobs in model.weights.items() if name in names},
    )


def _without_softmax(model: "Pretrained") -> "Pretrained":
    """The loss takes a softmax itself, so `scores` become what the model's own softmax read."""
    last = next((x for x in model.net.layers if x.top == ("scores",)), None)
    if last is None or last.type != "Softmax" or last.bottom == ("data",):
        return model

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple("scores" if name == last.bottom[0] else name for name in names)

    layers = tuple(
        x.model_copy(update={"bottom": renamed(x.bottom), "top": renamed(x.top)})
        for x in model.net.layers
        if x is not last
    )
    return replace(model, net=model.net.model_copy(update={"layers": layers}))


def _needed(own: Sequence[LayerSpec], added: Sequence[LayerSpec]) -> list[LayerSpec]:
    """A layer that shares its weights with a needed one may be the one that stores them."""
    blobs = {name for layer in added for name in layer.bottom}
    shared, needed = set[str](), []
    for layer in reversed(own):
        names = {each.name for each in layer.param if each.name}
        if not (blobs.isdisjoint(layer.top) and shared.isdisjoint(names)):
            needed.append(layer)
            blobs.update(layer.bottom)
            shared.update(names)
    # A layer with no top checks its bottoms, or keeps them from being outputs.
    kept, made = set(map(id, needed)), {name for layer in needed for name in layer.top}
    return [x for x in own if id(x) in kept or (not x.top and made.issuperset(x.bottom))]


def with_settings(net: NetSpec, spec: PretrainedNet, origin: Origin) -> NetSpec:
    """`origin` is that of `spec`."""
    name = net.name if spec.name is None else spec.name
    changes = {"name": name, "freeze": spec.freeze, "python_path": spec.python_path}
    return net.model_copy(update=changes | {"origin": origin.without("layers")})
