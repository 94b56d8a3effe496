"""Records what timm and transformers compute. Run it with a Python that has both:

python -m tests.formats.hub.record
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.numpy import load_file, save_file
from timm.models import efficientnet, mobilenetv3
from timm.models._hub import save_for_hf

from tests.formats.hub import models

CLASSES = 5
DROPS = {"drop_rate": 0.3, "drop_path_rate": 0.2}
RESNET = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16), **DROPS}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, **DROPS}
VIT |= {"pos_drop_rate": 0.1, "proj_drop_rate": 0.15, "attn_drop_rate": 0.25}
CONVNEXT = {"depths": (1, 2, 1, 1), "dims": (8, 16, 16, 24), **DROPS}

TIMM = {
    "resnet18": RESNET,
    "resnet26d": RESNET | {"stem_width": 8},
    "seresnext26t_32x4d": RESNET | {"cardinality": 2, "base_width": 32, "stem_width": 8},
    "vit_tiny_patch16_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "deit3_small_patch16_224": VIT,
    "vit_base_patch16_clip_quickgelu_224": VIT,
    "vit_wee_patch16_reg1_gap_256": VIT,
    "convnext_tiny": CONVNEXT,
    "convnext_atto_ols": CONVNEXT,
}
# These take no sizes as arguments, so they are made by timm's generators.
NARROW = {
    "mobilenetv3_small_100": (mobilenetv3._gen_mobilenet_v3, {}),
    "mobilenetv3_large_100": (mobilenetv3._gen_mobilenet_v3, {}),
    "tf_efficientnet_b0": (efficientnet._gen_efficientnet, {"bn_eps": 1e-3, "pad_type": "same"}),
    "efficientnetv2_s": (efficientnet._gen_efficientnetv2_s, {}),
}

NAMES = {"id2label": dict(enumerate(["ant", "bee", "cat", "dog", "eel"]))}
HF_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2], **NAMES}
HF_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
HF_VIT |= {"intermediate_size": 24, "patch_size": 8, "hidden_dropout_prob": 0.1, **NAMES}
HF_VIT |= {"attention_probs_dropout_prob": 0.2}
GPT2 = {"vocab_size": 40, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
GPT2 |= {"embd_pdrop": 0.05, "attn_pdrop": 0.15, "bos_token_id": 0, "eos_token_id": 0}
SQUARE = {"height": 32, "width": 32}


def transformers_cases():
    cropping = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.8)
    odd_resnet = {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "silu"}
    odd_gpt2 = {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True}
    convnext = {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "drop_path_rate": 0.2}
    efficient = {"width_coefficient": 0.1, "depth_coefficient": 0.3, "hidden_dim": 128}
    efficient |= {"image_size": 64, "depthwise_padding": [2]}
    return {
        "resnet": (hf.ResNetForImageClassification, HF_RESNET, cropping),
        "basic-resnet": (hf.ResNetForImageClassification, HF_RESNET | odd_resnet, cropping),
        "vit": (hf.ViTForImageClassification, HF_VIT, hf.ViTImageProcessorPil(size=SQUARE)),
        "deit": (
            hf.DeiTForImageClassificationWithTeacher,
            HF_VIT,
            hf.DeiTImageProcessorPil(size={"height": 40, "width": 40}, crop_size=SQUARE),
        ),
        "convnext": (hf.ConvNextForImageClassification, convnext | NAMES, cropping),
        "efficientnet": (
            hf.EfficientNetForImageClassification,
            efficient | NAMES,
            hf.EfficientNetImageProcessorPil(size={"height": 64, "width": 64}),
        ),
        "gpt2": (hf.GPT2LMHeadModel, GPT2, None),
        "untied-gpt2": (hf.GPT2LMHeadModel, GPT2 | odd_gpt2, None),
    }


def seed_weights(folder):
    shapes = {key: value.shape for key, value in load_file(folder / "model.safetensors").items()}
    tensors = models.tensors_of({"shapes": shapes})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return {"shapes": shapes, "files": files}, tensors


def record_timm(name, folder):
    if name in NARROW:
        generate, options = NARROW[name]
        model = generate(name, 0.25, 0.3, num_classes=CLASSES, **DROPS, **options)
    else:
        model = timm.create_model(name, num_classes=CLASSES, **TIMM[name])
    side = TIMM.get(name, {}).get("img_size", 64)
    model.pretrained_cfg["input_size"] = (3, side, side)
    save_for_hf(model, folder, safe_serialization=True)
    path = folder / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"model_args": TIMM.get(name, DROPS)})
    )
    case, tensors = seed_weights(folder)
    model.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    settings = timm.data.resolve_data_config(case["files"]["config.json"]["pretrained_cfg"])
    case |= sample_of(timm.data.create_transform(**settings)(Image.fromarray(models.picture())))
    case |= results(model, model, case["sample"], CLASSES)
    return case | movements({key: value.numpy() for key, value in model.state_dict().items()})


def record_transformers(kind, options, processor, folder):
    kind(kind.config_class(**options)).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    case, _ = seed_weights(folder)
    model = kind.from_pretrained(folder, attn_implementation="eager")
    if processor:
        case |= sample_of(processor(Image.fromarray(models.picture()))["pixel_values"][0])
    else:
        case["sample"] = [7]
    classes = options.get("vocab_size", CLASSES)
    case |= results(model, lambda x: model(x).logits, case["sample"], classes)
    model.save_pretrained(folder / "trained")
    return case | movements(load_file(folder / "trained" / "model.safetensors"))


def sample_of(image):
    image = np.asarray(image)
    return {"sample": image.shape, "diagonal": image.diagonal(0, 1, 2)[:, ::3].tolist()}


def movements(tensors):
    moved = {key: each for key, each in tensors.items() if each.dtype.kind == "f"}
    return {"movements": {key: models.movement(key, each) for key, each in moved.items()}}


def results(model, scores_of, sample, classes):
    """In float64. Nothing is dropped, but the rates at which it would be are noted."""
    rates, losses = [], []

    def keep(x, p=0.5, training=True, inplace=False):
        rates.extend([p] * bool(training and p))
        return x

    def run(step):
        x, labels = map(torch.tensor, models.batch_for(sample, classes, step))
        return scores_of(x.double() if x.is_floating_point() else x), labels

    torch.nn.functional.dropout = keep
    for module in model.double().modules():
        if hasattr(module, "drop_prob"):
            module.forward = lambda x, module=module: keep(x, module.drop_prob, module.training)
    model.eval()
    scores = run(0)[0].float().tolist()
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), models.RATE)
    for step in range(models.STEPS):
        rates.clear()
        output, labels = run(step)
        loss = torch.nn.functional.cross_entropy(output.flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"scores": scores, "losses": losses, "dropout": rates, "classes": classes}


def main():
    timm.layers.set_fused_attn(False)
    cases = {}
    with tempfile.TemporaryDirectory() as root:
        for name in (*TIMM, *NARROW):
            cases[f"timm-{name}"] = record_timm(name, Path(root, name))
        for name, parts in transformers_cases().items():
            cases[name] = record_transformers(*parts, Path(root, name))
    texts = {name: json.dumps(case).encode() for name, case in cases.items()}
    np.savez_compressed(
        models.RECORDED, **{k: np.frombuffer(v, np.uint8) for k, v in texts.items()}
    )


if __name__ == "__main__":
    main()
