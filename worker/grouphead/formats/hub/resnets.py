"""ResNets, as timm and as transformers lay them out."""

from typing import Any

from grouphead.formats.hub.builder import Builder, rising
from grouphead.formats.hub.configs import (
    Size,
    TimmArguments,
    TimmConfig,
    TransformersConfig,
    processor_transform,
)
from grouphead.formats.pretrained_model import Pretrained

TIMM_NAMES = r"(se|wide_)?resnet\d+[cdst]?(_2)?|(se)?resnext\d+[dt]?_\d+x\d+d"
"""Others of the family blur, stride or normalise in ways that their tensors do not show."""

_MAX_POOL: dict[str, Any] = {"kernel_size": 3, "stride": 2, "pad": 1, "round_mode": "FLOOR"}


class _TimmArguments(TimmArguments):
    layers: Any = None
    channels: Any = None
    cardinality: Any = None
    base_width: Any = None
    stem_width: Any = None


class _TimmConfig(TimmConfig):
    model_args: _TimmArguments = _TimmArguments.model_construct()


def timm_resnet(net: Builder) -> Pretrained:
    config = _TimmConfig.read(net.repository)
    config.require_pool("avg", net.repository)
    x = net.input(*config.pretrained_cfg.input_size)
    if net.has("conv1.0"):
        for index in (0, 3):
            x = net.convolution(f"conv1.{index}", x, stride=1 if index else 2)
            x = net.batch_norm(f"conv1.{index + 1}", x)
            x = net.activation(f"conv1.{index + 2}", x, "relu")
        x = net.convolution("conv1.6", x)
    else:
        x = net.convolution("conv1", x, stride=2)
    x = net.activation("act1", net.batch_norm("bn1", x), "relu")
    x = net.add("maxpool", "Pooling", x, **_MAX_POOL)
    blocks = [block for stage in range(1, 5) for block in net.numbered(f"layer{stage}.")]
    rates = rising(config.model_args.drop_path_rate, len(blocks))
    for block, rate in zip(blocks, rates, strict=True):
        halves = block.endswith(".0") and block != blocks[0]
        x = _timm_block(net, block, x, 2 if halves else 1, rate)
    x = net.dropout("drop", net.global_pool("global_pool", x), config.model_args.drop_rate)
    net.head("fc", x)
    return net.classifier(config.class_names(), config.pretrained_cfg.transform())


def _timm_block(net: Builder, name: str, start: str, stride: int, drop_path: float) -> str:
    is_bottleneck = net.has(f"{name}.conv3")
    x = net.convolution(f"{name}.conv1", start, 1 if is_bottleneck else stride)
    x = net.activation(f"{name}.act1", net.batch_norm(f"{name}.bn1", x), "relu")
    groups = net.shape(f"{name}.conv1.weight", 4)[0] // net.shape(f"{name}.conv2.weight", 4)[1]
    x = net.convolution(f"{name}.conv2", x, stride if is_bottleneck else 1, group=groups)
    x = net.batch_norm(f"{name}.bn2", x)
    if is_bottleneck:
        x = net.activation(f"{name}.act2", x, "relu")
        x = net.batch_norm(f"{name}.bn3", net.convolution(f"{name}.conv3", x))
    if net.has(f"{name}.se.fc1"):
        x = net.squeeze_excite(f"{name}.se", x, ("fc1", "fc2"), ("relu", "sigmoid"))
    x = net.drop_path(f"{name}.drop_path", x, drop_path)
    x = net.sum(f"{name}.add", x, _timm_shortcut(net, f"{name}.downsample", start, stride))
    return net.activation(f"{name}.act{3 if is_bottleneck else 2}", x, "relu")


def _timm_shortcut(net: Builder, name: str, x: str, stride: int) -> str:
    if net.has(f"{name}.2"):
        if stride > 1:
            x = net.add(f"{name}.0", "Pooling", x, pool="AVE", kernel_size=stride, stride=stride)
        return net.batch_norm(f"{name}.2", net.convolution(f"{name}.1", x))
    if stride > 1 or net.has(f"{name}.0"):
        return net.batch_norm(f"{name}.1", net.convolution(f"{name}.0", x, stride))
    return x


class _Config(TransformersConfig):
    num_channels: Size = 3
    depths: tuple[Size, ...] = (3, 4, 6, 3)
    hidden_act: str = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False


def transformers_resnet(net: Builder) -> Pretrained:
    config = _Config.read(net.repository)
    transform = processor_transform(net.repository)
    net.add_prefix("resnet.")
    x = net.input(config.num_channels, *[(transform and transform.crop_size) or 224] * 2)
    x = _unit(net, "resnet.embedder.embedder", x, 2, config.hidden_act)
    x = net.add("resnet.embedder.pooler", "Pooling", x, **_MAX_POOL)
    for index, stage in enumerate(net.numbered("resnet.encoder.stages.", len(config.depths))):
        stride = 2 if index or config.downsample_in_first_stage else 1
        for place, block in enumerate(net.numbered(f"{stage}.layers.", config.depths[index])):
            x = _block(net, block, x, 1 if place else stride, config)
    net.head("classifier.1", net.global_pool("resnet.pooler", x))
    return net.classifier(config.class_names(), transform)


def _block(net: Builder, name: str, start: str, stride: int, config: _Config) -> str:
    units = net.numbered(f"{name}.layer.")
    strided = 1 if len(units) == 3 and not config.downsample_in_bottleneck else 0
    x = start
    for index, unit in enumerate(units):
        # Within a block, transformers has a ReLU whatever `hidden_act` is.
        activation = None if unit == units[-1] else "relu"
        x = _unit(net, unit, x, stride if index == strided else 1, activation)
    if stride > 1 or net.has(f"{name}.shortcut.convolution"):
        start = _unit(net, f"{name}.shortcut", start, stride, None)
    return net.activation(f"{name}.activation", net.sum(f"{name}.add", x, start), config.hidden_act)


def _unit(net: Builder, name: str, x: str, stride: int, activation: str | None) -> str:
    x = net.batch_norm(f"{name}.normalization", net.convolution(f"{name}.convolution", x, stride))
    return net.activation(f"{name}.activation", x, activation) if activation else x
