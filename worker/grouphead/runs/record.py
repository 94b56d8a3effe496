"""What a run notes beside its results, so that they suffice: its data's traits, and its code."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, NonNegativeInt

from grouphead.data.sources.base import EMPTY_DIGEST, Source
from grouphead.data.sources.split import Part
from grouphead.data.summary import SourceSummary
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.digests import DIGEST_KEY
from grouphead.formats.kept_code import RECORD, CodeRecord, KeptCode, find_kept_code, keep_code
from grouphead.formats.label_tables import moved_class
from grouphead.formats.tensor_files import glance_at
from grouphead.ir.shapes import describe
from grouphead.runs.contents import is_run_file
from grouphead.spec.data import Split
from grouphead.spec.files import expand_path, open_file
from grouphead.spec.job import JobSpec
from grouphead.training.data_fit import net_source
from grouphead.training.replica import Replica

_OTHER_VALUES = "its values or their order differ"

_Shapes = dict[str, tuple[NonNegativeInt, ...]]
_Stored = TypeVar("_Stored")
_log = logging.getLogger("grouphead")


class SourceRecord(BaseModel, frozen=True, defer_build=True):
    """The data of one `net`: that of its data `layer`, or with none the job's.

    `shapes` are a sample's before the transform, by the blob that it feeds, and `fed_shapes` after
    it. Of a Python data layer only the first are known. `ranges` are of the values as stored, and
    `varying` are the blobs that are stored in several sizes, both as far as a few samples show.
    """

    net: str
    layer: str | None = None
    shapes: _Shapes
    fed_shapes: _Shapes = {}
    samples: int | None = None
    classes: tuple[str, ...] = ()
    digest: str = ""
    ranges: dict[str, tuple[float, float]] = {}
    varying: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        if self.layer is None:
            return f"data.{'train' if self.net == 'train' else 'test'}"
        return f'the data of layer "{self.layer}" in the {self.net} net'

    def change_since(self, earlier: Self) -> str:
        if self.classes != earlier.classes and self.classes and earlier.classes:
            return _change_of_classes(earlier.classes, self.classes)
        if self.samples is None or earlier.samples is None:
            return ""
        if self.samples != earlier.samples:
            return f"it had {earlier.samples:,} samples, and has {self.samples:,}"
        for blob, shape in earlier.shapes.items():
            if (now := self.shapes.get(blob, shape)) != shape:
                return f'a sample of "{blob}" was {describe(shape)}, and is {describe(now)}'
        return _OTHER_VALUES if self.digest != earlier.digest else ""


class SplitRecord(BaseModel, frozen=True, defer_build=True):
    """`members` is a digest of which samples were held out, and `whole` that of all the data."""

    share: float
    seed: int
    members: str
    whole: str

    @classmethod
    def of(cls, job: JobSpec, test: Source | None) -> Self | None:
        if not (isinstance(split := job.data.test, Split) and isinstance(test, Part)):
            return None
        seed = job.seed if split.seed is None else split.seed
        members, whole = test.membership(), test.whole.digest()
        return cls(share=split.split, seed=seed, members=members, whole=whole)


class Record(CodeRecord):
    """It has `max_iter` too, since the folder's job is where its owner may have raised that.

    `leak` is why the weights may have been trained on what the `split` holds out, if they may.
    `data_name` is the last part of the training data's path. `start` has the digests of the
    starting weights.
    """

    sources: tuple[SourceRecord, ...]
    max_iter: NonNegativeInt | None = None
    split: SplitRecord | None = None
    leak: str = ""
    data_name: str = ""
    start: tuple[str, ...] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """A released folder has none."""
        if not (path := folder / RECORD).exists():
            return None
        with open_file(path) as stream:
            try:
                return cls.parse(stream.read(), path)
            except InputError:
                raise
            except ValueError:
                raise InputError(
                    f'"{path}" is truncated or damaged; copy it again, or remove it'
                ) from None

    def find(self, net: str, layer: str | None) -> SourceRecord | None:
        return next((s for s in self.sources if (s.net, s.layer) == (net, layer)), None)

    def classes(self, blob: str) -> tuple[str, ...]:
        """Those of the data that feeds `blob`. The training data's come first, and so count."""
        return next((s.classes for s in self.sources if s.classes and blob in s.shapes), ())


def weight_digests(job: JobSpec) -> tuple[str, ...]:
    def digest(path: str) -> str:
        with expand_path(path).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return tuple(map(digest, job.weight_files))


def with_split_kept(job: JobSpec, record: Record | None) -> JobSpec:
    """Another `seed` must not draw the split of a run again. The split's own seed still does."""
    split, drawn = job.data.test, record and record.split
    if not (drawn and isinstance(split, Split)) or split.seed is not None or drawn.seed == job.seed:
        return job
    data = job.data.model_copy(update={"test": split.model_copy(update={"seed": drawn.seed})})
    return job.model_copy(update={"data": data})


def review_weights(job: JobSpec, train: Source | None, test: Source | None) -> str:
    """Compares the job's data with that of the runs in whose folders its `weights` lie.

    Logs the notices, and gives the reason why test samples may have been trained on, if any.
    """
    leak = ""
    for path in map(Path, job.weight_files):
        record = _record_beside(path)
        if not (record and (trained := record.find("train", None))):
            continue
        if (source := train or test) and (
            moved := moved_class(trained.classes, source.class_names)
        ):
            _log.warning(f'the weights "{path}" were trained on other classes: {moved}')
        leak = (test and _leak(job, test, record, trained)) or leak
    if leak:
        _note_leak(leak)
    return leak


def job_sources(replica: Replica) -> tuple[Source | None, Source | None]:
    """Those of `data.train` and `data.test`."""
    sources = [each.data.shards.source if each.data else None for each in replica.prepared]
    return sources[0], sources[1] if sources[1:] else None


def _record_beside(weights: Path) -> Record | None:
    with suppress(InputError, OSError):
        if is_run_file(weights):
            return Record.read(weights.parent) or Record.read(weights.parent.parent)
    return None


def _leak(job: JobSpec, test: Source, record: Record, trained: SourceRecord) -> str:
    before, now = record.split, SplitRecord.of(job, test)
    whole = before.whole if before else trained.digest
    is_same = test.whole.digest() == whole != EMPTY_DIGEST
    if now is None:
        return "data.test is the training data of the weights' run" * is_same
    if before and before.members == now.members:
        return record.leak
    # After a few samples have come or gone, only the names tell that it is the same data set.
    if trained.classes:
        is_alike = set(trained.classes) == set(test.class_names or ())
    else:
        is_alike = record.data_name == _data_name(job) != ""
        is_alike &= trained.shapes.items() <= test.stored_shapes.items()
    if not (is_same or is_alike):
        return ""
    if before is None:
        return "the weights' run held nothing out of its training data"
    if (before.share, before.seed) == (now.share, now.seed):
        return "the data has changed since the weights' run, and with it the split"
    return f"the weights' run held out {{split: {before.share:g}, seed: {before.seed}}}"


def _note_leak(cause: str) -> None:
    _log.warning(f"test samples may have been trained on, which inflates the results: {cause}")


def _data_name(job: JobSpec) -> str:
    paths = (getattr(job.data.train, key, None) for key in ("path", "data", "source"))
    path = next(filter(None, paths), "")
    return Path(path if isinstance(path, str) else path[0]).name


class Recorder:
    """Rank 0 makes it once the nets are built and restored. It says what differs on a resume.

    `code` is the digest that the checkpoint names.
    """

    def __init__(
        self, replica: Replica, folder: Path, summaries: Sequence[SourceSummary], code: str
    ) -> None:
        self._folder, self._step = folder, replica.step
        self._job, self._earlier_digest = replica.job, code
        sources = tuple(_sources(replica, {each.name: each for each in summaries}))
        train, test = job_sources(replica)
        self._record = Record(
            sources=sources,
            max_iter=replica.job.solver.max_iter,
            split=SplitRecord.of(replica.job, test),
            leak="" if self._step else review_weights(replica.job, train, test),
            data_name=_data_name(replica.job),
            start=None if self._step else weight_digests(replica.job),
        )
        self._is_settled = 0 < self._step == replica.job.solver.max_iter
        self._code = KeptCode.gather(replica.job)
        self._earlier_code: KeptCode | None = None
        self.has_other_test_data = False
        if self._is_settled:
            self._note_unused_changes()
        if not self._step or self._is_settled:
            return
        if earlier := _if_readable(lambda: Record.read(folder)):
            self._record = self._record.model_copy(update={"start": earlier.start})
            self._record.trained_by.update(earlier.trained_by)
            self._compare_data(earlier)
            self._compare_split(earlier)
        kept = _if_readable(lambda: find_kept_code(folder, code))
        if kept and code in ("", kept.index.digest):
            self._earlier_code = kept
            self._compare_code()
        elif code and code != self._code.index.digest:
            _log.warning(
                f"the resume is inexact, since the code or a mean file changed after step "
                f"{self._step}; the folder has no kept-code.zip that shows how"
            )

    def write(self) -> str:
        """Gives the code's digest. With no step to take, the weights keep what trained them."""
        if self._is_settled:
            return self._earlier_digest
        digest = keep_code(self._folder, self._code)
        publish(self._folder / RECORD, self._record.encoded())
        return digest

    def add_weights(self, path: Path, code: str) -> None:
        if code and not self._is_settled:
            with glance_at(path) as file:
                self._record.trained_by[file.metadata()[DIGEST_KEY]] = code
            publish(self._folder / RECORD, self._record.encoded())

    def add_late_imports(self) -> None:
        """After the first step, which shows the modules that a layer imports by a computed name."""
        if not self._code.has_spares:
            return
        if (code := KeptCode.gather(self._job)).members == self._code.members:
            self._code = code
            keep_code(self._folder, code)
            self._compare_code()

    def _note_unused_changes(self) -> None:
        """Whoever repeats a finished command must not take its weights for those of new input."""
        changed = []
        with suppress(InputError):
            if earlier := Record.read(self._folder):
                trained = (each for each in self._record.sources if each.net == "train")
                pairs = ((each, earlier.find(each.net, each.layer)) for each in trained)
                changed += [now.title for now, was in pairs if was and now.change_since(was)]
            if kept := find_kept_code(self._folder, self._earlier_digest):
                changed += filter(None, [self._code.changed_since(kept)])
        if changed:
            _log.warning(
                f"{' and '.join(changed)} changed after the run finished, and no step is left, so "
                "the weights stay as they were, and are only tested again"
            )

    def _compare_code(self) -> None:
        if self._earlier_code and (changed := self._code.changed_since(self._earlier_code)):
            self._earlier_code = None
            _log.warning(
                f"the resume is inexact, since {changed} changed after step {self._step}; the run "
                "goes on with the new version, and keeps a copy of both"
            )

    def _compare_split(self, earlier: Record) -> None:
        if (now := self._record.split) is None:
            return
        leak = earlier.leak
        if earlier.split is None or earlier.split.members != now.members:
            leak = f"the samples that are held out changed at the resume from step {self._step}"
        if leak:
            self._record = self._record.model_copy(update={"leak": leak})
            _note_leak(leak)

    def _compare_data(self, earlier: Record) -> None:
        changes = {
            source.title: (source.net, change)
            for source in self._record.sources
            if (before := earlier.find(source.net, source.layer))
            and (change := source.change_since(before))
        }
        self.has_other_test_data = any(net != "train" for net, _ in changes.values())
        for title, (net, change) in changes.items():
            effect = (
                "the resume is inexact" if net == "train" else "test results are not comparable"
            )
            if change == _OTHER_VALUES:
                effect = f"unless you only repaired samples that were not yet used, {effect}"
            _log.warning(f"{effect}, since {title} has changed: {change}")


def _sources(replica: Replica, summaries: Mapping[str, SourceSummary]) -> Iterator[SourceRecord]:
    for role, net in replica.nets.items():
        for part in net.sources:
            source = part.data.shards.source
            summary = summaries[net_source(net.graph, part.data, role).name]
            named = part.data.blobs.items()
            seen = {v.name: summary.blobs[blob] for v, blob in named if blob in summary.blobs}
            yield SourceRecord(
                net=role,
                layer=part.node.name if part.node.reads_files else None,
                shapes={v.name: source.stored_shapes[blob] for v, blob in part.data.blobs.items()},
                fed_shapes={v.name: source.shapes[blob] for v, blob in part.data.blobs.items()},
                samples=len(source),
                classes=source.class_names or (),
                digest=source.digest(),
                ranges={top: blob.stored_range for top, blob in seen.items() if blob.stored_range},
                varying=tuple(top for top, blob in seen.items() if blob.stored_sizes_vary),
            )
        for node in (each for each in net.python_layers if each.tops and not each.bottoms):
            shapes = {top.name: net.built_shapes[top][1:] for top in node.tops}
            yield SourceRecord(net=role, layer=node.name, shapes=shapes)


def _change_of_classes(before: tuple[str, ...], now: tuple[str, ...]) -> str:
    for label, (old, new) in enumerate(zip(before, now, strict=False)):
        if old != new:
            return f'class {label} was "{old}", and is "{new}"'
    return f"it had {len(before)} classes, and has {len(now)}"


def _if_readable(read: Callable[[], _Stored | None]) -> _Stored | None:
    """The checkpoint is sound, and so a damaged note is no reason to stop."""
    try:
        return read()
    except InputError as error:
        cause = str(error).rpartition("; ")[0]
        _log.warning(f"the resume cannot be compared with the run so far: {cause}")
        return None
