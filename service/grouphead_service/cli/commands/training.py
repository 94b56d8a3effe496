"""Training on this machine: `run`, and `worker` under `srun`, `mpiexec` or `torchrun`."""

import math
import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead import front
from grouphead.errors import InputError
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.settings import CoordinatorSettings, Deadlines

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec
    from grouphead_service.agent.fork_server import ForkServer

_RESUME_IF_PRESENT = "resume if the folder holds this job's run, and otherwise start it"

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
    existing("--resume-if-present", action="store_true", help=_RESUME_IF_PRESENT)
    existing("--overwrite", action="store_true", help="replace the run that the folder holds")
    _add_checkpoint_arguments(parser)
    for name, purpose in _RUN_TIMEOUTS.items():
        seconds = getattr(Deadlines(), name)
        shown = "no limit, or 3600 on several nodes" if math.isinf(seconds) else f"{seconds:g}"
        add(
            f"--{name}-timeout",
            type=options.seconds,
            default=seconds,
            metavar="S",
            help=f"seconds that workers have {purpose} (default: {shown})",
        )
    _add_node_arguments(parser)


def _add_node_arguments(parser: ArgumentParser) -> None:
    described = "Give every node the same command. Flags win over the variables in brackets."
    group = parser.add_argument_group("several nodes", described)
    add = group.add_argument
    add("--nodes", type=options.count, metavar="N", help="the number of nodes [PET_NNODES]")
    add(
        "--node-rank",
        type=options.whole_number,
        metavar="I",
        help="this node, from 0 [PET_NODE_RANK]",
    )
    add("--head", metavar="HOST:PORT", help="node 0's address [PET_MASTER_ADDR, PET_MASTER_PORT]")
    add(
        "--node-timeout",
        type=options.seconds,
        default=600,
        metavar="S",
        help="seconds that nodes wait for each other (default: %(default)g)",
    )
    add(
        "--include",
        action="append",
        default=[],
        metavar="PATH",
        help="also send this file or folder to the other nodes",
    )
    options.add_credential_arguments(group, "the nodes' token")
    add("--tls-cert", type=Path, metavar="FILE", help="node 0's certificate and its chain, as PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its private key, as PEM")
    add("--interface", metavar="NAME", help="the network interface for MPI and NCCL between nodes")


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
        output.outlive_stdout()
        deadlines = {name: getattr(arguments, f"{name}_timeout") for name in _RUN_TIMEOUTS}
        timing = arguments.checkpoint_every, arguments.keep_checkpoints
        settings = CoordinatorSettings(Deadlines(**deadlines), 0, *timing)
        if arguments.nodes or os.environ.get("PET_NNODES", "").strip() not in ("", "1", "1:1"):
            from grouphead_service.cli.nodes import run_node

            return run_node(arguments, settings, fork_server)
        return _run_here(arguments, settings, fork_server)


def _run_here(
    arguments: Namespace, settings: CoordinatorSettings, fork_server: "ForkServer | None"
) -> ExitCode:
    from grouphead.host.devices import choose_devices, describe_workers
    from grouphead.host.launchers import check_started_once
    from grouphead_service.agent.host import AgentSettings, host_name
    from grouphead_service.cli import local_runs, results
    from grouphead_service.embedded import embedded_coordinator

    if arguments.head or arguments.node_rank:
        raise InputError("--head and --node-rank are for a job on several nodes; give --nodes too")
    check_started_once(os.environ, "give it `--workers {}`", output.notice)
    plan = local_runs.plan_from(arguments, local_runs.load_job(arguments))
    devices = choose_devices(plan.job, arguments.gpus, output.notice)
    host = AgentSettings(host_name(), devices, fork_server=fork_server)
    with plan.open():
        with embedded_coordinator(settings) as embedded, embedded.attach(host) as client:
            results.announce(plan, describe_workers(devices))
            status = client.submit(plan.job, folder=plan.folder, first_step=plan.step)
            status, _ = local_runs.follow(client, status.id, plan.job)
        local_runs.tidy_up(plan, status, on_gpus=bool(devices[0].uuid))
    local_runs.tell_outcome(status, plan, arguments.json, _resume_command(arguments, plan.folder))
    return results.exit_code(status)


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
    existing("--resume-if-present", action="store_true", help=_RESUME_IF_PRESENT)
    add("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    add("--json", action="store_true", help="print the outcome as one JSON value")
    _add_checkpoint_arguments(parser)
    for name, (seconds, purpose) in _WORKER_TIMEOUTS.items():
        described = f"seconds that ranks have {purpose} (default: {seconds})"
        add(f"--{name}-timeout", type=options.seconds, default=seconds, metavar="S", help=described)


def execute_worker(arguments: Namespace) -> ExitCode:
    def load_job(ranks: int) -> "JobSpec":
        arguments.workers = ranks
        is_restartable = os.environ.keys() & {"SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"}
        may_resume = bool(arguments.resume or arguments.resume_if_present or is_restartable)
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
        resume_if_present=arguments.resume_if_present,
        start_timeout=arguments.start_timeout,
        join_timeout=arguments.join_timeout,
        stall_timeout=arguments.stall_timeout,
        checkpoint_seconds=arguments.checkpoint_every,
        checkpoints_kept=arguments.keep_checkpoints,
    )
    return ExitCode(front.run_rank(settings, open_console))
