"""Python layers that the jobs of these tests name."""

import os
from pathlib import Path

import numpy as np

import grouphead


class SameShape(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff


class Gain(SameShape):
    """One learned factor, which starts at 1.5."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1).data[...] = 1.5

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] = (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class KeepMarked(grouphead.Layer):
    """Keeps the rows whose second bottom is not zero."""

    def reshape(self, bottom, top):
        self.rows = bottom[1].data != 0
        top[0].reshape(self.rows.sum(), bottom[0].shape[1])

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data[self.rows]

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[self.rows] = top[0].diff


class CoshLoss(grouphead.Layer):
    """The sum of `log(cosh(x))`."""

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[0] = np.log(np.cosh(bottom[0].data)).sum()

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = np.tanh(bottom[0].data) * top[0].diff[0]


class Cursor(grouphead.Layer):
    """A data layer as people wrote them for Caffe: it loads the next two samples in reshape."""

    def setup(self, bottom, top):
        with np.load(self.param_str) as file:
            self.samples, self.labels = file["data"], file["label"]
        self.position = 0

    def reshape(self, bottom, top):
        self.rows = (self.position + np.arange(2)) % len(self.labels)
        top[0].reshape(2, *self.samples.shape[1:])
        top[1].reshape(2)

    def forward(self, bottom, top):
        top[0].data[...], top[1].data[...] = self.samples[self.rows], self.labels[self.rows]
        self.position += 2


class SavedCursor(Cursor):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ShardedCursor(Cursor):
    sharded = True

    def reshape(self, bottom, top):
        self.position = 2 * (self.step * self.num_shards + self.shard)
        super().reshape(bottom, top)


class Drifts(Gain):
    def forward(self, bottom, top):
        self.blobs[0].data += 1e-3 * (1 + self.shard)
        super().forward(bottom, top)


class Poisons(SameShape):
    """Makes a NaN in the hook that `param_str` names, in the third step's last shard."""

    def is_due(self, hook):
        return (self.param_str, self.step, self.shard) == (hook, 2, self.num_shards - 1)

    def forward(self, bottom, top):
        top[0].data[...] = np.nan if self.is_due("forward") else bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = np.inf if self.is_due("backward") else top[0].diff


class PoisonsShardZero(Poisons):
    def is_due(self, hook):
        return (self.param_str, self.step, self.shard) == (hook, 2, 0)


class PoisonsOnce(SameShape):
    passes = 0

    def forward(self, bottom, top):
        self.passes += 1
        top[0].data[...] = np.nan if self.passes == 4 else bottom[0].data


class NotesItsShards(SameShape):
    """Each process lists the shards that it ran, in the folder that `param_str` names."""

    def forward(self, bottom, top):
        with Path(self.param_str, f"{os.getpid()}.shards").open("a") as notes:
            print(self.shard, file=notes)
        super().forward(bottom, top)


class KeepsAFile(SameShape):
    def state_dict(self):
        return {"module": os}


class DeviceNoise(SameShape):
    def forward(self, bottom, top):
        top[0].device_data = self.xp.random.uniform(size=top[0].shape)


class MinesLabels(grouphead.Layer):
    """Ignores the labels of samples whose first score is above their second."""

    passes = 0

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[1].shape)

    def forward(self, bottom, top):
        scores, labels = bottom[0].data, bottom[1].data
        top[0].data[...] = np.where(scores[:, 0] > scores[:, 1], 255, labels)
        self.passes += 1


class MaskedLoss(CoshLoss):
    """Half the sum of the squared errors, where the target is not NaN."""

    def forward(self, bottom, top):
        self.error = np.nan_to_num(bottom[0].data - bottom[1].data)
        top[0].data[0] = np.square(self.error).sum() / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = self.error * top[0].diff[0]


class WholeTestMedian(CoshLoss):
    """Reports once in four batches, times four to undo the solver's mean."""

    def setup(self, bottom, top):
        self.seen = []

    def forward(self, bottom, top):
        self.seen.append(bottom[0].data.copy())
        top[0].data[0] = 0
        if len(self.seen) == 4:
            top[0].data[0], self.seen = 4 * np.median(self.seen), []


class Gaps:
    """A data source, whose every other target is missing."""

    def __len__(self):
        return 4

    def sample(self, index, rng):
        return {"data": np.ones(4), "target": [index if index % 2 else np.nan]}


class LearnsInAnAttribute(SameShape):
    shift = 0.0

    def forward(self, bottom, top):
        self.shift = 0.9 * self.shift + 0.1 * float(bottom[0].data.mean())
        top[0].data[...] = bottom[0].data - self.shift
