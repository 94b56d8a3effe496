"""Makes the versions of a blob that layers overwrite in place look like Caffe's single blob.

Users see the last version. Where a pass starts or stops at an earlier one, it is copied across.
"""

import itertools
from collections.abc import Iterator

from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.slot import Slot


class InPlaceVersions:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        graph = executor.graph
        by_name: dict[str, list[Value]] = {name: [] for name in graph.named}
        for node in graph.nodes:
            for top in node.tops:
                by_name.get(top.name, []).append(top)
        self._chains = [
            chain
            for chain in by_name.values()
            if len({executor.slots.get(version, version) for version in chain}) > 1
        ]

    def before_forward(self, span: range) -> None:
        for version, following, own, visible in self._earlier_versions():
            if following.producer in span and not self._is_computed(version, span):
                own.copy_data(visible)

    def after_forward(self, span: range) -> None:
        for version, following, own, visible in self._earlier_versions():
            if following.producer not in span and self._is_computed(version, span):
                visible.copy_data(own)

    def before_backward(self, span: range) -> None:
        executor = self._executor
        for *_, last in self._chains:
            # Nothing overwrites this diff, which still shows the last pass's earlier version.
            is_unreached = last not in executor.gradients.writers and last not in executor.losses
            is_kept = last in executor.slots and last.producer in span
            if is_kept and is_unreached and not executor.graph.spec.force_backward:
                executor.slots[last].diff.fill(0)
        for version, following, own, visible in self._earlier_versions():
            if version.producer in span and following.producer not in span:
                _copy_diff(own, visible)

    def after_backward(self, span: range) -> None:
        writers = self._executor.gradients.writers
        for version, _, own, visible in reversed(list(self._earlier_versions())):
            if any(position in span for position in writers.get(version, ())):
                _copy_diff(visible, own)

    def _is_computed(self, version: Value, span: range) -> bool:
        return (
            version.producer in span and not self._executor.graph.nodes[version.producer].is_input
        )

    def _earlier_versions(self) -> Iterator[tuple[Value, Value, Slot, Slot]]:
        """Each kept version but the last: the next version, its own slot and the visible one."""
        slots = self._executor.slots
        for chain in self._chains:
            for version, following in itertools.pairwise(chain):
                if version in slots and slots.get(chain[-1]) not in (None, slots[version]):
                    yield version, following, slots[version], slots[chain[-1]]


def _copy_diff(target: Slot, source: Slot) -> None:
    if target.shape == source.shape:
        target.diff.assign(source.diff)
