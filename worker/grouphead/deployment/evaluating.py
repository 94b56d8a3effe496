"""Scores a trained model on its own test data, or on other data that is read in the same way."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from grouphead.comm.base import SingleCommunicator
from grouphead.data.sources.opening import open_part, runs_user_code
from grouphead.deployment.models import Model, open_model, read_run
from grouphead.errors import InputError
from grouphead.formats.data_paths import resolve_data
from grouphead.formats.job_files import load_job
from grouphead.formats.net_files import SearchPath
from grouphead.formats.pretrained import names_model
from grouphead.runs.contents import is_run_file
from grouphead.runs.folder import OutputFolder
from grouphead.runs.record import Record, SplitRecord, with_split_kept
from grouphead.runs.tester import REQUEST, EvaluationResult, Tester
from grouphead.runtime.input.sources import blobs_with_gaps
from grouphead.spec.data import DataSpec, SourceSpec, Split, Transform
from grouphead.spec.documents import Document
from grouphead.spec.files import StrPath, absolute_path, expand_path
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.spec.overrides import Override
from grouphead.spec.validation import validate

_FIELDS = {
    name: kind.model_fields
    for kind in get_args(get_args(SourceSpec)[0])
    for name in get_args(kind.model_fields["format"].annotation)
}
"""Of each format."""

_HOW_TO_GIVE_DATA = '--set "data.test={format: image_folder, path: DIR}"'


def evaluate(
    model: StrPath,
    overrides: Sequence[str] = (),
    *,
    weights: StrPath | None = None,
    device: str = "auto",
) -> EvaluationResult:
    """The test outputs, and of a classifier the confusion matrix, over all the test data.

    `model` is an output folder, or a job file whose starting weights or `weights` are scored.
    The overrides are strings, as for `--set`. Other test data is preprocessed as the model's own.
    """
    tester = Tester(job_to_evaluate(model, overrides, weights), device)
    tester.run(SingleCommunicator(), lambda: False)
    assert tester.found is not None
    return tester.found


def job_to_evaluate(model: StrPath, overrides: Sequence[str], weights: StrPath | None) -> JobSpec:
    """Its `weights` are those to score."""
    changes = [overrides] if isinstance(overrides, str) else list(overrides)
    path, file = expand_path(model), None if weights is None else expand_path(weights)
    if names_model(os.fspath(model)):
        raise InputError(
            f'"{model}" has no test data or loss; give a job file with this model as '
            "net.pretrained, and with data.test"
        )
    if path.suffix.lower() in (".safetensors", ".caffemodel"):
        raise InputError(f'"{path}" has only weights; give its job or folder, and it as --weights')
    if path.name == "job.yaml" and is_run_file(path):
        # As a job, it would stand for the weights from which the run started.
        path = path.parent
    if path.is_dir():
        job = _of_run(OutputFolder(path), changes, file)
    else:
        job = _on_one_worker(load_job(path, changes))
        files = (*job.weight_files, *([absolute_path(file)] if file else []))
        if not files:
            raise InputError(f'"{path}" has no weights; give its output folder, or --weights')
        job = job.model_copy(update={"weights": files})
    if not any(job.solver.test_iter or [job.data.test]):
        raise InputError(f'"{path}" has no test data; give some, as in {_HOW_TO_GIVE_DATA}')
    return job


def _of_run(folder: OutputFolder, changes: Sequence[str], weights: Path | None) -> JobSpec:
    overrides = {text: Override.parse(text) for text in changes}
    if any(each.path[0] == "weights" for each in overrides.values()):
        raise InputError("to score other weights, give --weights")
    of_data = [each for each in overrides.values() if each.path[0] == "data"]
    others = [text for text, each in overrides.items() if each.path[0] != "data"]
    if any(each.path == ("batch_size",) for each in overrides.values()):
        others = ["shard_size=null", "resources.workers=1", *others]
    run = read_run(folder, weights, others)
    job, written = _on_one_worker(run.job), run.written_data
    of_test = [each for each in of_data if each.path[1:2] == ("test",)]
    of_test = of_test if any(map(_gives_other_data, of_test)) else []
    for override in (each for each in of_data if each not in of_test):
        written = override.apply(written, skip=1)
    stored = validate(DataSpec, written.value, written.origin)
    if run.kept is not None:
        stored = run.kept.in_data(stored, job.net)
        job = job.model_copy(update={"net": run.kept.in_net(job.net)})
    if of_test:
        model = open_model(folder.path, run.weights_file)
        test = _other_data(stored.test_source or stored.train, of_test, model)
        written = Document({}, written.origin.with_parts({})).with_item("test", test)
        stored = validate(DataSpec, written.value, written.origin)
    if not isinstance(stored.test, Split):
        # The training data need not be where it was.
        stored = stored.model_copy(update={"train": None})
    settled: dict[str, Any] = {
        "data": resolve_data(stored, written.origin, SearchPath(modules=job.net.python_path)),
        "weights": absolute_path(run.weights_file),
        "origin": job.origin.with_parts(job.origin.parts | {"data": written.origin}),
    }
    if of_test and not any(each.path[:2] == ("solver", "test_iter") for each in overrides.values()):
        # It was chosen for other data, and would leave some of this out.
        solver = {"test_iter": (), "test_state": job.solver.test_state[:1]}
        settled["solver"] = job.solver.model_copy(update=solver)
    job = with_split_kept(job.model_copy(update=settled), run.record)
    _require_own_split(job, run.record)
    return job


def _require_own_split(job: JobSpec, record: Record) -> None:
    """Any other would hold out samples that the run trained on."""
    split, train, own = job.data.test, job.data.train, record.split
    if not (isinstance(split, Split) and train and record.sources):
        return
    other = f"give other test data, as in {_HOW_TO_GIVE_DATA}"
    if own is None:
        raise InputError(f"the run trained on all of data.train, so none can be held out; {other}")
    if split.split != own.share or split.seed not in (None, own.seed):
        raise InputError(
            f"the run held out {{split: {own.share:g}, seed: {own.seed}}}, and another split would "
            f"have samples that it trained on; keep that one, or {other}"
        )
    if runs_user_code(train):
        return  # The tester opens it, and gives notice of a change.
    gaps = blobs_with_gaps(job.layers_in(Phase.TEST))
    test = open_part(job.data, "test", job.seed, job.origin.at("data"), with_gaps=gaps)
    if (now := SplitRecord.of(job, test)) and now.members != own.members:
        raise InputError(
            "data.train has changed since the run, so its split no longer holds out the same "
            f"samples, and may hold out some that were trained on; restore the data, or {other}"
        )


def _on_one_worker(job: JobSpec) -> JobSpec:
    """With the shards that it has on its own workers."""
    job.worker_counts()
    resources = job.resources.model_copy(update={"workers": 1, "min_workers": None})
    return job.with_shards_settled().model_copy(update={"resources": resources})


def _gives_other_data(override: Override) -> bool:
    """As against another way to read the job's own test data, or to split it off."""
    value, keys = override.value.value, override.path[2:3]
    if not keys and not isinstance(value, dict):
        return True
    return not {"path", "data", "module", "args"}.isdisjoint(keys or value)


def _other_data(own: SourceSpec | None, overrides: Sequence[Override], model: Model) -> Document:
    """What the overrides leave out is as the model had it. A lone path keeps the format too."""
    feed, flag = model.feeds[model.main_input], overrides[0].value.origin.with_parts({})
    dumped = {} if own is None else own.model_dump(mode="json", exclude_defaults=True)
    test = Document({k: v for k, v in dumped.items() if k not in ("transform", "augment")}, flag)
    for override in overrides:
        given = override.value
        if override.path[2:]:
            test = override.apply(test, skip=2)
        elif isinstance(given.value, dict):
            test = given if "format" in given.value else Document(test.value | given.value, flag)
        elif given.value is None or isinstance(given.value, list):
            raise given.error(f"give a path or a source, as in {_HOW_TO_GIVE_DATA}")
        else:
            test = _at_path(test, given)
    fields = _FIELDS.get(str(test.value.get("format")).lower(), {})
    kept = {key: dumped[key] for key in ("tokenizer", "length") if key in dumped} | {
        "transform": feed.transform.model_dump(
            mode="json", include={*Transform.model_fields} - {"mirror"}, exclude_defaults=True
        ),
        "channel_order": feed.channel_order,
        "classes": list(feed.classes),
    }
    if len(sample := feed.sample or ()) == 3:
        kept["is_color"] = sample[0] != 1
    if any(each.path[2:3] == ("transform",) and each.path[3:] for each in overrides):
        test.value["transform"] = kept["transform"] | test.value["transform"]
    return Document({k: v for k, v in kept.items() if k in fields} | test.value, test.origin)


def _at_path(test: Document, path: Document) -> Document:
    """An npz file and a folder of images are told apart from each other, and from nothing else."""
    text, own = path.origin.spelling or str(path.value), test.value.get("format")
    if text.lower().endswith(".npz"):
        test = Document({"format": "npz"}, test.origin)
    elif own in (None, "npz", "idx", "cifar", "image_list") and expand_path(text).is_dir():
        test = Document({"format": "image_folder"}, test.origin)
    elif "path" not in test.value or own == "image_mask":
        raise path.error("a path is not enough for this data; give a source, with its format")
    return test.with_item("path", path)


def carrier_of(job: JobSpec, folder: Path, workers: int, device: str) -> JobSpec:
    """A job that starts so many ranks, whether or not they divide `job`'s batch.

    They evaluate `job`, which is left for them in the folder.
    """
    (folder / REQUEST).write_text(job.to_wire(), encoding="utf-8")
    counts = {"workers": workers, "min_workers": workers, "device": device, "time_limit": None}
    resources = job.resources.model_copy(update=counts)
    return job.model_copy(update={"resources": resources, "batch_size": workers, "shard_size": 1})


def result_in(folder: Path) -> EvaluationResult:
    """Once the ranks have finished."""
    return EvaluationResult._decoded((folder / REQUEST).read_bytes())
