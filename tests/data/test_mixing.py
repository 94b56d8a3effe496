"""Erasing, mixup and cutmix, and the losses of mixed samples."""

import numpy as np
import pytest

import grouphead
from grouphead.data.mixing import choose_mixture, erased_boxes
from grouphead.data.randomness import SampleKey
from grouphead.spec.augmentation import Erasing, Mix
from tests.data.files import pixels
from tests.data.record_torchvision import MIXED, RECORDED
from tests.nets import assert_close, layer
from tests.recorded import arrays
from tests.spec.refusals import refusal
from tests.training.jobs import assert_same_weights, train, weights_of, write_job

IMAGES, LABELS = pixels(8, 3, 6, 7), np.array([0, 1, 1, 2, 0, 2, 1, 2])
FED = (IMAGES - np.float32(100)) / 64
SCORES = layer("scores", "InnerProduct", bottom="data", num_output=3)
LOSS = layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"])
OWN, PARTNERS, SHARE = "label", "label (partner's)", "label (partner's share)"


def job(folder, augment, layers=(SCORES, LOSS), data=IMAGES, label=LABELS, **fields):
    source = {"format": "npz", "path": "train.npz", "augment": augment, "shuffle": False}
    source |= {"transform": {"mean_value": 100, "scale": 1 / 64}} | fields.pop("source", {})
    fields = {"data": {"train": source}, "shard_size": 8} | fields
    return write_job(folder, list(layers), {"data": data, "label": label}, **fields)


def after_a_step(path):
    solver = grouphead.Solver(path, device="cpu")
    solver.step(1)
    return {name: blob.data.copy() for name, blob in solver.net.blobs.items()}


def following(values):
    return np.roll(values, -1, axis=0)


def test_mixup_blends_each_sample_with_the_next(tmp_path):
    blobs = after_a_step(job(tmp_path, "mixup"))
    share = blobs[SHARE][0]
    assert 0.02 < share < 0.98
    assert_close(blobs["data"], (1 - share) * FED + share * following(FED))
    np.testing.assert_array_equal([blobs[OWN], blobs[PARTNERS]], [LABELS, following(LABELS)])


def test_cutmix_gives_the_partner_the_share_of_its_box(tmp_path):
    blobs = after_a_step(job(tmp_path, "cutmix"))
    is_pasted = (blobs["data"] != FED).any(axis=(0, 1))
    np.testing.assert_array_equal(is_pasted, np.outer(is_pasted.any(1), is_pasted.any(0)))
    np.testing.assert_array_equal(blobs["data"], np.where(is_pasted, following(FED), FED))
    assert 0 < is_pasted.mean() == pytest.approx(blobs[SHARE][0])


def test_a_batch_of_one_is_mixed_with_the_next_steps(tmp_path):
    blobs = after_a_step(job(tmp_path, "mixup", batch_size=1, shard_size=1))
    assert (blobs[OWN], blobs[PARTNERS]) == (0, 1)


@pytest.mark.parametrize("value", [0, 5])
def test_erasing_sets_a_box_after_the_mean_and_the_scale(tmp_path, value):
    erasing = {"probability": 1, "scale": [0.2, 0.3], "value": value}
    blobs = after_a_step(job(tmp_path, [{"erasing": erasing}]))
    boxes = (blobs["data"] != FED).any(axis=1)
    np.testing.assert_array_equal(blobs["data"], np.where(boxes[:, None], value, FED))
    np.testing.assert_array_equal(boxes, boxes.any(2)[:, :, None] & boxes.any(1)[:, None])
    assert len(np.unique(boxes, axis=0)) > 5
    np.testing.assert_array_equal(blobs["label"], LABELS)


def test_boxes_are_spread_as_torchvisions():
    """Of 20,000 of its draws, these are the means. The bounds are about four standard errors."""
    wanted = arrays(RECORDED)
    boxes = erased_boxes(Erasing(), SampleKey(0, 0, 0), 20000, (12, 40))
    np.testing.assert_allclose(boxes.mean(axis=0), wanted["erased"], rtol=0.05)
    drawn = np.array(
        [choose_mixture({"cutmix": Mix(alpha=0.5)}, 0, n, (3, 12, 40)) for n in range(1000)]
    )
    np.testing.assert_allclose(drawn.mean(axis=0)[[0, 2, 3, 4, 5]], wanted["pasted"], rtol=0.11)


def test_each_step_takes_one_of_the_two_by_its_probability():
    mixes = {"mixup": Mix(alpha=4, probability=0.5), "cutmix": Mix()}
    drawn = np.array([choose_mixture(mixes, 0, step, (3, 90, 90)) for step in range(600)])
    blends, is_pasted = drawn[:, 1], drawn[:, 4] > 0
    assert not blends[is_pasted].any()
    assert [(blends > 0).mean(), is_pasted.mean()] == pytest.approx([0.25, 0.5], abs=0.06)
    assert blends[blends > 0].std() == pytest.approx(1 / 6, abs=0.03)


@pytest.mark.parametrize("case", MIXED["cases"])
def test_the_loss_and_its_gradient_are_pytorchs_for_mixed_targets(tmp_path, case):
    layers = [layer("scores", "Bias", bottom="data"), LOSS | MIXED["cases"][case]]
    source, size = {"transform": {}}, {"batch_size": 4, "shard_size": 4}
    path = job(tmp_path, "mixup", layers, MIXED["scores"], MIXED["labels"], source=source, **size)
    net = grouphead.Solver(path, device="cpu").net
    inputs = {"data": MIXED["scores"], OWN: MIXED["labels"], PARTNERS: following(MIXED["labels"])}
    loss = net.forward(**inputs, **{SHARE: np.full(4, MIXED["share"])})["loss"]
    net.backward()
    wanted = arrays(RECORDED)
    assert_close(loss, wanted[f"loss, {case}"])
    assert_close(net.params["scores"][0].diff, wanted[f"gradient, {case}"])


def test_ignored_labels_and_accuracy(tmp_path):
    accuracy = layer("hits", "Accuracy", bottom=["scores", "label"], top=["hits", "by class"])
    layers = [SCORES, *(each | {"ignore_label": 0} for each in (LOSS, accuracy))]
    solver = grouphead.Solver(job(tmp_path, "mixup", layers), device="cpu")
    weights, bias = (blob.data.copy() for blob in solver.net.params["scores"])
    solver.step(1)
    blobs = {
        name: solver.net.blobs[name].data for name in ("data", SHARE, "loss", "hits", "by class")
    }
    scores = blobs["data"].reshape(8, -1) @ weights.T + bias
    shares = np.where(following(LABELS) == 0, 0, blobs[SHARE])[:, None]
    targets = (1 - shares) * np.eye(3)[LABELS] + shares * np.eye(3)[following(LABELS)]
    targets, scores = targets[LABELS != 0], scores[LABELS != 0]
    surprises = np.log(np.exp(scores).sum(axis=1, keepdims=True)) - scores
    assert_close(blobs["loss"], (targets * surprises).sum(axis=1).mean())
    hits = targets * np.eye(3)[scores.argmax(axis=1)]
    assert_close(blobs["hits"], hits.sum(axis=1).mean())
    assert_close(blobs["by class"][1:], hits.sum(axis=0)[1:] / targets.sum(axis=0)[1:])


@pytest.mark.parametrize("kind", ["SigmoidCrossEntropyLoss", "EuclideanLoss"])
def test_targets_that_are_numbers_are_mixed_themselves(tmp_path, kind):
    targets = np.eye(3)[LABELS]
    blobs = after_a_step(job(tmp_path, "cutmix", [SCORES, LOSS | {"type": kind}], label=targets))
    share = (blobs["data"] != FED).any(axis=(0, 1)).mean()
    assert_close(blobs["label"], (1 - share) * targets + share * following(targets))


def test_a_mask_is_pasted_by_cutmix_and_has_a_partner_in_mixup(tmp_path):
    masks, kinds = IMAGES[:, 0] % 3, set()
    scores = layer("scores", "Convolution", bottom="data", num_output=3, kernel_size=1)
    path = job(
        tmp_path,
        ["mixup", "cutmix"],
        [scores, LOSS],
        masks[:, None],
        masks,
        source={"transform": {}},
    )
    solver = grouphead.Solver(path, device="cpu")
    for _ in range(6):
        solver.step(1)
        image, own, partners, share = (
            solver.net.blobs[b].data for b in ("data", OWN, PARTNERS, SHARE)
        )
        assert_close(image[:, 0], (1 - share[0]) * own + share[0] * partners)
        kinds.add((bool(share[0]), bool((own != masks).any())))
    assert kinds >= {(True, False), (False, True)}


EVERYTHING = ["mirror", "affine", "erasing", "mixup", "cutmix"]
WEIGHED = [SCORES, LOSS | {"ignore_label": 0, "class_weight": [1, 2, 0.5], "label_smoothing": 0.1}]


def test_the_size_of_a_shard_does_not_change_the_result(tmp_path):
    def trained(workers):
        source = {"shuffle": True}
        path = job(tmp_path, EVERYTHING, WEIGHED, batch_size=6, shard_size=None, source=source)
        settled = grouphead.load_job(path).model_copy(
            update={"shard_size": 6 // workers, "normalize_over": "batch"}
        )
        solver = grouphead.Solver(settled, device="cpu")
        solver.step(5)
        return weights_of(solver.net)

    whole = trained(1)
    for workers in (2, 6):
        assert_same_weights(trained(workers), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_a_gpu_trains_on_mixed_samples_as_a_cpu_does(tmp_path, cuda_device, precision, tolerance):
    first = layer("conv", "Convolution", bottom="data", num_output=8, kernel_size=1)
    layers = [first, WEIGHED[0] | {"bottom": "conv"}, WEIGHED[1]]

    def trained(device, **fields):
        path = job(tmp_path, EVERYTHING, layers, shard_size=4, solver={"base_lr": 0.01}, **fields)
        solver = grouphead.Solver(path, device=device, keep=())
        solver.step(5)
        return weights_of(solver.net)

    assert_same_weights(trained(cuda_device, precision=precision), trained("cpu"), tolerance)


@pytest.mark.slow
def test_workers_and_a_resume_do_not_change_the_result(tmp_path):
    path = job(
        tmp_path, EVERYTHING, WEIGHED, batch_size=6, shard_size=None, source={"shuffle": True}
    )
    whole = train(path, "whole")
    assert_same_weights(train(path, "two", "--workers", "2"), whole)
    train(path, "resumed", "--set", "solver.max_iter=5")
    np.testing.assert_equal(train(path, "resumed", "--resume"), whole)


@pytest.mark.parametrize(
    "layers",
    [
        [LOSS | {"type": "HingeLoss"}],
        [layer("flat", "Flatten", bottom="label", axis=0), LOSS | {"bottom": ["scores", "flat"]}],
    ],
)
def test_a_loss_that_would_learn_the_wrong_labels_is_refused(tmp_path, layers):
    said = refusal(grouphead.Solver, job(tmp_path, "mixup", [SCORES, *layers]), device="cpu")
    assert f'layer "{layers[0]["name"]}": it reads "label", and cannot take' in said
    assert "remove mixup from augment" in said


def test_ids_are_not_blended(tmp_path):
    layers = [
        layer("flat", "Flatten", bottom="data"),
        layer("words", "Embed", input_dim=3, num_output=2),
    ]
    path = job(tmp_path, "mixup", [*layers, SCORES | {"bottom": "words"}, LOSS], LABELS[:, None])
    assert 'it takes "data" for ids' in refusal(grouphead.Solver, path, device="cpu")


def test_a_net_may_declare_its_inputs_and_spare_its_labels_a_gradient(tmp_path):
    inputs = layer("in", "Input", top=["data", "label"], shape=[[8, 3, 6, 7], [8]])
    layers = [inputs, SCORES, LOSS | {"propagate_down": [True, False]}]
    got = after_a_step(job(tmp_path, "mixup", layers))["loss"]
    assert got == after_a_step(job(tmp_path, "mixup"))["loss"]


def test_a_result_that_would_mislead_is_noted(tmp_path, caplog):
    watched = LOSS | {"name": "hinge", "top": "hinge", "type": "HingeLoss", "loss_weight": 0}
    grouphead.Solver(job(tmp_path, "mixup", [SCORES, LOSS, watched]), device="cpu")
    assert 'layer "hinge": it does not know that "label"' in caplog.text


def test_an_alpha_of_zero_is_off(tmp_path):
    layers = [SCORES, LOSS | {"type": "HingeLoss"}]
    np.testing.assert_array_equal(after_a_step(job(tmp_path, [{"mixup": 0}], layers))["data"], FED)
