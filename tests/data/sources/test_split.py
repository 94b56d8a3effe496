import json
from collections import Counter

import h5py
import numpy as np
import pytest

import grouphead
from grouphead.data.batches import Epochs, Turn
from grouphead.data.randomness import SampleKey
from grouphead.data.sources.opening import reopen_source
from grouphead.errors import InputError
from grouphead.formats.job_files import dump_job
from tests.data.files import datum, encoded, job_with, parts_of, take, write_lmdb, write_tar

LABELS = np.repeat([0, 1, 2], [25, 10, 5])
IMAGES = np.arange(40, dtype=np.uint8).reshape(40, 1, 1, 1).repeat(4, 2).repeat(4, 3)
SOURCE = """
import numpy as np
class Numbers:
    def __len__(self): return 40
    def sample(self, index, rng):
        return np.full((1, 4, 4), index), int(index >= 25) + int(index >= 35)
"""


def written(kind, folder):
    """Each sample's pixels are its index."""
    pngs = [encoded(each[0]) for each in IMAGES]
    if kind == "npz":
        np.savez(folder / "set", data=IMAGES, label=LABELS)
        return {"format": kind, "path": "set.npz"}
    if kind == "hdf5":
        with h5py.File(folder / "set", "w") as file:
            file["data"], file["label"] = IMAGES, LABELS[:, None].astype("f4")
    elif kind == "lmdb":
        write_lmdb(folder / "set", list(map(datum, IMAGES, LABELS)))
    elif kind == "tar":
        members = {f"{i}.png": png for i, png in enumerate(pngs)}
        write_tar(folder / "set", members | {f"{i}.cls": str(x) for i, x in enumerate(LABELS)})
    elif kind == "python":
        (folder / "split_numbers.py").write_text(SOURCE)
        return {"format": kind, "module": "split_numbers", "source": "Numbers"}
    else:
        for index, png in enumerate(pngs):
            (folder / f"set/{LABELS[index]}").mkdir(parents=True, exist_ok=True)
            (folder / f"set/{LABELS[index]}/{index:02}.png").write_bytes(png)
    return {"format": kind, "path": "set"}


def members(source):
    return take(source)["data"][:, 0, 0, 0].astype(int).tolist()


@pytest.mark.parametrize("kind", ["npz", "hdf5", "lmdb", "tar", "python", "image_folder"])
def test_each_class_gives_its_share_and_no_sample_is_on_both_sides(kind, tmp_path):
    train, test = parts_of(job_with(tmp_path, written(kind, tmp_path), {"split": 0.2}))
    assert sorted(members(train) + members(test)) == list(range(40))
    assert Counter(LABELS[members(test)].tolist()) == {0: 5, 1: 2, 2: 1}
    assert take(test)["label"].tolist() == LABELS[members(test)].tolist()
    epoch = Epochs(train, 0, 32, shuffle=True)(Turn(0, 0, 1))["data"][:, 0, 0, 0].tolist()
    assert sorted(epoch) == members(train) != epoch
    assert train.digest() != test.digest()
    if train.can_use_loaders:
        assert members(reopen_source(test.opening, test.catalogue)) == members(test)


def test_it_follows_the_jobs_seed_unless_it_has_its_own(tmp_path):
    train = written("npz", tmp_path)

    def held(job_seed, **own):
        return members(parts_of(job_with(tmp_path, train, {"split": 0.2, **own}, seed=job_seed))[1])

    assert held(1) == held(1) == held(2, seed=1) != held(2) == held(1, seed=2)


def test_a_class_of_one_sample_stays_in_training(tmp_path):
    np.savez(tmp_path / "set", data=IMAGES[:8], label=[0, 1, 2, 2, 2, 3, 3, 3])
    for seed in range(8):
        job = job_with(tmp_path, {"format": "npz", "path": "set.npz"}, {"split": 0.5}, seed=seed)
        assert take(parts_of(job)[1])["label"].tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize("labels", [np.linspace(0, 1, 40), np.arange(40), np.eye(40)])
def test_without_classes_the_samples_are_drawn_from_all_the_data(labels, tmp_path):
    np.savez(tmp_path / "set", data=IMAGES, label=labels)
    train = {"format": "npz", "path": "set.npz"}
    jobs = (job_with(tmp_path, train, {"split": 0.25}, seed=seed) for seed in (0, 1))
    first, second = (members(parts_of(job)[1]) for job in jobs)
    assert len(first) == len(second) == 10
    assert first != second


def test_the_test_data_is_transformed_as_in_evaluation_unless_it_says_otherwise(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 1, 6, 6), np.uint8)
    np.savez(tmp_path / "set", data=images, label=np.arange(10))
    train = {"format": "npz", "path": "set.npz", "augment": ["mirror"]}
    train["transform"] = {"crop_size": 4, "scale": 2}
    batch = take(parts_of(job_with(tmp_path, train, {"split": 0.5}))[1])
    chosen = images[batch["label"].astype(int)]
    assert np.array_equal(batch["data"], chosen[..., 1:5, 1:5] * 2.0)
    own = {"split": 0.5, "transform": {"mean_value": 1}}
    assert np.array_equal(take(parts_of(job_with(tmp_path, train, own))[1])["data"], chosen - 1.0)
    boxed = job_with(tmp_path, train | {"augment": ["random_resized_crop"]}, {"split": 0.5})
    assert boxed.data.test_source.full_transform.resize == (5,)


def test_the_resolved_job_keeps_the_split(tmp_path):
    job = job_with(tmp_path, written("image_folder", tmp_path), {"split": 0.2, "seed": 4})
    (tmp_path / "kept.yaml").write_text(dump_job(job))
    assert grouphead.load_job(tmp_path / "kept.yaml").data == job.data
    assert type(job).from_wire(job.to_wire()).data == job.data
    changed = grouphead.load_job(tmp_path / "kept.yaml", ["data.test.split=0.5"])
    assert [len(part) for part in parts_of(changed)] == [20, 20]


def test_no_test_image_stands_in_for_a_damaged_one(tmp_path):
    job = job_with(
        tmp_path, written("image_folder", tmp_path) | {"on_damage": "skip"}, {"split": 0.8}
    )
    kept = members(parts_of(job)[0])
    (tmp_path / f"set/0/{kept[1]:02}.png").write_bytes(b"damaged")
    batch = parts_of(job)[0].take(np.ones(50, np.int64), SampleKey(0, 0, 0))
    assert set(batch["data"][:, 0, 0, 0].tolist()) <= set(kept)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"split": 20}, "such as 0.2 for 20%"),
        ({"split": 0.001}, "a split of 0.001 of 40 sample.s. leaves none for testing"),
        ({"split": 0.999}, "leaves none for training"),
        ({"split": 0.2, "format": "npz", "path": "set.npz"}, 'write "test: {split: 0.2}"'),
        ({"split": 0.2, "sed": 1}, 'did you mean "seed"'),
    ],
    ids=json.dumps,
)
def test_a_wrong_split_is_explained(test, message, tmp_path):
    with pytest.raises(InputError, match=f"job.yaml:1: .*{message}"):
        parts_of(job_with(tmp_path, written("npz", tmp_path), test))


def test_a_split_needs_training_data(tmp_path):
    with pytest.raises(InputError, match=r"takes its samples from data\.train"):
        job_with(tmp_path, None, {"split": 0.2})
