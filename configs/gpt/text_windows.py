"""A data source that cuts a text into runs of bytes."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


class TextWindows:
    """A sample is `length` bytes, and its label is the byte that follows each of them.

    The text is the file at `path`, or else the reference manual that comes with Python. Every
    tenth page of 4,096 bytes is for the `test` part, and the others are for the `train` part.
    """

    def __init__(self, part, length, path=None):
        if part not in ("train", "test"):
            raise ValueError(f'part is "train" or "test", not "{part}"')
        text = Path(path).expanduser().read_bytes() if path else _manual()
        text = np.frombuffer(text, np.uint8)
        is_held_out = np.arange(len(text)) // 4096 % 10 == 9
        self.text, self.length = text[is_held_out == (part == "test")], length
        if len(self.text) <= length:
            raise ValueError(f"{len(text):,} bytes leave no sample to {part} on; use a longer text")

    def __len__(self):
        return (len(self.text) - 1) // self.length

    def sample(self, index, rng):
        window = self.text[index * self.length :][: self.length + 1]
        return window[:-1], window[1:]


def _manual():
    """Its topics overlap, so a paragraph that came twice could be in both parts."""
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
