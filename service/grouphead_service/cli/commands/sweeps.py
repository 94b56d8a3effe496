"""Sweeps, and the comparison of their trials, of jobs and of folders."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from grouphead_service.cli import options, output
from grouphead_service.cli.commands.jobs import add_queueing_arguments, queueing_options
from grouphead_service.cli.exit_codes import ExitCode


def add_sweep_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the sweep file")
    add("--dry-run", action="store_true", help="check and list the trials, and queue nothing")
    add_queueing_arguments(parser)


def execute_sweep(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli import sweeps

    changes = options.job_changes(arguments)
    if arguments.dry_run:
        from grouphead_service.sweep_client import plan

        with output.prints_to_stderr():
            planned = plan(arguments.file, changes)
        rows = [{"name": each.job.name, "settings": each.parameters} for each in planned.trials]
        if arguments.json:
            output.print_json(rows)
        else:
            cells = ([t.job.name, *map(sweeps.cell, t.parameters.values())] for t in planned.trials)
            output.print_result(output.table(["NAME", *planned.trials[0].parameters], cells))
        return ExitCode.SUCCESS
    with options.connect(arguments) as client, output.prints_to_stderr():
        sweep = client.sweeps.submit(arguments.file, changes, **queueing_options(arguments))
    output.say(f"Submitted {sweep.name}: {len(sweep.trials)} trial(s), {sweeps.aim(sweep)}")
    for waiting in (trial.job.waiting for trial in sweep.trials):
        if waiting and waiting.is_too_large:
            output.say(f"warning: {waiting.reason}")
            break
    if arguments.json:
        output.print_json(sweeps.as_json(sweep))
    else:
        output.print_result(sweep.id)
    return ExitCode.SUCCESS


def add_compare_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="ID_OR_FOLDER",
        help="a sweep, a job, an output folder, or a folder of those",
    )
    add(
        "--metric",
        metavar="NAME",
        help="the test output to rank by (default: the sweep's, keep_best's, accuracy or loss)",
    )
    add("--goal", choices=("min", "max"), help="whether less or more of it is better")
    options.add_client_arguments(parser)


def execute_compare(arguments: Namespace) -> ExitCode:
    from contextlib import ExitStack

    from grouphead_service.cli import comparing

    with ExitStack() as stack:
        client = None
        if ids := [each for each in arguments.runs if not os.path.isdir(each)]:  # noqa: PTH112
            comparing.require_ids(ids)
            client = stack.enter_context(options.connect(arguments))
        found = comparing.compare(arguments.runs, client, arguments.metric, arguments.goal)
    output.say(found.explanation)
    if arguments.json:
        output.print_json([row.as_json() for row in found.rows])
    else:
        output.print_result(found.table())
    return ExitCode.SUCCESS
