"""Describes the public surface of whichever Grouphead is on the path, and compares descriptions.

A description maps the name of each thing that a user may rely on to the facts about it. A fact is
left out where it does not apply, so that a new ability is always an addition.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import math
import pkgutil
import re
import tempfile
from pathlib import Path

_PACKAGES = ("grouphead", "grouphead.pycaffe", "grouphead_service")
_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
_NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 2, 2] } } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" loss_weight: 1
        inner_product_param { num_output: 1 } }
"""


def breaks(released, current):
    """What was released and no longer holds, in words."""
    found = []
    for name, old in released.items():
        if (new := current.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        for fact in sorted(old.keys() | new.keys()):
            if not _still_holds(fact, old, new):
                found.append(f"{name}: {fact} was {old.get(fact)!r}, and is {new.get(fact)!r}")
    return found


def _still_holds(fact, old, new):
    if fact == "required":
        return set(new.get(fact, ())) <= set(old.get(fact, ()))
    if fact in ("minimum", "exclusiveMinimum"):
        return new.get(fact, -math.inf) <= old.get(fact, -math.inf)
    if fact in ("maximum", "exclusiveMaximum"):
        return new.get(fact, math.inf) >= old.get(fact, math.inf)
    if fact == "choices":
        return fact not in new or (fact in old and set(old[fact]) <= set(new[fact]))
    if fact in ("bases", "types"):
        return set(old.get(fact, ())) <= set(new.get(fact, ()))
    return fact not in old or (fact in new and old[fact] == new[fact])


def describe(is_public=lambda owner, member: True):
    """`is_public` chooses among the members of classes and submodules."""
    parts = {
        "python": _python(is_public),
        "commands": _commands(),
        "jobs": _jobs(),
        "rpcs": _rpcs(),
    }
    return {
        part: {name: {k: v for k, v in facts.items() if v != []} for name, facts in things}
        for part, things in parts.items()
    }


def _python(is_public):
    instances = _instances()
    packages = [importlib.import_module(name) for name in _PACKAGES]
    public = {f"{p.__name__}.{name}": getattr(p, name) for p in packages for name in p.__all__}
    classes = {value for value in public.values() if inspect.isclass(value)}

    def value_of(path, value, is_method=False):
        if inspect.isclass(value):
            bases = [c for c in value.__mro__[1:-1] if c in classes or c.__module__ == "builtins"]
            yield path, {"bases": sorted(c.__name__ for c in bases)}
            is_made_for_users = issubclass(value, int) or dataclasses.is_dataclass(value)
            if inspect.isfunction(value.__init__) and not is_made_for_users:
                yield from signature(path, value.__init__, is_method=True)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield path, {}
            yield from signature(path, value, is_method)
        elif isinstance(value, property):
            yield path, {"settable": True} if value.fset else {}
        else:
            yield path, {"value": value} if isinstance(value, int | str) else {}

    def members_of(path, owner):
        names = set(dir(owner)) | set(dir(instances.get(owner, owner)))
        if dataclasses.is_dataclass(owner):
            names |= {field.name for field in dataclasses.fields(owner)}
        builtins = [c for c in getattr(owner, "__mro__", ()) if c.__module__ == "builtins"]
        for name in sorted(names):
            is_ours = name in vars(owner) or not any(hasattr(base, name) for base in builtins)
            is_special = name in _PROTOCOLS and not builtins[:-1]
            if not (is_special or (name[:2] != "__" and is_public(path, name) and is_ours)):
                continue
            member = getattr(owner, name, None)
            if inspect.ismodule(owner):
                home = getattr(member, "__module__", getattr(member, "__name__", ""))
                is_imported = not str(home).startswith(path) and name != "caffe_pb2"
                if is_imported or (inspect.ismodule(member) and not path.endswith("proto")):
                    continue
            is_method = inspect.isclass(owner) and inspect.isfunction(
                inspect.getattr_static(owner, name, None)
            )
            yield from value_of(f"{path}.{name}", member, is_method)
            if inspect.ismodule(owner) and inspect.isclass(member) and name[0] != "_":
                yield from members_of(f"{path}.{name}", member)

    for path, value in public.items():
        yield from value_of(path, value)
        if inspect.isclass(value) or inspect.ismodule(value):
            yield from members_of(path, value)


def _instances():
    """One of each class whose attributes show only on an instance."""
    import grouphead
    from grouphead import pycaffe

    with tempfile.TemporaryDirectory() as folder:
        net, solver = Path(folder, "net.prototxt"), Path(folder, "solver.prototxt")
        net.write_text(_NET)
        solver.write_text(f'net: "{net}" base_lr: 0.1 lr_policy: "fixed" max_iter: 1')
        made = [
            grouphead.Net(net, device="cpu"),
            grouphead.Solver(grouphead.load_job(Path(__file__).parent / "job/job.yaml")),
            pycaffe.Net(str(net), pycaffe.TEST),
            pycaffe.SGDSolver(str(solver)),
            pycaffe.io.Transformer({}),
            grouphead.InputError(""),
        ]
    blobs = [made[0].blobs["data"], made[2].blobs["data"]]
    return {type(each): each for each in made + blobs} | {
        base: made[1].net.layer("gain") for base in (grouphead.Layer, pycaffe.Layer)
    }


def signature(path, function, is_method):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    required = []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind == each.VAR_POSITIONAL else '**'})", {}
            continue
        facts = {} if each.kind == each.KEYWORD_ONLY else {"position": position}
        name = str(position) if each.kind == each.POSITIONAL_ONLY else each.name
        if each.default is each.empty:
            required.append(name)
        else:
            facts["default"] = _plain(each.default)
        yield f"{path}({name})", facts
    yield f"{path}()", {"required": required}


def _plain(value):
    """As JSON would give it back. Of an object that JSON cannot hold, only that it is one."""
    return json.loads(json.dumps(value, default=lambda _: "an object"))


def _commands():
    import grouphead
    import grouphead_service
    from grouphead_service.cli import commands, exit_codes
    from grouphead_service.cli.main import build_parser

    yield from _command("grouphead", build_parser(commands.SUMMARIES))
    for code in exit_codes.ExitCode:
        yield f"exit code {code.name}", {"value": code.value}
    for package in (grouphead, grouphead_service):
        for name in (name for name in package.__all__ if name.endswith("Error")):
            error = Exception.__new__(getattr(package, name))
            yield f"exit code of {name}", {"value": int(exit_codes.for_error(error))}


def _command(path, parser):
    required, operands = [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _command(f"{path} {name}", child)
            continue
        operands += not action.option_strings
        names = action.option_strings or [f"operand {operands}"]
        facts = {"values": action.nargs or int(action.nargs is None)}
        if action.default not in (None, argparse.SUPPRESS):
            facts["default"] = _plain(action.default)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        facts["choices"] = sorted(map(str, action.choices or ()))
        required += names if action.required else []
        yield from ((f"{path} {name}", facts) for name in names)
    yield path, {"required": required}


def _jobs():
    """From the job's JSON Schema, by the paths that users write and not by the models' names."""
    from grouphead.diagnostics.job_schema import job_schema_text

    schema, found = json.loads(job_schema_text()), {}

    def visit(path, node):
        if node is True:
            return
        facts = found.setdefault(path, {"types": set(), "choices": set(), "required": set()})
        if "$ref" in node:
            visit(path, schema["$defs"][node["$ref"].rpartition("/")[2]])
        types = node.get("type", [])
        facts["types"] |= {types} if isinstance(types, str) else set(types)
        facts["choices"] |= {str(each) for each in node.get("enum", ())}
        facts["choices"] |= {str(node["const"])} if "const" in node else set()
        facts["required"] |= set(node.get("required", ()))
        limits = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        facts |= {key: node[key] for key in limits if key in node}
        # A default that is a section would change with each field that the section gains.
        if not isinstance(node.get("default", {}), dict | None):
            facts["default"] = node["default"]
        for name, field in node.get("properties", {}).items():
            visit(f"{path}.{name}", field)
        if "items" in node:
            is_layer = node["items"].get("$ref", "").endswith("/Layer")
            visit("layer" if is_layer else path, node["items"])
        for each in node.get("anyOf", ()):
            # A net's later form has a name of its own, so that it hides no loss in the first ones.
            later = {"path", "pretrained"} & {*each.get("required", ())}
            visit(f"{path}[{later.pop()}]" if path == "job.net" and later else path, each)
        if node.get("if") == {"required": ["split"]}:
            visit(path, node["else"])
        for each in node.get("allOf", ()):
            [(key, condition)] = each["if"]["properties"].items()
            words = found[f"{path}.{key}"]["choices"]
            [word] = (word for word in words if re.fullmatch(condition["pattern"], word))
            visit(f"{path}[{word}]", each["then"])

    visit("job", schema)
    for path, facts in found.items():
        yield path, {k: sorted(v) if isinstance(v, set) else v for k, v in facts.items()}


def _rpcs():
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

    from grouphead_api import v1

    def contents(scope, messages, enums):
        for enum in enums:
            for value in enum.value:
                yield f"{scope}{enum.name}.{value.name}", {"number": value.number}
        for message in messages:
            path = scope + message.name
            yield path, {}
            for field in message.field:
                kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
                kind += " repeated" * (field.label == field.LABEL_REPEATED)
                if field.HasField("oneof_index"):
                    kind += f" in {message.oneof_decl[field.oneof_index].name}"
                yield f"{path}.{field.name}", {"number": field.number, "type": kind}
            yield from contents(f"{path}.", message.nested_type, message.enum_type)

    for name in (m.name for m in pkgutil.iter_modules(v1.__path__) if m.name.endswith("_pb2")):
        stubs = importlib.import_module(f"{v1.__name__}.{name}")
        file = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
        yield from contents("", file.message_type, file.enum_type)
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type
                gives = "stream " * rpc.server_streaming + rpc.output_type
                yield f"/{file.package}.{service.name}/{rpc.name}", {"takes": takes, "gives": gives}


def key_paths(value, path=""):
    """The keys of a JSON value at every depth, such as `.events[].time`."""
    if isinstance(value, list):
        return {each for item in value for each in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        inner = (key_paths(item, f"{path}.{key}") for key, item in value.items())
        return {f"{path}.{key}" for key in value}.union(*inner)
    return set()


if __name__ == "__main__":
    print(json.dumps(describe()))
