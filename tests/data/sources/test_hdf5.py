import h5py
import numpy as np
import pytest

from grouphead.data.batches import Epochs, Turn
from grouphead.data.sources import hdf5
from tests.data.files import opened, pixels, take, write_hdf5
from tests.spec.refusals import refusal

DATA = pixels(30, 2, 3)
LABELS = np.arange(30)


@pytest.fixture(params=["in memory", "by rows", "by blocks"])
def listed(request, tmp_path, monkeypatch):
    """Three files of different types and lengths, read in each of the three ways."""
    if request.param != "in memory":
        monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 8 * 4 * 7)
        monkeypatch.setattr(hdf5, "_OPEN_FILES", 2)
    compression = "gzip" if request.param == "by blocks" else None
    files = {"a.h5": (0, 7, "u1"), "b c.h5": (7, 9, ">i2"), "d.h5": (9, 30, "f8")}
    for name, (start, stop, dtype) in files.items():
        data, label = DATA[start:stop].astype(dtype), LABELS[start:stop, None]
        write_hdf5(tmp_path / name, compression, data=data, label=label)
    (tmp_path / "list.txt").write_text("a.h5\r\n\r\nb c.h5\r\nd.h5")
    return tmp_path / "list.txt"


def test_the_listed_files_read_as_one(listed):
    indices = np.r_[28, 29, 0, 1, 1, np.random.default_rng(0).permutation(30)]
    got = take(opened("hdf5", listed), indices)
    np.testing.assert_equal(got, {"data": DATA[indices], "label": indices})


def test_each_shuffled_epoch_has_every_sample_once(listed):
    epochs = Epochs(opened("hdf5", listed), 0, 30, shuffle=True)
    first, second = (epochs(Turn(step, 0, 1))["label"].tolist() for step in range(2))
    assert sorted(first) == sorted(second) == LABELS.tolist() != first != second


def test_a_bad_sample_names_its_file_and_its_index_there(listed, monkeypatch):
    with h5py.File(listed.parent / "d.h5", "a") as file:
        file["data"][3, 1, 1] = 1e300
    monkeypatch.setattr(hdf5, "_BYTES_CHECKED", 4 * 20)
    source, at = opened("hdf5", listed), f'{listed}:4: "{listed.parent}/d.h5": the sample at index'
    assert refusal(take, source, [0, 12]).startswith(f'{at} 3 of "data" holds NaN, infinity or')
    assert refusal(source.check_labels, "label", 15, None).startswith(f'{at} 6 of "label" has')
    source.check_labels("label", 25, None)
    assert refusal(take, source, [24, 25]).startswith(f'{at} 16 of "label" has label 25')


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_large_file_is_read_once_an_epoch_and_never_whole(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 4 * 6 * 8)
    epochs = Epochs(opened("hdf5", write_hdf5(tmp_path / "a", compression, data=DATA)), 0, 3, True)
    lengths, read = [], h5py.Dataset.__getitem__

    def note(dataset, rows):
        lengths.append(rows.stop - rows.start)
        return read(dataset, rows)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", note)
    for step in range(10):
        epochs(Turn(step, 0, 1))
    assert sum(lengths) == 30
    assert max(lengths) <= 8


def test_one_file_feeds_its_arrays_by_name_or_as_datasets_says(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=DATA, note="text", count=30, **{"meta/y": LABELS})
    assert opened("hdf5", path).shapes == {"x": (2, 3)}
    with h5py.File(path):
        got = take(opened("hdf5", path, datasets={"data": "x", "label": "meta/y"}))
    np.testing.assert_equal(got, {"data": DATA, "label": LABELS})


def test_one_line_may_name_several_files_as_in_caffe(tmp_path):
    write_hdf5(tmp_path / "a.h5", data=DATA)
    (tmp_path / "list").write_text("a.h5 a.h5")
    assert len(opened("hdf5", tmp_path / "list")) == 60


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"data": DATA, "labels": LABELS}, 'it has no dataset "label"; did you mean "labels"?'),
        ({"data": DATA, "label": LABELS[1:]}, '"data" has 30 samples, but "label" has 29'),
        ({"data": DATA[:, 0], "label": LABELS}, 'a sample of "data" is 3, but in the first file'),
        ({"data": DATA, "label": [b"cat"] * 30}, '"label" is not an array of numbers'),
        (None, "it is truncated or damaged, or is not HDF5"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, datasets, message):
    first = write_hdf5(tmp_path / "a.h5", data=DATA, label=LABELS)
    write_hdf5(tmp_path / "b.h5", **datasets or {})
    if datasets is None:
        (tmp_path / "b.h5").write_bytes(first.read_bytes()[:-100])
    (tmp_path / "list").write_text("a.h5\nb.h5")
    got = refusal(opened, "hdf5", tmp_path / "list")
    assert got.startswith(f'{tmp_path}/list:2: "{tmp_path}/b.h5": {message}')


@pytest.mark.parametrize("shape", [(2**40, 2), (2, 2**40), (0, 2)])
def test_a_declared_size_past_the_limits_is_refused_before_it_is_read(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", shape, "f4", maxshape=(None, None), chunks=(1, 2))
    assert "1 to " in refusal(opened, "hdf5", tmp_path / "a.h5")
