"""Has a language model continue a text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from grouphead.data.tokens import load_decoder, load_tokenizer
from grouphead.deployment.labels import class_scores
from grouphead.deployment.models import Model, open_model
from grouphead.errors import InputError
from grouphead.runtime.net import Net
from grouphead.spec.files import StrPath

_END_MARKS = ("<|endoftext|>", "</s>")


def generate(
    model: StrPath,
    prompt: str,
    *,
    weights: StrPath | None = None,
    tokens: int = 50,
    temperature: float = 0,
    seed: int = 0,
    device: str = "auto",
) -> str:
    """What follows `prompt`, by a model that was trained on `text`, or a pretrained language model.

    At `temperature` 0 each token is the likeliest, and otherwise it is drawn, as `seed` decides.
    """
    opened = open_model(model, weights)
    return continuations(opened, [prompt], tokens, temperature, seed, device)[0]


def continuations(
    model: Model, prompts: Sequence[str], tokens: int, temperature: float, seed: int, device: str
) -> list[str]:
    if tokens < 1 or not 0 <= temperature < math.inf or seed < 0:
        raise InputError("tokens must be 1 or more, and temperature and seed 0 or more")
    encode, decode, ends = _vocabulary(model)
    texts = encode(list(prompts))
    if not all(texts):
        raise InputError("the prompt is empty; give the model some text to go on from")
    scores, name = class_scores(model), model.main_input
    net = _net_for(model, max(map(len, texts)) + tokens - 1, device)
    window, results = net.blobs[name].shape[1], []
    for prompt in texts:
        ids, numbers = list(prompt), np.random.default_rng(seed)
        for _ in range(tokens):
            # No place sees a later one, so what fills the rest of the window does not matter.
            seen, given = ids[-window:], np.zeros((1, window), np.float32)
            given[0, : len(seen)] = seen
            values = net.forward({name: given}, blobs=[scores.blob])[scores.blob]
            logits = np.moveaxis(values, scores.axis, -1).reshape(window, -1)[len(seen) - 1]
            if np.isnan(logits).any():
                raise InputError(
                    f'blob "{scores.blob}" is NaN; check the weights and the tokenizer'
                )
            logits = logits[: 256 if model.tokenizer is None else None].astype(np.float64)
            noise = temperature * numbers.gumbel(size=len(logits))
            if (chosen := int((logits + noise).argmax())) in ends:
                break
            ids.append(chosen)
        # A token's spelling may depend on those before it.
        before, whole = decode(prompt), decode(ids)
        results.append(
            whole[len(before) :] if whole.startswith(before) else decode(ids[len(prompt) :])
        )
    return results


def _vocabulary(
    model: Model,
) -> tuple[Callable[[list[str]], list[list[int]]], Callable[[list[int]], str], set[int]]:
    """How to encode and to decode, and the tokens that end a text."""
    if not model.reads_text:
        raise InputError(
            "this model does not continue text; give one that was trained on the format text, or a "
            "pretrained language model"
        )
    if model.tokenizer is None:
        return (
            lambda texts: [list(text.encode(errors="replace")) for text in texts],
            lambda ids: bytes(ids).decode(errors="replace"),
            set(),
        )
    encode = load_tokenizer(model.tokenizer, None)
    ends = {ids[0] for ids in encode(list(_END_MARKS)) if len(ids) == 1}
    decode = load_decoder(model.tokenizer)
    return encode, decode, {each for each in ends if decode([each]) in _END_MARKS}


def _net_for(model: Model, length: int, device: str) -> Net:
    """One for only so many tokens, if the net takes fewer than its own. It ends at the scores."""
    blob, layers, feed = class_scores(model).blob, model.net.layers, model.feeds[model.main_input]
    end = max(at for at, layer in enumerate(layers) if blob in layer.top) + 1
    model = replace(model, net=model.net.model_copy(update={"layers": layers[:end]}))
    own = (feed.sample or (length,))[0]
    try:
        return model.build({model.main_input: (1, min(length, own))}, device, [blob])
    except InputError:
        return model.build({model.main_input: (1, own)}, device, [blob])
