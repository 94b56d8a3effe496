"""A solver file's values as a job's solver has them. Caffe checks few, and only those it reads."""

import itertools
import logging
import math
from typing import Any

from grouphead.formats.caffe.prototxt import Parsed, plain_fields
from grouphead.spec.solver import LEAST_DELTA, POLICY_NEEDS, USUAL_RANGES, SolverSpec, is_usual

# Where Caffe's default is not a job's.
_CAFFE_DEFAULTS = {"max_iter": 0, "display": 0, "test_initialization": True}
_ABSENT = {"gamma": 0, "power": 0, "stepvalue": (), "stepsize": 0}


def solver_values(parsed: Parsed) -> dict[str, Any]:
    message = parsed.message
    given = {k: v for k, v in plain_fields(message).items() if k in SolverSpec.model_fields}
    _drop_what_is_odd_and_unread(given)
    _settle_counts(given)
    if "base_lr" not in given:
        given["base_lr"] = 0
        _note(parsed, "base_lr", "there is no base_lr; as in Caffe it is 0, so nothing is learned")
    policy = message.lr_policy
    for name in POLICY_NEEDS.get(policy.lower(), ()):
        if name not in given and (name, policy.lower()) != ("stepsize", "step"):
            given[name] = _ABSENT[name]
            taken = f"as in Caffe, it is taken as {'empty' if name == 'stepvalue' else '0'}"
            _note(parsed, "lr_policy", f'lr_policy "{policy}" has no {name}; {taken}')
    if given.get("clip_gradients", -1) >= 0:
        # Caffe clips the sum over iter_size, and a job the mean.
        given["clip_gradients"] /= message.iter_size
    if abs(given.get("delta", 1)) < LEAST_DELTA:
        given["delta"] = LEAST_DELTA
    for name in USUAL_RANGES:
        if name in given and not is_usual(name, given[name]):
            given["unusual_values"] = True
            if name != "stepsize" and math.isfinite(given[name]):
                _note(parsed, name, f"{name} {given[name]:g} is unusual; as in Caffe, it is used")
    return _CAFFE_DEFAULTS | given


def _drop_what_is_odd_and_unread(given: dict[str, Any]) -> None:
    kind, needs = given.get("type", "SGD").lower(), POLICY_NEEDS.get(_policy(given), ())
    is_read = {
        "delta": kind not in ("sgd", "nesterov"),
        "momentum2": kind.startswith("adam"),
        "rms_decay": kind == "rmsprop",
        "gamma": "gamma" in needs,
        "power": "power" in needs,
    }
    for name in is_read.keys() & given.keys():
        if not is_read[name] and not (math.isfinite(given[name]) and is_usual(name, given[name])):
            del given[name]
    if "stepsize" not in needs:
        given.pop("stepsize", None)
    if not math.isfinite(given.get("clip_gradients", 0)):
        del given["clip_gradients"]
    penalty = given.get("regularization_type", "L2")
    if not given.get("weight_decay") and penalty.upper() not in ("L1", "L2"):
        del given["regularization_type"]


def _settle_counts(given: dict[str, Any]) -> None:
    """Caffe divides by an interval, whatever its sign, and a negative count ends a loop at once."""
    for name in {"display", "snapshot", "test_interval"} & given.keys():
        given[name] = abs(given[name])
    if "max_iter" in given:
        given["max_iter"] = max(given["max_iter"], 0)
    if "test_iter" in given:
        given["test_iter"] = [max(count, 0) for count in given["test_iter"]]
    if "stepvalue" in given:
        steps = [max(step, 0) for step in given["stepvalue"]]
        if _policy(given) == "multistep":
            # Caffe awaits them in the order listed, and takes at most one in a step.
            steps = list(itertools.accumulate(steps, lambda last, step: max(step, last + 1)))
        given["stepvalue"] = steps


def _policy(given: dict[str, Any]) -> str:
    return str(given.get("lr_policy", "")).lower()


def _note(parsed: Parsed, field: str, message: str) -> None:
    logging.getLogger("grouphead").warning(f"{parsed.origin.locate(field)}: {message}")
