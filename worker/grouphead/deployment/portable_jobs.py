"""A job for another machine, which may have data, weights and a model that this one lacks.

Its net is read here, as for `submit`, and its paths are made absolute. All that follows from the
data, such as classes and epochs, is left for the other machine, as is a pretrained model.
"""

import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from grouphead.errors import InputError, Location
from grouphead.formats import job_files
from grouphead.formats.caffe.importing import job_document
from grouphead.formats.caffe.layer_types import DATA_LAYER_TYPES
from grouphead.formats.caffe.paths import PATH_OPTIONS, find_file
from grouphead.formats.caffe.prototxt import read_solver
from grouphead.formats.caffe.solver_jobs import is_caffe_solver, load_caffe_solver, with_caffe_batch
from grouphead.formats.data_paths import file_set, input_path, resolve_data, zipped_or_not
from grouphead.formats.job_text import validate_settings, with_packages_found
from grouphead.formats.listings import find_start, listed_lines, listed_path, unquoted
from grouphead.formats.net_files import SearchPath
from grouphead.formats.pretrained import PretrainedNet, as_pretrained
from grouphead.formats.yaml_layers import read_layers
from grouphead.spec.base import Origin
from grouphead.spec.data import (
    DataSpec,
    IdxSource,
    PythonSource,
    SourceSpec,
    Split,
    TarSource,
    TextSource,
)
from grouphead.spec.documents import Document
from grouphead.spec.environment import is_path
from grouphead.spec.file_sets import matching_paths
from grouphead.spec.files import absolute_path, expand_path
from grouphead.spec.job import JobSpec
from grouphead.spec.net import HUB_SCHEME, LayerSpec, NetSpec
from grouphead.spec.overrides import OVERRIDE_FLAG, Override
from grouphead.spec.validation import validate
from grouphead.spec.yaml_text import format_yaml
from grouphead.training.preparation import check_without_data, net_roles, preflight
from grouphead.user_code.files import UserCode, job_code
from grouphead.user_code.mentions import Mentions, find_mentions

_LOG = logging.getLogger("grouphead")

_SAMPLED_LINES = 64

Kind = Literal["data", "list", "sample", "other", "written"]


@dataclass(frozen=True)
class NamedPath:
    """A file, folder or pattern that a job names. It is absolute, unless it is a snapshot's prefix.

    A "list" is data that names further files, where it is not known which. A "sample" is one
    of a list's files, where the others have not been looked at.
    """

    path: Path
    where: Location | None
    kind: Kind

    @property
    def is_here(self) -> bool:
        with suppress(InputError):
            return bool(matching_paths(self.path, None))
        return False


@dataclass(frozen=True)
class PortableJob:
    """Of a `pretrained` net, `spec` has only the added layers, and `changes` are still to be made.

    `modules` has the files of the job's code, by the folder in which imports find them.
    `mentions` are what else that code seems to read.
    """

    spec: JobSpec
    pretrained: dict[str, Any] | None
    changes: tuple[str, ...]
    paths: tuple[NamedPath, ...]
    modules: dict[Path, list[Path]]
    mentions: Mentions

    @classmethod
    def load(
        cls, path: Path, changes: Sequence[str], workers: int, elsewhere: Sequence[Path]
    ) -> Self:
        """`workers` is for a job that asks for only one. The other machine has folders `elsewhere`.

        It makes those of a run's checks for which this machine has the files.
        """
        path, overrides = expand_path(path), list(map(Override.parse, changes))
        document, iter_size = _read(path)
        document, late, search = job_files.apply_overrides(document, path, overrides)
        resources, default = document.value.get("resources") or {}, []
        if isinstance(resources, dict) and resources.get("workers", 1) == 1:
            default = [f"resources.workers={workers}"]
            document = Override.parse(default[0]).apply(document)
        job = validate_settings(document, job_files.default_name(path))
        job = with_packages_found(job, partial(job_files.package_path, folder=search.folder))
        paths, pretrained = _Paths(search, elsewhere), None
        if start := as_pretrained(document.at("net"), search.folder):
            net, pretrained = paths.in_pretrained(start)
        else:
            net, late = job_files.read_changed_net(document.at("net"), late, search), []
        job = paths.in_job(job.model_copy(update={"net": net}))
        has_own_batch = bool(job.batch_size)
        job = (with_caffe_batch(job, iter_size) if iter_size else job).with_batch_settled()
        if default and workers > 1 and not has_own_batch:
            _LOG.warning(
                f"as in Caffe, each of the {workers} workers adds a batch of its own, so "
                f"batch_size is {job.batch_size}; to keep it fixed, {OVERRIDE_FLAG} batch_size=N"
            )
        absent = {each.path for each in paths.found if each.kind != "written" and not each.is_here}
        absent -= set(_packages(job))
        if not pretrained:
            _check(job, absent)
        elif absent:
            job.worker_counts()
        else:
            preflight(job_files.load_job_to_train(path, [*changes, *default], may_resume=False))
        texts = (text for text, each in zip(changes, overrides, strict=True) if each in late)
        found = tuple(paths.found), _modules(job), find_mentions(job)
        return cls(job, pretrained, tuple(texts), *found)

    def text(self, moved: Callable[[Path], Path]) -> str:
        """The job file, for a machine on which each folder of modules is `moved`."""

        def searched(own: Sequence[str], modules: Sequence[str]) -> list[str]:
            # Modules on this machine's PYTHONPATH travel too.
            others = (file.folder for file in UserCode(tuple(own), tuple(modules)).needed())
            return [str(moved(Path(each))) for each in dict.fromkeys([*own, *others])]

        job = self.spec
        written, code = job_files.resolved_job(job), job_code(job)
        # A pretrained model fills in what is not written, so a default that is written must stay.
        written["data"] = job.data.model_dump(mode="json", exclude_unset=True)
        for name, source in job.data:
            if isinstance(source, PythonSource):
                written["data"][name]["python_path"] = searched(source.python_path, [source.module])
        written["net"] = dict(self.pretrained or written["net"])
        modules = code["layers"].modules if "layers" in code else ()
        written["net"]["python_path"] = searched(job.net.python_path, modules)
        return format_yaml(written)


def _read(path: Path) -> tuple[Document, int | None]:
    """The job as it is written, and a Caffe solver's `iter_size`."""
    if not is_caffe_solver(path):
        return job_files.read_job_document(path), None
    imported, solver = load_caffe_solver(path, weights=()).job, read_solver(path)
    document = job_document(imported).without("batch_size", "shard_size")
    weights, origin = [], solver.origin.at("weights")
    for written in filter(None, map(str.strip, ",".join(solver.message.weights).split(","))):
        try:
            weights.append(str(find_file(written, path, origin)))
        except InputError:
            weights.append(absolute_path(expand_path(written)))
    document = document.with_item("weights", Document(weights or None, origin.with_parts({})))
    return document, imported.num_shards


def _check(job: JobSpec, absent: set[Path]) -> None:
    if absent - set(map(Path, job.weight_files)):
        check_without_data(job)
        return
    data = resolve_data(job.data, job.origin.at("data"), SearchPath())
    weights = None if absent else job.weights
    preflight(job.model_copy(update={"data": data, "weights": weights}), is_trained=bool(absent))


def _modules(job: JobSpec) -> dict[Path, list[Path]]:
    """A builder has run already, so it need not be found there."""
    found: dict[Path, list[Path]] = {}
    for code in (code for part, code in job_code(job).items() if part != "builder"):
        for file in code.needed():
            found.setdefault(Path(file.folder), []).append(file.path)
        for module in dict.fromkeys(code.modules):
            is_own = UserCode(code.folders, (module,)).imported(by_text_alone=True)
            if not (
                is_own or _is_installed(module) or (job.environment and job.environment.packages)
            ):
                _LOG.warning(f'there is no module "{module}" here, so it must be installed there')
    return found


def _is_installed(module: str) -> bool:
    with suppress(ImportError, ValueError):
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    return False


def _packages(job: JobSpec) -> Iterator[Path]:
    for package in filter(is_path, job.environment.packages if job.environment else ()):
        yield Path(re.sub(r"\[[^]/]*\]$", "", package))


@dataclass
class _Paths:
    """Makes a job's paths absolute, and lists them."""

    search: SearchPath
    elsewhere: Sequence[Path]
    found: list[NamedPath] = field(default_factory=list)

    def in_job(self, job: JobSpec) -> JobSpec:
        origin, folder = job.origin, self.search.folder
        weights = tuple(
            self._add(input_path(each, where, folder), where, "other")
            for index, each in enumerate(job.weight_files)
            for where in [origin.at("weights", index)]
        )
        for path in _packages(job):
            self._add(path, origin.at("environment", "packages"), "other")
        if prefix := job.solver.snapshot_prefix:
            where = origin.locate("solver", "snapshot_prefix")
            self.found.append(NamedPath(expand_path(prefix), where, "written"))
        used = {
            id(layer)
            for phase, index in net_roles(job)
            for layer in job.layers_in(phase, index)
            if not (getattr(job.data, str(phase)) and _is_replaced(layer))
        }
        data = self._in_data(job.data, origin.at("data"))
        layers = (self._in_layer(x, job.net) if id(x) in used else x for x in job.net.layers)
        net = job.net.model_copy(update={"layers": tuple(layers)})
        return job.model_copy(update={"weights": weights or None, "data": data, "net": net})

    def in_pretrained(self, net: Document) -> tuple[NetSpec, dict[str, Any]]:
        spec = validate(PretrainedNet, net.with_text("pretrained", "name").value, net.origin)
        written = spec.model_dump(mode="json", exclude_unset=True, exclude={"layers"})
        if not spec.pretrained.lower().startswith(HUB_SCHEME):
            origin = net.origin.at("pretrained")
            path = input_path(spec.pretrained, origin, self.search.folder)
            written["pretrained"] = self._add(path, origin, "other")
        layers: list[LayerSpec] = []
        if spec.layers is not None:
            # Which blob the first one reads is for the model to say, so they stay as written.
            given, texts = net.at("layers"), ("name", "bottom", "top", "param_str")
            layers = read_layers(given)
            written["layers"] = []
            for layer in map(given.at, range(len(spec.layers))):
                own = layer.with_text(*texts).value
                for key in own.keys() & PATH_OPTIONS.get(str(own["type"]).lower(), ()):
                    own[key] = str(self._likeliest(str(own[key]), [self.search.folder, Path()]))
                written["layers"].append(own)
        python_path = self.search.python_path(spec.python_path)
        return NetSpec(layers=tuple(layers), python_path=python_path, origin=net.origin), written

    def _in_data(self, data: DataSpec, origin: Origin) -> DataSpec:
        folder = self.search.folder
        if data.folder is not None:
            where = origin.at("folder")
            is_typed = (where.file or "").startswith(OVERRIDE_FLAG)
            starts = [Path(), folder] if is_typed else [folder]
            folder = self._likeliest(where.spelling or data.folder, starts)
        sources = {
            name: self._in_source(source, origin.at(name), folder)
            for name in ("train", "test")
            if (source := getattr(data, name)) is not None
        }
        return DataSpec(**sources)

    def _in_source(self, source: SourceSpec | Split, origin: Origin, folder: Path) -> Any:
        def place(written: str, where: Origin, key: str) -> str:
            if key == "path" and isinstance(source, TarSource | TextSource):
                pattern = file_set(written, where, folder, is_needed=False)
                return self._add(Path(pattern), where, "data")
            path = input_path(written, where, folder)
            if key == "path" and source.format in ("image_list", "hdf5"):
                return self._add_list(path, where, getattr(source, "root_folder", None))
            path = zipped_or_not(path) if isinstance(source, IdxSource) else path
            return self._add(path, where, "other" if key in ("tokenizer", "mean_file") else "data")

        found: dict[str, Any] = {}
        for key in () if isinstance(source, Split) else (*source.file_keys, *source.folder_keys):
            written, where = getattr(source, key), origin.at(key)
            if isinstance(written, tuple):
                found[key] = tuple(place(each, where.at(i), key) for i, each in enumerate(written))
            elif written is not None:
                found[key] = place(written, where, key)
        if source.transform and (written := source.transform.mean_file):
            mean = place(written, origin.at("transform", "mean_file"), "mean_file")
            found["transform"] = source.transform.model_copy(update={"mean_file": mean})
        if isinstance(source, PythonSource):
            found["python_path"] = self.search.python_path(source.python_path)
        return source.model_copy(update=found)

    def _in_layer(self, layer: LayerSpec, net: NetSpec) -> LayerSpec:
        kind, options = layer.type.lower(), dict(layer.options)
        starts = [Path(layer.origin.file or "").parent, Path()]
        starts = starts[::-1] if net.is_from_caffe else starts
        for key in PATH_OPTIONS.get(kind, ()):
            if (written := options.get(key)) and isinstance(written, str):
                path, where = self._likeliest(written, starts), layer.origin.at(key)
                if key == "source" and kind not in ("annotateddata", "data", "infogainloss"):
                    options[key] = self._add_list(path, where, options.get("root_folder"))
                else:
                    is_data = kind in DATA_LAYER_TYPES and key != "mean_file"
                    options[key] = self._add(path, where, "data" if is_data else "other")
        if kind == "hdf5output" and isinstance(written := options.get("file_name"), str):
            self._add(expand_path(written), layer.origin.at("file_name"), "written")
        saving, where = options.get("save_output_param"), layer.origin.at("save_output_param")
        if kind == "detectionoutput" and isinstance(saving, dict):
            saving = options["save_output_param"] = dict(saving)
            if folder := saving.get("output_directory"):
                self._add(expand_path(str(folder)), where.at("output_directory"), "written")
                for key in sorted(saving.keys() & {"label_map_file", "name_size_file"}):
                    path = self._likeliest(str(saving[key]), starts)
                    saving[key] = self._add(path, where.at(key), "other")
        return layer.model_copy(update={"options": options})

    def _likeliest(self, written: str, starts: Sequence[Path]) -> Path:
        """Of the paths from several folders: one that is here, or else one that may be there."""
        paths = [Path(absolute_path(expand_path(written, start).absolute())) for start in starts]
        there = (path for path in paths if any(map(path.is_relative_to, self.elsewhere)))
        return next(filter(os.path.exists, paths), None) or next(there, paths[0])

    def _add(self, path: Path, origin: Origin, kind: Kind) -> str:
        absolute = absolute_path(path.absolute())
        self.found.append(NamedPath(Path(absolute), origin.locate(), kind))
        return absolute

    def _add_list(self, path: Path, origin: Origin, root_folder: object) -> str:
        listing, lines = absolute_path(path.absolute()), list[str]()
        with suppress(InputError):
            lines = [] if root_folder else [line for _, line in listed_lines(listing, None)]
        step = max(len(lines) // _SAMPLED_LINES, 1)
        listed = sorted(set(_listed(listing, [*lines[::step], *lines[-1:]])))
        kind: Kind = "sample" if step > 1 else "data"
        self.found += (NamedPath(each, origin.locate(), kind) for each in listed)
        return self._add(path, origin, "data" if root_folder or listed else "list")


def _is_replaced(layer: LayerSpec) -> bool:
    """By the job's own data, going by the blobs that nearly every source has."""
    return layer.type.lower() in DATA_LAYER_TYPES and {*layer.top} <= {"data", "label"}


def _listed(listing: str, lines: Sequence[str]) -> Iterator[Path]:
    """What these lines of a list lead to here: for a relative path, its first folder."""
    for line in lines:
        words = {line, line.rsplit(None, 1)[0], *line.split(), *re.split("[,;\t]", line)}
        for entry in filter(None, (unquoted(word.strip()) for word in words)):
            start = find_start(listing, [entry], current_first=False)
            if os.path.isfile(path := listed_path(entry, start)):  # noqa: PTH113
                is_within = path.is_relative_to(start) and not entry.startswith(("/", "~", ".."))
                top = start / path.relative_to(start).parts[0] if is_within else path
                yield Path(os.path.normpath(top))
