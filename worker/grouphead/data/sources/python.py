"""Samples that come from the user's own Python."""

import hashlib
import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.randomness import Indices, SampleKey, sample_generator, seed_global_generators
from grouphead.data.sources.base import Shapes, Source, Stored, sample_shape
from grouphead.errors import GroupheadError, InputError, TrainingError
from grouphead.spec.base import Origin
from grouphead.spec.data import PythonSource
from grouphead.user_code.loading import describe_failure, import_user_object

_PROBE = SampleKey(seed=0, step=None, place=0)

_COMPARED = 4
"""The samples by which a loader's object is compared with the worker's."""

_READ_FOR_LABELS = 10_000
"""A source with more samples is split by class only if it lists its labels."""


class UserSource(Source):
    """Sample 0 gives the shapes. Labels cannot be read ahead, so they are checked as they come.

    It is read ahead only if the job asks: code that is not written for threads may use the global
    random generators, which Python layers rely on, or a connection that belongs to one thread.
    Each loader makes an object of its own, so with loaders the global generators are seeded for
    that and for each sample.
    """

    threads = 0
    runs_user_code = True

    def __init__(self, spec: PythonSource, where: Origin, with_gaps: Collection[str] = ()) -> None:
        self.with_gaps = with_gaps
        self._title = f'data source "{spec.module}.{spec.source}"'
        self._location = where.locate("source")
        if spec.loaders and spec.module == "__main__":
            raise self._error(
                "a loader process cannot import the running script; move the source to a module "
                "of its own, or remove loaders"
            )
        self._seeds_globals = bool(spec.loaders)
        with self._global_generators_kept():
            self._samples, self._length = self._create(spec, where)
            first = self._sample(0, _PROBE)
        self._is_cut_to_size = bool(spec.transform.resize or spec.transform.crop_size)
        self._first, self._first_sample = _shapes(first), first
        super().__init__(self._first, spec.transform, where)

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        with self._global_generators_kept():
            for index in np.linspace(0, len(self) - 1, _COMPARED, dtype=int).tolist():
                # A bad sample stops nothing before its turn.
                with suppress(GroupheadError):
                    for _, values in sorted(self._sample(index, _PROBE).items()):
                        digest.update(values.tobytes())
        return f"{len(self)} {digest.hexdigest()}"

    def require_fingerprint(self, workers: str) -> None:
        if self.fingerprint() != workers:
            raise self._error(
                "it gives other samples in a loader process than in the worker; take all random "
                "numbers from rng, sort what comes from a set or a folder, and depend on nothing "
                "but args, or else remove loaders"
            )

    def all_labels(self) -> NDArray[Any]:
        listed = getattr(self._samples, "labels", None)
        with suppress(TypeError, ValueError):
            if (labels := np.asarray(listed, np.float64)).shape == (len(self),):
                return labels
        indices = range(len(self) if len(self) <= _READ_FOR_LABELS else 0)
        with self._global_generators_kept():
            return np.array([self._like_the_first(index, _PROBE)["label"] for index in indices])

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        with self._global_generators_kept():
            samples = [
                self._like_the_first(index, key._replace(place=key.place + row))
                for row, index in enumerate(indices.tolist())
            ]
        for shapes, alike in itertools.groupby(samples, _shapes):
            rows = list(alike)
            yield {blob: np.stack([sample[blob] for sample in rows]) for blob in shapes}

    def _spread(self, count: int) -> Sequence[Indices]:
        """No more code may run, since it may keep a cursor or a generator of its own."""
        return [np.zeros(1, np.int64)]

    def _peek(self, indices: Indices) -> Stored:
        return {blob: values[np.newaxis] for blob, values in self._first_sample.items()}

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        return self._error(f"the sample at index {index} {cause}")

    def _excerpts(self) -> list[NDArray[Any]]:
        """No other sample is asked for, since the code may count its calls."""
        return [np.atleast_1d(self._first_sample[blob]) for blob in sorted(self._first_sample)]

    def _like_the_first(self, index: int, key: SampleKey) -> Stored:
        sample = self._sample(index, key)
        shapes = _shapes(sample)
        if self._is_cut_to_size and len(shapes.get("data", ())) == 3:
            shapes["data"] = self._first["data"]
            for blob in shapes.keys() & self.masks.fills if self.masks.are_cut else ():
                shapes[blob] = (*shapes[blob][:-2], *self._first[blob][-2:])
        if shapes != self._first:
            raise self._error(
                f"the sample at index {index} has shapes {_shapes(sample)}, but the first has "
                f"{self._first}; give all samples the same blobs and shapes"
            )
        return sample

    @contextmanager
    def _global_generators_kept(self) -> Iterator[None]:
        """The worker's own code may be drawing from them."""
        if not self._seeds_globals:
            yield
            return
        pythons, numpys = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)

    def _seed(self, key: SampleKey) -> None:
        if self._seeds_globals:
            seed_global_generators(key)

    def _create(self, spec: PythonSource, where: Origin) -> tuple[Any, int]:
        create = import_user_object(
            spec.module, spec.source, spec.python_path, where.locate("module")
        )
        self._seed(_PROBE)
        try:
            samples = create(**spec.args)
            is_source = hasattr(samples, "__len__") and hasattr(samples, "sample")
            length = len(samples) if is_source else 0
        except (Exception, SystemExit) as error:
            raise self._error(f"cannot be made from its args: {describe_failure(error)}") from None
        if not is_source:
            raise self._error("it needs the methods __len__() and sample(index, rng); add them")
        if length == 0:
            raise self._error("its length is 0; give it at least one sample")
        return samples, length

    def _sample(self, index: int, key: SampleKey) -> Stored:
        self._seed(key)
        try:
            sample = self._samples.sample(index, sample_generator(key))
        except (Exception, SystemExit) as error:
            raise TrainingError(
                f"{self._title} failed on the sample at index {index}: {describe_failure(error)}"
            ) from None
        if isinstance(sample, tuple | list) and len(sample) == 2:
            sample = {"data": sample[0], "label": sample[1]}
        if not isinstance(sample, Mapping) or not sample:
            raise self._error(
                f"sample({index}, rng) returned {type(sample).__name__}; "
                "return a (data, label) pair, or a dict from blob names to arrays"
            )
        return {str(blob): self._values(str(blob), sample[blob], index) for blob in sample}

    def _values(self, blob: str, given: Any, index: int) -> Any:
        subject = f'"{blob}" of the sample at index {index}'
        try:
            values = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._error(f"{subject} is no array: {error}; return a NumPy array") from None
        if values.dtype.kind not in "biuf":
            raise self._error(f"{subject} has type {values.dtype}; return real numbers")
        # A copy, since the source may fill the same array for its next sample.
        with np.errstate(over="ignore"):
            values = values.astype(np.uint8 if values.dtype == np.uint8 else np.float32)
        if blob not in self.with_gaps and not np.isfinite(values).all():
            raise self._error(f"{subject} holds NaN or infinity; correct that sample")
        return values.reshape(sample_shape(blob, values.shape))

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._title}: {message}", self._location)


def _shapes(sample: Stored) -> Shapes:
    return {blob: values.shape for blob, values in sample.items()}
