"""HDF5 is read wherever its values lie, and those that are missing or changed are named."""

import os
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

from grouphead.data.sources import hdf5
from tests.data.files import opened, pixels, take, write_hdf5
from tests.spec.refusals import refusal

DATA = pixels(12, 4, 4) | 1


def virtual(path, sources, rows=12, name="x"):
    """Each source has six rows."""
    layout = h5py.VirtualLayout((rows, 4, 4), "u1")
    for index, source in enumerate(sources):
        layout[6 * index : 6 * index + 6] = h5py.VirtualSource(source, name, (9, 4, 4))[:6]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)
    return path


def spread(folder, kind):
    """A file whose last samples lie in another, `other`."""
    if kind == "storage":
        (folder / "other").write_bytes(b"head" + DATA.tobytes())
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset(
                "data", DATA.shape, "u1", external=[("other", 4, h5py.h5f.UNLIMITED)]
            )
    elif kind == "link":
        write_hdf5(folder / "other", x=DATA)
        with h5py.File(folder / "a.h5", "w") as file:
            file["data"] = h5py.ExternalLink("other", "x")
    else:
        write_hdf5(folder / "first", x=DATA[:6])
        write_hdf5(folder / "other", x=DATA[6:])
        virtual(folder / "a.h5", ["/moved/since/first", "other"])
        if kind == "nested":
            (folder / "a.h5").rename(folder / "inner")
            layout = h5py.VirtualLayout(DATA.shape, "u1")
            layout[:] = h5py.VirtualSource("inner", "data", DATA.shape)
            with h5py.File(folder / "a.h5", "w") as file:
                file.create_virtual_dataset("data", layout)
    return folder / "a.h5"


KINDS = ["virtual", "nested", "link", "storage"]


@pytest.mark.parametrize("size", [512, 4096, 2**20])
def test_a_user_block_of_any_size_is_passed_over(tmp_path, size):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=size) as file:
        file["data"] = DATA
    with (tmp_path / "a.mat").open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file\n")
    np.testing.assert_equal(take(opened("hdf5", tmp_path / "a.mat"))["data"], DATA)


@pytest.mark.parametrize("kind", KINDS)
def test_values_in_other_files_are_read_and_their_absence_is_named(tmp_path, caplog, kind):
    path = spread(tmp_path, kind)
    np.testing.assert_equal(take(opened("hdf5", path))["data"], DATA)
    assert not caplog.messages
    os.truncate(tmp_path / "other", 100)
    assert 'other"' in refusal(opened, "hdf5", path)
    (tmp_path / "other").unlink()
    for settings in ({}, {"datasets": {"image": "data"}}):
        message = refusal(opened, "hdf5", path, **settings)
        assert '"other"' in message
        assert "is missing" in message


@pytest.mark.parametrize(
    ("contents", "cause"),
    [({"y": DATA}, "is missing from that file"), ({"x": DATA[:5]}, "is truncated")],
)
def test_a_virtual_source_must_have_the_rows_that_are_mapped(tmp_path, contents, cause):
    path = spread(tmp_path, "virtual")
    write_hdf5(tmp_path / "other", **contents)
    assert f'source, "x" in "other", {cause}' in refusal(opened, "hdf5", path)


def test_a_virtual_dataset_with_a_gap_or_a_loop_is_named(tmp_path, caplog):
    write_hdf5(tmp_path / "first", x=DATA)
    opened("hdf5", virtual(tmp_path / "a.h5", ["first"]))
    assert "no source for 96 of its 192 values" in caplog.text
    path = virtual(tmp_path / "b.h5", ["."], rows=6, name="data")
    assert "is its own source" in refusal(opened, "hdf5", path)


def test_a_virtual_dataset_may_grow_with_its_source(tmp_path, caplog):
    write_hdf5(tmp_path / "first", x=DATA)
    layout, rows = h5py.VirtualLayout((1, 4, 4), "u1", (None, 4, 4)), slice(h5py.h5s.UNLIMITED)
    layout[rows] = h5py.VirtualSource("first", "x", (1, 4, 4), maxshape=(None, 4, 4))[rows]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    np.testing.assert_equal(take(opened("hdf5", tmp_path / "a.h5"))["data"], DATA)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("chunks", "written", "note"),
    [
        ((5, 2, 4), np.s_[:5], "7 of 12 samples, the first at index 5, that were never written"),
        ((1, 4, 4), np.s_[::2], "6 of 12 samples, the first at index 1, that were never written"),
        (None, np.s_[:0], "12 of 12 samples, the first at index 0, that were never written"),
        (None, np.s_[:7], "5 of 12 samples, the first at index 7, that seem never to have been"),
        ((12, 4, 4), np.s_[:7], "5 of 12 samples, the first at index 7, that seem never to have"),
        ((1, 2, 2), np.s_[:, :2], None),
        (None, np.s_[1:9:3], None),
        ((5, 3, 3), np.s_[:], None),
    ],
)
def test_samples_that_were_never_written_are_noted(tmp_path, caplog, chunks, written, note):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", DATA.shape, "u1", chunks=chunks)[written] = DATA[written]
    opened("hdf5", tmp_path / "a.h5")
    assert note in caplog.text if note else not caplog.messages


@pytest.mark.slow
def test_a_plugins_filter_is_loaded_or_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=np.full((12, 99), 7), **hdf5plugin.Zstd())
    script = f"""
import sys
from tests.data.files import opened, take
sys.modules["hdf5plugin"] = None
try:
    opened("hdf5", "{tmp_path}/a.h5")
except ValueError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(take(opened("hdf5", "{tmp_path}/a.h5"))["data"].mean())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    error, mean = said.splitlines()
    assert '"data" needs HDF5\'s filter 32015 (' in error
    assert "hdf5plugin extra" in error
    assert mean == "7.0"


@pytest.mark.parametrize("change", ["rewritten", "cut", "removed"])
@pytest.mark.parametrize("kind", ["plain", "gzip", *KINDS])
def test_a_streamed_file_that_changes_stops_the_reading(tmp_path, monkeypatch, kind, change):
    monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 4 * 16 * 4)
    path = other = tmp_path / "other"
    if kind in KINDS:
        path = spread(tmp_path, kind)
    else:
        write_hdf5(other, "gzip" if kind == "gzip" else None, data=DATA)
    os.utime(other, (0, 0))
    source = opened("hdf5", path)
    np.testing.assert_equal(take(source, [0, 7])["data"], DATA[[0, 7]])
    if change == "removed":
        other.unlink()
    else:
        other.write_bytes(bytes(other.stat().st_size if change == "rewritten" else 9))
    assert 'other" has been changed, moved or removed' in refusal(take, source, [11, 8])
