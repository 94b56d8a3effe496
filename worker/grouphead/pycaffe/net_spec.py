"""Nets written as Python expressions: `n.conv = L.Convolution(n.data, num_output=8, ...)`."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grouphead.errors import InputError, suggest
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import option_messages
from grouphead.formats.protobuf_schema import is_repeated


class Top:
    """Top number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Any:
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its options."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, each in enumerate(inputs):
            if not isinstance(each, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(each)})")
        self.type_name, self.inputs, self.params = type_name, inputs, dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class NetSpec:
    """Assigning a top to an attribute or a key names its blob, and a first top names its layer."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})
        # SSD's fork has these methods, which must not hide a top of the same name.
        methods = {
            "keys": lambda: list(tops),
            "vals": lambda: list(tops.values()),
            "update": lambda top, options: getattr(tops[top], "fn", tops[top]).params.update(
                options
            ),
        }
        if name not in tops and name not in methods:
            raise AttributeError(f'the net has no top "{name}" yet; {suggest(name, tops)}')
        return tops[name] if name in tops else methods[name]

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def to_proto(self) -> Any:
        """The NetParameter of all that was assigned. Its `str` is a prototxt."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise InputError(
                    f'"{name}" is a {type(top).__name__}, not a top; assign what a layer returns, '
                    "to as many names as its ntop"
                )
        return _net_message(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top) -> Any:
    """The NetParameter that computes these tops, with names made from the layers' types."""
    return _net_message(tops, {})


class _Layers:
    """Each attribute makes layers of that type, and gives their top, or all `ntop` of them."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        _refuse_special(type_name)

        def make(*bottoms: Top, **options: Any) -> Any:
            layer = Function(type_name, bottoms, options)
            return layer.tops[0] if layer.ntop == 1 else layer.tops or layer

        return make


class _Parameters:
    """The constants of the layers' options, as in `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        _refuse_special(name)
        return getattr(caffe_messages, f"{name}Parameter")


layers, params = _Layers(), _Parameters()


def _refuse_special(name: str) -> None:
    """Notebooks, `copy` and `inspect` probe for such names."""
    if name.startswith("_"):
        raise AttributeError(name)


def _net_message(wanted: Iterable[Top | Function], names: Mapping[Top | Function, str]) -> Any:
    net = caffe_messages.NetParameter()
    blobs: dict[Top, str] = {}
    unnamed: Counter[str] = Counter()

    def name_of(thing: Top | Function, type_name: str) -> str:
        if thing in names:
            return names[thing]
        unnamed[type_name] += 1
        return f"{type_name}{unnamed[type_name]}"

    for layer in _in_order(wanted):
        # In place, the tops take their bottoms' names, and only the layer needs one of its own.
        named = (layer.tops[:1] if layer.in_place else layer.tops) or [layer]
        own = [name_of(each, layer.type_name) for each in named]
        bottoms = [blobs[each] for each in layer.inputs]
        tops = bottoms if layer.in_place else own[: layer.ntop]
        message = net.layer.add(name=own[0], type=layer.type_name, bottom=bottoms, top=tops)
        set_options(message, layer.params)
        if len(message.top) < layer.ntop:
            raise InputError("in_place needs a bottom for each top", layer=message.name)
        blobs.update(zip(layer.tops, message.top, strict=False))
    return net


def _in_order(wanted: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer once, after those that it reads. A deep net would overflow a recursion."""
    done: set[Function] = set()
    pending = [each.fn if isinstance(each, Top) else each for each in wanted][::-1]
    while pending:
        layer = pending[-1]
        if missing := [top.fn for top in layer.inputs if top.fn not in done]:
            pending.append(missing[0])
        elif pending.pop() not in done:
            done.add(layer)
            yield layer


def set_options(layer: Any, options: Mapping[str, Any]) -> None:
    """An option belongs to the first of the type's own messages that has it, or to the layer."""
    homes = [*(getattr(layer, field) for field in option_messages(layer.type)), layer]
    for key, value in options.items():
        home = next((each for each in homes if key in each.DESCRIPTOR.fields_by_name), None)
        if home is None:
            raise _unknown(key, homes, layer)
        _set_field(home, key, value, layer)


def _set_field(message: Any, key: str, value: Any, layer: Any) -> None:
    field = message.DESCRIPTOR.fields_by_name.get(key)
    if field is None:
        raise _unknown(key, [message], layer)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    is_many = is_repeated(field) and isinstance(value, list | tuple | range)
    for item in value if is_many else [value]:
        try:
            if field.message_type:
                part = getattr(message, key)
                _fill(part.add() if is_repeated(field) else part, item, layer)
            elif is_repeated(field):
                getattr(message, key).append(item)
            else:
                setattr(message, key, item)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            fix = "; to divide whole numbers, use //" if isinstance(item, float) else ""
            raise InputError(
                f'"{key}" cannot be {item!r}: {error}{fix}', layer=layer.name
            ) from None


def _fill(message: Any, fields: Any, layer: Any) -> None:
    if isinstance(fields, Mapping):
        for key, value in fields.items():
            _set_field(message, key, value, layer)
    elif isinstance(fields, type(message)):
        message.MergeFrom(fields)
    else:
        raise TypeError(f"give a dict of the fields of {message.DESCRIPTOR.name}")


def _unknown(key: str, messages: list[Any], layer: Any) -> InputError:
    known = [name for message in messages for name in message.DESCRIPTOR.fields_by_name]
    return InputError(f'unknown option "{key}"; {suggest(key, known)}', layer=layer.name)
