"""From a request to a job to be queued. It reads no file and imports no user's code."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from grouphead.errors import InputError
from grouphead.spec.job import JobSpec
from grouphead.spec.solver import SolverSpec
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits
from grouphead_service.errors import DeniedError, StateError
from grouphead_service.jobs.lifecycle import told
from grouphead_service.status import Progress, State, UserLimits
from grouphead_service.store.records import Demand, Job, JobOptions, Submission
from grouphead_service.transfer import File


def fingerprint(request: jobs_pb2.SubmitJobRequest) -> str:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()


def admit(
    request: jobs_pb2.SubmitJobRequest, owner: str, restarts: int, is_trial: bool = False
) -> tuple[Job, Submission]:
    """`restarts` is for a job that does not say."""
    _check_sizes(request)
    spec = JobSpec.from_wire(request.spec)
    limits.require_at_most(len(spec.name), limits.NAME_CHARACTERS, "the name's length", "cut it")
    options = JobOptions(
        request.priority,
        request.restarts if request.HasField("restarts") else restarts,
        spec.resources.threads,
        request.start_seconds if request.HasField("start_seconds") else None,
        request.stall_seconds if request.HasField("stall_seconds") else None,
        spec.resources.time_limit,
    )
    _check_options(options)
    folder = request.local_folder
    if request.HasField("local_folder") and (folder.path[:1] != "/" or folder.step < 0):
        raise InputError("a local folder needs an absolute path, and a step of 0 or more")
    job = Job(
        secrets.token_hex(6),
        spec.name,
        owner,
        _demand(spec),
        options,
        spec.solver.max_iter,
        spec.batch_size,
        folder.path or None,
        progress=Progress(folder.step),
        tags=tuple(dict.fromkeys(spec.tags or ())),
    )
    settled = spec if spec.shard_size else spec.with_shards_settled()
    if is_trial:
        settled = _with_own_snapshots(settled, job.id)
    submission = Submission(
        request.spec if settled is spec else settled.to_wire(),
        request.working_folder,
        _inputs(request.inputs),
        request.key or None,
        fingerprint(request),
    )
    return told(job, f"submitted by {owner}"), submission


def _with_own_snapshots(spec: JobSpec, job_id: str) -> JobSpec:
    """A prefix that leads out of the output folder would be the same place for every trial."""
    prefix = spec.solver.snapshot_prefix or ""
    if not (prefix.startswith(("/", "~")) or ".." in prefix.split("/")):
        return spec
    solver = spec.solver.model_copy(update={"snapshot_prefix": f"{prefix}_{job_id}"})
    return spec.model_copy(update={"solver": solver})


def readmit(job: Job, wire_spec: str, request: jobs_pb2.ResumeJobRequest) -> tuple[Job, str]:
    """An ended job and its spec, with the changes that a resume asks for, and its new notices."""
    from grouphead.spec.schedule import describe_rate_jump  # Here, since it loads NumPy.

    if not job.state.has_ended:
        raise StateError(f"job {job.id} is {job.state}; only one that has ended can be resumed")
    spec = JobSpec.from_wire(wire_spec)
    resources: dict[str, object] = {}
    if request.HasField("workers"):
        resources |= {"workers": request.workers, "min_workers": request.workers}
    if request.HasField("device"):
        resources["device"] = request.device
    if request.HasField("time_limit"):
        resources["time_limit"] = request.time_limit or None
    if request.HasField("host_memory"):
        resources["host_memory"] = request.host_memory or None
    step, solver = job.checkpoint_step or 0, _extended(job, spec.solver, request)
    changes = {
        "resources": spec.resources.model_copy(update=resources),
        "solver": solver,
    }
    # A copy is not validated, but what comes from the wire is.
    new = JobSpec.from_wire(spec.model_copy(update=changes).to_wire())
    new.require_whole_shards()
    max_iter = new.solver.max_iter
    jump = describe_rate_jump(
        spec.solver.model_copy(update={"max_iter": job.max_iter}), new.solver, step
    )
    job = replace(job, demand=_demand(new), max_iter=max_iter, notices=(jump,) if jump else ())
    terms = replace(job.terms, time_limit=new.resources.time_limit)
    return replace(job, terms=terms), new.to_wire()


def _extended(job: Job, old: SolverSpec, request: jobs_pb2.ResumeJobRequest) -> SolverSpec:
    """With other `epochs`, `max_iter` is an estimate or zero until the workers count the data."""
    max_iter, epochs, step = job.max_iter, old.epochs, job.checkpoint_step or 0
    if request.HasField("epochs"):
        if request.HasField("max_iter") or not 0 < request.epochs < 2**31:
            raise InputError("give either --max-iter, or --epochs with a number above 0")
        epochs = request.epochs
        max_iter = math.ceil(min(max_iter * epochs / old.epochs, 2**31)) if old.epochs else 0
    elif request.HasField("max_iter"):
        max_iter, epochs = request.max_iter, None
    patience = request.patience if request.HasField("patience") else old.patience
    wanted = {"max_iter": max_iter, "epochs": epochs, "patience": patience}
    # A key that is set is sent, and a released worker refuses one that it does not know.
    new = old.model_copy(update={k: v for k, v in wanted.items() if v != getattr(old, k)})
    has_succeeded = job.state is State.SUCCEEDED
    if has_succeeded and old.patience and job.progress.step < job.max_iter:
        if (patience or 0) <= old.patience:
            raise StateError(
                f"job {job.id} stopped early at step {step}; "
                f"give a --solver-patience above {old.patience}"
            )
        has_succeeded = False
    if new.is_length_known and (max_iter < step or (has_succeeded and max_iter <= job.max_iter)):
        fix = (
            f"more --epochs than {old.epochs:g}"
            if epochs and old.epochs
            else "a --max-iter above that"
        )
        raise StateError(f"job {job.id} has reached step {step}; give {fix}")
    return new


def within_limits(job: Job, allowed: UserLimits) -> Job:
    """A job that asks for no priority, or is resumed, is lowered to its owner's limit.

    A limit of no devices is a pause, during which jobs wait.
    """
    needed, most = job.demand.counts[-1], allowed.max_devices
    if most and needed > most:
        raise DeniedError(
            f"the job needs {needed} device(s), and {job.owner} may hold {most}; "
            "ask for fewer workers, or ask an admin for more"
        )
    if job.terms.priority and not job.state.has_ended:
        check_priority(job.terms.priority, job.owner, allowed.max_priority)
    return with_allowed_priority(job, allowed)


def with_allowed_priority(job: Job, allowed: UserLimits) -> Job:
    if allowed.max_priority is None or job.terms.priority <= allowed.max_priority:
        return job
    return replace(job, terms=replace(job.terms, priority=allowed.max_priority))


def check_priority(priority: int, owner: str = "", most: int | None = None) -> None:
    if abs(priority) > limits.PRIORITY:
        raise InputError(f"the priority must be from {-limits.PRIORITY} to {limits.PRIORITY}")
    if most is not None and priority > most:
        raise DeniedError(
            f"the priority is {priority}, and {owner}'s limit is {most}; lower it, or ask an admin"
        )


def check_user_limits(given: UserLimits) -> None:
    if not 1e-3 <= given.weight <= 1e6:
        raise InputError(f"the weight is {given.weight:g}; it must be from 0.001 to 1000000")
    if min(given.max_devices or 0, given.max_disk or 0) < 0:
        raise InputError("a limit of devices or disk must be 0 or more")
    if (given.max_devices or 0) >= 2**31 or (given.max_disk or 0) >= 2**63:
        raise InputError("that limit is too large to keep; to lift a limit, set it to none")
    check_priority(given.max_priority or 0)


def _demand(spec: JobSpec) -> Demand:
    device = spec.resources.device
    return Demand(("cuda", "cpu") if device == "auto" else (device,), tuple(spec.worker_counts()))


def _check_sizes(request: jobs_pb2.SubmitJobRequest) -> None:
    require = limits.require_at_most
    require(len(request.spec.encode()), limits.SPEC_BYTES, "the job's bytes", "use a smaller net")
    require(len(request.inputs), limits.INPUT_FILES, "files to upload", "upload fewer")
    require(sum(f.size for f in request.inputs), limits.INPUT_BYTES, "bytes to upload", "send less")
    require(len(request.key), limits.NAME_CHARACTERS, "the key's length", "cut it")
    require(len(request.working_folder), limits.PATH_BYTES, "the folder's length", "use another")


def _check_options(options: JobOptions) -> None:
    check_priority(options.priority)
    if not 0 <= options.restarts <= limits.RESTARTS:
        raise InputError(f"the number of restarts must be from 0 to {limits.RESTARTS}")
    for seconds in options.start_seconds, options.stall_seconds:
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"a timeout must be a number of seconds above 0, not {seconds:g}")


def _inputs(messages: Sequence[jobs_pb2.File]) -> tuple[File, ...]:
    files = tuple(map(File.from_message, messages))
    paths = {file.path for file in files}
    homes = {path.rpartition("/")[0] for path in paths}
    folders = homes | {str(each) for home in homes for each in PurePosixPath(home).parents}
    if len(paths) < len(files) or paths & folders:
        raise InputError("two of the job's files have one path, or one is the folder of another")
    return files
