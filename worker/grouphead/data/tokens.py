"""Turns text files into token ids, a piece at a time, with the result of doing it all at once."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from grouphead.errors import InputError, Location
from grouphead.spec.files import open_file, read_text

Encode = Callable[[list[str]], list[list[int]]]

MAX_TOKENIZER_BYTES = 2**28

_PIECE, _CONTEXT, _MAX_UNCUT = 2**16, 2**10, 2**21
"""In characters."""

_PIECES_AT_ONCE = 16
_FEWEST_COMPARED = 8
"""In tokens."""

_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"%PDF-", b"PAR1\x15")
_NO_TEXT = re.compile("[\0\udc80-\udcff]")


def text_pieces(files: Iterable[Path], where: Location | None) -> Iterator[str]:
    """The files' text, with no byte-order marks and with `\\n` ending each line."""
    for path in files:
        with open_file(path, where) as stream:
            if (start := stream.read(8)).startswith(_PACKED):
                raise InputError(
                    f'"{path}" is an archive or a document, not plain text; unpack it, or save it '
                    "as text in UTF-8",
                    where,
                )
            stream.seek(0)
            line = 1
            with io.TextIOWrapper(stream, json.detect_encoding(start), "grouphead.escape") as text:
                while piece := text.read(_PIECE):
                    if found := _NO_TEXT.search(piece):
                        line += piece.count("\n", 0, found.start())
                        raise _not_text(found[0], Location(str(path), line))
                    line += piece.count("\n")
                    # Files that were joined have a mark wherever one of them began.
                    yield piece.replace("\ufeff", "")


def load_tokenizer(path: str, where: Location | None) -> Encode:
    """It adds no special tokens, and neither pads, truncates nor draws at random."""
    tokenizer = _read_tokenizer(path, where)

    def encode(texts: list[str]) -> list[list[int]]:
        try:
            return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]
        except Exception as error:
            raise InputError(f'the tokenizer "{path}" fails on the text: {error}', where) from None

    return encode


def load_decoder(path: str) -> Callable[[list[int]], str]:
    return partial(_read_tokenizer(path, None).decode, skip_special_tokens=False)


def _read_tokenizer(path: str, where: Location | None) -> Any:
    from tokenizers import Tokenizer

    text = read_text(path, where, MAX_TOKENIZER_BYTES)
    try:
        described = json.loads(text) | {"truncation": None, "padding": None}
        described["model"].pop("dropout", None)
        loaded = Tokenizer.from_str(json.dumps(described))
        # transformers holds the library at 0.x, where a tokenizer needs no compiling.
        return loaded.compile() if hasattr(loaded, "compile") else loaded
    except Exception as error:  # The library raises plain Exceptions.
        cause = "it has no model" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f'"{path}" is not a tokenizer ({cause}); give the file called tokenizer.json', where
        ) from None


def token_ids(pieces: Iterable[str], encode: Encode, where: Location | None) -> Iterator[list[int]]:
    """A tokenizer treats the ends of a text differently, and a piece may end within a word.

    So each piece is encoded behind some context, and the two lists of ids are joined in the middle
    of that, provided that neither end of the context has changed the ids there.
    """
    held, given = "", 0
    ids: list[int] = []
    for context, piece, alone, extended in _encoded_with_context(_evenly(pieces), encode):
        if not held:
            held, ids = piece, extended
            continue
        half = len(alone) // 2
        settled = len(alone) - half // 2
        can_join = _FEWEST_COMPARED <= half <= len(ids) - given
        if can_join and ids[-half:] == alone[-half:] and extended[:settled] == alone[:settled]:
            yield ids[given:-half]
            held, ids, given = context + piece, extended, len(alone) - half
        elif len(held := held + piece) <= _MAX_UNCUT:
            (ids,) = encode([held])
        else:
            raise InputError(
                f"the text has no break between words for over {_MAX_UNCUT:,} characters, up to "
                f"{held[-40:]!r}; remove that part",
                where,
            )
    yield ids[given:]


def _encoded_with_context(
    pieces: Iterator[str], encode: Encode
) -> Iterator[tuple[str, str, list[int], list[int]]]:
    """The text before each piece, the piece, and the ids of that context without and with it."""
    last = ""
    # The library gives each text of a call to a thread.
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        contexts: Sequence[str] = [each[-_CONTEXT:] for each in (last, *batch[:-1])]
        extended = encode([context + piece for context, piece in zip(contexts, batch, strict=True)])
        yield from zip(contexts, batch, encode(list(contexts)), extended, strict=True)
        last = batch[-1]


def _evenly(pieces: Iterable[str]) -> Iterator[str]:
    """Joins those of short files."""
    gathered = ""
    for piece in pieces:
        if len(gathered := gathered + piece) >= _PIECE:
            yield gathered
            gathered = ""
    if gathered:
        yield gathered


def _not_text(character: str, where: Location) -> InputError:
    if character == "\0":
        return InputError(
            "this is not a text file: it holds a zero byte; move it away, or choose the files with "
            "a pattern such as *.txt",
            where,
        )
    byte = ord(character) & 0xFF
    return InputError(f"the byte {byte:#04x} is not valid UTF-8; save the file as UTF-8", where)
