"""The work of `grouphead caffe` and `grouphead import`. They load it late, since it is slow."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from grouphead.compiler.graph import build_graph
from grouphead.diagnostics.caffe_actions import device_lines, score_lines, timing_lines
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.caffe import importing
from grouphead.formats.caffe.paths import with_data_found
from grouphead.formats.caffe.solver_jobs import (
    SolverJob,
    describe_batch,
    is_caffe_solver,
    load_caffe_solver,
)
from grouphead.formats.data_paths import input_file
from grouphead.formats.net_files import load_net
from grouphead.formats.weights import read_weights
from grouphead.host.devices import (
    HostDevice,
    choose_devices,
    describe_workers,
    visible_gpus,
    why_no_gpu,
)
from grouphead.layers.registry import as_meant, create_layers
from grouphead.runs import contents
from grouphead.runs.caffe_log import glog_line
from grouphead.runs.caffe_snapshots import read_snapshot
from grouphead.runs.folder import OutputFolder
from grouphead.runs.plan import plan_run
from grouphead.runtime.net import Net
from grouphead.spec.base import Origin
from grouphead.spec.files import expand_path
from grouphead.spec.job import JobSpec
from grouphead.spec.net import NetSpec, Phase, note_unknown_stages
from grouphead.spec.solver import StateChange

_LOG = logging.getLogger("grouphead")

_ITERATIONS = 50

GpuFlag = list[int] | str | None
"""Ids, "all", or nothing."""


@dataclass(frozen=True)
class CaffeFlags:
    """The flags of Caffe's tool that more than one action takes."""

    gpu: GpuFlag
    weights: Sequence[str] | None
    level: int | None
    stage: Sequence[str] | None

    @property
    def state(self) -> StateChange:
        return StateChange(level=self.level, stage=tuple(self.stage or ()))


def log_line(message: str) -> str:
    return glog_line(message, "caffe.cpp")


class CaffeTraining:
    """The run of `caffe train`: open its `plan`, and have workers on `devices` train the job."""

    def __init__(
        self, solver: str, snapshot: str | None, out: Path | None, flags: CaffeFlags
    ) -> None:
        if snapshot and flags.weights:
            raise InputError("-snapshot resumes a run and -weights starts a new one; give only one")
        read = load_caffe_solver(solver, () if snapshot else flags.weights or None, flags.state)
        self._job, self.devices = _place(read, flags.gpu)
        if out and _is_taken(expand_path(out)):
            raise InputError(f'"{out}" holds the files of another run; choose another -out')
        self.plan, self._snapshot = plan_run(self._job, out), snapshot
        if snapshot:
            self.plan.start_from(read_snapshot(expand_path(snapshot), self._job))

    @property
    def folder(self) -> OutputFolder:
        """Its name is settled only once the plan is open."""
        return OutputFolder(self.plan.folder)

    def opening_lines(self) -> Iterator[str]:
        gpus = [(d.name.removeprefix("cuda:"), d.description) for d in self.devices if d.uuid]
        yield f"Using GPUs {', '.join(index for index, _ in gpus)}" if gpus else "Use CPU."
        yield from (f"GPU {index}: {description}" for index, description in gpus)
        yield describe_batch(self._job)
        yield from (f"Finetuning from {path}" for path in self._job.weight_files)
        if self._snapshot:
            yield f"Resuming from {self._snapshot}"
        yield f"Output folder: {self.plan.folder}"


def score_net(model: str, iterations: int | None, flags: CaffeFlags) -> Iterator[str]:
    """The log of `caffe test`, which runs in this process."""
    net = yield from _build(_read_net(model, flags), flags, phase=Phase.TEST, keep=())
    if net.inputs:
        _LOG.warning(
            f"nothing feeds {', '.join(net.inputs)}, so the net is scored on zeros; test a net "
            "that has data layers, or use grouphead predict"
        )
    yield from score_lines(net, iterations or _ITERATIONS)


def time_net(
    model: str, phase: str | None, iterations: int | None, flags: CaffeFlags
) -> Iterator[str]:
    """The log of `caffe time`, which runs in this process."""
    spec, timed = _read_net(model, flags), Phase.parse(phase or "train")
    # With no loss to start from, as in a deploy net, there would be no backward pass to time.
    forced = not build_graph(spec, timed).losses
    net = yield from _build(spec, flags, phase=timed, force_backward=forced)
    yield from timing_lines(net, iterations or _ITERATIONS)


def query_devices(flag: GpuFlag) -> Iterator[str]:
    """The log of `caffe device_query`."""
    if flag is None and not visible_gpus():
        yield f"There is no GPU to query: {why_no_gpu()}"
        return
    ids = _asked_gpus(flag or "all")
    yield f"Querying GPUs {','.join(map(str, ids))}"
    for index in ids:
        yield from device_lines(index)


def convert_images(tool: str, root: str, listing: str, out: str, **flags: Any) -> Iterator[str]:
    """The log of `convert_imageset` or `convert_annoset`. The flags have Caffe's names."""
    # OpenCV is slow to import.
    from grouphead.tools import annoset, imageset

    stored = {f.name: flags.pop(f.name) for f in fields(imageset.ImageOptions) if f.name in flags}
    convert = annoset.convert_annoset if tool == "convert_annoset" else imageset.convert_imageset
    return convert(root, listing, out, imageset.ImageOptions(**stored), **flags)


def compute_image_mean(database: str, out: str | None) -> Iterator[str]:
    """The log of `caffe compute_image_mean`."""
    from grouphead.tools import means

    return means.compute_image_mean(database, out)


def extract_features(
    model: str,
    blobs: Sequence[str],
    databases: Sequence[str],
    batches: int,
    backend: str,
    flags: CaffeFlags,
) -> Iterator[str]:
    """The log of `caffe extract_features`, which runs in this process."""
    from grouphead.tools import features

    net = yield from _build(_read_net(model, flags), flags, phase=Phase.TEST, keep=blobs)
    yield from features.extract_features(net, blobs, databases, batches, backend)


def upgrade(tool: str, source: str, out: str) -> Iterator[str]:
    """The log of one of the three upgrade tools."""
    from grouphead.tools import upgrades

    lines: Iterator[str] = getattr(upgrades, tool)(source, out)
    return lines


def import_files(
    source: Path,
    out: Path,
    weights: list[str] | None,
    workers: int,
    *,
    overwrite: bool,
    say: Callable[[str], object],
) -> tuple[list[Path], dict[str, int | None]]:
    """Writes a solver or net as YAML. Gives the files, and a solver's batch and shard sizes."""
    source, sizes = expand_path(source), {}
    if is_caffe_solver(source):
        job = load_caffe_solver(source, weights).on_devices(workers)
        net, files = job.net, {importing.JOB_FILE: importing.job_text(job)}
        sizes = {"batch_size": job.batch_size, "shard_size": job.shard_size}
        say(describe_batch(job))
    else:
        net = load_net(source)
        found = [input_file(each, Origin(), Path()) for each in weights or ()]
        files = {
            importing.NET_FILE: importing.net_text(net),
            importing.JOB_FILE: importing.starter_job_text(net, found, workers),
        }
    create_layers(as_meant(net.layers, net.fork))
    return _write(expand_path(out), files, overwrite), sizes


def _is_taken(folder: Path) -> bool:
    """Caffe's tool has no flag with which to continue or replace what a folder holds."""
    return bool(contents.results(folder)) or contents.has_copied_job(folder)


def _asked_gpus(flag: list[int] | str) -> list[int]:
    """A GPU that is asked for by flag must be there."""
    count = len(visible_gpus())
    if not count:
        raise InputError(f"-gpu asks for a GPU, but {why_no_gpu()}, or drop -gpu to use the CPU")
    if isinstance(flag, str):
        return list(range(count))
    if max(flag) >= count:
        ids = ", ".join(map(str, range(count)))
        raise InputError(f"-gpu: there is no GPU {max(flag)}; the ids are {ids}")
    return flag


def _place(solver: SolverJob, flag: GpuFlag) -> tuple[JobSpec, list[HostDevice]]:
    """The flag's GPUs are a demand, and the solver file's only a wish."""
    if flag is not None:
        ids = _asked_gpus(flag)
        job = solver.on_devices(len(ids))
        resources = job.resources.model_copy(update={"device": "cuda"})
        job = job.model_copy(update={"resources": resources})
        return job, choose_devices(job, ids, _LOG.warning)
    if solver.gpu is None:
        return solver.job, choose_devices(solver.job, None, _LOG.warning)
    is_there = solver.gpu < len(visible_gpus())
    devices = choose_devices(solver.job, [solver.gpu] if is_there else None, _LOG.warning)
    if not is_there:
        _LOG.warning(
            f"the solver asks for GPU {solver.gpu}, which this machine does not have; training "
            f"with {describe_workers(devices)}"
        )
    return solver.job, devices


def _read_net(model: str, flags: CaffeFlags) -> NetSpec:
    path = expand_path(model)
    net = with_data_found(load_net(path), path)
    note_unknown_stages(net, flags.state.stage)
    return net.model_copy(update={"state": flags.state.applied_to(net.state)})


def _build(spec: NetSpec, flags: CaffeFlags, **settings: Any) -> Generator[str, None, Net]:
    """As in Caffe, on the CPU unless `-gpu` is given, and then on the first that it names."""
    gpu = _asked_gpus(flags.gpu)[0] if flags.gpu else None
    yield "Use CPU." if gpu is None else f"Use GPU with device ID {gpu}"
    files = map(read_weights, flags.weights or ())
    weights = {layer: arrays for each in files for layer, arrays in each.items()}
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    net = Net(spec, weights if flags.weights else None, device=device, **settings)
    if flags.weights:
        yield from str(net.weight_report).splitlines()
    return net


def _write(folder: Path, files: Mapping[str, str], overwrite: bool) -> list[Path]:
    texts = {folder / name: text for name, text in files.items()}
    if contents.results(folder) and contents.run_files(folder):
        raise InputError(f'"{folder}" holds a run, whose job would be lost; choose another --out')
    if not overwrite and (taken := next(filter(os.path.lexists, texts), None)):
        raise InputError(f'"{taken}" exists; replace it with --overwrite, or choose another --out')
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            publish(path, text.encode())
    except OSError as error:
        raise InputError(
            f'cannot write to "{folder}": {error.strerror}; choose another --out'
        ) from None
    return list(texts)
