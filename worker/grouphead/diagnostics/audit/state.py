"""Whether a layer's passes depend on anything but its blobs and its `state_dict`.

A veteran instance runs pass after pass. Before each, a new instance takes its `state_dict`, as
after a resume, and must then give the same. A cache from forward for backward does not show.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from grouphead.backends.base import Backend
from grouphead.diagnostics.audit.recording import PASSED, Outcome, RecordedLayer, first_difference
from grouphead.diagnostics.harness import Harness, LayerInputs, Values, name_of
from grouphead.errors import LayerError
from grouphead.runtime.blob import Blob

_TOLERANCE = 1e-5


def check_state(recorded: RecordedLayer, backend: Backend, passes: int) -> Outcome:
    """`passes` is the number of them in the whole job."""
    trial = _Trial(recorded, backend)
    if trial.veteran.node.is_traced:
        return PASSED  # Tracing refuses state, and has compared two instances.
    for point in recorded.points:
        counters = trial.counters()
        if cause := trial.compare(point):
            return trial.judge(cause)
    # A schedule that follows a counter may change nothing until long after the first passes.
    last = recorded.points[-1]
    for name, count in trial.counters().items():
        if stride := count - counters.get(name, count):
            setattr(trial.veteran.instance, name, count + stride * max(passes - 1, 0))
            with suppress(LayerError):
                if cause := trial.compare(last):
                    return trial.judge(f"late in the job, {cause}")
            setattr(trial.veteran.instance, name, count)
    after = trial.veteran.parameters()
    for index in after:
        if not np.array_equal(after[index], last.blobs[index], equal_nan=True):
            return "warning", (
                f"its passes change {name_of(index)}, which workers cannot share; write a "
                "gradient to the blob's diff, and leave its data to the solver"
            )
    if last.blobs and trial.veteran.states():
        return "passed", "each worker has its own state_dict; verify shows whether that matters"
    return PASSED


class _Trial:
    def __init__(self, recorded: RecordedLayer, backend: Backend) -> None:
        self._recorded, self._backend = recorded, backend
        self.veteran = Harness(recorded.subject, backend)

    def counters(self) -> dict[str, int]:
        return {key: v for key, v in vars(self.veteran.instance).items() if type(v) is int}

    def compare(self, point: LayerInputs) -> str | None:
        """Runs one pass, and says what the veteran's result depends on, if it differs."""
        resumed = replace(point, states=self.veteran.states())
        seasoned = self._recorded.run(self.veteran, point)
        fresh = self._run_fresh(resumed, {})
        differing = first_difference(seasoned, fresh, _TOLERANCE)
        if differing is None:
            return None
        if first_difference(fresh, self._run_fresh(resumed, {}), _TOLERANCE):
            return (
                f"{differing} depends on its class's or module's state, or on random numbers that "
                "are not from np.random or random"
            )
        causes = ", ".join(f"self.{name}" for name in self._causes(resumed, fresh))
        return f"{differing} depends on {causes or 'what an earlier pass left behind'}"

    def judge(self, cause: str) -> Outcome:
        hooks = "state_dict and load_state_dict"
        if self._recorded.subject.spec.bottom:
            return "failed", (
                f"{cause}, so worker counts and resumed runs will differ; keep learned values in "
                f"self.blobs and others in {hooks}, and count with self.step"
            )
        if self.veteran.instance.sharded:
            return "failed", (
                f"{cause}, but the layer is marked sharded; choose samples by self.step, "
                "self.shard and self.num_shards, or remove sharded"
            )
        return "warning", f"{cause}, so a resumed run will differ; give the layer {hooks}"

    def _run_fresh(self, point: LayerInputs, attributes: Mapping[str, Any]) -> dict[str, Values]:
        harness = Harness(self._recorded.subject, self._backend)
        vars(harness.instance).update(attributes)
        return self._recorded.run(harness, point)

    def _causes(self, point: LayerInputs, fresh: dict[str, Values]) -> Iterator[str]:
        """The veteran's attributes that each change a new instance's result."""
        initial = vars(Harness(self._recorded.subject, self._backend).instance)
        for name, value in list(vars(self.veteran.instance).items()):
            if not _is_tied_to_net(name, value) and not _is_same(value, initial.get(name)):
                with suppress(LayerError):
                    if first_difference(fresh, self._run_fresh(point, {name: value}), _TOLERANCE):
                        yield name


def _is_tied_to_net(name: str, value: Any) -> bool:
    """A blob, or a view that may be of one, would leave the new instance's own blob unwritten."""
    is_view = getattr(value, "base", None) is not None
    return name.startswith("_grouphead") or isinstance(value, Blob) or is_view


def _is_same(ours: Any, theirs: Any) -> bool:
    # These are users' objects, whose comparisons may raise anything.
    with suppress(Exception):
        return bool(np.all(ours == theirs))
    return False
