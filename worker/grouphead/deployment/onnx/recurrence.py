"""Recurrent layers, as a Scan: ONNX's own LSTM and RNN cannot restart a stream at any step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from grouphead.deployment.onnx.builder import Builder, Converter, describe_tensor, product, whole

# From a step's drive, its `cont` and the states, to the new states. The hidden one is first.
_Step = Callable[[Builder, str, str, Sequence[str]], list[str]]


def _lstm_step(b: Builder, drive: str, cont: str, states: Sequence[str]) -> list[str]:
    *gates, candidate = b.several(4, "Split", drive, axis=-1)
    opening, forget, output = (b("Sigmoid", gate) for gate in gates)
    remembered = _continued(b, b("Mul", forget, states[-1]), cont)
    memory = b("Add", remembered, b("Mul", opening, b("Tanh", candidate)))
    return [b("Mul", output, b("Tanh", memory)), memory]


def _continued(b: Builder, state: str, cont: str) -> str:
    return b("Where", b("Equal", cont, 0), 0, b("Mul", state, cont))


def _scan(layer: Any, b: Builder, step: _Step, count: int) -> list[str]:
    """The hidden state at each step, and then the last states. Unless given, they start at zero."""
    given = b.bottom[len(b.bottom) - count :] if layer.expose_hidden else ()
    has_static = len(b.bottom) - len(given) > 2
    lengths, (inputs, bias, *others) = b.bottom_lengths[0], b.weights
    x = b.reshape(b.x, lengths, (*lengths[:2], product(lengths[2:])))
    drive = b("Add", b("MatMul", x, inputs.T), bias)
    if has_static:
        drive = b("Add", drive, b("MatMul", b("Flatten", b.bottom[2]), others[0].T))
    first = [b("Squeeze", state, whole(0)) for state in given]
    if not given:
        shape = b("Concat", b.part(b("Shape", x), 0, 1, 2), whole(layer.num_output), axis=0)
        first = [b("Expand", 0, shape)] * count

    body = replace(b, graph=onnx.GraphProto(name=b.new_name("step")))
    *states, own_drive, cont = names = [b.new_name("input") for _ in range(count + 2)]
    feedback = body("MatMul", _continued(body, states[0], cont), others[has_static].T)
    new = step(body, body("Add", own_drive, feedback), cont, states)
    for name in names:
        describe_tensor(body.graph.input, name, None)
    for name in [*new, body("Identity", new[0])]:
        describe_tensor(body.graph.output, name, None)

    conts = b("Unsqueeze", b.bottom[1], whole(2))
    *last, hidden = b.several(
        count + 1, "Scan", *first, drive, conts, body=body.graph, num_scan_inputs=2
    )
    return [hidden, *(b("Unsqueeze", state, whole(0)) for state in last if layer.expose_hidden)]


def _rnn(layer: Any, b: Builder) -> list[str]:
    hidden, *last = _scan(layer, b, lambda body, drive, *_: [body("Tanh", drive)], 1)
    return [b("Tanh", b("Add", b("MatMul", hidden, b.weights[-2].T), b.weights[-1])), *last]


def _lstm_unit(_: Any, b: Builder) -> list[str]:
    memory, drive, cont = b.bottom
    return _lstm_step(b, drive, b("Unsqueeze", cont, whole(2)), [memory])[::-1]


CONVERTERS: Mapping[str, Converter] = {
    "LSTM": lambda layer, b: _scan(layer, b, _lstm_step, 2),
    "LSTMUnit": _lstm_unit,
    "RNN": _rnn,
}
