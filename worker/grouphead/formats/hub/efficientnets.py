"""Nets of inverted residual blocks: timm's EfficientNets and MobileNets, and transformers' own."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from grouphead.formats.hub.builder import Builder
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

_Momentum = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class _Family:
    """What the tensors do not show. The first `relu_stages` have a ReLU for the activation.

    `strides` has one for each stage, of which a model may lack the last.
    """

    strides: tuple[int, ...]
    activation: str
    relu_stages: int = 0
    is_mobilenet_v3: bool = False


_USUAL, _SMALL = (1, 2, 2, 2, 1, 2, 1), (2, 2, 2, 1, 2, 1)
_FAMILIES = {
    r"efficientnet_(b\d|l2)|efficientnetv2_(b\d|[sml]|xl|rw_[tsm])": _Family(_USUAL, "silu"),
    r"efficientnet_lite\d|mobilenetv2_\d+d?": _Family(_USUAL, "relu6"),
    r"mobilenetv3_large_\d+d?": _Family(_USUAL, "hard_swish", 3, is_mobilenet_v3=True),
    r"mobilenetv3_small_\d+": _Family(_SMALL, "hard_swish", 2, is_mobilenet_v3=True),
    r"mobilenetv3_large_minimal_\d+": _Family(_USUAL, "relu", is_mobilenet_v3=True),
    r"mobilenetv3_small_minimal_\d+": _Family(_SMALL, "relu", is_mobilenet_v3=True),
}

TIMM_NAMES = f"(tf_)?({'|'.join(_FAMILIES)})"


class _TimmArguments(TimmArguments):
    bn_eps: Epsilon | None = None
    bn_momentum: _Momentum = 0.1
    pad_type: Literal["", "same"] | None = None


class _TimmConfig(TimmConfig):
    model_args: _TimmArguments = _TimmArguments.model_construct()


class _TimmNet:
    """A model that was ported from TensorFlow keeps that one's padding and epsilon."""

    def __init__(self, net: Builder, config: _TimmConfig) -> None:
        name, arguments = config.architecture.removeprefix("tf_"), config.model_args
        is_ported = name != config.architecture
        self.net = net
        self.family = next(each for names, each in _FAMILIES.items() if re.fullmatch(names, name))
        self.pads_same = is_ported if arguments.pad_type is None else arguments.pad_type == "same"
        self.eps = arguments.bn_eps or (1e-3 if is_ported else 1e-5)
        self.momentum = arguments.bn_momentum

    def unit(self, convolution: str, norm: str, x: str, stride: int, function: str | None) -> str:
        net, pad = self.net, None
        if self.pads_same and stride > 1:
            kernel, pad = net.shape(f"{convolution}.weight", 4)[2:], 0
            sizes: dict[str, Any] = {"same_kernel": list(kernel), "same_stride": [stride] * 2}
            x = net.add(f"{convolution}.pad", "Pad", x, **sizes)
        convolve = net.depthwise if convolution.endswith("conv_dw") else net.convolution
        x = net.batch_norm(norm, convolve(convolution, x, stride, pad), self.eps, self.momentum)
        return net.activation(f"{norm}.act", x, function) if function else x

    def block(self, name: str, start: str, stride: int, function: str, drop_path: float) -> str:
        net = self.net
        if net.has(f"{name}.conv"):
            parts = ["conv"]
        elif net.has(f"{name}.conv_exp"):
            parts = ["conv_exp", "conv_pwl"]
        elif net.has(f"{name}.conv_pwl"):
            parts = ["conv_pw", "conv_dw", "conv_pwl"]
        else:
            parts = ["conv_dw", "conv_pw"]
        x, strided = start, "conv_dw" if "conv_dw" in parts else parts[0]
        for number, part in enumerate(parts, 1):
            projects = number == len(parts) > 1
            if projects and net.has(f"{name}.se.conv_reduce"):
                x = self.squeeze_excite(f"{name}.se", x, function)
            step, activation = stride if part == strided else 1, None if projects else function
            x = self.unit(f"{name}.{part}", f"{name}.bn{number}", x, step, activation)
        first, last = (net.shape(f"{name}.{parts[end]}.weight", 4) for end in (0, -1))
        inputs = first[0] if parts[0] == "conv_dw" else first[1]
        # The lone convolution that ends a MobileNetV3 has no shortcut.
        if stride > 1 or inputs != last[0] or (parts == ["conv"] and self.family.is_mobilenet_v3):
            return x
        return net.sum(f"{name}.add", start, net.drop_path(f"{name}.drop_path", x, drop_path))

    def squeeze_excite(self, name: str, x: str, function: str) -> str:
        functions = (
            ("relu", "hard_sigmoid") if self.family.is_mobilenet_v3 else (function, "sigmoid")
        )
        return self.net.squeeze_excite(name, x, ("conv_reduce", "conv_expand"), functions)


def timm_efficientnet(net: Builder) -> Pretrained:
    config = _TimmConfig.read(net.repository)
    config.require_pool("avg", net.repository)
    model, arguments = _TimmNet(net, config), config.model_args
    family = model.family
    x = net.input(*config.pretrained_cfg.input_size)
    x = model.unit("conv_stem", "bn1", x, 2, family.activation)
    stages = [net.numbered(f"{stage}.") for stage in net.numbered("blocks.")][: len(family.strides)]
    blocks = [(index, block) for index, stage in enumerate(stages) for block in stage]
    for place, (stage, block) in enumerate(blocks):
        stride = family.strides[stage] if block.endswith(".0") else 1
        function = "relu" if stage < family.relu_stages else family.activation
        x = model.block(block, x, stride, function, arguments.drop_path_rate * place / len(blocks))
    if family.is_mobilenet_v3:
        x = net.convolution("conv_head", net.global_pool("global_pool", x))
        x = net.activation("act2", x, family.activation)
    else:
        x = net.global_pool("global_pool", model.unit("conv_head", "bn2", x, 1, family.activation))
    net.head("classifier", net.dropout("drop", x, arguments.drop_rate))
    return net.classifier(config.class_names(), config.pretrained_cfg.transform())


class _Config(TransformersConfig):
    num_channels: Size = 3
    image_size: Size = 600
    depth_coefficient: Annotated[float, Field(gt=0, le=100)] = 3.1
    strides: tuple[Literal[1, 2], ...] = (1, 2, 2, 2, 1, 2, 1)
    num_block_repeats: tuple[Size, ...] = (1, 2, 2, 3, 3, 4, 1)
    depthwise_padding: tuple[int, ...] = ()
    hidden_act: str = "swish"
    pooling_type: Literal["mean"] = "mean"
    batch_norm_eps: Epsilon = 1e-3
    batch_norm_momentum: _Momentum = 0.99
    dropout_rate: Rate = 0.5
    drop_connect_rate: Rate = 0.2

    def norm(self, net: Builder, name: str, x: str) -> str:
        return net.batch_norm(name, x, self.batch_norm_eps, self.batch_norm_momentum)


def transformers_efficientnet(net: Builder) -> Pretrained:
    config = _Config.read(net.repository)
    transform = processor_transform(net.repository)
    net.add_prefix("efficientnet.")
    repeats = [math.ceil(config.depth_coefficient * each) for each in config.num_block_repeats]
    blocks = net.numbered("efficientnet.encoder.blocks.", sum(repeats))
    # A stage's first block has its stride, and no shortcut.
    firsts = {sum(repeats[:stage]): stride for stage, stride in enumerate(config.strides)}
    name = "efficientnet.embeddings"
    x = net.input(config.num_channels, config.image_size, config.image_size)
    x = net.add(f"{name}.padding", "Pad", x, before=[0, 0], after=[1, 1])
    x = config.norm(net, f"{name}.batchnorm", net.convolution(f"{name}.convolution", x, 2, 0))
    x = net.activation(f"{name}.activation", x, config.hidden_act)
    for place, block in enumerate(blocks):
        start = x
        x = _branch(net, block, x, firsts.get(place, 1), place in config.depthwise_padding, config)
        if place not in firsts:
            rate = config.drop_connect_rate * place / len(blocks)
            x = net.sum(f"{block}.add", start, net.dropout(f"{block}.projection.dropout", x, rate))
    name = "efficientnet.encoder.top"
    x = config.norm(net, f"{name}_bn", net.convolution(f"{name}_conv", x))
    x = net.activation(f"{name}_activation", x, config.hidden_act)
    x = net.dropout("dropout", net.global_pool("efficientnet.pooler", x), config.dropout_rate)
    net.head("classifier", x)
    return net.classifier(config.class_names(), transform)


def _branch(net: Builder, name: str, x: str, stride: int, is_even: bool, config: _Config) -> str:
    """Unless `is_even`, a strided convolution has less padding before the image than after it."""
    if net.has(f"{name}.expansion.expand_conv"):
        x = net.convolution(f"{name}.expansion.expand_conv", x)
        # This one alone is not given the config's momentum.
        x = net.batch_norm(f"{name}.expansion.expand_bn", x, config.batch_norm_eps)
        x = net.activation(f"{name}.expansion.expand_act", x, config.hidden_act)
    part, pad = f"{name}.depthwise_conv.depthwise", None
    if stride > 1 and not is_even:
        half, pad = net.shape(f"{part}_conv.weight", 4)[2] // 2, 0
        x = net.add(f"{part}_conv_pad", "Pad", x, before=[half - 1] * 2, after=[half] * 2)
    x = config.norm(net, f"{part}_norm", net.depthwise(f"{part}_conv", x, stride, pad))
    x = net.activation(f"{part}_act", x, config.hidden_act)
    functions = (config.hidden_act, "sigmoid")
    x = net.squeeze_excite(f"{name}.squeeze_excite", x, ("reduce", "expand"), functions)
    x = net.convolution(f"{name}.projection.project_conv", x)
    return config.norm(net, f"{name}.projection.project_bn", x)
