"""The job file's JSON Schema, for editors. It is made from the models that validate a job.

It describes YAML as people write it, which is looser than the models: see `_Written`.
"""

import inspect
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from grouphead.formats.job_text import FORMAT_VERSION
from grouphead.layers.registry import layer_types
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LAYER_KEYS
from grouphead.spec.solver import USUAL_RANGES

Schema = JsonSchemaValue


def job_schema_text() -> str:
    """One line for each definition, so that a change to a layer shows as one line of a diff."""
    schema = _job_schema()
    definitions = sorted(schema.pop("$defs").items())
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(each)}" for name, each in definitions)
    head = json.dumps(schema, indent=2).removesuffix("\n}")
    return f'{head},\n  "$defs": {{\n{lines}\n  }}\n}}'


def _job_schema() -> Schema:
    types = dict(sorted(layer_types().items()))
    models: dict[str, Any] = {"": JobSpec, **types}
    references, shared = TypeAdapter.json_schemas(
        [(name, "validation", TypeAdapter(model)) for name, model in models.items()],
        schema_generator=_Written,
    )
    definitions = shared["$defs"]
    job = definitions.pop("JobSpec")
    versions = {"enum": [*range(1, FORMAT_VERSION + 1)]}
    job["properties"] |= {"net": _reference("Net"), "format_version": versions}
    del job["properties"]["batch_size"]["default"]  # It means "not given", and cannot be written.
    for section in ("data", "resources"):
        # A section whose lines are all commented out is empty.
        job["properties"][section] = {"anyOf": [job["properties"][section], {"type": "null"}]}
    options = {name: references[name, "validation"] for name in types}
    definitions["Layer"] = _layer(definitions, options)
    definitions["Net"] = _net(definitions.pop("NetSpec"))
    definitions["SolverSpec"] |= _usual_values()
    definitions["SolverSpec"]["required"].remove("max_iter")
    definitions["SolverSpec"]["oneOf"] = [{"required": [key]} for key in ("max_iter", "epochs")]
    del definitions["Origin"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **job,
        "title": "Grouphead job",
        "description": "A net, its data, and how to train it.",
        "$defs": definitions,
    }


def _usual_values() -> Schema:
    ranges = {
        name: {"minimum": least} | ({"exclusiveMaximum": limit} if limit < math.inf else {})
        for name, (least, limit) in USUAL_RANGES.items()
    }
    are_allowed = {
        "properties": {"unusual_values": {"const": True}},
        "required": ["unusual_values"],
    }
    return {"if": are_allowed, "else": {"properties": ranges}}


def _layer(definitions: dict[str, Schema], options: dict[str, Schema]) -> Schema:
    """The keys of every layer, and beside them the options that its `type` selects."""
    common = definitions.pop("LayerSpec")["properties"]
    common |= {"run_phase": common["phase"], "type": _words(options)}
    for reference in options.values():
        own = definitions[reference["$ref"].rpartition("/")[2]]
        own["properties"] = own["properties"] | dict.fromkeys(LAYER_KEYS, True)
    return {
        "type": "object",
        "required": ["name", "type"],
        "properties": {key: common[key] for key in LAYER_KEYS},
        "allOf": [_when("type", name, reference) for name, reference in options.items()],
    }


def _net(declared: Schema) -> Schema:
    layers = {"type": "array", "minItems": 1, "items": _reference("Layer")}
    properties = declared["properties"]
    shared = {key: properties[key] for key in ("python_path", "fork", "freeze")}
    built = {
        "properties": {
            "builder": {"type": "string", "description": "module:function", "pattern": ":"},
            "args": {"type": "object"},
            **shared,
        },
        "required": ["builder"],
    }
    types = {"type": "object", "additionalProperties": {"type": "string", "pattern": ":"}}
    named = {
        "properties": {"path": {"type": "string"}, "layer_types": types, **shared},
        "required": ["path"],
    }
    listed = {"properties": properties | {"layers": layers}, "required": ["layers"]}
    pretrained = {
        "properties": {
            "pretrained": {"type": "string", "description": "hf://owner/name, a folder or .onnx"},
            "classes": {"type": "integer", "minimum": 1},
            "preprocess": {"type": "boolean"},
            "layers": layers,
            **{
                key: properties[key]
                for key in ("name", "freeze", "python_path")
                if key in properties
            },
        },
        "required": ["pretrained"],
    }
    closed = {"type": "object", "additionalProperties": False}
    return {
        "description": "Layers, a builder, a pretrained model, or a .yaml or .prototxt file.",
        "anyOf": [
            closed | listed,
            closed | built,
            closed | named,
            closed | pretrained,
            layers,
            {"type": "string"},
        ],
    }


class _Written(GenerateJsonSchema):
    """Words come in any case, numbers stand for text, and a lone value for a list of one."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        written = super().model_schema(schema)
        described = self.resolve_ref_schema(written) if "$ref" in written else written
        described.pop("title", None)
        described.get("properties", {}).pop("origin", None)
        if docstring := schema["cls"].__doc__:
            described["description"] = re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.cleandoc(docstring))
        return written

    def literal_schema(self, schema: core_schema.LiteralSchema) -> Schema:
        if all(isinstance(each, str) for each in schema["expected"]):
            return _words(schema["expected"])
        return super().literal_schema(schema)

    def str_schema(self, schema: core_schema.StringSchema) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> Schema:
        """As conditions, since an editor words a failed choice among many schemas badly."""
        key, choices = str(schema["discriminator"]), schema["choices"]
        return {
            "type": "object",
            "required": [key],
            "properties": {key: _words(map(str, choices))},
            "allOf": [_when(key, str(tag), self.generate_inner(choices[tag])) for tag in choices],
        }

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        inner = super().function_before_schema(schema)
        match getattr(schema["function"]["function"], "__name__", ""):
            case "_as_list" if "items" in inner:
                return {"anyOf": [inner["items"], inner]}
            case "_without_dim":
                return _or_wrapped(inner)
            case "as_list_of_shapes":
                shape = _or_wrapped({"anyOf": [inner["items"], inner["items"]["items"]]})
                return {"anyOf": [shape, inner | {"items": shape}]}
            case "_split_or_source":
                split = inner["allOf"][-1]["then"]
                return {"if": {"required": ["split"]}, "then": split, "else": inner}
            case "_from_word":
                return inner | {"type": ["object", "string"]}
            case "_from_short_form":
                return inner | {"type": ["object", "number", "array", "boolean"]}
        return inner


def _or_wrapped(lengths: Schema) -> Schema:
    """Caffe writes a shape as `{dim: [2, 3]}`."""
    wrapped = {"type": "object", "properties": {"dim": lengths}, "additionalProperties": False}
    return {"anyOf": [lengths, wrapped]}


def _words(words: Iterable[str]) -> Schema:
    """Editors offer the enum's spellings, and accept the pattern's."""
    listed = list(words)
    return {"anyOf": [{"enum": listed}, _in_any_case(listed)]}


def _in_any_case(words: Iterable[str]) -> Schema:
    spelt = (re.sub("[A-Za-z]", lambda m: f"[{m[0].upper()}{m[0].lower()}]", w) for w in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelt)})$"}


def _when(key: str, word: str, then: Schema) -> Schema:
    return {"if": {"properties": {key: _in_any_case([word])}, "required": [key]}, "then": then}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
