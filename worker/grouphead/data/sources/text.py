"""Text for a language model: runs of token ids, each labelled with the ids that come next."""

import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import Source, Stored, spread
from grouphead.data.tokens import load_tokenizer, text_pieces, token_ids
from grouphead.errors import InputError
from grouphead.host.data_cache import cached
from grouphead.spec.base import Origin
from grouphead.spec.data import TextSource
from grouphead.spec.file_sets import find_files, matching_paths

_SAMPLES_DIGESTED = 64
_MAX_ID = 2**24
"""float32 holds each whole number up to this."""


class Text(Source):
    """The cache holds the ids, and then the largest of them. Only what is asked for is read."""

    is_continuous = True

    def __init__(self, spec: TextSource, where: Origin) -> None:
        self._spec, self.where = spec, where
        self._type = np.dtype("<u4" if spec.tokenizer else "u1")
        files = [
            file
            for index, pattern in enumerate(spec.path)
            for path in matching_paths(Path(pattern), where.locate("path", index))
            for file in (find_files(path, where.locate("path")) if path.is_dir() else [path])
        ]
        # A pattern with ** matches both a folder and what is in it.
        files = list(dict.fromkeys(files)) if any("**" in each for each in spec.path) else files
        inputs = [*files, *map(Path, filter(None, [spec.tokenizer]))]
        self._file = cached(["text", self._type.str], inputs, lambda: self._tokenized(files))
        weakref.finalize(self, self._file.close)
        self._tokens = os.fstat(self._file.fileno()).st_size // self._type.itemsize - 1
        if self._tokens <= spec.length:
            raise InputError(
                f"the text has {self._tokens:,} token(s), but a sample needs {spec.length + 1:,}; "
                "add text, or lower length",
                where.locate("length"),
            )
        super().__init__(dict.fromkeys(("data", "label"), (spec.length,)), spec.transform, where)

    def __len__(self) -> int:
        return (self._tokens - 1) // self._spec.length

    def fingerprint(self) -> str:
        return f"{self._tokens:,} tokens ({Path(self._file.name).stem})"

    def check_labels(self, blob: str, classes: int, ignore_label: int | None) -> None:
        if (largest := int(self._ids(self._tokens, 1)[0])) >= classes:
            fix = "use the model's own tokenizer" if self._spec.tokenizer else "bytes need 256"
            raise InputError(
                f"the text has token ids up to {largest:,}, but the net has {classes:,} classes; "
                f"raise num_output and the Embed layer's input_dim ({fix})",
                self.where.locate(),
            )

    def _gather(self, indices: Indices, key: SampleKey) -> list[Stored]:
        length = self._spec.length
        runs = np.stack([self._ids(index * length, length + 1) for index in indices.tolist()])
        return [{"data": runs[:, :-1].astype(np.float32), "label": runs[:, 1:].astype(np.float32)}]

    def _excerpts(self) -> Iterator[NDArray[Any]]:
        length = self._spec.length
        return (self._ids(i * length, length) for i in spread(len(self), _SAMPLES_DIGESTED))

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        start = index * self._spec.length
        return InputError(f"the text from token {start:,} on {cause}", self.where.locate("path"))

    def _ids(self, start: int, count: int) -> NDArray[Any]:
        size = self._type.itemsize
        return np.frombuffer(os.pread(self._file.fileno(), count * size, start * size), self._type)

    def _tokenized(self, files: Sequence[Path]) -> Iterator[bytes]:
        place, named = self.where.locate("path"), self.where.locate("tokenizer")
        pieces, largest = text_pieces(files, place), 0
        if tokenizer := self._spec.tokenizer:
            lists = token_ids(pieces, load_tokenizer(tokenizer, named), place)
            runs = (np.array(ids, self._type) for ids in lists)
        else:
            runs = (np.frombuffer(piece.encode(), self._type) for piece in pieces)
        for ids in runs:
            if (largest := int(ids.max(initial=largest))) > _MAX_ID:
                raise InputError(f"a token's id is over the limit of {_MAX_ID:,}", named)
            yield ids.tobytes()
        yield np.array(largest, self._type).tobytes()
