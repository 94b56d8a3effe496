"""Traced layers that jobs import by name."""

import grouphead


class Gate(grouphead.TracedLayer):
    def setup(self, x):
        self.gain = self.add_param(x.shape[1], filler=1.0)
        self.shift = self.add_param(x.shape[1], filler=0.25)

    def forward(self, x):
        return self.xp.tanh(x * self.gain + self.shift)


class Drop(grouphead.TracedLayer):
    def forward(self, x):
        return x if self.phase == "test" else x * (self.xp.random.random(x.shape) < 0.5) * 2


class Centre(grouphead.TracedLayer):
    def forward(self, x):
        return x - self.xp.mean(x, axis=0)


class PenaltyAndCentre(grouphead.TracedLayer):
    def forward(self, x):
        return self.xp.mean(x * x), x - self.xp.mean(x, axis=0)


class Surprise(grouphead.TracedLayer):
    def terms(self, scores, label):
        return -self.xp.log_softmax(scores)[self.xp.arange(scores.shape[0]), label]


class MeanLoss(Surprise):
    def forward(self, scores, label):
        return self.xp.sum(self.terms(scores, label)) / scores.shape[0]


class SumLoss(Surprise):
    def forward(self, scores, label):
        return self.xp.sum(self.terms(scores, label))


class Plain(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff
