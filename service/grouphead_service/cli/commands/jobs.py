"""A cluster's jobs, from `submit` to `delete`."""

import codecs
import itertools
import shutil
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from grouphead.errors import GroupheadError, InputError
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode, for_error
from grouphead_service.errors import DeniedError, NotFoundError, ServiceError

_LIST_HEADER = ("ID", "NAME", "OWNER", "STATE", "STEP", "LOSS", "WORKERS", "SUBMITTED")
_TABLE_ROWS = 50
_TEST_COLUMNS = 3


def add_submit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("job", type=Path, metavar="JOB", help="the job file")
    add_queueing_arguments(parser)


def add_queueing_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=options.count, metavar="N", help="train on exactly N workers")
    add("--device", type=options.device, metavar="D", help="auto, cpu or cuda")
    add("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    add(
        "--priority",
        type=int,
        default=0,
        metavar="N",
        help="jobs of higher priority start first (default: 0)",
    )
    add(
        "--include",
        action="append",
        default=[],
        metavar="PATH",
        help="also upload this file or folder",
    )
    add("--key", help="queue it only once, however often it is submitted with this key")
    add("--restarts", type=options.whole_number, metavar="N", help="restarts after faults")
    add(
        "--start-timeout",
        type=options.seconds,
        metavar="S",
        help="seconds that workers have to build the net",
    )
    add(
        "--stall-timeout",
        type=options.seconds,
        metavar="S",
        help="seconds that workers have for one step",
    )
    options.add_client_arguments(parser)
    parser.set_defaults(gpus=None)


def queueing_options(arguments: Namespace) -> dict[str, Any]:
    names = "priority", "key", "include", "restarts", "start_timeout", "stall_timeout"
    return {name: getattr(arguments, name) for name in names}


def execute_submit(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results

    with options.connect(arguments) as client:
        job = options.load_job(arguments)
        status = client.submit(job, **queueing_options(arguments))
    output.say(
        f"Submitted {status.name}: batch_size {job.batch_size}, shard_size {job.samples_per_shard}"
    )
    results.tell_queued(status, arguments.json)
    return ExitCode.SUCCESS


def add_list_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--state",
        action="append",
        default=[],
        help="list only jobs in these states, such as queued,running",
    )
    add("--sweeps", action="store_true", help="list sweeps, in place of jobs")
    add("--owner", metavar="NAME", help="list only this user's jobs")
    add("--tag", action="append", default=[], help="list only jobs that have all of these tags")
    add(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="list only jobs whose test results meet this, such as 'accuracy>=0.9'",
    )
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--limit", type=options.count, metavar="N", help="list only the newest N jobs")
    amount(
        "--all",
        action="store_true",
        help=f"list all jobs, not just {_TABLE_ROWS}; --json always does",
    )
    options.add_client_arguments(parser)


def execute_list(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results, sweeps
    from grouphead_service.status import Condition, unknown_results

    tags = options.names(",".join(arguments.tag))
    states = " ".join(arguments.state).replace("timed out", "timed-out").replace(",", " ").split()
    limit = arguments.limit or (None if arguments.all or arguments.json else _TABLE_ROWS)
    if arguments.sweeps:
        if tags or arguments.where:
            raise InputError("--tag and --where choose jobs; leave them or --sweeps out")
        return sweeps.execute_list(arguments, states, limit)
    with options.connect(arguments) as client:
        found = client.jobs(states=states, owner=arguments.owner, tags=tags, where=arguments.where)
        jobs = [*itertools.islice(found, limit)]
        has_more = arguments.limit is None and next(found, None) is not None
        if arguments.where and not jobs:
            newest = itertools.islice(client.jobs(), _TABLE_ROWS)
            for hint in unknown_results(arguments.where, newest):
                output.notice(hint)
    if arguments.json:
        output.print_json([results.as_json(job) for job in jobs])
        return ExitCode.SUCCESS
    asked = [Condition.parse(each).name for each in arguments.where]
    usual = Counter(name for job in jobs for name in job.progress.test).most_common(_TEST_COLUMNS)
    tests = [*dict.fromkeys([*asked, *(name for name, _ in usual)])]
    has_tags = any(job.tags for job in jobs)
    has_trials = any(job.sweep_id for job in jobs)
    rows = (
        (
            *(job.id, job.name, job.owner, job.outcome, f"{job.progress.step}/{job.max_iter}"),
            _number(job.progress.loss),
            len(job.workers) or None,
            output.moment(job.submit_time),
            *(_number(job.progress.test.get(name)) for name in tests),
            *[job.sweep_id] * has_trials,
            *[",".join(job.tags)] * has_tags,
        )
        for job in jobs
    )
    more = [f"test:{'_'.join(name.split())}" for name in tests]
    more += ["SWEEP"] * has_trials + ["TAGS"] * has_tags
    output.print_result(output.table([*_LIST_HEADER, *more], rows))
    if has_more:
        output.say("There are older jobs; --all shows them.")
    return ExitCode.SUCCESS


def _number(value: float | None) -> str | None:
    return None if value is None else output.number(value)


def add_status_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-w",
        "--watch",
        action="store_true",
        help="keep updating, with the loss curve, until the job ends",
    )
    options.add_client_arguments(parser, takes_id=True)


def execute_status(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results, sweeps, watching
    from grouphead_service.sweep_status import is_sweep_id

    if is_sweep_id(arguments.id):
        return sweeps.execute_status(arguments)
    with options.connect(arguments) as client:
        if arguments.watch:
            status, losses = watching.watch(client, arguments.id)
        else:
            status, losses = client.status(arguments.id), {}
    if arguments.json:
        output.print_json(results.as_json(status))
    else:
        curve = watching.loss_chart(losses, shutil.get_terminal_size().columns, sys.stdout.encoding)
        output.print_result("\n".join(watching.summary(status) + curve))
    return ExitCode.SUCCESS


def add_logs_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="keep printing until the job has ended")
    add(
        "--rank",
        type=options.whole_number,
        default=0,
        metavar="N",
        help="the rank whose log to print (default: 0)",
    )
    add("--offset", type=options.whole_number, default=0, metavar="N", help="skip N bytes")
    options.add_client_arguments(parser, takes_id=True)


def execute_logs(arguments: Namespace) -> ExitCode:
    # A reader that has had enough, such as `head`, ends us as it would end `tail -f`.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    rank, offset, held = arguments.rank, arguments.offset, ""
    with options.connect(arguments) as client:
        for data in client.logs(arguments.id, rank=rank, offset=offset, follow=arguments.follow):
            offset += len(data)
            held += decoder.decode(data)
            if not arguments.json:
                # A progress bar ends its lines with a carriage return.
                lines, end, held = held.replace("\r\n", "\n").replace("\r", "\n").rpartition("\n")
                if end:
                    output.print_result(lines)
    held += decoder.decode(b"", final=True)
    if arguments.json:
        output.print_json({"rank": rank, "text": held, "next_offset": offset})
    elif held:
        output.print_result(held)
    return ExitCode.SUCCESS


def add_wait_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        metavar="S",
        help="give up after S seconds, with exit code 1",
    )
    options.add_client_arguments(parser, takes_id=True)


def execute_wait(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results, sweeps, watching
    from grouphead_service.status import State
    from grouphead_service.sweep_status import is_sweep_id

    if is_sweep_id(arguments.id):
        return sweeps.execute_wait(arguments)
    with options.connect(arguments) as client:
        try:
            status = watching.narrate(client, arguments.id, arguments.timeout)
        except TimeoutError:
            raise ServiceError(f"the job has not ended within {arguments.timeout:g} s") from None
    if status.failure is not None:
        output.say(f"error: {status.failure}")
        output.say(f"For its log: grouphead logs {status.id} --rank {status.failure.rank}")
    elif status.state is State.CANCELLED:
        results.tell_cancelled(status)
    results.print_outcome(status, arguments.json)
    return results.exit_code(status)


def add_priority_arguments(parser: ArgumentParser) -> None:
    options.add_client_arguments(parser, takes_id=True)
    parser.add_argument("priority", type=int, metavar="N", help="from -1000 to 1000")


def execute_priority(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results, sweeps
    from grouphead_service.sweep_status import is_sweep_id

    if is_sweep_id(arguments.id):
        return sweeps.execute_priority(arguments)
    with options.connect(arguments) as client:
        status = client.set_priority(arguments.id, arguments.priority)
    place = status.waiting and status.waiting.place
    standing = f", and is number {place} in the queue" if place else ""
    output.say(f"Job {status.id} has priority {status.priority}{standing}.")
    if arguments.json:
        output.print_json(results.as_json(status))
    return ExitCode.SUCCESS


def add_cancel_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--force", action="store_true", help="kill its workers, with no new checkpoint")
    add("--no-wait", action="store_true", help="do not wait until it has stopped")
    options.add_client_arguments(parser, takes_id=True)
    add(
        "more",
        nargs="*",
        default=[],
        metavar="ID",
        help="more jobs or sweeps; --json then prints a list",
    )


def execute_cancel(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results, sweeps
    from grouphead_service.status import State
    from grouphead_service.sweep_status import is_sweep_id

    faults: list[GroupheadError] = []
    with options.connect(arguments) as client:
        ids, force, parents = [arguments.id, *arguments.more], arguments.force, []
        for sweep_id in dict.fromkeys(filter(is_sweep_id, ids)):
            try:
                parents.append(client.sweeps.cancel(sweep_id, force=force))
            except (InputError, NotFoundError, DeniedError) as error:
                faults.append(error)
        ids = [each for each in ids if not is_sweep_id(each)]
        jobs = client.cancel_many(ids, force=force, on_error=faults.append)
        if faults and not arguments.more:
            raise faults[0]
        for fault in faults:
            output.say(f"error: {fault}")
        for kind, all_of_it in ("Sweep", parents), ("Job", jobs):
            for each in (each for each in all_of_it if not each.state.has_ended):
                output.say(f"{kind} {each.id} is stopping.")
        if not arguments.no_wait:
            parents = [client.sweeps.wait(each.id) for each in parents]
            jobs = [job if job.state.has_ended else client.wait(job.id) for job in jobs]
    for sweep in (each for each in parents if each.state.has_ended):
        sweeps.tell_ended(sweep)
    for job in jobs:
        if job.state is State.CANCELLED:
            results.tell_cancelled(job)
        elif job.state.has_ended:
            output.say(f"Job {job.id} has {job.state}.")
    if arguments.json:
        values = [*map(sweeps.as_json, parents), *map(results.as_json, jobs)]
        output.print_json(values if arguments.more else values[0])
    return for_error(faults[0]) if faults else ExitCode.SUCCESS


def add_resume_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--workers",
        type=options.count,
        metavar="N",
        help="train on N workers; N must divide the job's shards",
    )
    add("--device", type=options.device, metavar="D", help="auto, cpu or cuda")
    add("--max-iter", type=options.count, metavar="N", help="train until step N")
    add("--epochs", type=float, metavar="N", help="train until the end of epoch N")
    add(
        "--solver-patience",
        type=options.count,
        metavar="N",
        help="set solver.patience, as after an early stop",
    )
    add("--time-limit", metavar="TIME", help="such as 4h, or none (default: the job's, afresh)")
    add("--host-memory", metavar="SIZE", help="such as 16G, or none (default: the job's)")
    options.add_client_arguments(parser, takes_id=True)


def execute_resume(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import results

    changes = {
        name: getattr(arguments, name)
        for name in ("workers", "device", "max_iter", "epochs", "solver_patience", "time_limit")
    }
    with options.connect(arguments) as client:
        status = client.resume(arguments.id, host_memory=arguments.host_memory, **changes)
    output.say(f"Resuming {status.name} from step {status.progress.step}")
    for notice in status.notices:
        output.notice(notice)
    results.tell_queued(status, arguments.json)
    return ExitCode.SUCCESS


def add_download_arguments(parser: ArgumentParser) -> None:
    options.add_client_arguments(parser, takes_id=True)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder to make")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the run that the folder holds"
    )


def execute_download(arguments: Namespace) -> ExitCode:
    from grouphead.spec.files import expand_path

    folder = expand_path(arguments.folder).absolute()
    with options.connect(arguments) as client:
        status = client.status(arguments.id)
        paths = client.download(status.id, folder, overwrite=arguments.overwrite)
    if not status.state.has_ended:
        output.notice(f"the job is {status.state}, so these are its files so far")
    output.say(f"Wrote {len(paths)} file(s) to {folder}")
    if arguments.json:
        output.print_json({"id": status.id, "folder": str(folder), "files": paths})
    return ExitCode.SUCCESS


def add_delete_arguments(parser: ArgumentParser) -> None:
    options.add_client_arguments(parser, takes_id=True)


def execute_delete(arguments: Namespace) -> ExitCode:
    from grouphead_service.sweep_status import is_sweep_id

    with options.connect(arguments) as client:
        if is_sweep_id(arguments.id):
            job_id = client.sweeps.delete(arguments.id)
            output.say(f"Deleted sweep {job_id}, its trials and their files.")
        else:
            job_id = client.delete(arguments.id)
            output.say(f"Deleted job {job_id} and its files.")
    if arguments.json:
        output.print_json({"id": job_id})
    return ExitCode.SUCCESS
