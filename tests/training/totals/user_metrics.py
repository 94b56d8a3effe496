"""Metrics as users write them, mistakes included."""

import numpy as np

import grouphead


class Recall(grouphead.Metric):
    def setup(self, bottom, top):
        self.wanted = int(self.param_str or 1)

    def sums(self, scores, label):
        is_positive = label == self.wanted
        found = is_positive & (scores.argmax(1) == self.wanted)
        scores[:] = 0  # Other layers must not see this.
        return {"found": found.sum(), "positives": is_positive.sum()}

    def result(self, sums):
        # Most single batches would raise here.
        return int(sums["found"]) / int(sums["positives"])


class Census(grouphead.Metric):
    def sums(self, label):
        present = {f"has {int(each)}": (label == each).sum() for each in np.unique(label)}
        return present | {
            "large": np.int32([2**30 + 1] * 2) * np.int64(len(label)),
            "n": len(label),
        }

    def result(self, sums):
        return {"threes": sums["has 3"], "rest": sums["large"] - sums["n"] * 2**30}


class Unsummed(Recall):
    def sums(self, scores, label):
        return {"found": scores.argmax(1) == label, "positives": 1}


class Bare(Recall):
    def sums(self, scores, label):
        return 1


class Silent(Recall):
    def result(self, sums):
        pass


class Misspelt(Recall):
    def result(self, sums):
        return sums["fuond"]


class Half(grouphead.Metric):
    def sums(self, scores, label):
        return {}
