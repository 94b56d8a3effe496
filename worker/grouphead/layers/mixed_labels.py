"""What SoftmaxWithLoss and Accuracy become in a net whose samples are mixed. No job names these.

Two more bottoms give the labels of each sample's partner, and the partner's share of the sample.
A label that is ignored leaves its place out. Where only the partner's is, the own one counts fully.
"""

import numpy as np

from grouphead.ir import ops
from grouphead.ir.expressions import Expr
from grouphead.layers.base import Operands, Ops
from grouphead.layers.classification import Accuracy, Labelled, SoftmaxWithLoss


class _Mixed(Labelled):
    def _of_partner(self, io: Operands) -> Operands:
        return io.part("partner", bottom=[io.bottom[0], io.bottom[2]])

    def _mixed(self, io: Operands, own: Expr, partners: Expr) -> Expr:
        # All of a batch's samples have one share.
        share = io.bottom[3].narrow(0, 0, 1).reshape(1, 1, 1)
        taken = self._unless_ignored(self._of_partner(io), share)
        return own * (1 - taken) + partners * taken

    def _members(self, io: Operands) -> Expr:
        """Each class's share of each sample."""
        own, partners = map(self._is_labelled_class, (io, self._of_partner(io)))
        return self._mixed(io, own, partners)


class MixedSoftmaxWithLoss(_Mixed, SoftmaxWithLoss):
    """As for PyTorch's targets that are probabilities, class weights leave the divisor alone."""

    def _weights_divide(self) -> bool:
        return False

    def _sum_losses(self, io: Operands) -> Ops:
        if self.class_weight:
            yield ops.Load(self._weights(io)[0], np.array(self.class_weight, np.float32).tobytes())
            yield ops.Reduce(self._per_set("total target", io), self._target(io))
        _, surprises = yield from self._surprises(io)
        losses = self._per_set("losses", io)
        yield ops.Reduce(losses, self._target(io) * surprises)
        yield ops.Reduce(io.top[0], self._per_label(io, losses))

    def _error(self, io: Operands) -> Expr:
        total = self._per_set("total target", io) if self.class_weight else 1
        return self._probabilities(io) * total - self._target(io)

    def _stores_probabilities(self, io: Operands) -> bool:
        return True

    def _target(self, io: Operands) -> Expr:
        spread = self.label_smoothing / self._scores(io.bottom[0]).shape[1]
        target = self._members(io) * (1 - self.label_smoothing) + spread
        return target * self._weights(io)[0] if self.class_weight else target


class MixedAccuracy(_Mixed, Accuracy):
    """Each of a sample's two labels counts by its share."""

    def forward(self, io: Operands) -> Ops:
        partner = self._of_partner(io)
        own = yield from self._hits(io)
        partners = yield from self._hits(partner)
        hits = self._per_label(io, self._mixed(io, own, partners))
        yield from self._share(io, io.top[0], hits, self._counts(io))
        if len(io.top) > 1:
            own, partners = (
                own * self._is_labelled_class(io),
                partners * self._is_labelled_class(partner),
            )
            hits, tries = self._mixed(io, own, partners), self._members(io)
            by_class = io.top[1].reshape(1, io.top[1].size, 1)
            yield from self._share(io, by_class, hits * self._counts(io), tries * self._counts(io))
