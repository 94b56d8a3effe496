import gzip
import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer

from grouphead.data import tokens
from grouphead.data.sources import text as text_source
from grouphead.data.sources.opening import reopen_source
from grouphead.errors import InputError
from grouphead.host.data_cache import cached
from tests.data.files import job_with, opened, parts_of, take

TEXT = "Grüße aus Köln,\nsaid the cat.\n\nThe end.\n"
MERGES = [["a", "a"], ["aa", "aa"], ["a", "b"], ["▁", "ab"], ["▁", "▁"], ["b", "▁"], ["\n", "\n"]]
VOCABULARY = dict(zip([*"?ab▁\n ", *map("".join, MERGES), "##a", "##b"], range(99), strict=False))
BPE = {"type": "BPE", "vocab": VOCABULARY, "merges": MERGES, "unk_token": "?"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
WORD_PIECE = {"type": "WordPiece", "vocab": VOCABULARY, "unk_token": "?"}
WORD_PIECE |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
TOKENIZERS = {
    "words": {"model": BPE, "pre_tokenizer": {"type": "WhitespaceSplit"}},
    "one long word": {"model": BPE, "pre_tokenizer": METASPACE},
    "pieces": {"model": WORD_PIECE, "pre_tokenizer": {"type": "WhitespaceSplit"}},
}


def described(kind, **more):
    parts = ("truncation", "padding", "normalizer", "post_processor", "decoder")
    blank = dict.fromkeys(parts) | {"version": "1.0", "added_tokens": []}
    return json.dumps(blank | TOKENIZERS[kind] | more)


def all_ids(path, **settings):
    batch = take(opened("text", path, length=1, **settings))
    return [*batch["data"].ravel().astype(int).tolist(), int(batch["label"][-1, 0])]


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_each_label_is_the_next_byte(tmp_path):
    source = opened("text", saved(tmp_path / "a.txt", "abcdefghi"), length=3)
    batch = take(source)
    assert batch["data"].tolist() == [list(b"abc"), list(b"def")]
    assert batch["label"].tolist() == [list(b"bcd"), list(b"efg")]
    loaders = reopen_source(source.opening, source.catalogue)
    assert loaders.fingerprint() == source.fingerprint()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_ids_are_those_of_the_whole_text_at_once(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 301)
    monkeypatch.setattr(tokens, "_CONTEXT", 100)
    words = ["a", "b", "ab", " ", " ", " ", "\n", "é"] * 99 + ["a" * 701, " " * 450]
    text = "".join(random.Random(0).choices(words, k=9000))
    for number, start in enumerate(range(0, len(text), 5000)):
        saved(tmp_path / f"{number:02}.txt", text[start : start + 5000])
    limit = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    tokenizer = saved(tmp_path / "tokenizer.json", described(kind, truncation=limit))
    whole = Tokenizer.from_str(described(kind))
    whole = whole.compile() if hasattr(whole, "compile") else whole
    assert all_ids(tmp_path / "*.txt", tokenizer=str(tokenizer)) == whole.encode(text).ids


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(encoding, newline, tmp_path):
    path = saved(tmp_path / "a.txt", TEXT.replace("\n", newline).encode(encoding))
    assert bytes(all_ids(path)) == TEXT.encode()


def test_files_are_joined_in_the_order_given_and_a_folders_by_name(tmp_path):
    (tmp_path / "more [1]").mkdir()
    for name in ("z", "more [1]/b", "more [1]/a", "more [1]/.hidden"):
        saved(tmp_path / name, name[-1] * 2)
    assert bytes(all_ids([tmp_path / "z", tmp_path / "more [1]"])) == b"zzaabb"
    assert bytes(all_ids(tmp_path / "more [1]/{b,a}")) == b"bbaa"


def test_a_split_holds_out_the_end(tmp_path):
    saved(tmp_path / "a.txt", "abcdefghijk")
    job = job_with(tmp_path, {"format": "text", "path": "a.txt", "length": 2}, {"split": 0.4})
    labels = [take(part)["label"].astype(np.uint8).tobytes() for part in parts_of(job)]
    assert labels == [b"bcdefg", b"hijk"]


def test_readers_share_one_tokenising_until_the_text_changes(tmp_path, monkeypatch):
    calls, read = [], tokens.text_pieces
    monkeypatch.setattr(text_source, "text_pieces", lambda *a: calls.append(a) or read(*a))
    path = saved(tmp_path / "a.txt", TEXT)
    with ThreadPoolExecutor(4) as pool:
        assert set(map(bytes, pool.map(all_ids, [path] * 4))) == {TEXT.encode()}
    assert len(calls) == 1
    earlier = opened("text", path, length=2)
    assert bytes(all_ids(saved(path, "other"))) == b"other"
    assert take(earlier, [0])["data"].tolist() == [list(b"Gr")]


def test_it_needs_no_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(path := saved(tmp_path / "a.txt", TEXT)))
    assert bytes(all_ids(path)) == TEXT.encode()


def test_memory_does_not_follow_the_size_of_the_text(tmp_path):
    path = saved(tmp_path / "a.txt", "x" * 2**23)
    opened("text", saved(tmp_path / "b.txt", TEXT), length=8)
    tracemalloc.start()
    try:
        take(opened("text", path, length=8), [2**19])
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the text has 0 token.s., but a sample needs 5"),
        (gzip.compress(b"words", mtime=0), "is an archive or a document"),
        (b"one\ntwo\0", "a.txt:2: this is not a text file"),
        (b"one\ntwo\n" + "Köln".encode("cp1252"), "a.txt:3: the byte 0xf6 is not valid UTF-8"),
    ],
)
def test_what_is_no_text_is_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened("text", saved(tmp_path / "a.txt", content), length=4)


def test_a_wrong_tokenizer_or_too_few_classes_are_named(tmp_path):
    path = saved(tmp_path / "a.txt", "abcz")
    with pytest.raises(InputError, match=r"is not a tokenizer .it has no model"):
        all_ids(path, tokenizer=str(saved(tmp_path / "vocab.json", '{"a": 0}')))
    source = opened("text", path, length=1)
    source.check_labels("label", 123, None)
    with pytest.raises(InputError, match="ids up to 122, but the net has 122 classes"):
        source.check_labels("label", 122, None)


def test_cache_entries_that_are_long_unused_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path))
    for name, days in (("old", 31), ("recent", 29)):
        (entry := tmp_path / "data" / name).mkdir(parents=True)
        (entry / "0.bin").touch()
        (entry / "lock").touch()
        os.utime(entry / "lock", (0, entry.stat().st_mtime - days * 86400))
    with cached("new", [], lambda: [b"ids"]) as stream:
        assert stream.read() == b"ids"
    assert not (tmp_path / "data/old").exists()
    assert (tmp_path / "data/recent/0.bin").exists()
