"""Three layers that define only `forward`. Grouphead compiles them, and derives their gradients."""

import grouphead


class Mish(grouphead.TracedLayer):
    def forward(self, x):
        return x * self.xp.tanh(self.xp.softplus(x))


class LayerNorm(grouphead.TracedLayer):
    """Standardises along the last axis, and then applies a learned gain and bias."""

    def setup(self, x):
        self.gain = self.add_param(x.shape[-1], filler=1.0)
        self.bias = self.add_param(x.shape[-1], filler=0.0)

    def forward(self, x):
        xp = self.xp
        mean = xp.mean(x, axis=-1, keepdims=True)
        variance = xp.var(x, axis=-1, keepdims=True)
        return (x - mean) / xp.sqrt(variance + 1e-5) * self.gain + self.bias


class FocalLoss(grouphead.TracedLayer):
    """The mean of `-(1 - p) ** gamma * log(p)`, where `p` is the softmax at the label.

    The bottoms are scores of N x classes, and N labels. `param_str` is gamma.
    """

    def setup(self, scores, label):
        self.gamma = float(self.param_str or 2)

    def forward(self, scores, label):
        xp = self.xp
        log_p = xp.take_along_axis(xp.log_softmax(scores, axis=1), label[:, None], axis=1)
        return -xp.mean((-xp.expm1(log_p)) ** self.gamma * log_p)
