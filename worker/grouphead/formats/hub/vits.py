"""Vision transformers, DeiT's among them, as timm and as transformers lay them out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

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

# No tensor shows the number of heads.
_HEADS = {"tiny": 3, "xsmall": 4, "wee": 4, "little": 5, "small": 6, "medium": 8, "mediumd": 8}
_HEADS |= {"betwixt": 10, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}
_SIZE = f"({'|'.join(_HEADS)})"

TIMM_NAMES = "|".join(
    (
        rf"(vit|deit3?)_{_SIZE}_(distilled_)?patch\d+_(clip_(quickgelu_)?)?\d+(_miil)?",
        r"vit_(small|base|large)_patch14_(reg4_)?dinov2",
        r"vit_(wee|little|mediumd?|betwixt)_patch16_(reg\d_)?gap_\d+",
        rf"flexivit_{_SIZE}",
    )
)


class _TimmArguments(TimmArguments):
    img_size: Any = None
    patch_size: Any = None
    embed_dim: Any = None
    depth: Any = None
    mlp_ratio: Any = None
    qkv_bias: Any = None
    init_values: Any = None
    fc_norm: Any = None
    num_heads: Size | None = None
    global_pool: Literal["token", "avg"] | None = None
    pos_drop_rate: Rate = 0
    proj_drop_rate: Rate = 0
    attn_drop_rate: Rate = 0


class _TimmConfig(TimmConfig):
    model_args: _TimmArguments = _TimmArguments.model_construct()

    @property
    def eps(self) -> float:
        return 1e-5 if "_clip_" in self.architecture else 1e-6


def timm_vit(net: Builder) -> Pretrained:
    config = _TimmConfig.read(net.repository)
    arguments, size = config.model_args, config.pretrained_cfg.input_size
    pool = arguments.global_pool or ("avg" if "_gap_" in config.architecture else "token")
    config.require_pool(pool, net.repository)
    tokens = [key for key in ("cls_token", "dist_token", "reg_token") if key in net.tensors]
    x = _embedding(net, "patch_embed.proj", size, tokens, "pos_embed")
    x = net.dropout("pos_drop", x, arguments.pos_drop_rate)
    x = _norm_if_any(net, "norm_pre", x, config.eps)
    blocks = net.numbered("blocks.")
    for block, rate in zip(blocks, rising(arguments.drop_path_rate, len(blocks)), strict=True):
        x = _timm_block(net, block, x, rate, config)
    if not net.has("fc_norm"):
        x = net.layer_norm("norm", x, config.eps)
    if "dist_token" in tokens:
        _two_heads(net, x, ("head", "head_dist"), arguments.drop_rate)
    else:
        if pool == "avg":
            x = net.add("patches", "Narrow", x, start=_count(net, tokens))
            x = net.add("pool", "ReduceAxes", x, operation="MEAN", axes=[1])
        else:
            x = net.add("pool", "Narrow", x, stop=1)
        x = _norm_if_any(net, "fc_norm", x, config.eps)
        net.head("head", net.dropout("head_drop", x, arguments.drop_rate))
    model = net.classifier(config.class_names(), config.pretrained_cfg.transform())
    return replace(model, has_positions=True)


def _timm_block(net: Builder, name: str, start: str, drop_path: float, config: _TimmConfig) -> str:
    arguments = config.model_args
    heads = arguments.num_heads or _HEADS[config.architecture.split("_")[1]]
    x = net.linear(f"{name}.attn.qkv", net.layer_norm(f"{name}.norm1", start, config.eps))
    x = net.add(
        f"{name}.attn.heads",
        "Attention",
        x,
        num_heads=heads,
        dropout_ratio=arguments.attn_drop_rate,
    )
    x = net.linear(f"{name}.attn.proj", x)
    x = net.dropout(f"{name}.attn.proj_drop", x, arguments.proj_drop_rate)
    x = net.layer_scale(f"{name}.ls1", x, f"{name}.ls1.gamma", -1)
    middle = net.sum(f"{name}.add1", start, net.drop_path(f"{name}.drop_path1", x, drop_path))
    x = net.linear(f"{name}.mlp.fc1", net.layer_norm(f"{name}.norm2", middle, config.eps))
    function = "quick_gelu" if "quickgelu" in config.architecture else "gelu"
    x = net.activation(f"{name}.mlp.act", x, function)
    x = net.linear(f"{name}.mlp.fc2", net.dropout(f"{name}.mlp.drop1", x, arguments.proj_drop_rate))
    x = net.dropout(f"{name}.mlp.drop2", x, arguments.proj_drop_rate)
    x = net.layer_scale(f"{name}.ls2", x, f"{name}.ls2.gamma", -1)
    return net.sum(f"{name}.add2", middle, net.drop_path(f"{name}.drop_path2", x, drop_path))


def _norm_if_any(net: Builder, name: str, x: str, eps: float) -> str:
    return net.layer_norm(name, x, eps) if net.has(name) else x


class _Config(TransformersConfig):
    model_type: str
    image_size: Size | tuple[Size, Size] = 224
    num_channels: Size = 3
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    hidden_dropout_prob: Rate = 0
    attention_probs_dropout_prob: Rate = 0


def transformers_vit(net: Builder) -> Pretrained:
    config = _Config.read(net.repository)
    base, size = config.model_type, config.image_size
    transform = processor_transform(net.repository)
    net.add_prefix(f"{base}.")
    # A classifier of transformers' has no use for these either.
    net.ignore(rf"{base}\.(pooler\.dense\.\w+|embeddings\.mask_token)")
    tokens = ("cls_token", "distillation_token") if base == "deit" else ("cls_token",)
    x = _embedding(
        net,
        f"{base}.embeddings.patch_embeddings.projection",
        (config.num_channels, *((size, size) if isinstance(size, int) else size)),
        [f"{base}.embeddings.{token}" for token in tokens],
        f"{base}.embeddings.position_embeddings",
    )
    x = net.dropout(f"{base}.embeddings.dropout", x, config.hidden_dropout_prob)
    for block in net.numbered(f"{base}.encoder.layer.", config.num_hidden_layers):
        x = _block(net, block, x, config)
    x = net.layer_norm(f"{base}.layernorm", x, config.layer_norm_eps)
    if net.has("distillation_classifier"):
        _two_heads(net, x, ("cls_classifier", "distillation_classifier"), 0)
    else:
        net.head("classifier", net.add(f"{base}.pool", "Narrow", x, stop=1))
    return replace(net.classifier(config.class_names(), transform), has_positions=True)


def _block(net: Builder, name: str, start: str, config: _Config) -> str:
    x = net.layer_norm(f"{name}.layernorm_before", start, config.layer_norm_eps)
    x = net.add(
        f"{name}.attention.attention.heads",
        "Attention",
        [net.linear(f"{name}.attention.attention.{part}", x) for part in ("query", "key", "value")],
        num_heads=config.num_attention_heads,
        dropout_ratio=config.attention_probs_dropout_prob,
    )
    x = net.linear(f"{name}.attention.output.dense", x)
    x = net.dropout(f"{name}.attention.output.dropout", x, config.hidden_dropout_prob)
    middle = net.sum(f"{name}.add1", start, x)
    x = net.layer_norm(f"{name}.layernorm_after", middle, config.layer_norm_eps)
    x = net.linear(f"{name}.intermediate.dense", x)
    x = net.activation(f"{name}.intermediate.intermediate_act_fn", x, config.hidden_act)
    x = net.linear(f"{name}.output.dense", x)
    x = net.dropout(f"{name}.output.dropout", x, config.hidden_dropout_prob)
    return net.sum(f"{name}.add2", middle, x)


def _embedding(
    net: Builder, projection: str, image: Sequence[int], tokens: Sequence[str], positions: str
) -> str:
    """The learned tokens and then the patches. There are positions for both, or for the patches."""
    patch = net.shape(f"{projection}.weight", 4)[2]
    patches, places = (image[1] // patch) * (image[2] // patch), net.shape(positions, 3)[1]
    if places not in (patches, patches + _count(net, tokens)):
        raise net.repository.unsupported(
            f'"{positions}" has {places} positions, but an image of {image[1]} x {image[2]} has '
            f"{patches} patches"
        )
    x = net.convolution(projection, net.input(*image), stride=patch, pad=0)
    x = net.add(f"{projection}.flatten", "Flatten", x, axis=2)
    x = net.add(f"{projection}.transpose", "Permute", x, order=[0, 2, 1])
    if places == patches:
        x = _with_positions(net, x, positions)
    copies = [
        net.add(f"{key}.copies", "Flatten", net.parameter(key, key, 3, [x]), axis=1, end_axis=2)
        for key in tokens
    ]
    if copies:
        x = net.add(f"{tokens[0]}.concat", "Concat", [*copies, x])
    return x if places == patches else _with_positions(net, x, positions)


def _with_positions(net: Builder, x: str, key: str) -> str:
    return net.add(f"{key}.add", "Arithmetic", (x, net.parameter(key, key, 3)), operation="ADD")


def _count(net: Builder, tokens: Sequence[str]) -> int:
    return sum(net.shape(key, 3)[1] for key in tokens)


def _two_heads(net: Builder, x: str, names: Sequence[str], dropout: float) -> None:
    """A distilled DeiT takes the mean of the scores of its first two tokens."""
    for index, name in enumerate(names):
        token = net.add(f"pool{index + 1}", "Narrow", x, start=index, stop=index + 1)
        net.head(name, net.dropout(f"head_drop{index + 1}", token, dropout))
    net.add("mean_of_heads", "Eltwise", names, coeff=[0.5, 0.5])
