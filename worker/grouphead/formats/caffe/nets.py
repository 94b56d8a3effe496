"""A net from Caffe's NetParameter. Older definitions are upgraded first, as Caffe does it."""

import logging
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from grouphead.errors import InputError, suggest
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import (
    option_messages,
    option_name,
    type_from_v1,
    v1_type_from_v0,
)
from grouphead.formats.caffe.odd_layers import plain_layers
from grouphead.formats.caffe.prototxt import Parsed, plain_fields
from grouphead.formats.protobuf_schema import is_repeated
from grouphead.spec.base import Origin
from grouphead.spec.forks import fork_of_environment
from grouphead.spec.net import LAYER_KEYS, LayerSpec, NetSpec, check_layer_count
from grouphead.spec.validation import validate

# Fields that data layers once held themselves, and that `transform_param` holds now.
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_TRANSFORM_HOMES = ("transform_param", "dense_image_data_param")

_V0_RENAMES = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "det_bg_threshold": "bg_threshold",
    "det_context_pad": "context_pad",
    "det_crop_mode": "crop_mode",
    "det_fg_fraction": "fg_fraction",
    "det_fg_threshold": "fg_threshold",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_net(parsed: Parsed) -> Parsed:
    """A NetParameter in which all is said by `layer` blocks. The one given is left as it is."""
    old, origin = parsed.message, parsed.origin
    if old.layer and old.layers:
        raise InputError(
            'the net mixes "layer" blocks with the older "layers"; write them all as "layer"',
            origin.locate("layers"),
        )
    layers = _inputs(parsed) + _items(parsed, "layer")
    layers += [_from_v1(_from_v0(each)) for each in _fold_padding(_items(parsed, "layers"))]
    net = caffe_messages.NetParameter()
    net.CopyFrom(old)
    for field in ("input", "input_shape", "input_dim", "layer", "layers"):
        net.ClearField(field)
    net.layer.extend(layer.message for layer in layers)
    for layer in net.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0
    each_layer = origin.with_parts({str(index): each.origin for index, each in enumerate(layers)})
    return Parsed(net, origin.with_parts(origin.without("layers").parts | {"layer": each_layer}))


def _items(parsed: Parsed, field: str) -> list[Parsed]:
    messages = getattr(parsed.message, field)
    return [Parsed(each, parsed.origin.at(field, index)) for index, each in enumerate(messages)]


def _inputs(parsed: Parsed) -> list[Parsed]:
    """The net's own inputs as one Input layer, or as none."""
    net, origin = parsed.message, parsed.origin
    shapes = [list(shape.dim) for shape in net.input_shape] or [
        net.input_dim[start : start + 4] for start in range(0, len(net.input_dim) - 3, 4)
    ]
    key = "input_shape" if net.input_shape else "input_dim" if net.input_dim else "input"
    # Caffe drops shapes that have no input, and inputs if there is no shape at all.
    if not net.input or (key == "input" and not _needed_inputs(net)):
        return []
    if len(shapes) < len(net.input):
        raise InputError(
            f"the net has {len(net.input)} input(s), {len(net.input_shape)} input_shape(s) and "
            f"{len(net.input_dim)} input_dim(s); give each input one input_shape or four input_dim",
            origin.locate(key),
        )
    layer = caffe_messages.LayerParameter(name="input", type="Input", top=net.input)
    for shape in shapes[: len(net.input)]:
        layer.input_param.shape.add(dim=shape)
    options = origin.at(key).with_parts({"shape": origin.at(key).with_parts({})})
    parts = {"top": origin.at("input"), "input_param": options}
    return [Parsed(layer, origin.at("input").with_parts(parts))]


def _needed_inputs(net: Any) -> set[str]:
    """The inputs that a layer reads, and that none makes."""
    layers = [*net.layer, *net.layers]
    read = {bottom for layer in layers for bottom in layer.bottom}
    made = {top for layer in layers for top in layer.top if top not in layer.bottom}
    return set(net.input) & read - made


def _fold_padding(layers: list[Parsed]) -> list[Parsed]:
    """V0 had padding layers. Each becomes the `pad` of the layers that read its top."""
    paddings: dict[str, Any] = {}
    kept = []
    for each in layers:
        layer = caffe_messages.V1LayerParameter()
        layer.CopyFrom(each.message)
        for padding in [paddings[bottom] for bottom in layer.bottom if bottom in paddings]:
            is_chain = len(layer.bottom) == len(padding.bottom) == len(padding.top) == 1
            if not is_chain or layer.layer.type not in ("conv", "pool"):
                raise InputError(
                    "a padding layer must have one bottom and one top, and feed only conv or pool "
                    "layers; remove it, and give those layers a pad",
                    each.origin.locate("bottom"),
                    layer=layer.layer.name,
                )
            layer.layer.pad, layer.bottom[0] = padding.layer.pad, padding.bottom[0]
        for top in layer.top:
            paddings.pop(top, None)
        if layer.layer.type == "padding":
            paddings |= dict.fromkeys(layer.top, layer)
        else:
            kept.append(Parsed(layer, each.origin))
    return kept


def _from_v0(parsed: Parsed) -> Parsed:
    if not parsed.message.HasField("layer"):
        return parsed
    old, origin = parsed.message.layer, parsed.origin.at("layer")
    layer = caffe_messages.V1LayerParameter(bottom=parsed.message.bottom, top=parsed.message.top)
    types, v1_type = layer.LayerType.keys(), v1_type_from_v0(old.type)
    if v1_type not in types:
        advice = suggest(old.type, map(str.lower, types))
        raise InputError(
            f'unknown type "{old.type}"; {advice}', origin.locate("type"), layer=old.name
        )
    layer.type = v1_type
    parts = parsed.origin.without("layer").parts | {"type": origin.at("type")}
    for field, value in old.ListFields():
        name = _V0_RENAMES.get(field.name, field.name)
        if name in ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"):
            _assign(layer, name, value)
            parts[name] = origin.at(field.name)
        elif home := _v0_home(layer, name):
            _assign(getattr(layer, home), name, value)
            moved = parts.get(home, Origin()).parts | {name: origin.at(field.name)}
            parts[home] = origin.with_parts(moved)
    return Parsed(layer, parsed.origin.with_parts(parts))


def _v0_home(layer: Any, name: str) -> str | None:
    """The message of a V1 layer that takes a V0 field. Caffe drops a field that has none."""
    if name in TRANSFORM_FIELDS:
        return "transform_param"
    homes = option_messages(type_from_v1(layer.LayerType.Name(layer.type)))
    return next((home for home in homes if hasattr(getattr(layer, home, None), name)), None)


def _from_v1(parsed: Parsed) -> Parsed:
    layer, parts = caffe_messages.LayerParameter(), dict(parsed.origin.parts)
    for field, value in parsed.message.ListFields():
        if field.name == "type":
            layer.type = type_from_v1(parsed.message.LayerType.Name(value))
        elif field.name in _V1_PARAM_FIELDS:
            parts.setdefault("param", parsed.origin.at(field.name))
            for index, item in enumerate(value):
                param = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(param, _V1_PARAM_FIELDS[field.name], item)
        else:
            _assign(layer, field.name, value)
    if layer.type in ("Data", "ImageData", "WindowData"):
        home = option_messages(layer.type)[0]
        for field, value in getattr(layer, home).ListFields():
            if field.name in TRANSFORM_FIELDS:
                setattr(layer.transform_param, field.name, value)
                getattr(layer, home).ClearField(field.name)
    return Parsed(layer, parsed.origin.with_parts(parts))


def _assign(message: Any, name: str, value: Any) -> None:
    field = message.DESCRIPTOR.fields_by_name[name]
    if is_repeated(field):
        getattr(message, name).extend([value] if isinstance(value, int) else value)
    elif field.message_type is not None:
        getattr(message, name).CopyFrom(value)
    else:
        setattr(message, name, value)


def net_from_message(parsed: Parsed, python_path: Sequence[str]) -> NetSpec:
    """The net that a NetParameter of any age describes."""
    check_layer_count(len(parsed.message.layer) + len(parsed.message.layers), parsed.origin)
    upgraded = upgrade_net(parsed)
    message, origin = upgraded.message, upgraded.origin
    if not message.layer:
        raise InputError('the net has no layers; add a "layer { ... }" block', origin.locate())
    if message.debug_info:
        logging.getLogger("grouphead").warning(
            f"{origin.locate('debug_info')}: a net's debug_info has no effect; set the solver's"
        )
    settings = {
        "name": message.name,
        "layers": plain_layers([_layer(each) for each in _items(upgraded, "layer")]),
        "state": plain_fields(message.state),
        "force_backward": message.force_backward,
        "default_filler": "constant",
        "python_path": python_path,
        "fork": fork_of_environment(),
        "origin": origin.without("layer"),
    }
    return validate(NetSpec, settings, origin)


def _layer(parsed: Parsed) -> LayerSpec:
    message, origin = parsed.message, parsed.origin
    if not message.type:
        raise InputError('it has no type; add "type: ..."', origin.locate(), layer=message.name)
    fields = plain_fields(message)
    if message.blobs:
        pairs = zip_longest(fields.get("param", ()), fields["blobs"], fillvalue=dict[str, Any]())
        fields["param"] = [
            param | {"values": blob.get("double_data") or blob.get("data", ())} if blob else param
            for param, blob in pairs
        ]
    settings = {key: value for key, value in fields.items() if key in LAYER_KEYS}
    parts = {key: part for key, part in origin.parts.items() if key in LAYER_KEYS}
    options = {}
    homes = option_messages(message.type)
    for home in homes:
        # Caffe reads a data layer's transform from transform_param alone, but SegNet does not.
        is_data = "transform_param" in homes and home not in _TRANSFORM_HOMES
        for key, value in fields.get(home, {}).items():
            # Only WindowData takes its scale from its own message, and from no other.
            is_own_scale = key == "scale" and "window_data_param" in homes
            if is_data if is_own_scale else not (is_data and key in TRANSFORM_FIELDS):
                name = option_name(home, key)
                options[name], parts[name] = value, origin.at(home, key)
    origin = origin.with_parts(parts)
    settings |= {"name": message.name, "options": options, "origin": origin}
    return validate(LayerSpec, settings, origin, layer=message.name)
