"""`check --preview` draws what the net gets."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import grouphead
from grouphead.diagnostics.preview import _name
from tests.commands import run_grouphead
from tests.data.files import encoded, lmdb_layer, pixels
from tests.data.test_masks import _LOSS, _SCORES, MASKS, job_with
from tests.data.test_mixing import LOSS, SCORES
from tests.spec.refusals import refusal
from tests.training.jobs import write_job

COLOURS = {"brick": (200, 30, 10), "sky": (20, 110, 250)}


@pytest.fixture
def texts(monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, at, text, *__: written.append(text))
    return written


def photos(folder, **settings):
    for name, colour in COLOURS.items():
        (folder / "set" / name).mkdir(parents=True)
        (folder / "set" / name / "0.png").write_bytes(encoded(np.full((8, 8, 3), colour, np.uint8)))
    transform = {"mean_value": [10, 120, 60], "scale": [0.01, 0.02, 0.03]}
    source = {"format": "image_folder", "path": "set", "shuffle": False, "transform": transform}
    data = {"train": source | settings}
    return write_job(folder, [SCORES, LOSS], data=data, batch_size=2, shard_size=1)


def preview(job, device="cpu"):
    grouphead.check_job(grouphead.load_job(job), device=device, preview=job.parent / "batch.png")
    return np.asarray(Image.open(job.parent / "batch.png"))


@pytest.mark.parametrize("order", ["bgr", "rgb"])
def test_colours_are_the_files_and_labels_have_names(tmp_path, texts, order):
    sheet = preview(photos(tmp_path, channel_order=order))
    assert [tuple(sheet[70, x]) for x in (70, 200)] == [*COLOURS.values()]
    assert texts == [*COLOURS]


@pytest.mark.slow
def test_a_mixed_sample_has_both_names_with_their_shares(tmp_path, texts, device):
    sheet = preview(photos(tmp_path, augment="mixup"), device)
    shares = {name: float(share[:-1]) / 100 for share, name in map(str.split, texts[:2])}
    wanted = sum(shares[name] * np.array(colour) for name, colour in COLOURS.items())
    np.testing.assert_allclose(sheet[70, 70], wanted, atol=2)


def test_a_data_layers_mean_image_is_put_back(tmp_path):
    np.save(tmp_path / "mean.npy", pixels(3, 6, 7).astype(np.float32))
    options = {"mean_file": str(tmp_path / "mean.npy"), "crop_size": 4, "mirror": True}
    data = lmdb_layer(tmp_path, np.full((3, 3, 6, 7), 90, np.uint8), **options)
    sheet = preview(
        write_job(tmp_path, [data, SCORES, LOSS], data=None, shard_size=None, batch_size=None)
    )
    assert set(np.unique(sheet[8:136, 8:136])) == {90}


def test_a_mask_tints_a_copy_of_its_image_by_class(tmp_path, texts):
    arrays = {"data": np.full((12, 1, 6, 8), 100, np.uint8), "label": MASKS}
    sheet = preview(job_with(tmp_path, {}, [_SCORES, _LOSS], arrays, shuffle=False))
    image, overlay = np.hsplit(sheet[8:104:16, 8:264:16], 2)
    assert (image == 100).all()
    tints = {
        (label, *tint) for label, tint in zip(MASKS[0].flat, overlay.reshape(-1, 3), strict=True)
    }
    assert len(tints) == len({tint[1:] for tint in tints}) == 4
    assert texts == ["1", "2", "3", "4"]


def test_mistakes_are_named(tmp_path):
    def said(job, name):
        return refusal(grouphead.check_job, grouphead.load_job(job), preview=tmp_path / name)

    assert "has samples of 4" in said(write_job(tmp_path), "batch.png")
    job = photos(tmp_path)
    assert "end its name with .png" in said(job, "job.yaml")
    assert "cannot write" in said(job, "missing/batch.png")


@pytest.mark.slow
def test_the_command(tmp_path):
    done = run_grouphead("check", photos(tmp_path), "--preview", tmp_path / "batch.png")
    assert done.returncode == 0, done.stderr
    assert f"Preview: {tmp_path}/batch.png" in done.stdout
    assert Image.open(tmp_path / "batch.png").getpixel((70, 70)) == COLOURS["brick"]


def test_a_class_s_name_is_written_in_letters_that_the_font_has():
    assert [_name(label, ["tea", "café", "茶"]) for label in range(3)] == ["tea", "1: cafe", "2: ?"]
