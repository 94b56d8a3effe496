"""Finds a model's architecture from its config.json, and builds it."""

import re
from collections.abc import Callable

from grouphead.errors import Location
from grouphead.formats.hub import convnexts, efficientnets, gpt2, resnets, vits
from grouphead.formats.hub.builder import Builder
from grouphead.formats.hub.repository import CONFIG, open_repository
from grouphead.formats.pretrained_model import Pretrained

_Architecture = Callable[[Builder], Pretrained]

_TIMM: dict[str, _Architecture] = {
    resnets.TIMM_NAMES: resnets.timm_resnet,
    vits.TIMM_NAMES: vits.timm_vit,
    convnexts.TIMM_NAMES: convnexts.timm_convnext,
    efficientnets.TIMM_NAMES: efficientnets.timm_efficientnet,
}
_TRANSFORMERS: dict[str, _Architecture] = {
    "resnet": resnets.transformers_resnet,
    "vit|deit": vits.transformers_vit,
    "convnext": convnexts.transformers_convnext,
    "efficientnet": efficientnets.transformers_efficientnet,
    "gpt2": gpt2.gpt2,
}


def read_hub(source: str, where: Location | None = None) -> Pretrained:
    """`source` is `hf://OWNER/NAME`, with an optional `@REVISION`, or a folder of the same files.

    The weights may be views of the files. A language model's Input has its greatest length.
    """
    repository = open_repository(source, where)
    config = repository.read_json(CONFIG)
    key, known = (
        ("architecture", _TIMM) if "architecture" in config else ("model_type", _TRANSFORMERS)
    )
    if not isinstance(name := config.get(key), str):
        raise repository.unsupported(
            f'its {CONFIG} names neither timm\'s "architecture" nor transformers\' "model_type"'
        )
    for pattern, build in known.items():
        if re.fullmatch(pattern, name):
            return build(Builder(repository))
    raise repository.unsupported(f'Grouphead does not build the architecture "{name}"')
