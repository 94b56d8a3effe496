import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from grouphead.data.sources import arrays
from grouphead.formats.job_files import load_job
from grouphead.spec.net import Phase
from grouphead.training.preparation import prepare
from tests.data.files import open_npz, source_of, take, write_hdf5
from tests.spec.refusals import assert_survives_mutation, refusal

DATA = np.arange(24).reshape(3, 2, 4)


def saved(save, *args, **arrays):
    stream = io.BytesIO()
    save(stream, *args, **arrays)
    return stream.getvalue()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "i8", ">i2", "f2", "f4", ">f8", np.longdouble])
def test_any_numeric_type_and_order_gives_contiguous_float32(tmp_path, dtype, order):
    data = take(source_of(tmp_path, data=DATA.astype(dtype, order=order)))["data"]
    assert data.dtype == np.float32
    assert data.flags.c_contiguous
    assert data.tolist() == DATA.tolist()


def test_each_array_feeds_its_blob_and_a_label_column_is_flat(tmp_path):
    column = np.array([[True], [False], [True]])
    source = source_of(tmp_path, data=DATA, label=column, target=column)
    assert source.shapes == {"data": (2, 4), "label": (), "target": (1,)}
    assert take(source)["label"].tolist() == [1, 0, 1]


def test_the_transform_changes_data_alone_and_never_the_stored_values(tmp_path):
    transform = {"mean_value": [1, 10], "scale": 0.5}
    source = source_of(tmp_path, transform, data=np.float32([[[3, 5], [10, 30]]]), label=[7])
    for _ in range(2):
        batch = take(source)
        assert batch["data"].tolist() == [[[1, 2], [0, 10]]]
        assert batch["label"].tolist() == [7]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({}, "holds no arrays"),
        ({"data": DATA, "label": [1, 2]}, "has 2 samples, but array"),
        ({"data": DATA, "label": 10}, "is a single value"),
        ({"x": DATA, "y": [1, 2]}, "has 2 samples, but array"),
        ({"data": DATA[:0]}, "is empty"),
        ({"data": [[0, 0], [0, np.nan]]}, "holds nan in the sample at index 1"),
        ({"data": [0, 0, -1e300]}, "holds -1e+300 in the sample at index 2"),
        ({"data": np.array([{}, None])}, "holds pickled Python objects"),
        ({"data": ["cat"]}, "holds values of type <U3"),
        ({"data": ["cat"]}, "for class names their numbers"),
        ({"data": [1j]}, "holds values of type complex128"),
        (
            {"x": DATA, "transform": {"scale": 2}},
            'applies to the blob "data", but this source has x',
        ),
        ({"data": DATA, "transform": {"mean_value": [1, 2, 3]}}, "has 2 channel(s)"),
    ],
)
def test_faulty_arrays_are_refused(tmp_path, contents, cause):
    assert cause in refusal(source_of, tmp_path, **contents)


@pytest.mark.parametrize("kind", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (np.array([b"a.jpg", b"b.jpg", b"c.jpg"]), "values of type .S5|not an array of numbers"),
        (10, "is a single value|not an array of numbers"),
        ([1.5, 2.5], "has 2"),
    ],
    ids=["names", "a setting", "a mean"],
)
def test_an_array_of_no_samples_matters_only_to_a_net_that_reads_it(tmp_path, kind, extra, cause):
    arrays = {"aside": extra, "data": DATA, "label": [0, 1, 1]}
    np.savez(tmp_path / "npz.npz", **arrays, objects=np.array([{}, None]))
    write_hdf5(tmp_path / "hdf5.hdf5", **arrays)

    def job(target):
        (tmp_path / "job.yaml").write_text(
            "net:\n- {name: fc, type: InnerProduct, bottom: data, num_output: 2}\n"
            f"- {{name: loss, type: SoftmaxWithLoss, bottom: [fc, {target}]}}\n"
            f"data: {{train: {{format: {kind}, path: {kind}.{kind}}}}}\n"
            "batch_size: 3\nsolver: {base_lr: 0.1, max_iter: 1}"
        )
        return prepare(load_job(tmp_path / "job.yaml"), Phase.TRAIN)

    np.testing.assert_equal(
        take(job("label").data.shards.source), {"data": DATA, "label": [0, 1, 1]}
    )
    with pytest.raises(ValueError, match=f'"aside".*({cause})'):
        job("aside")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(np.save, DATA), "is a single array (npy)"),
        (b"1,2,3", "is not an npz archive"),
        (saved(np.savez, data=DATA)[:-30], "is truncated or damaged"),
    ],
    ids=["npy", "text", "cut"],
)
def test_other_files_are_named(tmp_path, content, cause):
    (tmp_path / "set.npz").write_bytes(content)
    assert cause in refusal(open_npz, tmp_path / "set.npz")


def test_the_limit_is_on_the_unpacked_size(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "set.npz", data=np.zeros(2**20))
    monkeypatch.setattr(arrays, "MAX_DATA_BYTES", 2**20)
    assert "over the limit" in refusal(open_npz, tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 255, 3], "index 2 has label 3, but the net has 3 classes, 0 to 2"),
        ([0, -1, 2], "index 1 has label -1,"),
        ([0, 1, 1.5], "index 2 has label 1.5, which is not a whole number"),
        ([[0, 1], [9, 1]], "index 1 has label 9,"),
    ],
)
def test_a_bad_label_is_named_with_its_file_and_index(tmp_path, labels, cause):
    message = refusal(source_of(tmp_path, label=labels).check_labels, "label", 3, 255)
    assert f'array "label" of "{tmp_path}/set.npz": the sample at {cause}' in message


def test_bytes_are_compared_with_numbers_that_no_byte_holds(tmp_path):
    source = source_of(tmp_path, label=np.uint8([0, 255]))
    source.check_labels("label", 1000, -1)
    assert "has label 255" in refusal(source.check_labels, "label", 10, -1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_mutated_archives_are_read_or_refused(tmp_path, save):
    content = saved(save, data=DATA.astype(np.uint8), label=[0.0, 1, 2])
    assert_survives_mutation(open_npz, tmp_path / "set.npz", content)


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_mutated_arrays_in_a_sound_archive_are_read_or_refused(tmp_path):
    def read(path):
        with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
            archive.write(path, "data.npy")
        open_npz(tmp_path / "set.npz")

    assert_survives_mutation(read, tmp_path / "array", saved(np.save, np.float32([1, 2])))


def test_the_shipped_digits_have_the_published_count_of_each_class():
    folder = Path(__file__).parents[3] / "configs/digits/data"
    train, test = open_npz(folder / "train.npz"), open_npz(folder / "test.npz")
    assert (len(train), len(test)) == (1437, 360)
    assert train.shapes == test.shapes == {"data": (1, 8, 8), "label": ()}
    labels = np.concatenate([take(train)["label"], take(test)["label"]]).astype(int)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
