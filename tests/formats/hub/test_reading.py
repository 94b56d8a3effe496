"""The files as people have them, and what is said when they are wrong."""

import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

import grouphead
from grouphead.errors import InputError, Location
from grouphead.formats.hub.reading import read_hub
from grouphead.formats.pretrained import with_classes
from tests.formats.hub import models

RESNET = "timm-resnet18"


def tensors(name):
    return models.tensors_of(models.recorded(name))


def by_key(model):
    return {
        param.name: blob
        for layer in model.net.layers
        for param, blob in zip(layer.param, model.weights.get(layer.name, ()), strict=False)
    }


def refusal(folder):
    with pytest.raises(InputError) as caught:
        read_hub(str(folder), Location("job.yaml", 2))
    return str(caught.value)


def test_layers_have_the_modules_names_and_classes_their_own(tmp_path):
    model = read_hub(str(models.write_model(tmp_path, RESNET, label_names=list("abcde"))))
    assert list(model.weights)[:4] == ["conv1", "bn1", "layer1.0.conv1", "layer1.0.bn1"]
    assert (model.head, model.task, model.class_names) == ("fc", "classify", tuple("abcde"))
    assert list(model.files) == ["config.json"]
    assert read_hub(str(models.write_model(tmp_path, "vit"))).class_names[:2] == ("ant", "bee")


def test_timms_first_config_format_is_read(tmp_path):
    folder = models.write_model(tmp_path, RESNET)
    flat = {"architecture": "resnet18", "input_size": [3, 96, 96], "labels": list("vwxyz")}
    (folder / "config.json").write_text(json.dumps(flat | {"crop_pct": 0.75}), "utf-8-sig")
    model = read_hub(str(folder))
    assert (model.preprocessing.resize, model.class_names) == ((128,), tuple("vwxyz"))


def test_shards_in_half_precision_are_joined(tmp_path):
    folder, stored = models.write_model(tmp_path, "gpt2"), tensors("gpt2")
    (folder / "model.safetensors").unlink()
    files = {key: f"part{index % 2}.safetensors" for index, key in enumerate(stored)}
    for name in set(files.values()):
        save_file({k: np.float16(v) for k, v in stored.items() if files[k] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    read = by_key(read_hub(str(folder)))
    assert read.keys() == stored.keys()
    for key, values in read.items():
        np.testing.assert_array_equal(values, np.float32(np.float16(stored[key])), strict=True)
    (folder / "part1.safetensors").unlink()
    assert "it has no part1.safetensors; copy all the files" in refusal(folder)


def test_bfloat16_is_the_upper_half_of_a_float(tmp_path):
    stored = tensors("gpt2")
    halves = {key: (each.view(np.uint32) >> 16).astype(np.uint16) for key, each in stored.items()}
    path = models.write_model(tmp_path, "gpt2", halves) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = content[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
    for key, values in by_key(read_hub(str(tmp_path))).items():
        np.testing.assert_allclose(values, stored[key], rtol=2**-7)


def test_a_model_with_no_head_gets_a_fresh_one(tmp_path):
    body = {k.removeprefix("vit."): v for k, v in tensors("vit").items() if k.startswith("vit.")}
    body["pooler.dense.weight"] = np.ones((16, 16), np.float32)
    model = read_hub(str(models.write_model(tmp_path, "vit", body)))
    net = grouphead.Net(with_classes(model, 3, None).net, model.weights, device="reference")
    assert (net.weight_report.fresh, model.class_names) == (("classifier",), ())
    assert net.params["classifier"][0].data.any()


def test_both_heads_of_a_distilled_deit_are_replaced(tmp_path):
    model = with_classes(read_hub(str(models.write_model(tmp_path, "deit"))), 3, None)
    net = grouphead.Net(model.net, model.weights, device="reference")
    assert net.weight_report.fresh == ("cls_classifier", "distillation_classifier")
    assert net.forward()["scores"].shape == (1, 3)


def test_gpt2_is_read_with_the_keys_of_its_first_release(tmp_path):
    case = models.recorded("gpt2")
    stored = {key.removeprefix("transformer."): each for key, each in tensors("gpt2").items()}
    stored["h.0.attn.bias"] = np.ones((1, 1, 12, 12), np.uint8)
    model = read_hub(str(models.write_model(tmp_path, "gpt2", stored)))
    net = grouphead.Net(model.net, model.weights, device="reference")
    data, _ = models.batch_for(case["sample"], case["classes"], 0)
    scores = net.forward(data=data[:, :3])["scores"]
    np.testing.assert_allclose(scores, np.array(case["scores"])[:, :3], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("vit", {"model_type": "swin"}, 'does not build the architecture "swin"'),
        (RESNET, {"architecture": "resnetblur18"}, 'the architecture "resnetblur18"'),
        (RESNET, {"architecture": None}, "names neither"),
        (RESNET, {"model_args": {"output_stride": 8}}, '"model_args.output_stride" is 8'),
        (RESNET, {"global_pool": "max"}, "\"global_pool\" is 'max'"),
        ("gpt2", {"add_cross_attention": True}, '"add_cross_attention" is True'),
        ("gpt2", {"activation_function": "mish"}, 'no activation "mish"'),
        ("vit", {"image_size": 64}, "has 17 positions, but an image of 64 x 64 has 64 patches"),
    ],
)
def test_an_unknown_variant_is_sent_through_onnx(tmp_path, name, changes, cause):
    message = refusal(models.write_model(tmp_path, name, **changes))
    assert message.startswith(f'job.yaml:2: model "{tmp_path}": ')
    assert cause in message
    assert "export it to ONNX" in message


def test_a_tensor_too_many_or_too_few_is_refused(tmp_path):
    stored = tensors(RESNET)
    more = stored | {"layer1.0.eca.conv.weight": np.ones(3, np.float32)}
    assert 'have "layer1.0.eca.conv.weight"' in refusal(models.write_model(tmp_path, RESNET, more))
    quantised = stored | {"conv1.weight": np.int8(stored["conv1.weight"])}
    assert "not quantised" in refusal(models.write_model(tmp_path, RESNET, quantised))
    del stored["layer2.0.bn1.running_var"]
    message = refusal(models.write_model(tmp_path, RESNET, stored))
    assert 'no "layer2.0.bn1.running_var"' in message
    message = refusal(models.write_model(tmp_path, "gpt2", n_layer=3))
    assert 'have 2 of "transformer.h.N", but its config.json says 3' in message


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda old: old[:-9], "is truncated or damaged"),
        ("model.safetensors", lambda old: b"", "is truncated or damaged"),
        ("model.safetensors", lambda old: b"version https://git-lfs.x/spec/v1\n", "git lfs pull"),
        ("model.safetensors", None, "pickled weights such as pytorch_model.bin are never read"),
        ("config.json", None, "it has no config.json"),
        ("config.json", lambda old: old[:-9], "is not valid JSON"),
        ("config.json", lambda old: b"[]", "must hold a JSON object"),
        ("config.json", lambda old: old.replace(b'"n_head": 2', b'"n_head": 0'), '"n_head" is 0'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, change, cause):
    path = models.write_model(tmp_path, "gpt2") / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("vit", {"format": "npz", "transform": {"crop_size": 48}}, "takes only 32 x 32"),
        ("gpt2", {"format": "text", "tokenizer": None, "length": 13}, "has only 12 positions"),
    ],
)
def test_data_must_fit_the_models_positions(tmp_path, name, source, cause):
    net = {"pretrained": str(models.write_model(tmp_path, name))}
    job = {"net": net, "data": {"train": source | {"path": "config.json"}}, "batch_size": 1}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"solver": {"base_lr": 1, "max_iter": 1}}))
    with pytest.raises(InputError, match=cause):
        grouphead.load_job(tmp_path / "job.yaml")
