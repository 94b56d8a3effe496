"""Training on this machine: `run`, and `worker` under `srun` or `mpiexec`."""

import math
import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead import front
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.settings import CoordinatorSettings, Deadlines

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec
    from grouphead_service.agent.fork_server import ForkServer
    from grouphead_service.status import JobStatus

_RUN_TIMEOUTS = {
    "start": "to import user code and build the net",
    "join": "to form their group",
    "stall": "to finish each step, with its evaluation",
    "stop": "to checkpoint after Ctrl-C",
}

_WORKER_TIMEOUTS = {
    "start": (600, "to import user code and build the net"),
    "join": (120, "to form their group"),
    "stall": (3600, "for one step, with its evaluation and checkpoint"),
}


def add_run_arguments(parser: ArgumentParser) -> None:
    options.add_job_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the output folder (default: a new one in runs/)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="continue from the folder's newest checkpoint")
    existing("--overwrite", action="store_true", help="replace the run that the folder holds")
    _add_checkpoint_arguments(parser)
    for name, purpose in _RUN_TIMEOUTS.items():
        seconds = getattr(Deadlines(), name)
        shown = "no limit" if math.isinf(seconds) else f"{seconds:g}"
        add(
            f"--{name}-timeout",
            type=options.seconds,
            default=seconds,
            metavar="S",
            help=f"seconds that workers have {purpose} (default: {shown})",
        )


def _add_checkpoint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint-every",
        type=options.seconds,
        default=CoordinatorSettings.checkpoint_seconds,
        metavar="S",
        help="seconds between timed checkpoints (default: %(default)g)",
    )
    parser.add_argument(
        "--keep-checkpoints",
        type=options.count,
        default=CoordinatorSettings.checkpoints_kept,
        metavar="N",
        help="timed checkpoints kept; the others all stay (default: %(default)g)",
    )


def execute_run(arguments: Namespace) -> ExitCode:
    from grouphead_service.agent.fork_server import running_fork_server

    # It comes first, so that the workers' imports run beside this process's own.
    with running_fork_server() as fork_server:
        return _run(arguments, fork_server)


def _run(arguments: Namespace, fork_server: "ForkServer | None") -> ExitCode:
    from grouphead.host.devices import choose_devices, describe_workers
    from grouphead.host.launchers import check_started_once
    from grouphead_service.cli import results
    from grouphead_service.cli.local_runs import follow
    from grouphead_service.embedded import embedded_cluster

    output.outlive_stdout()
    check_started_once(os.environ, "give it `--workers {}`", output.notice)
    job = front.load_job_to_train(arguments.job, options.job_changes(arguments), arguments.resume)
    plan = front.plan_run(job, arguments.out, arguments.resume, arguments.overwrite)
    job = plan.job
    devices = choose_devices(job, arguments.gpus, output.notice)
    deadlines = Deadlines(**{name: getattr(arguments, f"{name}_timeout") for name in _RUN_TIMEOUTS})
    timing = arguments.checkpoint_every, arguments.keep_checkpoints
    with plan.open():
        with embedded_cluster(devices, deadlines, *timing, fork_server) as client:
            results.announce(plan, describe_workers(devices))
            if job.environment and job.environment.packages:
                output.say(
                    f"Preparing {', '.join(job.environment.packages)}; pip writes to the log."
                )
            status = client.submit(job, folder=plan.folder, first_step=plan.step)
            status = follow(client, status.id, job)
        if results.exit_code(status) is not ExitCode.SUCCESS:
            plan.tidy_up(status.progress.step, len(devices), on_gpus=bool(devices[0].uuid))
    _tell_outcome(status, arguments, plan)
    return results.exit_code(status)


def _tell_outcome(status: "JobStatus", arguments: Namespace, plan: "front.RunPlan") -> None:
    from grouphead_service.cli import results
    from grouphead_service.status import State

    folder, how = plan.folder, results.how_stopped(status)
    if status.failure is not None:
        output.say(f"error: {status.failure}")
        results.tell_logs(plan)
    elif plan.is_withdrawn:
        output.say(f"{how} before the first step.")
        results.tell_withdrawn(folder, plan.logs)
    elif status.state is State.CANCELLED:
        saved = "with a checkpoint" if status.checkpointed else "without a new checkpoint"
        output.say(f"{how} at step {status.progress.step}, {saved}. To go on:")
        output.say(f"  {_resume_command(arguments, folder)}")
    results.print_outcome(status, arguments.json, folder=str(folder))


def _resume_command(arguments: Namespace, folder: Path) -> str:
    gpus = arguments.gpus and ",".join(map(str, arguments.gpus))
    flags = [("--workers", arguments.workers), ("--device", arguments.device), ("--gpus", gpus)]
    for name in _RUN_TIMEOUTS:
        if (seconds := getattr(arguments, f"{name}_timeout")) != getattr(Deadlines(), name):
            flags.append((f"--{name}-timeout", f"{seconds:g}"))
    if arguments.checkpoint_every != CoordinatorSettings.checkpoint_seconds:
        flags.append(("--checkpoint-every", f"{arguments.checkpoint_every:g}"))
    if arguments.keep_checkpoints != CoordinatorSettings.checkpoints_kept:
        flags.append(("--keep-checkpoints", arguments.keep_checkpoints))
    flags += [*(("--set", change) for change in arguments.set), ("--out", folder)]
    words = (str(word) for flag in flags if flag[1] is not None for word in flag)
    return shlex.join(["grouphead", "run", str(arguments.job), *words, "--resume"])


def add_worker_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("job", type=Path, metavar="JOB", help="the job file")
    add("--device", type=options.device, metavar="D", help="auto, cpu or cuda")
    add("--gpus", type=options.gpu_ids, metavar="0,2", help="each host's GPUs, by local rank")
    add("--out", type=Path, metavar="DIR", help="the output folder (default: a new one in runs/)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="continue from the folder's newest checkpoint")
    existing(
        "--overwrite", action="store_true", help="replace the folder's run, but not on requeue"
    )
    add("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    add("--json", action="store_true", help="print the outcome as one JSON value")
    _add_checkpoint_arguments(parser)
    for name, (seconds, purpose) in _WORKER_TIMEOUTS.items():
        described = f"seconds that ranks have {purpose} (default: {seconds})"
        add(f"--{name}-timeout", type=options.seconds, default=seconds, metavar="S", help=described)


def execute_worker(arguments: Namespace) -> ExitCode:
    def load_job(ranks: int) -> "JobSpec":
        arguments.workers = ranks
        may_resume = arguments.resume or "SLURM_RESTART_COUNT" in os.environ
        with output.prints_to_stderr():
            changes = options.job_changes(arguments)
            return front.load_job_to_train(arguments.job, changes, may_resume)

    def open_console() -> front.RankConsole:
        from grouphead_service.cli.results import WorkerConsole

        return WorkerConsole(arguments.json)

    output.outlive_stdout()
    settings = front.RankOptions(
        load_job,
        command=[str(arguments.job), *arguments.set],
        device=arguments.device,
        gpus=arguments.gpus,
        out=arguments.out,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        start_timeout=arguments.start_timeout,
        join_timeout=arguments.join_timeout,
        stall_timeout=arguments.stall_timeout,
        checkpoint_seconds=arguments.checkpoint_every,
        checkpoints_kept=arguments.keep_checkpoints,
    )
    return ExitCode(front.run_rank(settings, open_console))
