"""A net from wherever it is declared: YAML, a prototxt, Python values or a builder."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from grouphead.errors import InputError, Location
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.nets import net_from_message
from grouphead.formats.caffe.own_types import check_class, with_own_types
from grouphead.formats.caffe.paths import with_files_found
from grouphead.formats.caffe.prototxt import Parsed, is_solver_text, parse_prototxt
from grouphead.formats.yaml_layers import layer_document, read_listed_net
from grouphead.spec.base import Name, Origin, Repeated, Spec
from grouphead.spec.documents import Document, from_python
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.forks import ForkName, fork_of_environment
from grouphead.spec.net import NetSpec, check_freeze
from grouphead.spec.validation import validate
from grouphead.spec.yaml_text import parse_yaml
from grouphead.user_code.loading import describe_failure, import_user_object

NetSource = NetSpec | StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_PROTOTXT_SUFFIXES = (".prototxt", ".pbtxt", ".pt")
_PROTOTXT_BLOCK = re.compile(
    r"^[^#\n]*?(?<![\w-])(layers?[ \t\n]*[{<]|layer:[ \t\n]*\{|input_dim:[ \t]*\d+\s+input_dim)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class SearchPath:
    """Where a file's relative paths start, and the folders that hold its Python modules.

    What `is_resolved` has all its settings written out, so the environment adds none.
    """

    folder: Path = Path()
    modules: tuple[str, ...] = ()
    is_resolved: bool = False

    def beside(self, file: Path) -> "SearchPath":
        """The search path for `file`, whose own folder comes first."""
        modules = _unique(str(file.parent.resolve()), *self.modules)
        return replace(self, folder=file.parent, modules=modules)

    def python_path(self, given: Sequence[str]) -> tuple[str, ...]:
        folders = (os.path.realpath(expand_path(each, self.folder)) for each in given)
        return _unique(*folders, *self.modules)


class _NetFile(Spec):
    path: Name
    layer_types: dict[Name, Annotated[str, AfterValidator(check_class)]] = Field(
        default_factory=dict
    )
    fork: ForkName | None = None
    python_path: Repeated[Name] = ()


class _Builder(Spec):
    builder: Name
    args: dict[str, Any] = Field(default_factory=dict)
    fork: ForkName | None = None
    python_path: Repeated[Name] = ()


class _Freeze(Spec):
    freeze: Repeated[Name] | None


def load_net(source: NetSource) -> NetSpec:
    """The net in a file, in a mapping like a job's `net`, or in a list of layer mappings."""
    if isinstance(source, NetSpec):
        return source
    return read_net(from_python(source, Origin()), SearchPath())


def read_net(document: Document, search: SearchPath) -> NetSpec:
    """The net that the value of a job's `net` key describes."""
    is_file = isinstance(document.value, str)
    net = _from_file(document, search, {}) if is_file else _from_values(document, search)
    if net.fork or search.is_resolved:
        return net
    return net.model_copy(update={"fork": fork_of_environment()})


def net_document(net: NetSpec) -> Document:
    """What `read_net` reads back as `net`."""
    written = net.model_dump(mode="json", exclude_defaults=True, exclude={"origin", "layers"})
    layers = [layer_document(layer) for layer in net.layers]
    origins = {str(index): layer.origin for index, layer in enumerate(layers)}
    listed = Document([layer.value for layer in layers], net.origin.with_parts(origins))
    return Document(written, net.origin).with_item("layers", listed)


def _unique(*folders: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(folders))


def _from_file(document: Document, search: SearchPath, types: Mapping[str, str]) -> NetSpec:
    path = expand_path(document.value, search.folder)
    text, suffix = read_text(path, document.origin.locate()), path.suffix.lower()
    search = search.beside(path)
    is_prototxt = suffix in _PROTOTXT_SUFFIXES
    if is_prototxt and not _PROTOTXT_BLOCK.search(text) and is_solver_text(text):
        raise InputError(
            "this is a solver, where a net was expected; give the net file that it names",
            Location(str(path)),
        )
    if is_prototxt or (suffix not in _YAML_SUFFIXES and _PROTOTXT_BLOCK.search(text)):
        text = with_own_types(text, str(path), types)
        parsed = parse_prototxt(text, caffe_messages.NetParameter, str(path))
        # Caffe's paths start at the current folder.
        return with_files_found(net_from_message(parsed, search.modules), [Path(), search.folder])
    if types:
        raise document.error("layer_types is for a prototxt; in YAML, write layers of type Python")
    content = parse_yaml(text, str(path))
    if isinstance(content.value, dict) and "net" in content.value:
        raise content.error(
            'this is a job, where a net was expected; give a file with "layers" at its top', "net"
        )
    if isinstance(content.value, dict) and "path" in content.value:
        raise content.error('a net file cannot name another; move "path" to the job', "path")
    if isinstance(content.value, dict) and "pretrained" in content.value:
        raise content.error("a net file cannot name a model; move it into the job", "pretrained")
    return _from_values(content, search)


def _with_freeze(net: NetSpec, document: Document) -> NetSpec:
    """It may stand beside any form of net, and replaces what a file or a builder says."""
    given = {"freeze": document.with_text("freeze").value["freeze"]}
    patterns = validate(_Freeze, given, document.origin).freeze or ()
    origin = net.origin.with_parts(net.origin.parts | {"freeze": document.origin.at("freeze")})
    net = net.model_copy(update={"freeze": patterns, "origin": origin})
    check_freeze(net)
    return net


def _from_values(document: Document, search: SearchPath) -> NetSpec:
    if isinstance(document.value, dict) and "freeze" in document.value:
        return _with_freeze(_from_values(document.without("freeze"), search), document)
    if isinstance(document.value, dict) and "path" in document.value:
        file = validate(_NetFile, document.with_text("path").value, document.origin)
        search = replace(search, modules=search.python_path(file.python_path))
        net = _from_file(Document(file.path, document.origin.at("path")), search, file.layer_types)
        return net.model_copy(update={"fork": file.fork or net.fork})
    if isinstance(document.value, dict) and "builder" in document.value:
        spec = validate(_Builder, document.value, document.origin)
        net = _from_builder(spec, document, search)
        # A run keeps the builder's code, of which the net itself shows no trace.
        builder = document.origin.at("builder").model_copy(
            update={"spelling": document.value["builder"]}
        )
        origin = net.origin.with_parts(net.origin.parts | {"builder": builder})
        return net.model_copy(update={"origin": origin, "fork": spec.fork or net.fork})
    return _from_layers(document, search)


def _from_layers(document: Document, search: SearchPath) -> NetSpec:
    net = with_files_found(read_listed_net(document), [search.folder, Path()])
    return net.model_copy(update={"python_path": search.python_path(net.python_path)})


def _from_builder(spec: _Builder, document: Document, search: SearchPath) -> NetSpec:
    module, _, function = spec.builder.partition(":")
    if not function:
        raise document.error(
            f'builder "{spec.builder}" names no function; write "module:function"', "builder"
        )
    search = SearchPath(search.folder, search.python_path(spec.python_path))
    origin = document.origin.at("builder")
    build = import_user_object(module, function, search.modules, origin.locate())
    try:
        built = build(**spec.args)
    except (Exception, SystemExit) as error:
        raise document.error(
            f'builder "{spec.builder}" failed: {describe_failure(error)}', "builder"
        ) from None
    if isinstance(built, NetSpec):
        return built.model_copy(update={"python_path": search.python_path(built.python_path)})
    if isinstance(built, caffe_messages.NetParameter):
        net = net_from_message(Parsed(built, origin), search.modules)
        return with_files_found(net, [search.folder, Path()])
    if not isinstance(built, Mapping | list | tuple):
        raise document.error(
            f'builder "{spec.builder}" returned {type(built).__name__}; '
            'return a list of layers, or a dict with "layers", or a NetSpec\'s to_proto()',
            "builder",
        )
    return _from_layers(from_python(built, origin), search)
