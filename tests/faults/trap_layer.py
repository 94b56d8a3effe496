"""A layer that passes its input on, and holds a worker at the moment that `trap.json` names.

A trap is `{number, moment, rank, step}`. It springs at or after that step, and holds the worker
until another is laid. With no `TRAP_FOLDER`, nothing happens. The moment "dawdle" holds nobody, but
makes steps slow, so that a run which is to end does so long before its last step.
"""

import json
import os
import time
from pathlib import Path

import grouphead

_FOLDER = os.environ.get("TRAP_FOLDER")
_RANK = int(os.environ.get("PMI_RANK", 0))
# Every sandbox uses the same few process ids, so the time of the start goes with it.
_NAME = f"{os.getpid()}.{Path('/proc/self/stat').read_text().rpartition(')')[2].split()[19]}"


def _trap():
    return json.loads(Path(_FOLDER, "trap.json").read_text())


def _reach(moment, step=0):
    trap = _trap()
    if (trap["moment"], trap["rank"]) == (moment, _RANK) and step >= trap["step"]:
        Path(_FOLDER, f"sprung-{trap['number']}-{_NAME}").touch()
        while _trap() == trap:
            time.sleep(0.01)


def _before(owner, name, hook):
    original = getattr(owner, name)

    def hooked(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, hooked)


class Trap(grouphead.Layer):
    def setup(self, bottom, top):
        if self.param_str == "refuse":
            raise ValueError("this net is not to be built")
        self._is_armed = bool(_FOLDER) and self.phase == "train"
        if not self._is_armed:
            return
        from grouphead.comm.mpi import MpiCommunicator

        self._first_step, self._has_trained, self._has_saved = None, False, False
        Path(_FOLDER, f"rank-{_RANK}").write_text(str(os.getpid()))
        _reach("build")
        _before(MpiCommunicator, "__init__", lambda _: _reach("join"))
        _before(os, "replace", self._before_rename)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data
        if not self._is_armed:
            return
        if _trap()["moment"] == "dawdle":
            time.sleep(0.1)
        if self._first_step is None:
            self._first_step = self.step
        if self.step > self._first_step and not self._has_trained:
            Path(_FOLDER, f"trained-{_NAME}").touch()
            self._has_trained = True
        if self._has_saved:
            self._has_saved = False
            _reach("upload", self.step)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff
        if self._is_armed:
            # The other ranks go on into the all-reduce, and wait there.
            _reach("all-reduce", self.step)

    def _before_rename(self, source, target):
        if Path(target).parent.name == "checkpoints":
            _reach("write", self.step)
            self._has_saved = True
        elif Path(target).name == "weights.safetensors":
            _reach("finish", self.step)
