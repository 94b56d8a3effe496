"""ConvNeXt, as timm and as transformers lay it out."""

from typing import Any, NamedTuple

import numpy as np

from grouphead.formats.hub.builder import Builder, rising
from grouphead.formats.hub.configs import (
    Epsilon,
    Rate,
    Size,
    TimmArguments,
    TimmConfig,
    TransformersConfig,
    processor_transform,
)
from grouphead.formats.pretrained_model import Pretrained

TIMM_NAMES = r"convnext_((atto|femto|pico|nano)(_ols)?|tiny(_hnf)?|small|base|x*large|large_mlp)"


class _Parts(NamedTuple):
    """What a library calls the modules of a block."""

    depthwise: str
    norm: str
    widen: str
    activation: str
    narrow: str
    scale: str


_TIMM = _Parts("conv_dw", "norm", "mlp.fc1", "mlp.act", "mlp.fc2", "gamma")
_TRANSFORMERS = _Parts("dwconv", "layernorm", "pwconv1", "act", "pwconv2", "layer_scale_parameter")


class _TimmArguments(TimmArguments):
    depths: Any = None
    dims: Any = None
    ls_init_value: Any = None
    conv_mlp: Any = None


class _TimmConfig(TimmConfig):
    model_args: _TimmArguments = _TimmArguments.model_construct()


def timm_convnext(net: Builder) -> Pretrained:
    config = _TimmConfig.read(net.repository)
    config.require_pool("avg", net.repository)
    eps = 1e-5 if config.architecture.endswith("xxlarge") else 1e-6
    x = net.input(*config.pretrained_cfg.input_size)
    if config.architecture.endswith("_ols"):
        x = net.convolution("stem.1", net.convolution("stem.0", x, stride=2), stride=2)
        x = net.layer_norm("stem.2", x, eps, axis=1)
    else:
        x = net.layer_norm("stem.1", _patches(net, "stem.0", x), eps, axis=1)
    stages = {stage: net.numbered(f"{stage}.blocks.") for stage in net.numbered("stages.")}
    rates = iter(rising(config.model_args.drop_path_rate, sum(map(len, stages.values()))))
    for index, (stage, blocks) in enumerate(stages.items()):
        x = _downsample(net, f"{stage}.downsample", x, eps) if index else x
        for block in blocks:
            x = _block(net, block, x, _TIMM, eps, "gelu", next(rates))
    if config.architecture.endswith("_hnf"):
        x = net.global_pool("head.global_pool", net.layer_norm("norm_pre", x, eps, axis=1))
    else:
        x = net.layer_norm("head.norm", net.global_pool("head.global_pool", x), eps, axis=1)
    if net.has("head.pre_logits.fc"):
        x = net.activation("head.pre_logits.act", net.linear("head.pre_logits.fc", x, 1), "gelu")
    net.head("head.fc", net.dropout("head.drop", x, config.model_args.drop_rate))
    return net.classifier(config.class_names(), config.pretrained_cfg.transform())


class _Config(TransformersConfig):
    num_channels: Size = 3
    depths: tuple[Size, ...] = (3, 3, 9, 3)
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    drop_path_rate: Rate = 0


def transformers_convnext(net: Builder) -> Pretrained:
    config = _Config.read(net.repository)
    transform = processor_transform(net.repository)
    net.add_prefix("convnext.")
    # Only the last normalisation heeds `layer_norm_eps`.
    eps = 1e-6
    x = net.input(config.num_channels, *[(transform and transform.crop_size) or 224] * 2)
    x = _patches(net, "convnext.embeddings.patch_embeddings", x)
    x = net.layer_norm("convnext.embeddings.layernorm", x, eps, axis=1)
    stages = net.numbered("convnext.encoder.stages.", len(config.depths))
    blocks = [net.numbered(f"{s}.layers.", n) for s, n in zip(stages, config.depths, strict=True)]
    rates = iter(rising(config.drop_path_rate, sum(config.depths)))
    for index, stage in enumerate(stages):
        x = _downsample(net, f"{stage}.downsampling_layer", x, eps) if index else x
        for block in blocks[index]:
            x = _block(net, block, x, _TRANSFORMERS, eps, config.hidden_act, next(rates))
    x = net.global_pool("convnext.pool", x)
    net.head("classifier", net.layer_norm("convnext.layernorm", x, config.layer_norm_eps, axis=1))
    return net.classifier(config.class_names(), transform)


def _patches(net: Builder, name: str, x: str) -> str:
    return net.convolution(name, x, stride=net.shape(f"{name}.weight", 4)[2], pad=0)


def _downsample(net: Builder, name: str, x: str, eps: float) -> str:
    return _patches(net, f"{name}.1", net.layer_norm(f"{name}.0", x, eps, axis=1))


def _block(
    net: Builder, name: str, start: str, parts: _Parts, eps: float, function: str, drop_path: float
) -> str:
    parts = _Parts(*(f"{name}.{part}" for part in parts))
    x = net.depthwise(parts.depthwise, start)
    # timm's smallest models have convolutions here, and all others have matrices.
    is_linear = np.ndim(net.tensors.get(f"{parts.widen}.weight", 0)) == 2
    product, axis = (net.linear, -1) if is_linear else (net.convolution, 1)
    if is_linear:
        x = net.add(f"{name}.channels_last", "Permute", x, order=[0, 2, 3, 1])
    x = product(parts.widen, net.layer_norm(parts.norm, x, eps, axis))
    x = product(parts.narrow, net.activation(parts.activation, x, function))
    x = net.layer_scale(parts.scale, x, parts.scale, axis)
    if is_linear:
        x = net.add(f"{name}.channels_first", "Permute", x, order=[0, 3, 1, 2])
    return net.sum(f"{name}.add", start, net.drop_path(f"{name}.drop_path", x, drop_path))
