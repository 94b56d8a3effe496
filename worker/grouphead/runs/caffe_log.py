"""The lines that Caffe's solver prints, word for word, since people's scripts parse them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from grouphead.spec.schedule import rate_drops
from grouphead.training.hooks import Hook
from grouphead.training.loop import Loop
from grouphead.training.replica import Replica
from grouphead.training.results import Output, Outputs, Scores, StepResult

Write = Callable[[str], object]


def glog_line(message: str, source: str = "solver.cpp") -> str:
    """With glog's prefix, from which Caffe's log parsers take the time."""
    return f"I{datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5d} {source}:0] {message}"


def output_lines(outputs: Sequence[Output]) -> Iterator[str]:
    """One for each number of each output."""
    for output in outputs:
        for value in output.values:
            weighted = f" (* {output.loss_weight:g} = {output.loss_weight * value:g} loss)"
            yield f"{output.name} = {value:g}{weighted if output.loss_weight else ''}"


class CaffeLog(Hook):
    """Caffe numbers an iteration by the steps finished before it."""

    def __init__(self, replica: Replica, write: Write) -> None:
        self._replica, self._spec = replica, replica.job.solver
        self._write = write if self._spec.caffe_log else None
        self._outputs = Outputs(replica.net)
        self._last_shown = (replica.step, time.monotonic())

    def begin(self, loop: Loop) -> None:
        if self._replica.job.weights:
            for line in str(self._replica.net.weight_report).splitlines():
                self._say(line, "net.cpp")
        self._say(f"Solving {self._replica.job.net.name}")
        self._say(f"Learning Rate Policy: {self._spec.lr_policy}")
        self._last_shown = (self._replica.step, time.monotonic())

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._write is None:
            return
        spec, iteration = self._spec, result.step - 1
        if self._is_shown(iteration):
            (since, then), now = self._last_shown, time.monotonic()
            self._last_shown = (iteration, now)
            speed = (iteration - since) / (now - then or 1)
            self._say(
                f"Iteration {iteration} ({speed:g} iter/s, {now - then:g}s/{spec.display} iters), "
                f"loss = {loop.loss:g}"
            )
            self._say_outputs("Train", self._outputs.scalars(result.results))
        drops = rate_drops(spec, iteration)
        if spec.lr_policy == "multistep" and drops > rate_drops(spec, iteration - 1):
            self._say(f"MultiStep Status: Iteration {iteration}, step = {drops}", "sgd_solver.cpp")
        if self._is_shown(iteration):
            self._say(f"Iteration {iteration}, lr = {result.rate:g}", "sgd_solver.cpp")

    def after_training(self, loop: Loop, finished: bool) -> None:
        """No step follows the last, so as in Caffe, one more forward pass gives its loss."""
        replica = self._replica
        if self._write is None or not (finished and self._is_shown(replica.step)):
            return
        net, total = replica.net, replica.job.num_shards
        for _ in replica.feed.shards(replica.step, range(1), total):
            loop.stepper.forward()
            break
        loss = sum(w * float(net.slots[v].data.read().sum()) for v, w in net.losses.items())
        if net.settings.as_caffe:
            loss = sum(float(s.data.read() @ s.diff.read()) for s in net.loss_slots.values())
        recent = [*replica.recent_losses, loss][-self._spec.average_loss :]
        self._say(f"Iteration {replica.step}, loss = {sum(recent) / len(recent):g}")

    def before_test_net(self, index: int) -> None:
        self._say(f"Iteration {self._replica.step}, Testing net (#{index})")

    def after_test_net(self, scores: Scores | None) -> None:
        if scores is None:
            self._say("Test interrupted.")
            return
        if self._spec.test_compute_loss:
            self._say(f"Test loss: {scores.results.get('loss', 0):g}")
        for remark in scores.remarks:
            self._say(remark)
        self._say_outputs("Test", scores.outputs)

    def snapshot(self, model: Path, state: Path) -> None:
        form = "HDF5" if model.suffix == ".h5" else "binary proto"
        self._say(f"Snapshotting to {form} file {model}")
        self._say(f"Snapshotting solver state to {form} file {state}", "sgd_solver.cpp")

    def end(self, loop: Loop, finished: bool) -> None:
        self._say("Optimization Done." if finished else "Optimization stopped early.")

    def _is_shown(self, iteration: int) -> bool:
        return self._spec.display > 0 and iteration % self._spec.display == 0

    def _say_outputs(self, net: str, outputs: Sequence[Output]) -> None:
        for number, line in enumerate(output_lines(outputs)):
            self._say(f"    {net} net output #{number}: {line}")

    def _say(self, message: str, source: str = "solver.cpp") -> None:
        if self._write is not None:
            self._write(glog_line(message, source))
