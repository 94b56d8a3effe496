"""A layer of your own. Grouphead compiles its `forward`, and derives the gradients."""

import grouphead


class Swish(grouphead.TracedLayer):
    """`x * sigmoid(slope * x)`, with a learned slope per channel that starts at `param_str`."""

    def setup(self, x):
        self.slope = self.add_param(x.shape[1], filler=float(self.param_str or 1))

    def forward(self, x):
        slope = self.slope.reshape(-1, *[1] * (x.ndim - 2))
        return x * self.xp.sigmoid(slope * x)
