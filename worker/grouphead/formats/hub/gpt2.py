"""transformers' GPT-2."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from grouphead.formats.hub.builder import Builder
from grouphead.formats.hub.configs import Config, Epsilon, Rate, Size
from grouphead.formats.pretrained_model import Pretrained

_EMBEDDING, _HEAD = "transformer.wte.weight", "lm_head.weight"


class _Config(Config):
    n_layer: Size = 12
    n_head: Size = 12
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    embd_pdrop: Rate = 0.1
    attn_pdrop: Rate = 0.1
    resid_pdrop: Rate = 0.1
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    add_cross_attention: Literal[False] = False


def gpt2(net: Builder) -> Pretrained:
    config = _Config.read(net.repository)
    net.add_prefix("transformer.")
    # Older releases saved the causal mask.
    net.ignore(r"transformer\.h\.\d+\.attn\.(masked_)?bias")
    words, width = net.shape(_EMBEDDING, 2)
    ids = net.input(net.shape("transformer.wpe.weight", 2)[0])
    options = {"input_dim": words, "num_output": width, "bias_term": False}
    x = net.add("transformer.wte", "Embed", ids, [_EMBEDDING], **options)
    positions = net.parameter("transformer.wpe", "transformer.wpe.weight", 2)
    positions = net.add("transformer.wpe.row", "Reshape", positions, shape=[1], num_axes=0)
    positions = net.add("transformer.wpe.used", "Crop", (positions, x), axis=1)
    x = net.add("transformer.add", "Arithmetic", (x, positions), operation="ADD")
    x = net.dropout("transformer.drop", x, config.embd_pdrop)
    for index, block in enumerate(net.numbered("transformer.h.", config.n_layer)):
        scale = (width / config.n_head) ** -0.5 if config.scale_attn_weights else 1
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        x = _block(net, block, x, scale, config)
    x = net.layer_norm("transformer.ln_f", x, config.layer_norm_epsilon)
    if config.tie_word_embeddings and _has_no_head_of_its_own(net):
        net.ignore(_HEAD)
        net.add(
            "lm_head", "InnerProduct", x, [_EMBEDDING], num_output=words, axis=-1, bias_term=False
        )
    else:
        net.linear("lm_head", x)
    return replace(net.finish(), task="language", has_positions=True)


def _has_no_head_of_its_own(net: Builder) -> bool:
    return _HEAD not in net.tensors or np.array_equal(net.tensors[_HEAD], net.tensors[_EMBEDDING])


def _block(net: Builder, name: str, start: str, scale: float, config: _Config) -> str:
    x = net.layer_norm(f"{name}.ln_1", start, config.layer_norm_epsilon)
    x = net.linear(f"{name}.attn.c_attn", x, transpose=True)
    options: dict[str, Any] = {"scale": scale, "causal": True, "dropout_ratio": config.attn_pdrop}
    x = net.add(f"{name}.attn.heads", "Attention", x, num_heads=config.n_head, **options)
    x = net.linear(f"{name}.attn.c_proj", x, transpose=True)
    x = net.dropout(f"{name}.attn.resid_dropout", x, config.resid_pdrop)
    middle = net.sum(f"{name}.add_1", start, x)
    x = net.layer_norm(f"{name}.ln_2", middle, config.layer_norm_epsilon)
    x = net.linear(f"{name}.mlp.c_fc", x, transpose=True)
    x = net.activation(f"{name}.mlp.act", x, config.activation_function)
    x = net.linear(f"{name}.mlp.c_proj", x, transpose=True)
    x = net.dropout(f"{name}.mlp.dropout", x, config.resid_pdrop)
    return net.sum(f"{name}.add_2", middle, x)
