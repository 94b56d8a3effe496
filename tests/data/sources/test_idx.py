import struct
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.data.files import idx_bytes, open_idx, take
from tests.spec.refusals import assert_survives_mutation, refusal

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("code", "dtype"), TYPES.items())
def test_every_type_is_read_whatever_the_suffix(tmp_path, code, dtype, compress):
    (tmp_path / "images.gz").write_bytes(idx_bytes(IMAGES.astype(dtype), code, compress))
    (tmp_path / "labels").write_bytes(idx_bytes(np.array([3, 1, 4, 1], dtype), code, compress))
    source = open_idx(tmp_path / "images.gz", tmp_path / "labels")
    batch = take(source)
    assert source.shapes == {"data": (1, 2, 3), "label": ()}
    assert batch["data"].ravel().tolist() == list(range(24))
    assert batch["label"].tolist() == [3, 1, 4, 1]


FAULTS = {
    "empty": (b"", "is not an idx file: it is empty"),
    "web page": (b"<!DOCTYPE html>", "is not an idx file: it begins with b'<!DO'"),
    "npz": (b"PK\x03\x04", "use `format: npz`"),
    "cut header": (idx_bytes(IMAGES)[:10], "it ends within its header"),
    "cut": (idx_bytes(IMAGES)[:-5], "it ends after 19 of 24 bytes"),
    "cut gzip": (idx_bytes(IMAGES, compress=True)[:-5], "is truncated or damaged"),
    "too long": (idx_bytes(IMAGES) + b"x", "more than the 24 bytes"),
    "no samples": (idx_bytes(IMAGES[:0]), "is empty, with shape (0, 1, 2, 3)"),
    "huge": (struct.pack(">xxBB2I", 8, 2, 2**20, 2**20), "over the limit of 16 GiB"),
}


@pytest.mark.parametrize(("content", "cause"), FAULTS.values(), ids=FAULTS)
def test_faults_name_the_file(tmp_path, content, cause):
    (tmp_path / "images").write_bytes(content)
    message = refusal(open_idx, tmp_path / "images")
    assert message.startswith(f'job.yaml:9: "{tmp_path}/images" ')
    assert cause in message


def test_a_set_larger_than_the_free_memory_is_refused(tmp_path, monkeypatch):
    (tmp_path / "images").write_bytes(idx_bytes(IMAGES))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=23))
    assert "of memory is free" in refusal(open_idx, tmp_path / "images")


def test_labels_of_another_set_are_refused(tmp_path):
    (tmp_path / "images").write_bytes(idx_bytes(IMAGES))
    (tmp_path / "labels").write_bytes(idx_bytes(np.zeros(3, np.uint8)))
    message = refusal(open_idx, tmp_path / "images", tmp_path / "labels")
    assert f'labels" has 3 samples, but "{tmp_path}/images" has 4' in message


@pytest.mark.parametrize("compress", [False, True])
def test_mutated_files_are_read_or_refused(tmp_path, compress):
    assert_survives_mutation(open_idx, tmp_path / "images", idx_bytes(IMAGES, compress=compress))
