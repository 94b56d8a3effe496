"""SegNet's, PSPNet's, DeepLab's and NVCaffe's layers. segmentation_cases.py has PyTorch's side."""

import json
from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead.errors import InputError
from grouphead.formats.weights import write_weights
from grouphead.layers.forks import segmentation
from tests.deployment.models import declared, run_onnx, run_opencv
from tests.layers.single import forward, net_of, run
from tests.nets import assert_close, inputs, layer, random
from tests.training.jobs import assert_same_weights, metrics, train, write_job

CASES = {
    case["name"]: case
    for case in json.loads(Path(__file__).with_name("segmentation_cases.json").read_text())
}


def check(case, device):
    bottoms = [np.float32(each) for each in case["bottoms"]]
    shapes, phase = map(np.shape, bottoms), case["phase"]
    net = net_of(case["type"], *shapes, device=device, phase=phase, **case["options"])
    params = net.params.get("it", ())
    for blob, values in zip(params, case["params"], strict=True):
        assert blob.shape == np.shape(values)
        blob.data[...] = values
    top, dy = map(np.float32, case["top"])
    assert_close(run(net, *bottoms), top)
    net.backward(y0=dy)
    for blob, values in zip(params, case["after"], strict=True):
        assert_close(blob.data, np.float32(values))
    blobs = [*(net.blobs[f"x{index}"] for index in range(len(bottoms))), *params]
    for blob, gradient in zip(blobs, case["gradients"], strict=True):
        if gradient is not None:
            assert_close(blob.diff, np.float32(gradient))


@pytest.mark.parametrize("name", CASES)
def test_both_passes_are_pytorchs(name):
    check(CASES[name], "reference")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pspnet_train", "nvcaffe_first", "upsample_overlap", "weighted", "balanced"]
)
def test_both_passes_on_each_device(name, device):
    check(CASES[name], device)


def test_upsample_works_in_runs_of_planes(monkeypatch):
    monkeypatch.setattr(segmentation, "_MOST_PLACES", 3 * 49)
    check(CASES["upsample_overlap"], "reference")


def test_a_place_outside_the_plane_spoils_that_plane_alone():
    top = forward("Upsample", [[[[1]], [[2]]]], [[[[4]], [[3]]]])
    assert np.isnan(top[0, 0]).any()
    assert top[0, 1].tolist() == [[0, 0], [0, 2]]


def test_upsample_refuses_a_pooling_that_it_cannot_undo():
    pool = layer("pool", "Pooling", top=["pool", "mask"], kernel_size=5, stride=2)
    with pytest.raises(InputError, match="over twice its stride"):
        grouphead.Net([inputs(x=(1, 1, 9, 9)), pool, layer("up", "Upsample", bottom=pool["top"])])


def test_segnets_bn_gives_its_statistics():
    x = random(2, 3, 2, 2)
    _, mean, variance = forward("BN", x, tops=3)
    assert_close(mean, x.mean((0, 2, 3), keepdims=True))
    assert_close(variance, x.var((0, 2, 3), keepdims=True))


def test_a_bare_bn_follows_the_setting_or_the_other_layers(monkeypatch):
    def blobs(*others):
        layers = [inputs(x=(1, 2, 1, 1)), layer("bn", "BN"), *others]
        return len(grouphead.Net(layers, device="reference").params["bn"])

    with pytest.raises(InputError, match="GROUPHEAD_CAFFE_FORK, to segnet or enet or pspnet"):
        blobs()
    assert blobs(layer("other", "BN", frozen=True)) == 4
    assert blobs(layer("other", "BN", bn_mode="LEARN")) == 2
    for fork, count in (("enet", 2), ("pspnet", 4)):
        monkeypatch.setenv("GROUPHEAD_CAFFE_FORK", fork)
        assert blobs() == count


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("BN", {"bn_mode": "LEARN", "frozen": True}, '"frozen"'),
        ("Upsample", {"upsample_h": 4}, "both upsample_h and upsample_w"),
        ("SoftmaxWithLoss", {"weight_by_label_freqs": True}, "class_weighting lists 0"),
        ("SigmoidCrossEntropyLoss", {"weight_by_label_freqs": True}, '"weight_by_label_freqs"'),
    ],
)
def test_refusals(kind, options, cause):
    with pytest.raises(InputError, match=cause):
        net_of(kind, *[(2, 1, 2, 2)] * (1 if kind == "BN" else 2), **options)


def test_class_weighting_alone_does_nothing_and_says_so(caplog):
    loss = forward("SoftmaxWithLoss", [[0, 0]], [1], class_weighting=[1, 7])
    assert_close(loss, np.log(2))
    assert "without weight_by_label_freqs" in caplog.text


def test_digits_weights_have_the_scale_first():
    scale, bias, mean, variance = (np.float32([[[[a]], [[b]]]]) for a, b in [(2, 3), (1, 0)] * 2)
    weights = {"bn": [scale, bias, mean * 2, variance + 3, np.zeros((1, 1, 1, 1), "f")]}
    layers = [inputs(x=(1, 2)), layer("bn", "BatchNorm", scale_filler={"value": 1})]
    top = grouphead.Net(layers, weights, device="reference").forward(x=np.float32([[6, 9]]))["bn"]
    assert_close(top, np.float32([[2 * 2 / (4 + 1e-5) ** 0.5 + 1, 3 * 3 / (3 + 1e-5) ** 0.5]]))


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def test_nvcaffes_five_raw_blobs_load_and_are_saved_under_its_type(tmp_path):
    """The file is made by hand: a shape (7), a raw type of float16 (10), and raw data (12)."""
    blobs = [
        field(7, field(1, bytes([len(each)]))) + b"\x50\x02" + field(12, np.float16(each).tobytes())
        for each in ([1, 2], [4, 16], [1], [6, 8], [0.5, 0])
    ]
    stored = field(1, b"bn") + b"".join(field(7, each) for each in blobs)
    (path := tmp_path / "nv.caffemodel").write_bytes(b"\xa2\x06" + bytes([len(stored)]) + stored)
    with pytest.raises(InputError, match="give the layer scale_bias: true"):
        grouphead.Net([inputs(x=(1, 2)), layer("bn", "BatchNorm")], path)
    layers = [inputs(x=(1, 2)), layer("bn", "BatchNorm", scale_bias=True)]
    net = grouphead.Net(layers, path, device="reference")
    assert_close(net.forward(x=np.float32([[2, 4]]))["bn"], np.float32([[3.5, 4]]))
    net.save(path)
    assert field(2, b"BatchNorm") in path.read_bytes()


def test_an_engine_alone_leaves_batch_norm_bvlcs():
    assert [each.type for each in net_of("BatchNorm", (2, 2), engine="CUDNN").layers][1:] == [
        "BatchNorm"
    ]


def test_dropout_can_sample_in_the_test_phase():
    net = net_of("Dropout", (4000,), dropout_ratio=0.75, sample_weights_test=True)
    first, second = (run(net, np.ones(4000)).copy() for _ in range(2))
    assert set(first.tolist()) == {0, 4}
    assert 900 < np.count_nonzero(first) < 1100
    assert (first != second).any()
    net.backward(y0=np.ones(4000, "f"))
    assert (net.blobs["x0"].diff == second).all()


def scores_for(choices):
    return np.eye(4)[choices].T.reshape(1, 4, 1, -1)


@pytest.mark.parametrize("reset", [True, False])
def test_seg_accuracy(reset):
    """Class 2 is only predicted, and class 3 never occurs, which the fork counts as an IoU of 1."""
    net = net_of("SegAccuracy", (1, 4, 1, 6), (1, 1, 1, 6), ignore_label=[9, 255], reset=reset)
    top = run(net, scores_for([0, 0, 2, 1, 1, 0]), [[[[0, 0, 0, 1, 9, 255]]]])
    assert_close(top, np.float32([[[[3 / 4, (2 / 3 + 1) / 2, (2 / 3 + 1 + 0 + 1) / 4]]]]))
    top = run(net, scores_for([1] * 6), [[[[1] * 6]]])
    assert_close(top[0, 0, 0, 0], 1 if reset else 9 / 10)
    assert np.isnan(run(net, scores_for([1] * 6), [[[[4] * 6]]])).all()


EXPORTED = ["learn", "inference", "pspnet_test", "nvcaffe_test"]


def exported(case, folder, to):
    bottoms = {f"x{index}": np.float32(each) for index, each in enumerate(case["bottoms"])}
    it = layer("it", case["type"], bottom=[*bottoms], **case["options"])
    layers = declared([it], **{name: (1, *each.shape[1:]) for name, each in bottoms.items()})
    (folder / "net.yaml").write_text(json.dumps({"layers": layers}))
    write_weights(folder / "w.safetensors", {"it": [*map(np.float32, case["params"])]})
    weights = folder / "w.safetensors" if case["params"] else None
    out = folder / "out.onnx" if to == "onnx" else folder
    return grouphead.export(folder / "net.yaml", out, to=to, weights=weights).files, bottoms


@pytest.mark.parametrize("name", [*EXPORTED, "upsample_size", "upsample_overlap"])
def test_onnx_gives_pytorchs_top(name, tmp_path):
    (path,), bottoms = exported(CASES[name], tmp_path, "onnx")
    top = run_onnx(path, bottoms)["it"]
    assert_close(top, np.float32(CASES[name]["top"][0]))


@pytest.mark.parametrize("name", EXPORTED[1:])
def test_opencv_runs_the_caffe_export(name, tmp_path):
    top = run_opencv(*exported(CASES[name], tmp_path, "caffe"))
    assert_close(top, np.float32(CASES[name]["top"][0]))


def pixel_job(folder, norms=(), **fields):
    """Its test data are their own scores."""
    rng = np.random.default_rng(2)
    arrays = {"data": random(8, 3, 2, 2), "label": rng.integers(4, size=(8, 1, 2, 2))}
    layers = [
        layer("conv", "Convolution", num_output=3, kernel_size=1, bias_term=False),
        *norms,
        layer("scores", "Convolution", num_output=3, kernel_size=1),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"], ignore_label=3),
        layer("seg", "SegAccuracy", bottom=["data", "label"], ignore_label=3, phase="test"),
    ]
    return write_job(folder, layers, arrays, test=arrays, **fields), arrays


def whole_set_metrics(arrays):
    counted = arrays["label"][:, 0] != 3
    matrix = np.zeros((3, 3))
    np.add.at(matrix, (arrays["label"][:, 0][counted], arrays["data"].argmax(1)[counted]), 1)
    hits = matrix.diagonal()
    return {
        "seg/pixel_accuracy": hits.sum() / matrix.sum(),
        "seg/mean_recall": np.mean(hits / matrix.sum(1)),
        "seg/mean_iou": np.mean(hits / (matrix.sum(0) + matrix.sum(1) - hits)),
    }


def test_seg_accuracy_is_over_the_whole_evaluation(tmp_path):
    job, arrays = pixel_job(tmp_path)
    solver, want = grouphead.Solver(job, device="reference"), whole_set_metrics(arrays)
    for results in (solver.evaluate(), solver.evaluate()):
        assert {name: results[name] for name in want} == pytest.approx(want)


@pytest.mark.slow
def test_two_workers_keep_the_statistics_and_the_counts_of_one(tmp_path):
    norms = [
        layer("psp", "BN", momentum=0.5, slope_filler={"value": 1}),
        layer("tanh", "TanH"),
        layer("nv", "BatchNorm", scale_bias=True, moving_average_fraction=0.5),
    ]
    job, arrays = pixel_job(tmp_path, norms, solver={"base_lr": 0, "max_iter": 2})
    job.write_text(job.read_text().replace('"train.npz"', '"train.npz", "shuffle": false'))
    one, two = (train(job, f"run{count}", "--workers", count) for count in "12")
    assert_same_weights(two, one)
    maps = np.einsum("oc,nchw->nohw", one["conv/0"][..., 0, 0], arrays["data"])
    shards = np.tile(maps.reshape(4, 2, 3, 4), (2, 1, 1, 1))
    shares = 0.5 ** np.arange(8, 0, -1)
    assert_close(two["psp/2"].ravel(), shares @ shards.mean((1, 3)))
    assert_close(two["psp/3"].ravel(), shares @ shards.var((1, 3)))
    centred = shards - shards.mean((1, 3), keepdims=True)
    squashed = np.tanh(centred / np.sqrt(shards.var((1, 3), keepdims=True) + 1e-5))
    # The first step's shards are all taken whole.
    shares[:4] *= 2
    assert_close(two["nv/1"] / two["nv/2"], shares @ squashed.var((1, 3), ddof=1) / shares.sum())
    last, want = metrics(tmp_path / "run2", "test")[-1], whole_set_metrics(arrays)
    assert {name: last[name] for name in want} == pytest.approx(want)
