"""What is said of a job's data: its summary, a notice for each likely mistake, and none besides."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from grouphead import InputError, check_job, load_job
from tests.commands import run_grouphead
from tests.data.files import datum, encoded, pixels, write_hdf5, write_lmdb
from tests.nets import layer, random
from tests.training.jobs import CLASSIFIER, user_layer, write_job

CONV = layer("conv", "Convolution", num_output=2, kernel_size=3, pad=1)
POOLED = [CONV, layer("pool", "Pooling", global_pooling=True), *CLASSIFIER[2:]]
LABELS = np.arange(24) % 3
# As in most photos, one channel is brighter than another.
PHOTOS = pixels(24, 3, 8, 8) // np.array([1, 2, 3], np.uint8)[:, None, None]


@pytest.fixture
def notices(tmp_path, caplog):
    def notices(layers=CLASSIFIER, solver=None, **data):
        notices.job = load_job(write_job(tmp_path, layers, data=data, solver=solver))
        notices.sources = check_job(notices.job, device="cpu").sources
        # To isolate one difference, many cases test on their training data. That is told too.
        return [each for each in caplog.messages if "say little about new data" not in each]

    return notices


@pytest.fixture
def npz(tmp_path):
    def npz(data, label=LABELS, transform=None, **arrays):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npz"
        np.savez(path, data=data, label=label, **arrays)
        return {"format": "npz", "path": str(path), "transform": transform or {}}

    return npz


@pytest.fixture
def folder(tmp_path):
    for index, photo in enumerate(PHOTOS):
        path = tmp_path / "photos" / ("ant", "bee", "cat")[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(photo.transpose(1, 2, 0)))
    return {"format": "image_folder", "path": str(tmp_path / "photos")}


def assert_one(messages, pattern):
    assert len(messages) == 1, messages
    assert re.search(pattern, messages[0]), messages


def test_a_summary_has_samples_classes_shapes_and_ranges(notices, npz):
    data = np.arange(24 * 4, dtype="u1").reshape(24, 1, 2, 2)
    assert not notices(train=npz(data, LABELS % 2 * 2, {"mean_value": 5, "scale": 0.5}))
    assert [str(each) for each in notices.sources] == [
        "data.train: 24 samples, 2 classes\n"
        "  data: 1 x 2 x 2, values -2.5 to 45 (stored as 0 to 95)\n"
        "  label: values 0 to 2"
    ]


def test_a_folders_summary_has_its_class_names_and_skipped_files(notices, folder):
    root = Path(folder["path"])
    for name in ("ant/notes.txt", "bee/1.cr2", "cat/2.cr2"):
        (root / name).touch()
    assert_one(notices(train=folder), r'data.train skips 2 files, such as ".*bee/1.cr2": .cr2')
    (summary,) = notices.sources
    assert str(summary).startswith(
        "data.train: 24 samples, 3 classes (ant, bee, cat)\n  data: 3 x 8 x 8, BGR, values 0 to 255"
        " in 16 samples\n"
    )
    assert f'skipped: 1 file, "{root}/ant/notes.txt": not named as an image' in str(summary)
    assert sorted(map(len, summary.skipped.values())) == [1, 2]


def test_a_summary_says_when_it_has_seen_only_some_labels(notices, tmp_path):
    records = (datum(np.zeros((1, 1, 1), "u1"), index // 5500) for index in range(11_001))
    notices(train={"format": "lmdb", "path": str(write_lmdb(tmp_path / "db", records))})
    assert str(notices.sources[0]).startswith("data.train: 11,001 samples, at least 3 classes\n")


@pytest.mark.parametrize(("label", "classes"), [(LABELS, 3), (LABELS / 2, None)])
def test_whole_labels_that_only_a_python_layer_reads_are_classes(notices, npz, label, classes):
    loss = user_layer("loss", "CoshLoss", bottom=["scores", "label"], loss_weight=1)
    notices([CLASSIFIER[2] | {"num_output": 1}, loss], train=npz(PHOTOS, label))
    assert notices.sources[0].classes == classes


def test_a_damaged_sample_stops_no_summary(notices, folder):
    (Path(folder["path"]) / "cat/8.png").write_bytes(b"no image")
    notices(train=folder)
    assert notices.sources[0].blobs["data"].samples_read == 15


def test_only_a_few_rows_of_a_large_hdf5_file_are_read(notices, tmp_path, monkeypatch):
    from grouphead.data.sources import hdf5

    monkeypatch.setattr(hdf5, "_BLOCK_BYTES", 4800)
    data = np.arange(1000, dtype="f").reshape(-1, 1).repeat(4, 1)
    path = write_hdf5(tmp_path / "a.h5", "gzip", data=data, label=np.arange(1000) % 3)
    notices(train={"format": "hdf5", "path": str(path)})
    blob = notices.sources[0].blobs["data"]
    assert (blob.range, blob.samples_read) == ((0, 999), 64)


class Counting:
    calls = 0

    def __len__(self):
        return 50

    def sample(self, index, rng):
        Counting.calls += 1
        return np.array([index - 1, 3.0]), 0


def test_a_summary_runs_no_more_of_a_python_source(notices):
    """It may keep a cursor or a generator, and only one worker makes the summary."""
    Counting.calls = 0
    notices(train={"format": "python", "module": __name__, "source": "Counting"})
    assert "data: 2, values -1 to 3 in 1 sample" in str(notices.sources[0])
    assert Counting.calls == 1


@pytest.mark.parametrize(
    ("shape", "fix"),
    [
        ((8, 8, 3), r"8 channels of 8 x 3; .*transpose\(0, 3, 1, 2\)"),
        ((9, 12, 1), "9 channels of 12 x 1"),
        ((32, 32, 13), "32 channels of 32 x 13"),
        ((8, 8), r"8 channels of 8; .*array\[:, None\]"),
    ],
)
def test_channels_last(notices, npz, shape, fix):
    layers = [layer("norm", "BatchNorm"), CONV, *CLASSIFIER[2:]]
    assert_one(notices(layers, train=npz(random(24, *shape))), f'layer "conv" takes as {fix}')


def test_channels_last_is_named_beside_the_error_that_it_causes(notices, npz, caplog):
    with pytest.raises(InputError, match="does not fit"):
        notices([CONV | {"kernel_size": 7}, *CLASSIFIER], train=npz(random(24, 8, 8, 3)))
    assert_one(caplog.messages, "channels are last")


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        ([], (8, 8, 3)),
        ([layer("first", "Permute", order=[0, 3, 1, 2]), CONV], (8, 8, 3)),
        ([CONV], (64, 4, 4)),
        ([CONV], (9, 128, 1)),
        ([CONV], (9, 128)),
        ([CONV | {"kernel_size": [3, 1], "pad": 0}], (16, 32, 1)),
    ],
)
def test_layouts_that_are_meant(notices, npz, first, shape):
    assert not notices([*first, *CLASSIFIER[2:]], train=npz(random(24, *shape)))


_UNIT = {"scale": 1 / 255}
_DIFFERENT = {
    r"layout: .* 3 x 8 x 8 in one and 8 x 8 x 3": (PHOTOS, {}, PHOTOS.transpose(0, 2, 3, 1), {}),
    r"transform's scale: .* 0 to 1 in one and 0 to 255": (PHOTOS, _UNIT, PHOTOS, {}),
    r"transform's mean": (PHOTOS, {"mean_value": [9, 5, 0]}, PHOTOS, {"mean_value": [0, 5, 9]}),
    r"in scale: .* 0 to 255 in one and 0 to 1": (PHOTOS, {}, PHOTOS / 255, {}),
    r"in scale: .* 0 to 1 in one and 0 to 0.0039": (PHOTOS, _UNIT, PHOTOS / 255, _UNIT),
    r"in scale: .* -1 to 1 in one and 0 to 1": (PHOTOS / 127.5 - 1, {}, PHOTOS / 255, {}),
    r"colour order, it seems": (PHOTOS, {}, PHOTOS[::-1, ::-1], {}),
}  # fmt: skip


@pytest.mark.parametrize("cause", _DIFFERENT)
def test_training_and_test_arrays_that_differ(notices, npz, cause):
    train, ours, test, theirs = _DIFFERENT[cause]
    said = notices(train=npz(train, transform=ours), test=npz(test, transform=theirs))
    assert_one(said, f"data.train and data.test differ .*{cause}")


@pytest.mark.parametrize(
    ("ours", "test", "theirs"),
    [
        (_UNIT, PHOTOS / 255, {}),
        (_UNIT, PHOTOS, {"scale": 1 / 256}),
        ({"mean_value": 104}, PHOTOS, {"mean_value": 103.94}),
        ({"pad": 2, "crop_size": 8, "mirror": True}, PHOTOS, {}),
        ({}, PHOTOS.reshape(24, -1), {}),
    ],
)
def test_differences_that_do_no_harm(notices, npz, ours, test, theirs):
    assert not notices(train=npz(PHOTOS, transform=ours), test=npz(test, transform=theirs))


@pytest.mark.parametrize("kind", ["normal", "lognormal", "exponential", "poisson", "uniform"])
def test_two_parts_of_one_data_set_do_not_differ(notices, npz, kind):
    rng = np.random.default_rng(0)
    for count, shape in [(3, (3, 4, 4)), (8, (4,)), (12, (3, 2, 2)), (60, (3, 3, 3))] * 2:
        values = getattr(rng, kind)(size=(24 + count, *shape))
        test = npz(values[24:], np.arange(count) % 3)
        assert not notices(train=npz(values[:24]), test=test)


def test_a_colour_order_for_training_alone(notices, folder):
    assert_one(
        notices(train=folder | {"channel_order": "rgb"}, test=folder), "RGB and the other BGR"
    )


def test_rgb_arrays_and_image_files_that_are_read_as_bgr(notices, npz, folder):
    assert not notices(train=npz(PHOTOS), test=folder | {"channel_order": "rgb"})
    assert_one(notices(train=npz(PHOTOS), test=folder), "colour order, it seems")


def test_a_resize_for_training_alone(notices, folder):
    train = folder | {"transform": {"resize": 4, "crop_size": 3}}
    said = notices(train=train, test=folder | {"transform": {"crop_size": 3}})
    assert_one(said, "resize: .* 4 pixels in one and 8 in the other")


@pytest.mark.parametrize(
    ("size", "augment", "count"), [(16, [], 1), (6, [], 0), (16, ["random_resized_crop"], 0)]
)
def test_two_resizes_that_are_far_apart(notices, folder, size, augment, count):
    train = folder | {"transform": {"resize": 4, "crop_size": 3}, "augment": augment}
    said = notices(train=train, test=folder | {"transform": {"resize": size, "crop_size": 3}})
    assert ["4 pixels in one and 16 in the other" in each for each in said] == [True] * count


def test_classes_in_another_order(notices, folder):
    said = notices(train=folder, test=folder | {"classes": ["ant", "cat", "bee"]})
    assert_one(said, 'label 1 is "bee" in data.train, but "cat" in data.test')


def test_more_outputs_than_class_folders(notices, folder):
    accuracy = layer("accuracy", "Accuracy", bottom=["scores", "label"])
    layers = [CLASSIFIER[2] | {"num_output": 1000}, CLASSIFIER[3], accuracy]
    said = notices(layers, train=folder, test=folder)
    assert_one(
        said, r'"scores" has 1,000 outputs, .* 3 classes \(ant, bee, cat\); set num_output to 3'
    )


def test_a_class_folder_with_no_image(notices, folder):
    (Path(folder["path"]) / "asp").mkdir()
    said = notices([CLASSIFIER[2] | {"num_output": 4}, CLASSIFIER[3]], train=folder)
    assert_one(said, r"no sample of 1 class \(asp\)")


def scoring(classes):
    return [CLASSIFIER[2] | {"num_output": classes}, CLASSIFIER[3]]


@pytest.fixture
def named(tmp_path):
    """Grey images in a folder for each name."""

    def named(names):
        for name in names:
            (tmp_path / f"named/{name}").mkdir(parents=True)
            (tmp_path / f"named/{name}/a.png").write_bytes(encoded(pixels(2, 2)))
        return {"format": "image_folder", "path": str(tmp_path / "named"), "is_color": False}

    return named


@pytest.fixture
def numbered(npz):
    return lambda labels: npz(np.tile(pixels(2, 2), (len(labels), 1, 1, 1)), np.array(labels))


@pytest.mark.parametrize(("ours", "theirs"), [("train", "test"), ("test", "train")])
def test_numerals_for_folders_against_numbers(notices, named, numbered, caplog, ours, theirs):
    data = {ours: named(range(12)), theirs: numbered(range(12))}
    assert_one(notices(scoring(12), **data), f'"10" gets label 2, .* set classes in data.{ours}')
    caplog.clear()
    data[ours]["classes"] = list(range(12))
    assert not notices(scoring(12), **data)


@pytest.mark.parametrize(
    ("names", "labels", "cause"),
    [
        ([1, 2, 3], range(12), '"1" gets label 0'),
        ([1, 2, 3], [1, 2, 3], '"1" gets label 0'),
        (range(1, 11), range(10), '"1" gets label 0'),
        (["dog", "eel"], range(3), r"up to 2, .* 2 classes \(dog, eel\) afresh"),
        ([1, 2, 3], range(3), None),
        ([0, 1], range(2), None),
        ([f"{n:02}" for n in range(12)], range(12), None),
        (["cat", "dog", "eel"], range(3), None),
    ],
)
def test_test_folders_against_training_numbers(notices, named, numbered, names, labels, cause):
    said = notices(scoring(12), train=numbered(labels), test=named(names))
    if cause:
        assert_one(said, cause)
    else:
        assert not said


def test_numerals_for_folders_on_both_sides_agree(notices, named):
    source = named(range(12))
    assert not notices(scoring(12), train=source, test=source)


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        ([1, 2, 3] * 2, [0, 1, 2], r"1 label \(0\) .* count from 1 and the other from 0"),
        ([0, 1] * 3, [0, 1, 2], r"no sample of 1 label \(2\) that data.test has; add samples"),
        ([0, 1, 2] * 2, [1, 1], None),
        ([0, 1] * 3, [0, 1, 255], None),
        ([0] * 20 + [1, 2, 3, 4], [0] * 6 + [5], None),
    ],
)
def test_test_labels_that_training_lacks(notices, numbered, train, test, cause):
    scores, loss = scoring(6)
    layers = [scores, loss | {"ignore_label": 255}]
    said = notices(layers, train=numbered(train), test=numbered(test))
    if cause:
        assert_one(said, cause)
    else:
        assert not said


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["Cat", "cat"], '"Cat" and "cat" are two classes'),
        (["grey_owl.", "grey owl"], "are two classes"),
        ([f"{n}.xml" for n in range(30)], "has a class of its own"),
        (["A", "a", "1_11", "11_1"], None),
    ],
)
@pytest.mark.parametrize("is_list", [False, True])
def test_doubtful_class_names(notices, named, tmp_path, names, cause, is_list):
    source = named(names)
    if is_list:
        (tmp_path / "list.csv").write_text("".join(f"named/{n}/a.png,{n}\n" for n in names))
        source = {"format": "image_list", "path": "list.csv"}
    said = notices(scoring(len(names)), train=source)
    if cause:
        assert_one(said, cause)
    else:
        assert not said


_PROTOTXT = """
layer { name: "in" type: "%s" top: "data" top: "label" include { phase: TRAIN } %s }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
        inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
"""
_LMDB = 'data_param { source: "gone" batch_size: 8 backend: LMDB } transform_param { %s }'
_LIST = 'image_data_param { source: "gone" new_height: %d new_width: 8 }'


@pytest.mark.parametrize(
    ("kind", "options", "transform", "lost"),
    [
        ("Data", _LMDB % "scale: 0.00390625", {}, "scale: 0.00390625"),
        ("Data", _LMDB % "scale: 0.5 mirror: true", {"scale": 0.25}, "mirror: true"),
        ("Data", _LMDB % "crop_size: 6 mean_value: 9", {}, "crop_size: 6, mean_value: 9"),
        ("Data", _LMDB % 'mean_file: "/gone"', {}, "mean_file: /gone"),
        ("Data", _LMDB % 'mean_file: "/gone" crop_size: 8 mirror: false', {"mean_value": 9}, None),
        ("ImageData", _LIST % 6, {}, "resize: [6, 8]"),
        ("ImageData", _LIST % 8, {}, None),
    ],
)  # fmt: skip
def test_the_transform_of_a_replaced_layer(kind, options, transform, lost, npz, tmp_path, caplog):
    (tmp_path / "net.prototxt").write_text(_PROTOTXT % (kind, options))
    job = write_job(tmp_path, net="net.prototxt", data={"train": npz(PHOTOS, transform=transform)})
    check_job(load_job(job), device="cpu")
    if lost:
        assert_one(caplog.messages, 'replaces layer "in", .*' + re.escape(f"{{{lost}}}"))
    else:
        assert not caplog.messages


_DENSE = [CONV | {"name": "scores", "bottom": "data", "num_output": 3}, CLASSIFIER[3]]
_MASKS = pixels(24, 8, 8) % 3


@pytest.mark.parametrize(
    ("label", "stride"),
    [(_MASKS[..., None], 1), (_MASKS.reshape(24, -1), 1), (_MASKS[:, :2, :2], 4)],
)
def test_a_mask_of_another_shape_is_left_behind(notices, npz, label, stride):
    layers = [_DENSE[0] | {"stride": stride}, _DENSE[1]]
    assert not notices(layers, train=npz(PHOTOS, label, {"crop_size": 8}))
    said = notices(layers, train=npz(PHOTOS, label, {"mirror": True}))
    assert_one(said, 'has mirror, but "label", .* does not move .* height and width of 8 x 8')


@pytest.mark.parametrize(("name", "count"), [("gt_boxes", 1), ("attributes", 0)])
def test_boxes_are_left_behind(notices, npz, name, count):
    layers = [layer("fit", "InnerProduct", bottom="data", num_output=4)]
    layers.append(layer("loss", "EuclideanLoss", bottom=["fit", name]))
    source = npz(PHOTOS, transform={"mirror": True}, **{name: random(24, 4)})
    assert ["boxes and points" in each for each in notices(layers, train=source)] == [True] * count


def test_a_mask_that_moves_is_said_to(notices, npz):
    assert not notices(_DENSE, train=npz(PHOTOS, _MASKS, {"crop_size": 6}))
    assert "label: 6 x 6, values 0 to 2, moves with the image" in str(notices.sources[0])


def data_layer(folder, top, images, **options):
    source = str(write_lmdb(folder / top, map(datum, images)))
    return layer(top, "Data", top=top, source=source, batch_size=2, **options)


@pytest.mark.parametrize("option", ["mirror", "crop_size", "shuffle", "scale"])
def test_images_and_masks_from_two_data_layers(notices, option, tmp_path):
    options = {option: {"crop_size": 6, "scale": 1}.get(option, True)}
    images = data_layer(tmp_path, "data", PHOTOS, **options)
    masks = data_layer(tmp_path, "label", _MASKS[:, None], **options)
    said = notices([images, masks, *_DENSE])
    if option == "scale":
        assert not said
    else:
        assert_one(said, f'"label" from layer "label" .* its own choices for {option}')


def test_two_images_that_are_compared_need_not_line_up(notices, tmp_path):
    layers = [data_layer(tmp_path, top, PHOTOS, mirror=True) for top in "ab"]
    layers += [layer(f"f{top}", "InnerProduct", bottom=top, num_output=2) for top in "ab"]
    assert not notices([*layers, layer("loss", "EuclideanLoss", bottom=["fa", "fb"])])


def test_a_data_layer_transforms_its_image_alone(notices, tmp_path):
    source = str(write_hdf5(tmp_path / "a.h5", data=PHOTOS, label=_MASKS))
    both = layer("in", "HDF5Data", top=["data", "label"], source=source, batch_size=2, mirror=True)
    assert_one(notices([both, *_DENSE]), r'layer "in" \(train\) has mirror, .* data section')


def test_a_data_layer_is_compared_with_the_data_that_replaces_its_twin(notices, npz, tmp_path):
    source = str(write_lmdb(tmp_path / "db", map(datum, PHOTOS, LABELS)))
    test = layer("in", "Data", top=["data", "label"], source=source, batch_size=2, phase="test")
    said = notices([test, *CLASSIFIER], {"test_iter": 1}, train=npz(PHOTOS, transform=_UNIT))
    assert_one(said, r'data.train and layer "in" \(test\) differ in their transform\'s scale')


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "run", "worker"])
def test_each_command_prints_a_summary_and_a_notice_once(command, folder, tmp_path):
    data = {"train": folder | {"channel_order": "rgb"}, "test": folder}
    job = write_job(tmp_path, data=data, resources={"workers": 2})
    done = run_grouphead(command, job, *["--out", tmp_path / "out"] * (command != "check"))
    assert done.returncode == 0, done.stderr
    summary = "data.test: 24 samples, 3 classes (ant, bee, cat)\n  data: 3 x 8 x 8, BGR, values 0"
    assert (done.stdout if command == "check" else done.stderr).count(summary) == 1
    assert done.stderr.count("note: data.train and data.test differ in colour order") == 1
    assert command == "check" or summary in (tmp_path / "out/logs/rank-0.log").read_text()


@pytest.mark.slow
def test_check_gives_the_summaries_and_notices_as_json(npz, tmp_path):
    job = write_job(tmp_path, POOLED, data={"train": npz(PHOTOS.transpose(0, 2, 3, 1))})
    printed = json.loads(run_grouphead("check", job, "--json").stdout)
    (source,) = printed["sources"]
    assert (source["name"], source["samples"], source["classes"]) == ("data.train", 24, 3)
    assert source["blobs"]["data"]["shape"] == [8, 8, 3]
    assert source["blobs"]["data"]["range"] == [0, 255]
    assert_one(printed["notices"], "channels are last")


@pytest.mark.slow
def test_run_prints_the_summary_of_a_source_that_only_a_worker_opens(tmp_path):
    source = {"format": "python", "module": __name__, "source": "Counting"}
    data = {"train": source | {"python_path": str(Path(__file__).parents[2])}}
    done = run_grouphead("run", write_job(tmp_path, data=data), "--out", tmp_path / "out")
    assert "data.train: 50 samples, at least 1 class\n  data: 2, values -1 to 3" in done.stderr


@pytest.mark.parametrize("first", [[], [layer("label", "Input", shape=[[2]])]])
def test_a_list_without_labels_is_blamed(notices, folder, tmp_path, first):
    (tmp_path / "test.csv").write_text("id,path\n0,photos/ant/0.png")
    layers = [*first, CLASSIFIER[2] | {"bottom": "data"}, CLASSIFIER[3]]
    with pytest.raises(InputError, match=r'test\.csv" has no labels'):
        notices(layers, train=folder, test={"format": "image_list", "path": "test.csv"})


@pytest.mark.parametrize(
    ("labels", "fix"), [([1, 2, 3], "seem to start at 1"), ([0, 2, 3], "change num_output")]
)
def test_labels_that_count_from_one(notices, numbered, labels, fix):
    with pytest.raises(InputError, match=f"has label 3, .*{fix}"):
        notices(train=numbered(labels))
