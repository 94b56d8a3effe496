"""A job that comes as text alone, as it does to a coordinator. No file is opened for it.

What only the data can tell, such as its classes, is left to the workers: they know such a job by
its `data.folder`, which a job that was read from a file never has.
"""

import posixpath
from collections.abc import Callable, Collection
from typing import Any

from grouphead.errors import InputError
from grouphead.formats.yaml_layers import read_listed_net
from grouphead.spec.base import Origin
from grouphead.spec.data import PythonSource
from grouphead.spec.documents import Document
from grouphead.spec.environment import is_path
from grouphead.spec.job import JobSpec
from grouphead.spec.net import NetSpec
from grouphead.spec.solver import STEPS_FOR_EPOCHS
from grouphead.spec.validation import describe, validate
from grouphead.spec.yaml_text import parse_yaml

FORMAT_VERSION = 2
"""Version 1 has no `normalize_over`. Its `shard_size` is always there, and so implies "shard"."""

_NEEDS_A_CLIENT = {
    "builder": "a builder is code, which the coordinator does not run",
    "path": "the coordinator reads no net file",
    "pretrained": "the coordinator fetches no pretrained model",
}


def parse_job(text: str, folder: str, uploads: Collection[str]) -> JobSpec:
    """Relative paths start at `folder`, on the hosts. `uploads` are absolute paths."""
    if folder and not posixpath.isabs(folder):
        raise InputError(f'the working folder "{folder}" must be an absolute path')
    document = parse_job_document(text.removeprefix("\ufeff"), "job.yaml")
    _require_listed_layers(document)
    job = validate_settings(document, "job")
    job = with_packages_found(job, lambda path, origin: _absolute(path, folder, origin))
    own = () if is_resolved(document) or not folder else (posixpath.normpath(folder),)

    def modules(spec: NetSpec | PythonSource, origin: Origin) -> dict[str, Any]:
        given = (_absolute(each, folder, origin.at("python_path")) for each in spec.python_path)
        return {"python_path": tuple(dict.fromkeys((*given, *own)))}

    net, origin = read_listed_net(document.at("net")), job.origin.at("data")
    start = job.data.folder or folder
    if job.data.folder and not start.startswith("~"):
        start = _absolute(start, folder, origin.at("folder"))
    data: dict[str, Any] = {"folder": start or "/"}
    for name, source in job.data:
        for key in (*getattr(source, "file_keys", ()), *getattr(source, "folder_keys", ())):
            paths = getattr(source, key) or ()
            for path in [paths] if isinstance(paths, str) else paths:
                if not path.startswith("~"):
                    _absolute(path, start, origin.at(name, key))
        if isinstance(source, PythonSource):
            data[name] = source.model_copy(update=modules(source, origin.at(name)))
    weights = tuple(_absolute(each, folder, job.origin.at("weights")) for each in job.weight_files)
    changes = {
        "net": net.model_copy(update=modules(net, net.origin)),
        "data": job.data.model_copy(update=data),
        "weights": weights[0] if isinstance(job.weights, str) else weights or None,
    }
    job = job.model_copy(update=changes)
    for key, paths in ("weights", weights), ("net", job.model_files):
        for path in (each for each in paths if each not in uploads):
            raise document.error(
                f'"{path}" was not uploaded with the job; use `grouphead submit`, which uploads it',
                key,
            )
    return job.with_batch_settled()


def parse_job_document(text: str, file: str) -> Document:
    document = parse_yaml(text, file)
    if not isinstance(document.value, dict):
        raise document.error(
            "a job must be a mapping with net, data, batch_size and solver, "
            f"but this file's content is {describe(document.value)}"
        )
    version = document.value.get("format_version", FORMAT_VERSION)
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        raise document.error(
            f"format_version is {describe(version)}, but this Grouphead reads 1 to "
            f"{FORMAT_VERSION}; " + ("upgrade Grouphead" if is_newer else "correct it"),
            "format_version",
        )
    if "layers" in document.value:
        raise document.error('"layers" belongs under "net"; indent it there', "layers")
    return document


def is_resolved(job: Document) -> bool:
    """A resolved job already lists the folders of its modules, and lies in none of them."""
    net = job.value.get("net")
    return "format_version" in job.value and isinstance(net, dict) and "python_path" in net


def validate_settings(document: Document, default_name: str) -> JobSpec:
    """The job with an empty net, so that its other faults show before a builder is run."""
    if "origin" in document.value:
        raise document.error('unknown key "origin"; remove it', "origin")
    written = document.without("format_version").with_text("name", "weights", "tags").value
    # A section whose lines are all commented out is empty, which means its defaults.
    settings = {"name": default_name} | {
        key: value
        for key, value in written.items()
        if value is not None or key not in JobSpec.model_fields
    }
    origin = document.origin
    if isinstance(settings.get("environment"), dict):
        settings["environment"] = _environment_as_typed(document.at("environment"))
    if isinstance(settings.get("solver"), dict):
        _require_one_unit(document.at("solver"))
    if "net" in settings:
        settings["net"] = NetSpec(layers=())
        origin = origin.with_parts(origin.parts | {"net": origin.at("net").with_parts({})})
    return validate(JobSpec, settings | {"origin": origin}, origin)


def _environment_as_typed(environment: Document) -> dict[str, object]:
    """A variable's value is text, even if YAML would take it for a number or a boolean."""
    written = {key: value for key, value in environment.value.items() if value is not None}
    if isinstance(variables := written.get("variables"), dict):
        typed = environment.at("variables").with_text(*variables).value
        written["variables"] = {name: "" if v is None else v for name, v in typed.items()}
    return written


def with_packages_found(job: JobSpec, find: Callable[[str, Origin], str]) -> JobSpec:
    """`find` makes the path of a wheel or a folder absolute."""
    if job.environment is None or not any(map(is_path, job.environment.packages)):
        return job
    packages = tuple(
        find(each, job.origin.at("environment", "packages", index)) if is_path(each) else each
        for index, each in enumerate(job.environment.packages)
    )
    environment = job.environment.model_copy(update={"packages": packages})
    return job.model_copy(update={"environment": environment})


def _require_listed_layers(job: Document) -> None:
    net = job.value.get("net")
    for key, reason in _NEEDS_A_CLIENT.items():
        if (isinstance(net, dict) and key in net) or (isinstance(net, str) and key == "path"):
            raise job.error(
                f'{reason}; list the layers under "net", or use `grouphead submit`', "net", key
            )


def _absolute(path: str, folder: str, origin: Origin) -> str:
    if not (folder or posixpath.isabs(path)):
        raise InputError(
            f'"{path}" is relative, and the job has no working folder; give one, or a whole path',
            origin.locate(),
        )
    return posixpath.normpath(posixpath.join(folder, path))


def _require_one_unit(solver: Document) -> None:
    given = {key for key, value in solver.value.items() if value is not None}
    for epochs, steps in STEPS_FOR_EPOCHS.items():
        if epochs in given and (both := given.intersection(steps)):
            raise solver.error(f"{epochs} stands in for {min(both)}; keep one of them", epochs)
