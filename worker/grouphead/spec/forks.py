"""The forks of Caffe that a net can say it was written for."""

import os
from typing import Literal, get_args

from grouphead.errors import InputError, suggest
from grouphead.spec.base import Lower

FORK_VARIABLE = "GROUPHEAD_CAFFE_FORK"
TYPES_VARIABLE = "GROUPHEAD_CAFFE_LAYERS"

ForkName = Lower[
    Literal[
        "bvlc",
        "caffe-face",
        "deeplab",
        "enet",
        "faster-rcnn",
        "fcn",
        "hed",
        "nvcaffe",
        "pspnet",
        "r-fcn",
        "segnet",
        "senet",
        "shufflenet",
        "sphereface",
        "ssd",
    ]
]
FORKS = get_args(get_args(ForkName)[0])


def fork_of_environment() -> str | None:
    """It is read with a net's file. The net then carries it, to workers and into output folders."""
    name = os.environ.get(FORK_VARIABLE, "").strip().lower()
    if name and name not in FORKS:
        raise InputError(f'{FORK_VARIABLE} names an unknown fork, "{name}"; {suggest(name, FORKS)}')
    return name or None


def how_to_set(*forks: str) -> str:
    return f"set net.fork, or {FORK_VARIABLE}, to {' or '.join(forks)}"
