"""Prints what scikit-learn gives for these cases. Run it with a Python that has it."""

import numpy as np


def case(name):
    """Scores, labels and the label to ignore. No label is 4, and class 5 never occurs."""
    numbers = np.random.RandomState(3)
    image, ignored = {"samples": ((), None), "pixels": ((5, 3), 255), "void": ((2, 2), 0)}[name]
    labels = numbers.choice([0, 1, 2, 3, ignored or 0], (23, *image), p=[0.4, 0.1, 0.2, 0.2, 0.1])
    scores = numbers.normal(size=(23, 6, *image)) + 2 * np.moveaxis(np.eye(256)[labels, :6], -1, 1)
    scores[:, 5] = -9
    scores[7, 4] = 9
    return scores.astype(np.float32), labels, ignored


if __name__ == "__main__":
    from sklearn import metrics

    for name in ("samples", "pixels", "void"):
        scores, labels, ignored = case(name)
        pair = labels[labels != ignored], scores.argmax(1)[labels != ignored]
        macro = {
            "average": "macro",
            "zero_division": 0,
            "labels": [*{*pair[0], *pair[1]} - {ignored}],
        }
        means = metrics.precision_recall_fscore_support(*pair, **macro)[:3]
        figures = [metrics.accuracy_score(*pair), *means, metrics.jaccard_score(*pair, **macro)]
        print(f'"{name}": {[round(float(each), 12) for each in figures]},')
    scores, labels, _ = case("samples")
    print(metrics.confusion_matrix(labels, scores.argmax(1), labels=range(6)).tolist())
    print(metrics.recall_score(labels, scores.argmax(1), average=None, zero_division=0))
