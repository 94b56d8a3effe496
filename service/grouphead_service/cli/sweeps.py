"""What `status`, `wait`, `priority` and `list` do for sweeps, and how a sweep is told."""

import itertools
import json
import math
from argparse import Namespace
from dataclasses import asdict

from grouphead.errors import InputError
from grouphead_service.cli import options, output, results
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.client import Client
from grouphead_service.errors import ServiceError
from grouphead_service.status import JobStatus, State
from grouphead_service.sweep_status import SweepStatus, TrialStatus

_TABLE_ROWS = 50
_CELL_CHARACTERS = 40
_EXIT_CODES = {State.SUCCEEDED: ExitCode.SUCCESS, State.CANCELLED: ExitCode.CANCELLED}


def execute_status(arguments: Namespace) -> ExitCode:
    with options.connect(arguments) as client:
        text = arguments.id
        sweep = _narrate(client, text) if arguments.watch else client.sweeps.status(text)
    if arguments.json:
        output.print_json(as_json(sweep))
    else:
        output.print_result("\n".join(_summary(sweep)))
    return ExitCode.SUCCESS


def execute_wait(arguments: Namespace) -> ExitCode:
    with options.connect(arguments) as client:
        try:
            sweep = _narrate(client, arguments.id, arguments.timeout)
        except TimeoutError:
            raise ServiceError(f"the sweep has not ended within {arguments.timeout:g} s") from None
    tell_ended(sweep)
    if arguments.json:
        output.print_json(as_json(sweep))
    elif sweep.state is State.SUCCEEDED and sweep.best:
        output.say(f"Best: {_describe(sweep, sweep.best)}")
        output.print_result(f"{' '.join(sweep.metric.split())} {number(sweep.best.value)}")
    return _EXIT_CODES.get(sweep.state, ExitCode.FAILED)


def execute_priority(arguments: Namespace) -> ExitCode:
    with options.connect(arguments) as client:
        sweep, count = client.sweeps.status(arguments.id), 0
        for job in (trial.job for trial in sweep.trials if not trial.job.state.has_ended):
            try:
                client.set_priority(job.id, arguments.priority)
                count += 1
            except InputError:
                if not client.status(job.id).state.has_ended:
                    raise
        if not count:
            raise InputError(f"sweep {sweep.id} has ended, so its priority no longer matters")
        output.say(f"{count} trial(s) of sweep {sweep.id} have priority {arguments.priority}.")
        if arguments.json:
            output.print_json(as_json(client.sweeps.status(sweep.id)))
    return ExitCode.SUCCESS


def execute_list(arguments: Namespace, states: list[str], limit: int | None) -> ExitCode:
    with options.connect(arguments) as client:
        found = client.sweeps.list(states=states, owner=arguments.owner)
        sweeps = [*itertools.islice(found, limit)]
        has_more = arguments.limit is None and next(found, None) is not None
    if arguments.json:
        output.print_json([as_json(each, has_trials=False) for each in sweeps])
        return ExitCode.SUCCESS
    rows = (
        (
            *(each.id, each.name, each.owner, each.state, output.moment(each.submit_time)),
            *(each.metric, number(each.best.value if each.best else None), each.summary),
        )
        for each in sweeps
    )
    header = "ID", "NAME", "OWNER", "STATE", "SUBMITTED", "METRIC", "BEST", "TRIALS"
    output.print_result(output.table(header, rows))
    if has_more:
        output.say("There are older sweeps; --all shows them.")
    return ExitCode.SUCCESS


def tell_ended(sweep: SweepStatus) -> None:
    how = "was cancelled" if sweep.state is State.CANCELLED else f"has {sweep.state}"
    output.say(f"Sweep {sweep.id} {how}: {sweep.summary or 'it has no trials left'}.")
    if sweep.error:
        output.say(f"error: {sweep.error}")


def as_json(sweep: SweepStatus, has_trials: bool = True) -> dict[str, object]:
    def trial(each: TrialStatus) -> dict[str, object]:
        value = each.value if each.value is not None and math.isfinite(each.value) else None
        return results.as_json(each.job) | {"settings": each.parameters, "value": value}

    return {
        **{key: getattr(sweep, key) for key in ("id", "name", "owner", "state", "metric", "goal")},
        "halving": asdict(sweep.halving) if sweep.halving else None,
        "submit_time": sweep.submit_time,
        "counts": sweep.counts,
        "error": sweep.error or None,
        "best": trial(sweep.best) if sweep.best else None,
        **({"trials": list(map(trial, sweep.trials))} if has_trials else {}),
    }


def aim(sweep: SweepStatus) -> str:
    way = "lowest" if sweep.goal == "min" else "highest"
    return f"for the {way} {sweep.metric}" + ", with halving" * bool(sweep.halving)


def cell(value: object) -> str | None:
    """A setting, as `--set` would take it. Of a long path, the end says the most."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _CELL_CHARACTERS else f"...{text[3 - _CELL_CHARACTERS :]}"


def number(value: float | None) -> str | None:
    return None if value is None else output.number(value)


def steps(job: JobStatus) -> str:
    return f"{job.progress.step}/{job.max_iter or '?'}"


def _describe(sweep: SweepStatus, trial: TrialStatus) -> str:
    job, best = trial.job, trial.job.progress.best
    text = f"{job.id} ({job.name})"
    if trial.value is not None:
        text += f", {sweep.metric} {number(trial.value)}"
    if best and best.output == sweep.metric:
        text += f" (keep_best, step {best.step})"
    listed = " ".join(f"{key}={cell(value) or 'null'}" for key, value in trial.parameters.items())
    return f"{text}, with {listed}" if listed else text


def _summary(sweep: SweepStatus) -> list[str]:
    queued = [trial.job.waiting for trial in sweep.trials if trial.job.waiting]
    sections = {
        "sweep": f"{sweep.id} ({sweep.name}) of {sweep.owner}, {aim(sweep)}",
        "state": sweep.state,
        "trials": sweep.summary,
        "waiting": min(queued, key=lambda each: each.place).reason if queued else "",
        "best": _describe(sweep, sweep.best) if sweep.best else "",
        "error": sweep.error,
    }
    keys = [*dict.fromkeys(key for trial in sweep.trials for key in trial.parameters)]
    rows = (
        (
            *(each.job.id, each.job.name, each.job.outcome, steps(each.job), number(each.value)),
            *(cell(each.parameters.get(key)) for key in keys),
        )
        for each in sweep.trials[:_TABLE_ROWS]
    )
    lines = [f"{name:<12}{' '.join(text.split())}" for name, text in sections.items() if text]
    lines += ["", output.table(["ID", "NAME", "STATE", "STEP", sweep.metric, *keys], rows)]
    if more := len(sweep.trials[_TABLE_ROWS:]):
        lines.append(f"and {more} more, which `grouphead compare {sweep.id}` shows")
    return lines


def _narrate(client: Client, sweep_id: str, timeout: float | None = None) -> SweepStatus:
    """Tells on stderr of each trial that ends from now on, and gives the sweep once it has."""
    told: set[tuple[str, int]] | None = None
    for sweep in client.sweeps.watch(sweep_id, timeout=timeout):
        ended = {(t.job.id, t.job.attempt): t for t in sweep.trials if t.job.state.has_ended}
        if told is None and not sweep.state.has_ended:
            output.say(f"Sweep {sweep.id}: {sweep.summary}")
        for trial in (each for key, each in ended.items() if told is not None and key not in told):
            cause = f": {trial.job.failure.message}" if trial.job.failure else ""
            what = f"{trial.job.outcome} at step {trial.job.progress.step}"
            output.say(f"{what}: {_describe(sweep, trial)}{cause}")
        told = set(ended)
    return sweep
