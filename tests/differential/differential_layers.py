"""Python layers in the many ways that people write them. It must stay valid Python 3.7."""

import caffe
import numpy as np


def listed(blobs):
    """Caffe's lists of blobs can only be indexed."""
    return [blobs[index] for index in range(len(blobs))]


class Probe(caffe.Layer):
    """With "looks" in its `param_str`, a layer reports what it finds in each of its methods."""

    script = None

    def setup(self, bottom, top):
        self.label, *self.options = self.param_str.split()
        self.look("setup", bottom, top)
        self.prepare(bottom, top)

    def prepare(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.look("forward", bottom, top)
        self.compute(bottom, top)

    def backward(self, top, propagate_down, bottom):
        self.script.see(f"{self.label} propagate_down", list(propagate_down))
        self.look("backward", bottom, top)
        if not (len(bottom) and "asks" in self.options) or propagate_down[0]:
            self.derive(top, bottom)

    def derive(self, top, bottom):
        pass

    def look(self, method, bottom, top):
        if "looks" not in self.options:
            return
        for side, blobs in (("bottom", bottom), ("top", top if method != "setup" else ())):
            for index, blob in enumerate(listed(blobs)):
                where = f"{self.label}.{method} {side}[{index}]"
                if not blob.count or (side == "bottom" and not len(blob.shape)):
                    continue  # See `limits.EMPTY_BLOBS`.
                self.script.see(where + ".shape", list(blob.shape))
                # See `limits.SHARED_FROM_THE_START`.
                if method != "setup":
                    self.script.see(where + ".data", blob.data)
                # See `limits.PYTHON_DIFFS_START_AT_ZERO`.
                if (method, side) != ("backward", "bottom"):
                    self.script.see(where + ".diff", blob.diff)


class Double(Probe):
    def compute(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data

    def derive(self, top, bottom):
        bottom[0].diff[...] = 2 * top[0].diff


class Adds(Double):
    """See `limits.PYTHON_DIFFS_START_AT_ZERO`."""

    def derive(self, top, bottom):
        if self.script.is_bvlc:
            bottom[0].diff[...] = 0
        bottom[0].diff[...] += 2 * top[0].diff


class ClearsThenAdds(Probe):
    def compute(self, bottom, top):
        top[0].data[...] = -bottom[0].data
        bottom[0].diff[...] = 0.25

    def derive(self, top, bottom):
        bottom[0].diff[...] -= top[0].diff


class Stops(Double):
    def derive(self, top, bottom):
        pass


class ReadsBottom(Probe):
    def compute(self, bottom, top):
        top[0].data[...] = np.sin(bottom[0].data)

    def derive(self, top, bottom):
        bottom[0].diff[...] = top[0].diff * np.cos(bottom[0].data)


class ReadsTop(Probe):
    def compute(self, bottom, top):
        top[0].data[...] = np.tanh(bottom[0].data)

    def derive(self, top, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)


class KeepsView(Probe):
    def compute(self, bottom, top):
        self.result = top[0].data
        np.tanh(bottom[0].data, out=self.result)

    def derive(self, top, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - self.result**2)


class SpoilsTopDiff(Double):
    def derive(self, top, bottom):
        top[0].diff[...] *= 0.5
        bottom[0].diff[...] = top[0].diff


class SpoilsBottom(Double):
    def compute(self, bottom, top):
        np.clip(bottom[0].data, -0.5, 0.5, out=bottom[0].data)
        top[0].data[...] = bottom[0].data


class Accumulates(Double):
    def compute(self, bottom, top):
        top[0].data[...] = 0.5 * top[0].data + bottom[0].data


class ShapesInForward(Double):
    def prepare(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def reshape(self, bottom, top):
        pass

    def compute(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)
        top[0].data[...] = 2 * bottom[0].data


class ShapesLate(ShapesInForward):
    def prepare(self, bottom, top):
        pass


class OneRowAtFirst(ShapesInForward):
    """As a proposal layer does."""

    def prepare(self, bottom, top):
        top[0].reshape(1, *bottom[0].data.shape[1:])


class Constant(Probe):
    def prepare(self, bottom, top):
        top[0].reshape(*((2, 2, 4, 4) if "image" in self.options else (2, 4)))
        top[0].data[...] = np.cos(np.arange(top[0].count)).reshape(top[0].data.shape)
        self.count = 0

    def reshape(self, bottom, top):
        pass

    def compute(self, bottom, top):
        pass


class Counter(Constant):
    def compute(self, bottom, top):
        self.count += 1
        top[0].data.flat = np.cos(self.count + np.arange(top[0].count))


class Gain(Probe):
    def prepare(self, bottom, top):
        self.blobs.add_blob(1)

    def compute(self, bottom, top):
        self.input = bottom[0].data.copy()
        top[0].data[...] = self.input * self.blobs[0].data[0]

    def derive(self, top, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.input).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data[0]


class AssignsGain(Gain):
    """See `limits.PYTHON_DIFFS_START_AT_ZERO`."""

    def derive(self, top, bottom):
        before = self.blobs[0].diff.copy() if self.script.is_bvlc else 0
        self.blobs[0].diff[...] = before + (top[0].diff * self.input).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data[0]


class LearnsInForward(Gain):
    def compute(self, bottom, top):
        Gain.compute(self, bottom, top)
        self.blobs[0].diff[...] += self.blobs[0].data - self.input.mean()


class UpdatesItself(Gain):
    def compute(self, bottom, top):
        self.blobs[0].data[...] = 0.9 * self.blobs[0].data + 0.1 * bottom[0].data.mean()
        Gain.compute(self, bottom, top)


class Product(Probe):
    def compute(self, bottom, top):
        top[0].data[...] = bottom[0].data * bottom[1].data

    def derive(self, top, bottom):
        gradients = [top[0].diff * each.data for each in listed(bottom)[::-1]]
        for index, gradient in enumerate(gradients):
            bottom[index].diff[...] = gradient


class TwoTops(Probe):
    def reshape(self, bottom, top):
        for each in listed(top):
            each.reshape(*bottom[0].data.shape)

    def compute(self, bottom, top):
        top[1].data[...] = -bottom[0].data
        top[0].data[...] = 2 * bottom[0].data

    def derive(self, top, bottom):
        bottom[0].diff[...] = 2 * top[0].diff - top[1].diff


class Monitor(Probe):
    def reshape(self, bottom, top):
        pass

    def compute(self, bottom, top):
        pass


class Loss(Probe):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def compute(self, bottom, top):
        self.gradient = 2 * bottom[0].data / bottom[0].count
        top[0].data[0] = np.square(bottom[0].data).mean()

    def derive(self, top, bottom):
        bottom[0].diff[...] = self.gradient * top[0].diff[0]


class UnweightedLoss(Loss):
    def derive(self, top, bottom):
        bottom[0].diff[...] = self.gradient


class LossInForward(Loss):
    def compute(self, bottom, top):
        Loss.compute(self, bottom, top)
        bottom[0].diff[...] = self.gradient

    def derive(self, top, bottom):
        bottom[0].diff[...] *= top[0].diff[0]


class LossAllInForward(Loss):
    def compute(self, bottom, top):
        Loss.compute(self, bottom, top)
        bottom[0].diff[...] = self.gradient * top[0].diff[0]

    def derive(self, top, bottom):
        pass


class LossKeepsDiff(Loss):
    def reshape(self, bottom, top):
        top[0].reshape(1)
        self.diff = bottom[0].diff

    def compute(self, bottom, top):
        Loss.compute(self, bottom, top)
        self.diff[...] = self.gradient

    def derive(self, top, bottom):
        pass


class LossSetsWeight(Loss):
    def compute(self, bottom, top):
        Loss.compute(self, bottom, top)
        top[0].diff[0] = 0.9 * top[0].diff[0]
