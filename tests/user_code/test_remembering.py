"""Which layers' forward passes depend on earlier ones."""

import textwrap

import pytest

from grouphead.user_code.remembering import remembers_passes

LAYER = """
import numpy as np
SEEN, COUNT, SCALE = [], 0, np.ones(1)

class Base:
    def forward(self, bottom, top):
        self.diff[...] = bottom[0].data - bottom[1].data

class Layer(Base):
    def reshape(self, bottom, top):
        self.scratch = np.zeros(3)
        top[0].reshape(1)

    def count(self):
        self.passes += 1

    def forward(self, bottom, top):
        x = bottom[0].data
"""


def layer_with(body, folder):
    file = folder / "layer.py"
    file.write_text(LAYER + textwrap.indent(body, " " * 8))
    names = {}
    exec(compile(file.read_text(), file, "exec"), names)
    return names["Layer"]


@pytest.mark.parametrize(
    "body",
    [
        "self.seen.append(x.copy())",
        "self.hist[x.argmax()] += 1",
        "self.total = self.total + x.sum()",
        "self.total = getattr(self, 'total', 0) + 1",
        "hist = self.hist\nhist += x",
        "for meter in self.meters:\n    meter.add(x)",
        "top[0].data[0] = self.meter.update(x)",
        "top[0].data[0] = x.sum() - self.last\nself.last = x.sum()",
        "if x.any():\n    self.best = x.max()\ntop[0].data[0] = self.best",
        "self.count()",
        "top[0].data[...] += x.sum()",
        "SEEN.append(x)",
        "global COUNT\nCOUNT = COUNT + 1",
        "np.add(self.total, x, out=self.total)",
        "self.blobs[0].data[...] = 0.9 * self.blobs[0].data + x.mean()",
    ],
)
def test_a_layer_that_gathers_over_passes_is_found(body, tmp_path):
    assert remembers_passes(layer_with(body, tmp_path))


@pytest.mark.parametrize(
    "body",
    [
        "self.diff[...] = x - 1\ntop[0].data[...] = np.sum(self.diff**2) * SCALE.max()",
        "super().forward(bottom, top)\nself.diff *= self.weights.reshape(-1)",
        "Base.forward(self, bottom, top)\ntop[0].data[0] = self.diff.sum()",
        "self.scratch[0] += 1\ntop[0].data[0] = self.scratch.sum()",
        "if self.wide:\n    self.y = x\nelse:\n    self.y = -x\ntop[0].data[0] = self.y.sum()",
        "rows = []\nfor row in x:\n    rows.append(self.xp.tanh(row))",
        "top[0].data[...] = 0\nfor row in x:\n    top[0].data[0] += row.sum()",
        "self.mask.fill(0)\nself.mask[x > 0] = self.options.get('gain')",
    ],
)
def test_a_cache_for_backward_is_no_memory(body, tmp_path):
    assert not remembers_passes(layer_with(body, tmp_path))


def test_a_layer_with_no_source_is_taken_to_remember():
    names = {}
    exec("class Layer:\n    def forward(self, bottom, top): pass", names)
    assert remembers_passes(names["Layer"])
