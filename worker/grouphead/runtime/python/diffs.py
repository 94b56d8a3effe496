"""The diffs of a Python layer's bottoms and parameters.

In `backward` they start at zero, so that `=` and `+=` are both right. But Caffe never clears them,
and some layers write their gradient in `forward`. What such a layer wrote is left for it.
"""

from dataclasses import dataclass, field

import numpy as np

from grouphead.backends.base import HostArray
from grouphead.runtime.memory import SyncedMemory
from grouphead.runtime.slot import Slot

_LOOKS_ON_A_GPU = 2
"""Those in `setup` and in the first pass, which may write a gradient once and for all."""


@dataclass
class Hooks:
    """Which of a layer's hooks are running: "early" stands for all but `backward`.

    A watcher is `opened` once these have taken an array of its memory, or if the layer `kept` one.
    """

    running: str = ""
    opened: dict["Watcher", SyncedMemory] = field(default_factory=dict)
    kept: dict["Watcher", SyncedMemory] = field(default_factory=dict)

    def open_kept(self) -> None:
        self.kept = {watcher: memory for watcher, memory in self.kept.items() if memory.is_held}
        for watcher, memory in self.kept.items():
            watcher(memory)

    def close(self) -> None:
        opened, self.opened = self.opened, {}
        for watcher, memory in opened.items():
            if memory.is_held and not watcher.was_held:
                self.kept[watcher] = memory
            watcher.close(memory)


class Watcher:
    """Learns whether the early hooks write to a memory. Hooks that leave it alone cost nothing."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self.was_held = hooks, False

    def __call__(self, memory: SyncedMemory) -> None:
        if self._hooks.running == "early" and self not in self._hooks.opened:
            self._hooks.opened[self], self.was_held = memory, memory.is_held
            self.open(memory)

    def open(self, memory: SyncedMemory) -> None:
        raise NotImplementedError

    def close(self, memory: SyncedMemory) -> None:
        raise NotImplementedError


class BottomDiff(Watcher):
    """If it is a blob's own, it is not cleared until `backward` first asks for it.

    So what a script has put there stays, under a layer that passes no gradient.

    On a GPU, looking at a diff makes the host wait. So a private one that the first hooks left
    alone is from then on cleared before the early hooks, and `backward` gets it as they leave it.
    """

    def __init__(self, hooks: Hooks, *, is_private: bool) -> None:
        super().__init__(hooks)
        self.is_written_early, self.is_used = False, is_private
        self._before: HostArray | None = None
        self._is_private, self._looks, self._is_cleared = is_private, 0, False

    def before_backward(self, memory: SyncedMemory) -> None:
        if self.is_used and not (self.is_written_early or self._is_cleared):
            memory.fill(0)
        self._is_cleared = False

    def __call__(self, memory: SyncedMemory) -> None:
        if self._hooks.running == "backward":
            if not (self.is_used or self.is_written_early):
                self.is_used = True
                memory.fill(0)
        elif not self.is_written_early:
            super().__call__(memory)

    def open(self, memory: SyncedMemory) -> None:
        if self._is_private and memory.backend.device.is_gpu and self._looks == _LOOKS_ON_A_GPU:
            memory.fill(0)
            self._is_cleared = True
        else:
            self._before, self._looks = memory.read(), self._looks + 1

    def close(self, memory: SyncedMemory) -> None:
        if self._before is None:
            return
        self.is_written_early = not np.array_equal(self._before, memory.read(), equal_nan=True)
        self.is_used |= self in self._hooks.kept
        self._before = None


class ParameterDiff(Watcher):
    """A private diff. What the early hooks write to it is added to the `real` one at once."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__(hooks)
        self.real: SyncedMemory | None = None
        self.is_added = False

    def open(self, memory: SyncedMemory) -> None:
        memory.fill(0)

    def close(self, memory: SyncedMemory) -> None:
        # On a GPU, adding zeros costs less than waiting to learn that they are zeros.
        self.is_added = memory.backend.device.is_gpu or bool(memory.values().any())
        if self.is_added and self.real is not None:
            self.real.assign(memory, add=True)


class LayerParameter:
    """Between hooks, `own` shows the net's data and diff, so that scripts can reach them there.

    In a hook it has a private diff. Its data cannot move if the layer has kept an array of it, or
    has borrowed it from a built-in layer or a net of its own. Such data is copied to and fro.
    """

    def __init__(self, own: Slot, hooks: Hooks) -> None:
        self.own, self.stored, self.diff = own, own, own.diff
        self._fixed = own.data if own.data.is_held or own.fixed_because else None
        own.fixed_because = "a parameter's size is fixed once the net is built"
        self._watcher = self.diff.on_lend = ParameterDiff(hooks)
        if self.diff.is_held:
            hooks.kept[self._watcher] = self.diff

    def connect(self, stored: Slot) -> None:
        self.stored, self._watcher.real = stored, stored.diff
        if not stored.fixed_because and self._fixed is None:
            self.own.fixed_because = ""
        self._show_stored()

    def before_hooks(self) -> None:
        self.own.diff = self.diff
        if self.diff.size != self.stored.diff.size:
            self._follow_size()
        if self._fixed is not None:
            self._fixed.assign(self.stored.data)
            self.own.data = self._fixed

    def after_hooks(self) -> None:
        if self._fixed is not None:
            self.stored.data.assign(self._fixed)
        if self.diff.size != self.stored.diff.size:
            self.stored.reshape(self.own.shape)
        self._show_stored()

    def before_backward(self) -> None:
        if self.diff.size != self.stored.diff.size:
            self._follow_size()
        watcher = self._watcher
        if not watcher.is_added:
            self.diff.fill(0)
        elif watcher.real is not None:
            # `backward` may change what `forward` wrote, and all of it is added afterwards.
            watcher.real.assign(self.diff, add=True, factor=-1)
        watcher.is_added = False

    def _follow_size(self) -> None:
        """A script has resized the parameter, through the net or through the layer."""
        size = self.stored.diff.size
        shape = self.stored.shape if self.stored.size == size else self.own.shape
        self.own.reshape(shape)
        self.stored.reshape(shape)
        self.diff.resize(size)

    def _show_stored(self) -> None:
        self.own.data, self.own.diff = self.stored.data, self.stored.diff
