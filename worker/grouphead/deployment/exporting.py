"""Writes a model for another framework. What all formats need is settled here."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.deployment.caffe_export import caffe_files
from grouphead.deployment.hub_export import hub_files, original_part, writer_of
from grouphead.deployment.inputs import ModelInput
from grouphead.deployment.models import (
    FrozenNet,
    Model,
    SampleShapes,
    freeze,
    open_model,
    refuse_layers,
    unwritable,
)
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape, describe
from grouphead.layers.registry import create_layer
from grouphead.spec.files import StrPath, expand_path
from grouphead.spec.net import LayerSpec, NetSpec, Phase
from grouphead.traced.layer_type import as_traced


@dataclass(frozen=True)
class Exported:
    """The files written, and the shapes of the inputs and outputs at the declared batch size."""

    files: tuple[Path, ...]
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]


def export(
    model: StrPath,
    out: StrPath,
    *,
    to: str,
    weights: StrPath | None = None,
    blobs: Sequence[str] = (),
    shape: SampleShapes | None = None,
    transform: Mapping[str, Any] | None = None,
    stage: str | Sequence[str] = (),
    level: int | None = None,
) -> Exported:
    """Writes the net that `predict` would run, `to` "caffe", "onnx" or "hub".

    The transform's mean and scale become its first layer. Resizing and cropping are left out.
    For "hub", the whole transform goes into the model's JSON files instead.
    """
    if to not in ("caffe", "onnx", "hub"):
        raise InputError(f'cannot export to "{to}"; use "caffe", "onnx" or "hub"')
    if to == "hub" and blobs:
        raise InputError("the hub's layout holds a whole model; remove --blobs, or use --to onnx")
    opened = open_model(model, weights, blobs, shape, transform, stage, level)
    faults: Sequence[str] = []
    if to == "hub":
        opened = original_part(opened)
        frozen = _frozen(opened, with_transform=False)
        writers = hub_files(opened, frozen, expand_path(out))
    else:
        _refuse_dynamic(opened.net, takes_traced=to == "onnx")
        frozen = _frozen(opened, with_transform=True)
        contents, faults = caffe_files(frozen) if to == "caffe" else ([_onnx_file(frozen)], [])
        names = (_caffe_paths if to == "caffe" else _onnx_paths)(expand_path(out))
        writers = dict(zip(names, map(writer_of, contents), strict=True))
    paths = tuple(writers)
    opened.prepare_to_write(paths)
    for path, write in writers.items():
        try:
            write(path)
        except OSError as error:
            raise unwritable(path, error) from None
    for note in (*frozen.notes, *faults):
        logging.getLogger("grouphead").warning(note)
    return Exported(
        paths,
        {value.name: frozen.shapes[value] for value in frozen.graph.inputs},
        {name: frozen.shapes[frozen.graph.named[name]] for name in frozen.outputs},
    )


def _caffe_paths(out: Path) -> tuple[Path, ...]:
    if out.suffix.lower() in (".prototxt", ".caffemodel"):
        return out.with_suffix(".prototxt"), out.with_suffix(".caffemodel")
    return out / "deploy.prototxt", out / "weights.caffemodel"


def _onnx_file(frozen: FrozenNet) -> bytes:
    # The onnx library takes a while to import.
    from grouphead.deployment.onnx.model import onnx_file

    return onnx_file(frozen)


def _onnx_paths(out: Path) -> tuple[Path, ...]:
    return (out / "model.onnx" if out.is_dir() else out,)


def _refuse_dynamic(net: NetSpec, takes_traced: bool) -> None:
    causes = []
    for spec in net.layers:
        if spec.type.lower() == "filter":
            causes.append((spec.name, "the shapes of its tops depend on the data"))
        elif spec.type.lower() != "python":
            continue
        elif not as_traced(create_layer(spec), spec, Phase.TEST, net.python_path):
            hint = ", whose class is no TracedLayer or cannot be imported" * takes_traced
            causes.append((spec.name, f"it is a Python layer{hint}"))
        elif not takes_traced:
            causes.append((spec.name, "it is a traced layer, which only ONNX can hold"))
    refuse_layers(causes, "an exported model")


def _frozen(model: Model, with_transform: bool) -> FrozenNet:
    shapes: dict[str, Shape] = {}
    notes: list[str] = []
    for name, stored in _sample_shapes(model).items():
        feed = model.feeds[name]
        shapes[name] = (feed.batch, *feed.preprocessor(stored).shapes["data"])
        if with_transform:
            notes += _preparation(name, feed, stored, shapes[name][1:])
            model = _with_normalization(model, name, feed, stored)
    return freeze(model, shapes, notes)


def _sample_shapes(model: Model) -> dict[str, Shape]:
    found = {n: f.first_sample if f.sample is None else f.sample for n, f in model.feeds.items()}
    if unknown := [name for name, shape in found.items() if shape is None]:
        names = " and ".join(f'"{name}"' for name in unknown)
        flags = " ".join(f"--shape {shlex.quote(f'{name}=C,H,W')}" for name in unknown)
        raise InputError(
            f"the size of input {names} is unknown, since the net does not declare it and no data "
            f"can be read; give the dimensions of one sample, before any crop, as in {flags}"
        )
    return {name: shape for name, shape in found.items() if shape is not None}


def _preparation(name: str, feed: ModelInput, stored: Shape, sample: Shape) -> Iterator[str]:
    """The steps lead from an image of any size to `sample`, and to the pixels that predict cuts."""
    spec, steps = feed.transform, []
    if len(spec.resize) == 1 and spec.crop_size:
        steps.append(f"resize its shorter side to {spec.resize[0]}")
    elif spec.resize and not spec.crop_size:
        steps.append(f"resize it to {describe(sample[1:])}")
    elif spec.resize or (stored != sample and not feed.is_only_cropped):
        steps.append(f"resize it to {describe(spec.resize or stored[1:])}")
    if steps and spec.interpolation != "bilinear":
        steps[0] += f" with a {spec.interpolation} filter"
    # Without a crop_size, the padding is all cut away again.
    if spec.crop_size and (steps or feed.is_only_cropped):
        steps += [f"pad it with {spec.pad} zeros on each side"] * bool(spec.pad)
        steps.append(f"take its central {describe(sample[1:])}")
    if steps:
        yield f'before an image is fed to "{name}", {", then ".join(steps)}'
    if feed.from_images and len(sample) == 3 and sample[0] == 3:
        yield f'"{name}" takes colours in the order {feed.channel_order.upper()}'


def _with_normalization(model: Model, name: str, feed: ModelInput, sample: Shape) -> Model:
    """A Scale layer first, which the other layers read in place of the input."""
    preprocessor = feed.preprocessor(sample)
    draws = np.zeros((1, 4), np.uint64)
    bias, windows = preprocessor.cut(np.zeros((1, *sample), np.float32), draws, False)
    preprocessor.normalize(bias, windows)
    scale = preprocessor.scale.reshape(-1, *[1] * (bias.ndim - 2))
    if not bias.any() and (scale == 1).all():
        return model
    per_value = preprocessor.mean_image is not None
    blobs: list[NDArray[Any]] = [np.broadcast_to(scale, bias.shape[1:]), bias[0]]
    if not per_value:
        blobs = [each.reshape(len(scale), -1)[:, 0] for each in blobs]
    taken = {each for layer in model.net.layers for each in (layer.name, *layer.top)}
    top = f"{name}_transformed"
    while top in taken:
        top += "_"
    axes = {"num_axes": -1} if per_value else {} if sample else {"num_axes": 0}
    first = LayerSpec(
        name=top, type="Scale", bottom=(name,), top=(top,), options={"bias_term": True, **axes}
    )

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(top if each == name else each for each in names)

    layers = [
        layer.model_copy(update={"bottom": renamed(layer.bottom), "top": renamed(layer.top)})
        for layer in model.net.layers
    ]
    return replace(
        model,
        net=model.net.model_copy(update={"layers": (first, *layers)}),
        weights={**(model.weights or {}), top: blobs},
        outputs=renamed(model.outputs),
    )
