"""Reads a job file, and writes the resolved job that an output folder keeps."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grouphead.errors import InputError, Location
from grouphead.formats.caffe.importing import job_document
from grouphead.formats.caffe.solver_jobs import is_caffe_solver, load_caffe_solver, with_caffe_batch
from grouphead.formats.data_paths import input_file, input_path, is_from_shell, resolve_data
from grouphead.formats.job_text import (
    FORMAT_VERSION,
    is_resolved,
    parse_job_document,
    validate_settings,
    with_packages_found,
)
from grouphead.formats.net_files import SearchPath, net_document, read_net
from grouphead.formats.pretrained import as_pretrained
from grouphead.spec.base import Origin
from grouphead.spec.documents import Document
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead.spec.net import NetSpec
from grouphead.spec.overrides import Override
from grouphead.spec.solver import STEPS_FOR_EPOCHS
from grouphead.spec.yaml_text import format_yaml

if TYPE_CHECKING:
    from grouphead.formats.kept_code import KeptCode


def load_job(path: StrPath, overrides: Sequence[str] = (), *, live_code: bool = False) -> JobSpec:
    """The job in a file, changed by each `a.b=value` of `overrides`. A builder runs here.

    A Caffe solver file stands for the job that `grouphead import` makes of it. The job.yaml of an
    output folder gets the code that its run kept, or with `live_code` the files that it names.
    """
    return _load_job(path, _parsed(overrides), live_code, needs_weights=True)


def load_job_to_train(path: StrPath, overrides: Sequence[str], may_resume: bool) -> JobSpec:
    """A checkpoint may make the starting weights needless, so a resume's plan looks for those."""
    return _load_job(path, _parsed(overrides), live_code=True, needs_weights=not may_resume)


def load_changed_job(path: StrPath, overrides: Sequence[Override]) -> JobSpec:
    """For changes that were written in another file, whose lines the errors then name."""
    return _load_job(path, overrides, live_code=True, needs_weights=True)


def _parsed(overrides: Sequence[str]) -> list[Override]:
    return list(map(Override.parse, [overrides] if isinstance(overrides, str) else overrides))


def _load_job(
    path: StrPath, overrides: Sequence[Override], live_code: bool, needs_weights: bool
) -> JobSpec:
    path = expand_path(path)
    if not is_caffe_solver(path):
        document = read_job_document(path)
        kept = None if live_code else _kept_code(document, path, overrides)
        return _read_job(document, path, overrides, needs_weights, kept).with_batch_settled()
    imported = load_caffe_solver(path).job
    # The batch follows from the workers and the data layers, which the overrides may change.
    document = job_document(imported).without("batch_size", "shard_size")
    job = _read_job(document, path, overrides, needs_weights)
    return with_caffe_batch(job, iter_size=imported.num_shards).with_batch_settled()


def dump_job(job: JobSpec) -> str:
    """The job as one file, with its net inside, that `load_job` reads back from any folder."""
    return format_yaml(resolved_job(job))


def resolved_job(job: JobSpec) -> dict[str, Any]:
    """The mapping that `dump_job` writes."""
    written = job.model_dump(mode="json", exclude={"origin", "net", "data"}, exclude_none=True)
    # They would go stale in a copy whose data, batch or epochs are changed.
    written["solver"] = {
        k: v for k, v in written["solver"].items() if k not in job.solver.derived_keys
    }
    written["data"] = {
        name: {"format": source.format} | source.model_dump(mode="json", exclude_defaults=True)
        for name, source in job.data
        if source is not None and name != "folder"
    }
    if job.data.folder not in (None, "/"):
        written["data"]["folder"] = job.data.folder
    written["net"] = {"python_path": list(job.net.python_path)} | net_document(job.net).value
    return {"format_version": FORMAT_VERSION} | written


def _kept_code(job: Document, path: Path, overrides: Sequence[Override]) -> "KeptCode | None":
    """Whoever sets a `python_path` wants the code that is there."""
    is_a_runs = path.name == "job.yaml" and "format_version" in job.value
    if not is_a_runs or any("python_path" in each.path for each in overrides):
        return None
    from grouphead.formats.kept_code import code_for_weights, find_kept_code

    kept, weights = find_kept_code(path.parent), path.with_name("weights.safetensors")
    return kept or (code_for_weights(path.parent, weights) if weights.exists() else None)


def apply_overrides(
    document: Document, path: Path, overrides: Sequence[Override]
) -> tuple[Document, list[Override], SearchPath]:
    """The changed job, the overrides that must wait for its net, and where its paths start."""
    net_overrides = []
    for override in overrides:
        if override.path[:2] == ("net", "layer_types") and isinstance(
            document.value.get("net"), str
        ):
            document = document.with_item("net", Document({}).with_item("path", document.at("net")))
        if override.path[0] == "net" and len(override.path) > 1 and "net" in document.value:
            given = document.at("net")
            document = document.with_item("net", as_pretrained(given, path.parent) or given)
        if _needs_the_net_read(override, document):
            net_overrides.append(override)
        else:
            document = override.apply(_without_rival(document, override))
    search = (
        SearchPath(path.parent, is_resolved=True)
        if is_resolved(document)
        else SearchPath().beside(path)
    )
    return document, net_overrides, search


def _read_job(
    document: Document,
    path: Path,
    overrides: Sequence[Override],
    needs_weights: bool,
    kept: "KeptCode | None" = None,
) -> JobSpec:
    document, net_overrides, search = apply_overrides(document, path, overrides)
    if "net" in document.value and (start := as_pretrained(document.at("net"), path.parent)):
        from grouphead.formats.fine_tuning import spell_out

        document = spell_out(document, start, search)
    job = validate_settings(document, default_name(path))
    job = with_packages_found(job, partial(package_path, folder=search.folder))
    net, data = read_changed_net(document.at("net"), net_overrides, search), job.data
    if kept is not None:
        net, data = kept.in_net(net), kept.in_data(data, net)
    return job.model_copy(
        update={
            "net": net,
            "weights": _resolve_weights(job, search.folder, needs_weights),
            "data": resolve_data(data, job.origin.at("data"), search),
        }
    )


def package_path(written: str, origin: Origin, folder: Path) -> str:
    """It need not be here, since it is the workers' host that installs it."""
    return str(input_path(written, origin, folder).absolute())


def _without_rival(job: Document, override: Override) -> Document:
    """To set `epochs` is to give up the file's `max_iter`, and likewise the other way round."""
    solver = job.value.get("solver")
    if len(override.path) != 2 or override.path[0] != "solver" or not isinstance(solver, dict):
        return job
    if override.value.value is None:
        return job
    key = override.path[1]
    rivals = [epochs for epochs, steps in STEPS_FOR_EPOCHS.items() if key in steps]
    interval = job.origin.at("solver", "test_interval")
    if key == "epochs" and "max_iter" in solver and interval.file == job.origin.file:
        rivals.append("test_interval")  # It was chosen for another length.
    return job.with_item(
        "solver", job.at("solver").without(*rivals, *STEPS_FOR_EPOCHS.get(key, ()))
    )


def read_job_document(path: Path) -> Document:
    text = read_text(path)
    if path.suffix.lower() == ".prototxt":
        raise InputError(
            "this is neither a job nor a solver; give the solver file that names this net, or "
            f'write a YAML job with "net: {path.name}"',
            Location(str(path)),
        )
    return parse_job_document(text, str(path))


def default_name(path: Path) -> str:
    return (path.stem.lower() == "job" and path.absolute().parent.resolve().name) or path.stem


def _needs_the_net_read(override: Override, job: Document) -> bool:
    """Whether the override is of a layer or setting that the job file itself does not spell out."""
    net = job.value.get("net")
    if override.path[0] != "net" or len(override.path) == 1:
        return False
    if isinstance(net, dict) and "pretrained" in net:
        return override.path[1] == "layers" and len(override.path) > 2
    if isinstance(net, dict):
        own = ("builder", "path", "args", "python_path", "fork", "layer_types")
        return ("builder" in net or "path" in net) and override.path[1] not in own
    return isinstance(net, str) or (
        isinstance(net, list) and override.path[1] in ("layers", "freeze")
    )


def read_changed_net(
    document: Document, overrides: Sequence[Override], search: SearchPath
) -> NetSpec:
    if isinstance(document.value, str) and is_from_shell(
        document.value, document.origin, search.folder
    ):
        search = SearchPath(Path(), search.modules)
    net = read_net(document, search)
    if not overrides:
        return net
    document = net_document(net)
    for override in overrides:
        document = override.apply(document, skip=1)
    return read_net(document, search)


def _resolve_weights(job: JobSpec, folder: Path, are_needed: bool) -> str | tuple[str, ...] | None:
    origin, find = job.origin.at("weights"), partial(input_file, is_needed=are_needed)
    if isinstance(job.weights, str):
        return find(job.weights, origin, folder)
    files = (find(path, origin.at(i), folder) for i, path in enumerate(job.weight_files))
    return tuple(files) or None
