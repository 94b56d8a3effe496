import numpy as np
import pytest

from grouphead.data.randomness import SampleKey
from grouphead.data.sources.opening import reopen_source
from grouphead.errors import InputError
from tests.data.files import encoded, job_with, opened, parts_of, pixels, take, write_tar

IMAGES = pixels(6, 4, 5, 3)
PNGS = [encoded(image) for image in IMAGES]
BGR = IMAGES[..., ::-1].transpose(0, 3, 1, 2)


def samples(indices, ending="cls", label=str, stem="{}"):
    pairs = (((i, "png", PNGS[i]), (i, ending, label(i))) for i in indices)
    return {f"{stem.format(i)}.{end}": content for pair in pairs for i, end, content in pair}


@pytest.mark.parametrize("path", ["s-{08..10}.tar", "s-*.tar", "s-{08,09,10}.tar", "."])
def test_any_sample_of_any_shard_is_read(path, tmp_path):
    for number, indices in ((8, [0, 1]), (9, []), (10, [2, 3, 4, 5])):
        write_tar(tmp_path / f"s-{number:02}.tar", samples(indices))
    source = opened("tar", tmp_path / path)
    for each in (source, reopen_source(source.opening, source.catalogue)):
        batch = take(each, [5, 0, 2, 1])
        assert np.array_equal(batch["data"], BGR[[5, 0, 2, 1]])
        assert batch["label"].tolist() == [5, 0, 2, 1]


@pytest.mark.parametrize(
    ("members", "settings"),
    [
        (samples(range(3), "txt", "\ufeff{}\r\n".format), {}),
        (samples(range(3), "json", '{{"label": {}}}'.format), {}),
        (samples(range(3), "json", '{{"y": "{}"}}'.format), {"label_key": "y"}),
        (samples(range(3)) | samples(range(3), "txt", "a caption {}".format), {}),
        (samples(range(3), "y") | samples(range(3), label=lambda _: "9"), {"label": "y"}),
        (samples(range(3), stem="./v1.0/cat.{}"), {}),
        (samples(range(3), stem="é" * 150 + "/{}"), {}),
        (samples(range(3)) | {"._0.png": "x", "._0.cls": "x", "README.txt": "x"}, {}),
        (dict(sorted(samples(range(3)).items(), key=lambda item: item[0][2:])), {}),
        (samples(range(3)) | {"0.depth.jpg": "x", "1.depth.jpg": "x"}, {"image": "png"}),
    ],
)
def test_labels_are_found_however_the_shard_was_written(members, settings, tmp_path):
    batch = take(opened("tar", write_tar(tmp_path / "s.tar", members), **settings))
    assert np.array_equal(batch["data"], BGR[:3])
    assert batch["label"].tolist() == [0, 1, 2]


def test_test_data_numbers_names_as_the_training_data_does(tmp_path):
    names = ["dog", "cat", "emu"].__getitem__
    write_tar(tmp_path / "a.tar", samples([0, 1, 2], "txt", names))
    write_tar(tmp_path / "b.tar", samples([2], "txt", names))
    job = job_with(tmp_path, {"format": "tar", "path": "a.tar"}, {"format": "tar", "path": "b.tar"})
    train, test = parts_of(job)
    assert job.data.train.classes == train.class_names == test.class_names == ("cat", "dog", "emu")
    assert [take(each)["label"].tolist() for each in (train, test)] == [[1, 0, 2], [2]]
    with pytest.raises(InputError, match='the label "emu" is not one of the classes'):
        opened("tar", tmp_path / "b.tar", classes=["cat"])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (samples([0]) | {"1.png": PNGS[1]}, '"1.png" in .* has no .cls member'),
        (samples([0]) | {"1.cls": "1"}, '"1.cls" in .* has no image'),
        (samples([0]) | {"0.jpg": "x"}, '"0.jpg" .* is a second image for the sample of "0.png"'),
        (samples([0], label=lambda _: "1 2"), "holds '1 2'; write one number"),
        (samples([0], label=lambda _: ""), 'has the label ""'),
        (samples([0], "json", lambda _: '{"labels": 1}'), 'has no "label"; .* mean "labels"'),
        (samples([0], "json", lambda _: "[1, 2]"), r"has the label \[1, 2\]"),
        (samples([0], "json", lambda _: "{"), '"0.json" in .* cannot be read'),
        (samples([0], "txt", lambda _: "word " * 50), "if these are captions"),
        (samples([0, 1], "txt", ["a", "7"].__getitem__), "both names, .* and numbers, such as 7"),
        ({"0.npy": "x"}, "holds no images"),
    ],
)
def test_a_fault_names_its_member(members, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened("tar", write_tar(tmp_path / "s.tar", members))


@pytest.mark.parametrize("length", [0, 100, 600, 2048, 2100])
def test_a_truncated_shard_is_refused_even_between_two_samples(length, tmp_path):
    path = write_tar(tmp_path / "s.tar", samples(range(3)))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="is truncated"):
        opened("tar", path)


def test_compressed_missing_and_unlike_shards_are_named(tmp_path):
    with pytest.raises(InputError, match=r"is compressed, .* gunzip"):
        opened("tar", write_tar(tmp_path / "s.tgz", samples([0]), "w:gz"))
    write_tar(tmp_path / "0.tar", samples([0]))
    with pytest.raises(InputError, match=r'1\.tar" does not exist'):
        opened("tar", tmp_path / "{0..1}.tar")
    write_tar(tmp_path / "1.tar", {"1.png": PNGS[1]})
    with pytest.raises(InputError, match=r'1\.tar" has no labels, but'):
        opened("tar", tmp_path / "{0..1}.tar")
    assert list(opened("tar", tmp_path / "1.tar").shapes) == ["data"]


def test_a_damaged_image_is_named_or_skipped(tmp_path):
    path = write_tar(tmp_path / "s.tar", samples(range(3)) | {"1.png": PNGS[1][:60]})
    with pytest.raises(InputError, match=r'^job.yaml:9: the sample at index 1: "1.png" in'):
        take(opened("tar", path))
    assert take(opened("tar", path, on_damage="skip"))["label"].tolist() == [0, 2]


def test_a_shard_that_changes_stops_the_run_and_is_indexed_again(tmp_path):
    source = opened("tar", path := write_tar(tmp_path / "s.tar", samples([0])))
    write_tar(path, samples(range(6)))
    with pytest.raises(InputError, match="has been changed"):
        take(source)
    assert len(opened("tar", path)) == 6


def test_a_gpu_is_given_the_jpegs_of_its_part(tmp_path):
    jpegs = {f"{i}.jpg": encoded(image, "JPEG") for i, image in enumerate(IMAGES)}
    write_tar(tmp_path / "s.tar", jpegs | {f"{i}.cls": str(i) for i in range(6)})
    part, _ = parts_of(job_with(tmp_path, {"format": "tar", "path": "s.tar"}, {"split": 0.5}))
    (piece,) = part.read_encoded(np.arange(3), SampleKey(0, 0, 0), 100)
    expected = [jpegs[f"{label:.0f}.jpg"] for label in piece.blobs["label"]]
    assert [jpeg.content for jpeg in piece.jpegs] == expected
