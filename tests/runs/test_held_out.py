"""No test sample has been trained on, unless an error or a notice says so."""

import shutil

import numpy as np
import pytest

import grouphead
from grouphead import InputError
from grouphead.diagnostics.job_check import check_job
from tests.data.files import encoded, job_with, parts_of
from tests.training.runs import run

LEAK = "test samples may have been trained on"
PHOTOS = {"format": "image_folder", "path": "photos"}
SPLIT = {"split": 0.25}


def add_photos(folder, names):
    for name in names:
        path = folder / "photos" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(0, 256, (4, 4), np.uint8)
        path.write_bytes(encoded(noise))


def written(folder, train=PHOTOS, test=SPLIT, **settings):
    scaled = {"transform": {"scale": 0.004}}
    job_with(folder, train | scaled, test and test | scaled, **settings)
    return folder / "job.yaml"


def checked(folder, *sources, **settings):
    check_job(grouphead.load_job(written(folder, *sources, **settings)), device="cpu")


def sides(folder, train=PHOTOS):
    parts = parts_of(job_with(folder, train, SPLIT))
    return [[part.name_of(index) for index in range(len(part))] for part in parts]


def steps(count):
    return {"base_lr": 0.001, "max_iter": count}


@pytest.fixture
def folder(tmp_path):
    add_photos(tmp_path, [f"{name}/{number}" for name in "abc" for number in range(12)])
    return tmp_path


@pytest.fixture
def out(folder):
    run(written(folder), folder / "out")
    return folder / "out"


def test_an_added_file_moves_at_most_one_other_into_the_test_data(folder):
    for number in range(8):
        trained, _ = sides(folder)
        add_photos(folder, [f"a/0{number}"])
        assert len(set(trained) & set(sides(folder)[1])) <= 1


def test_the_split_does_not_depend_on_where_the_data_lies(folder):
    shutil.copytree(folder / "photos", folder / "far/away")
    assert sides(folder) == sides(folder, PHOTOS | {"path": "far/away"})


def test_a_file_that_is_listed_again_stays_on_one_side(folder):
    starts = ("photos", "./photos", folder / "photos")
    lines = (f"{s}/{c}/{n}.png {c}\n" for s in starts for c in "abc" for n in range(12))
    (folder / "list.txt").write_text("".join(lines))
    trained, tested = sides(folder, {"format": "image_list", "path": "list.txt"})
    assert (len(trained), len(tested), set(trained) & set(tested)) == (81, 27, set())


def test_evaluate_scores_the_runs_own_samples_or_refuses(folder, out, caplog):
    own = grouphead.evaluate(out, device="cpu").results
    assert grouphead.evaluate(out, ["seed=1"], device="cpu").results == own
    assert not caplog.text
    for change in ("data.test.split=0.5", "data.test.seed=1"):
        with pytest.raises(InputError, match=r"the run held out \{split: 0.25, seed: 0\}"):
            grouphead.evaluate(out, [change])
    grouphead.evaluate(out, [f"data.test={folder / 'photos'}"], device="cpu")
    assert "data.test is the training data" in caplog.text
    (folder / "photos" / sides(folder)[1][0]).unlink()
    with pytest.raises(InputError, match="has changed since the run"):
        grouphead.evaluate(out)


def test_evaluate_cannot_split_what_was_all_trained_on(folder):
    run(written(folder, test=None), folder / "out")
    with pytest.raises(InputError, match="trained on all of data"):
        grouphead.evaluate(folder / "out", ["data.test={split: 0.25}"])


def test_a_resume_keeps_the_splits_seed(folder, out, caplog):
    for count in (5, 6):
        run(written(folder, seed=5, solver=steps(count)), out, resume=True)
    assert grouphead.load_job(out / "job.yaml").data.test.seed == 0
    assert caplog.messages == ["the resume is inexact, since the job has changed in seed"]


def test_a_split_that_changed_at_a_resume_is_not_forgotten(folder, out, caplog):
    (folder / "photos" / sides(folder)[1][0]).unlink()
    run(written(folder, solver=steps(5)), out, resume=True)
    grouphead.evaluate(out, device="cpu")
    assert caplog.text.count(LEAK) == 2


def test_a_second_stage_is_told_of_another_split(folder, out, caplog):
    weights = "out/weights.safetensors"
    checked(folder, weights=weights)
    assert not caplog.text
    run(written(folder, weights=weights, seed=1), folder / "second")
    assert f"{LEAK}, which inflates the results: the weights' run held out" in caplog.text
    caplog.clear()
    shutil.rmtree(folder / "photos")
    add_photos(folder, [f"{name}/{number}" for name in "xyz" for number in range(4)])
    checked(folder, weights=weights)
    assert not caplog.text


def test_weights_for_classes_in_another_order_are_noted(folder, out, caplog):
    (folder / "photos/c").rename(folder / "photos/C")
    grouphead.evaluate(folder / "job.yaml", weights=out / "weights.safetensors", device="cpu")
    assert 'class 0 was "a", and is "C"' in caplog.text


def test_test_data_that_is_training_data_is_noted(folder, caplog):
    add_photos(folder / "other", [f"{name}/x{number}" for name in "abc" for number in range(12)])
    checked(folder, PHOTOS, PHOTOS | {"path": "other/photos"})
    assert not caplog.text
    checked(folder, PHOTOS, PHOTOS)
    assert "data.test shares 36 files" in caplog.text
    shutil.copytree(folder / "photos", folder / "copy")
    checked(folder, PHOTOS, PHOTOS | {"path": "copy"})
    assert "data.test has the same samples as data.train" in caplog.text


def test_a_split_tells_of_skipped_files_once_and_of_untested_classes(folder, caplog):
    shutil.rmtree(folder / "photos/c")
    add_photos(folder, ["c/0", "loose"])
    checked(folder)
    assert caplog.text.count("loose.png") == 1
    assert "holds out no sample of 1 class (c)" in caplog.text


def test_the_parts_of_a_data_set_are_not_its_classes(tmp_path, caplog):
    add_photos(tmp_path, [f"{part}/{c}/0" for part in ("train", "val", "test") for c in "abcd"])
    checked(tmp_path)
    assert "(test, train, val) seem to be the parts of a data set" in caplog.text
