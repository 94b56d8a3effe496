"""The three upgrade tools: a net, a caffemodel or a solver, written again in today's form."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from grouphead.errors import InputError
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.caffemodel import MAX_CAFFEMODEL_BYTES
from grouphead.formats.caffe.nets import upgrade_net
from grouphead.formats.caffe.prototxt import Parsed, parse_prototxt, read_solver
from grouphead.spec.base import Origin
from grouphead.spec.files import expand_path, open_file, read_text
from grouphead.tools.outputs import write_output


def upgrade_net_proto_text(source: str, out: str) -> Iterator[str]:
    path = expand_path(source)
    parsed = parse_prototxt(read_text(path), caffe_messages.NetParameter, str(path))
    net = _upgraded(parsed, path)
    if net == parsed.message:
        yield f"File already in latest proto format: {source}"
    write_output(expand_path(out), _text(net))
    yield f"Wrote upgraded NetParameter text proto to {out}"


def upgrade_net_proto_binary(source: str, out: str) -> Iterator[str]:
    path = expand_path(source)
    old = _read_binary(path)
    if not (old.input_shape or old.input_dim):
        # Old caffemodels name their inputs, and say no more of them.
        old.ClearField("input")
    write_output(
        expand_path(out), _upgraded(Parsed(old, Origin(file=str(path))), path).SerializeToString()
    )
    yield f"Wrote upgraded NetParameter binary proto to {out}"


def upgrade_solver_proto_text(source: str, out: str) -> Iterator[str]:
    write_output(expand_path(out), _text(read_solver(expand_path(source)).message))
    yield f"Wrote upgraded SolverParameter text proto to {out}"


def _upgraded(parsed: Parsed, path: Path) -> Any:
    net = upgrade_net(parsed).message
    if not net.layer:
        raise InputError(f'"{path}" has no layers, and so is no net; check the path')
    return net


def _read_binary(path: Path) -> Any:
    with open_file(path) as stream:
        if stream.seek(0, 2) > MAX_CAFFEMODEL_BYTES:
            raise InputError(f'"{path}" is over a caffemodel\'s limit of 2 GiB; check the path')
        stream.seek(0)
        try:
            return caffe_messages.NetParameter.FromString(stream.read())
        except DecodeError:
            raise InputError(
                f'"{path}" is truncated or damaged, or is not a caffemodel of BVLC Caffe; copy it '
                "again, or for a prototxt use upgrade_net_proto_text"
            ) from None


def _text(message: Any) -> bytes:
    return text_format.MessageToString(message, as_utf8=True).encode()
