"""The points at which something can join the training loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from grouphead.training.results import Scores, StepResult

if TYPE_CHECKING:
    from grouphead.training.loop import Loop


class StopTraining(Exception):  # noqa: N818 (it is no error)
    """Ends a run early. A hook raises it in `begin` or `between_steps`, on all ranks at once."""


class FinishEarly(StopTraining):
    """Likewise, but the run has then finished, as if it had reached `max_iter`."""


class Hook:
    """Override what you need. Each rank calls its hooks in the order of the loop's list.

    The methods stand in the order of their calls. On a GPU a step is queued before the one ahead
    of it has been read, so only at a pause are the weights those of the last step that was seen.
    """

    def begin(self, loop: Loop) -> None:
        """Comes before the first step of a whole run."""

    def before_step(self, loop: Loop) -> None:
        """Comes before a step is queued. What it adds to `loop.signals` reaches every rank."""

    def before_passes(self) -> None:
        """Within a step, once its gradients are cleared."""

    def holds_back(self, error: Exception) -> bool:
        """Comes if this rank's passes raise, in a step or a test. With True the hook takes over.

        The step then halts on all ranks, or the test gives way, and there the hook must raise.
        """
        return False

    def before_update(self) -> None:
        """Within a step, once its gradients are summed over the ranks."""

    def pauses_at(self, step: int) -> bool:
        """Whether the loop must pause after so many steps. All ranks must give one answer."""
        return False

    def on_halt(self) -> None:
        """Comes after a step that was not finite or has failed, before any rank raises."""

    def after_step(self, loop: Loop, result: StepResult) -> None:
        """Comes once a step's result has been read."""

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        """At a pause that more steps follow. `is_asked` if a rank has sent `Signal.PAUSE`."""

    def after_training(self, loop: Loop, finished: bool) -> None:
        """Comes after a whole run's last step, or its stop."""

    def end(self, loop: Loop, finished: bool) -> None:
        """Comes last of all, unless the run has failed."""

    # These come from `Loop.evaluate`, whoever calls that.

    def before_test_net(self, index: int) -> None:
        """Comes for each test net that has batches to read."""

    def before_test_pass(self) -> None:
        """May raise, so that a failure need not wait for a long evaluation."""

    def after_test_net(self, scores: Scores | None) -> None:
        """With None if it gave way to a stop, or to an error that was held back."""

    def after_evaluation(self, results: dict[str, float]) -> None:
        """Comes once all test nets have run to their end."""
