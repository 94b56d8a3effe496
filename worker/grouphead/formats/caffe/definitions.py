"""A net's layers as Caffe's messages, which a caffemodel holds beside the weights."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import SUPPORTED_TYPES, option_messages
from grouphead.formats.protobuf_schema import is_repeated
from grouphead.spec.net import LayerSpec, Phase

_SPELLINGS = {name.lower(): name for name in SUPPORTED_TYPES} | {
    # Where forks give one name several meanings, each has a name of its own here.
    "balancedsigmoidcrossentropyloss": "SigmoidCrossEntropyLoss",
    "nvcaffebatchnorm": "BatchNorm",
    "pspnetbn": "BN",
    "segnetaccuracy": "Accuracy",
    "segnetbn": "BN",
    "segnetsoftmaxwithloss": "SoftmaxWithLoss",
}
# Each fork numbers the later ones in its own way.
_LAST_BVLC_FIELD = 148


def net_definition(name: str, phase: Phase, layers: Iterable[LayerSpec]) -> Any:
    """A NetParameter. Options for which Caffe has no field, or no such value, are left out."""
    net = caffe_messages.NetParameter(name=name)
    for layer in layers:
        message = net.layer.add(
            name=layer.name,
            type=_SPELLINGS.get(layer.type.lower(), layer.type),
            bottom=layer.bottom,
            top=filter(None, layer.top),
            phase=(layer.phase or str(phase)).upper(),
        )
        keys = {"param", "loss_weight", "propagate_down", "include", "exclude"}
        _fill(message, layer.model_dump(include=keys, exclude_defaults=True))
        for home in option_messages(layer.type):
            if message.DESCRIPTOR.fields_by_name[home].number <= _LAST_BVLC_FIELD:
                _fill(getattr(message, home), _options_for(home, layer))
    return net


def _options_for(home: str, layer: LayerSpec) -> Mapping[str, Any]:
    """Data layers' own messages still have the fields that have moved to `transform_param`."""
    moved = {"mean_file", "crop_size", "mirror"} if home.endswith("data_param") else set()
    if home in ("data_param", "image_data_param"):
        moved.add("scale")
    return {key: value for key, value in layer.options.items() if key not in moved}


def _fill(message: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if field := message.DESCRIPTOR.fields_by_name.get(key):
            with suppress(TypeError, ValueError, AttributeError):
                message.MergeFrom(type(message)(**{key: _spelt(field, value)}))


def _spelt(field: Any, value: Any) -> Any:
    if not is_repeated(field):
        return _item(field, value)
    is_list = isinstance(value, list | tuple)
    if field.message_type is not None and field.message_type.name == "BlobShape":
        is_list = is_list and all(isinstance(each, list | tuple) for each in value)
    return [_item(field, each) for each in (value if is_list else [value])]


def _item(field: Any, value: Any) -> Any:
    if field.enum_type is not None:
        return value.upper()
    if field.message_type is None:
        return value
    message = getattr(caffe_messages, field.message_type.name)()
    if not isinstance(value, Mapping):
        value = {"dim" if field.message_type.name == "BlobShape" else "type": value}
    _fill(message, value)
    return message
