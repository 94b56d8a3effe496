"""The folders in which a worker finds its job's uploaded files, and leaves its results."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from grouphead.formats.atomic import publish
from grouphead.runs.folder import OutputFolder
from grouphead.spec.data import DataSpec, PythonSource
from grouphead.spec.files import expand_path
from grouphead.spec.job import JobSpec
from grouphead.user_code.files import link_surroundings
from grouphead_api.connection import WORKER_INPUTS_VARIABLE, WORKER_OUTPUT_VARIABLE


@dataclass(frozen=True)
class WorkerFolders:
    """`inputs` holds each uploaded file under its path on the submitter's machine.

    Under `run` there is none: the files are where the job says.
    """

    output: OutputFolder
    inputs: Path | None

    @classmethod
    def from_environment(cls) -> Self:
        output = Path(os.environ.pop(WORKER_OUTPUT_VARIABLE))
        inputs = os.environ.pop(WORKER_INPUTS_VARIABLE, None)
        return cls(OutputFolder(output), Path(inputs) if inputs else None)

    def relocate(self, job: JobSpec, working_folder: str, rank: int) -> JobSpec:
        """Makes this host look as much like the submitter's as it can, and gives the job to run."""
        if self.inputs is None:
            return job
        os.chdir(self.output.path)
        with suppress(OSError, ValueError):
            os.chdir(working_folder)
        if job.data.folder is not None:
            job = _with_data_found(job)
        if rank == 0:
            from grouphead.formats.job_files import dump_job

            publish(self.output.job, dump_job(job).encode())
        return _relocated(job, self.inputs)


def _with_data_found(job: JobSpec) -> JobSpec:
    """For a job that came as text. What was uploaded keeps its path, and need not be here."""
    from grouphead.formats.data_paths import resolve_data
    from grouphead.formats.net_files import SearchPath

    uploaded: dict[str, dict[str, object]] = {}
    for name, source in job.data:
        if isinstance(source, PythonSource):
            uploaded[name] = {"python_path": source.python_path}
        elif (tokenizer := getattr(source, "tokenizer", None)) in job.model_files:
            uploaded[name] = {"tokenizer": tokenizer}

    def changed(data: DataSpec, changes: dict[str, dict[str, object]]) -> DataSpec:
        sources = {name: getattr(data, name).model_copy(update=changes[name]) for name in changes}
        return data.model_copy(update=sources)

    blank: dict[str, dict[str, object]]
    blank = {name: {"tokenizer": None} for name, keys in uploaded.items() if "tokenizer" in keys}
    data = changed(job.data.model_copy(update={"folder": None}), blank)
    data = resolve_data(
        data, job.origin.at("data"), SearchPath(expand_path(job.data.folder or "/"))
    )
    return job.model_copy(update={"data": changed(data, uploaded)})


def _relocated(job: JobSpec, inputs: Path) -> JobSpec:
    def uploaded(path: str) -> str:
        return str(Path(f"{inputs}/{path}"))

    def modules(folders: tuple[str, ...]) -> dict[str, object]:
        for folder in folders:
            # The job runs the code that was submitted, and no other.
            link_surroundings(Path(folder), inputs.resolve(), with_modules=False)
        return {"python_path": tuple(map(uploaded, folders))}

    sources = {}
    for name, source in job.data:
        if isinstance(source, PythonSource):
            sources[name] = source.model_copy(update=modules(source.python_path))
        elif (tokenizer := getattr(source, "tokenizer", None)) in job.model_files:
            sources[name] = source.model_copy(update={"tokenizer": uploaded(tokenizer)})
    if model := job.net.made_from:
        files = {name: uploaded(path) for name, path in model.files.items()}
        model = model.model_copy(update={"files": files})
    changes = {
        "net": job.net.model_copy(update=modules(job.net.python_path) | {"made_from": model}),
        "data": job.data.model_copy(update=sources),
        "weights": tuple(map(uploaded, job.weight_files)) or None,
    }
    return job.model_copy(update=changes)
