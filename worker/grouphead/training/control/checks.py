"""Settles and checks the solver's keys that depend on the net and its data."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction

from grouphead.compiler.graph import Graph
from grouphead.compiler.parameters import ParameterTable
from grouphead.compiler.weights import WeightReport
from grouphead.data.summary import some_names
from grouphead.errors import InputError, suggest
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.classification import Accuracy
from grouphead.runtime.input.sources import NetData, open_layer_data
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase, check_freeze
from grouphead.spec.patterns import require_match
from grouphead.spec.solver import Goal, goal_by_name

_LATER_NET = re.compile(r"net([1-9][0-9]{0,8})/(.+)", re.DOTALL)
_CONFUSION_RESULTS = ("accuracy", "precision", "recall", "f1", "mean_iou")


def with_epochs_settled(job: JobSpec, train: Graph | None, data: NetData | None) -> JobSpec:
    """Without `train`, whose data only a worker may open, it may have to stay as it is."""
    solver = job.solver
    if not solver.epoch_keys:
        return job
    if solver.epoch_size is not None:
        steps = Fraction(solver.epoch_size, job.batch_size)
    elif train is None:
        return job
    else:
        reading = (open_layer_data(node) for node in train.nodes if node.reads_files)
        if (data := data or next(reading, None)) is None:
            key = solver.epoch_keys[0]
            other = "use steps" if "epochs" in key else "set solver.test_interval"
            raise InputError(
                f"{key} needs the number of training samples, which the net's own data layers do "
                f"not tell; give it as solver.epoch_size, or {other}",
                job.origin.locate("solver", key),
            )
        steps = Fraction(len(data.shards.source), data.shards.size * job.num_shards)
    try:
        return job.model_copy(update={"solver": solver.with_epoch_of(steps)})
    except OverflowError as error:
        raise InputError(str(error), job.origin.locate("solver", "epochs")) from None


def check_reach(job: JobSpec, step: int) -> None:
    """For a resume from `step`."""
    solver = job.solver
    if solver.is_length_known and step > solver.max_iter:
        key, end = "max_iter", f"max_iter {solver.max_iter}"
        if solver.epochs is not None:
            key, end = "epochs", f"the end of {solver.epochs:g} epochs, at step {solver.max_iter}"
        raise InputError(
            f"the run is at step {step}, past {end}; raise it", job.origin.locate("solver", key)
        )


def check_settings(job: JobSpec) -> None:
    """The checks that need only the job."""
    _require_evaluations(job)
    check_freeze(job.net)
    names = [layer.name for layer in job.layers_in(Phase.TRAIN)]
    for key in ("lr_mult", "decay_mult"):
        for pattern in getattr(job.solver, key):
            require_match(key, pattern, names, job.origin.locate("solver", key, pattern))


def check_frozen(job: JobSpec, table: ParameterTable, report: WeightReport | None) -> None:
    """`table` is of the whole train net. With no `report`, a checkpoint has the weights."""
    if not job.net.freeze:
        return
    if table.entries and not any(entry.is_learned for entry in table.entries):
        raise InputError(
            "freeze leaves nothing to learn; leave a layer out, as in "
            f'["*", "!{table.entries[-1].owner.name}"]',
            job.net.origin.locate("freeze"),
        )
    for entry in table.entries if report else ():
        node = entry.owner
        is_given = entry.index < len(node.spec.param) and node.spec.param[entry.index].values
        is_blank = report and node.name in report.fresh and not is_given
        if node.is_frozen and entry.retention is not None and is_blank:
            raise node.spec.error(
                "it is frozen, but has no stored statistics to normalise with; give the job "
                "weights that have this layer, or leave it out of freeze"
            )


def frozen_at_random(table: ParameterTable, report: WeightReport) -> Iterator[str]:
    """A notice of the layers that `freeze` leaves as their fillers made them."""
    owners = dict.fromkeys(entry.owner for entry in table.entries if entry.owner.is_frozen)
    fresh = (node for node in owners if node.name in report.fresh)
    if names := [node.name for node in fresh if not any(p.values for p in node.spec.param)]:
        yield (
            f"freeze covers {some_names(names)}, for which no weights are loaded, so the starting "
            f'values stay for good; add "!{names[-1]}" to freeze, or give weights'
        )


def _require_evaluations(job: JobSpec) -> None:
    solver = job.solver
    if solver.watching and job.data.test is None and not any(solver.test_iter):
        raise InputError(
            f"{solver.watching[0]} follows the test results, but there is nothing to evaluate; "
            "add data.test, or test_iter for a net with its own data layers",
            job.origin.locate("solver", solver.watching[0].split()[0]),
        )


def check_watched(
    job: JobSpec, tests: Sequence[Graph | None], shapes: Mapping[Value, Shape]
) -> None:
    """What follows a slash, like a class's name, is known only once it has been evaluated."""
    if not job.solver.watching:
        return
    index, name = _place(job.solver.watched, len(tests))
    if (graph := tests[index]) is None:
        return
    outputs = [value for value in graph.outputs if value not in graph.inputs]
    plain = ["loss"] * bool(graph.losses)
    for value in outputs:
        node = graph.nodes[value.producer]
        if node.spec.type.lower() == "confusion":
            if (
                node.spec.options.get("per_class")
                and name.startswith(f"{value.name}/")
                and "/" in name[len(value.name) + 1 :]
            ):
                return
            plain += [f"{value.name}/{each}" for each in _CONFUSION_RESULTS]
            continue
        has_no_parts = isinstance(node.layer, Accuracy) and value is node.tops[0]
        if name.startswith(f"{value.name}/") and not has_no_parts:
            return
        if math.prod(shapes.get(value, ())) == 1 or job.solver.eval_type == "detection":
            plain += [value.name, *[f"output/{value.name}"] * name.startswith("output/")]
    if name not in plain:
        prefix = f"net{index}/" if index else ""
        listed = {each.partition("/")[0] for each in plain}
        several = [f"{value.name}/..." for value in outputs if value.name not in listed]
        raise unknown_output(job, [prefix + each for each in (*plain, *several)])


def unknown_output(job: JobSpec, known: Iterable[str]) -> InputError:
    solver, origin = job.solver, job.origin.at("solver")
    if solver.keep_best is None:
        return InputError(
            f"{solver.watching[0]} follows the test loss, but the test net has none; name the "
            f"output to follow in keep_best: {suggest('', known)}",
            origin.locate(solver.watching[0].split()[0]),
        )
    return InputError(
        f'keep_best: the test results have no "{solver.watched}"; {suggest(solver.watched, known)}',
        origin.locate("keep_best"),
    )


def goal_of(job: JobSpec, tests: Sequence[Graph]) -> Goal:
    """What the solver says, or else the layer that makes the output, or else its name."""
    if job.solver.goal is not None:
        return job.solver.goal
    index, name = _place(job.solver.watched, len(tests))
    graph = tests[index]
    for value in graph.outputs:
        if name.removeprefix("output/") == value.name or name.startswith(f"{value.name}/"):
            node = graph.nodes[value.producer]
            layer = node.layer
            if isinstance(layer, Accuracy) or node.spec.type.lower() == "confusion":
                return "max"
            if layer.is_loss or graph.losses.get(value, 0) > 0:
                return "min"
    return goal_by_name(name)


def _place(output: str, nets: int) -> tuple[int, str]:
    """The test net that gives it, and its name there."""
    found = _LATER_NET.fullmatch(output)
    return (int(found[1]), found[2]) if found and int(found[1]) < nets else (0, output)
