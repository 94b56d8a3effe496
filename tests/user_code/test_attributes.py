import numpy as np
import pytest

from grouphead.user_code.attributes import carried_attributes


class Descends:
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.gain

    def backward(self, top, propagate_down, bottom):
        self.gain -= (top[0].diff * bottom[0].data).sum()


class ThroughLocals(Descends):
    def backward(self, top, propagate_down, bottom):
        updated = self.gain - top[0].diff.sum()
        self.gain = updated


class StartsLazily:
    def forward(self, bottom, top):
        if not hasattr(self, "mean"):
            self.mean = np.zeros(3)
        self.follow(bottom[0].data)
        np.subtract(bottom[0].data, self.mean, out=top[0].data)

    def follow(self, values):
        self.mean[...] = 0.9 * self.mean + 0.1 * values.mean(0)


class UpdatesAList:
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.weights[0]

    def backward(self, top, propagate_down, bottom):
        for weight in self.weights:
            weight -= top[0].diff.sum()


class Caches:
    def forward(self, bottom, top):
        self.diff[...] = bottom[0].data - bottom[1].data
        self.diff *= 2
        self.probabilities = np.exp(bottom[0].data)
        self.sums.fill(0)
        self.sums += bottom[0].data

    def backward(self, top, propagate_down, bottom):
        delta = self.probabilities
        delta -= 1
        bottom[0].diff[...] = self.diff + delta + self.sums


class CachesByShape:
    def forward(self, bottom, top):
        if bottom[0].count not in self.grids:
            self.grids[bottom[0].count] = np.arange(bottom[0].count)
        top[0].data[...] = self.grids[bottom[0].count]


class Logs:
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data
        self.total += bottom[0].data.sum()
        self.line = f"so far {self.total}"


@pytest.mark.parametrize(
    ("layer_class", "names"),
    [
        (Descends, ["gain"]),
        (ThroughLocals, ["gain"]),
        (StartsLazily, ["mean"]),
        (UpdatesAList, ["weights"]),
        (Caches, []),
        (CachesByShape, []),
        (Logs, []),
    ],
)
def test_only_what_is_learned_is_named(layer_class, names):
    assert carried_attributes(layer_class) == names
