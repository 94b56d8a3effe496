"""Seeded bottoms and options for SSD's layers.

`fork.npz` has what the fork's own C++ layers (weiliu89/caffe, branch ssd, on a CPU) gave for each
case: the top as `KIND/NAME/0`, and a loss's two gradients as `/1` and `/2`.
"""

import functools
from pathlib import Path

import numpy as np

SAMPLES, PRIORS, CLASSES = 3, 40, 3

PRIOR_BOX = {
    "plain": {"min_size": 8},
    "ssd": {
        "min_size": [7.9, 12],
        "max_size": [15.5, 20],
        "aspect_ratio": [2, 3, 0.5, 1],
        "variance": [0.1, 0.15, 0.2, 0.25],
    },
    "clipped": {"min_size": 20, "aspect_ratio": 2, "flip": False, "clip": True, "variance": 0.3},
    "square_steps": {"min_size": 8, "img_size": 50, "step": 7, "offset": 0.25},
    "oblong_steps": {"min_size": 8, "img_h": 20, "img_w": 60, "step_h": 3, "step_w": 9},
}

LOSS = {
    "defaults": {},
    "ssd": {"code_type": "CENTER_SIZE"},
    "corner_size": {"code_type": "CORNER_SIZE", "loc_loss_type": "L2", "loc_weight": 0.3},
    "bipartite": {"match_type": "BIPARTITE", "neg_pos_ratio": 2.5, "neg_overlap": 0.2},
    "logistic": {"conf_loss_type": "LOGISTIC", "overlap_threshold": 0.3},
    "no_mining": {"mining_type": "NONE", "normalization": "FULL"},
    "by_class": {"mining_type": "NONE", "share_location": False, "normalize": False},
    "hard_examples": {"mining_type": "HARD_EXAMPLE", "sample_size": 7, "loc_loss_type": "L2"},
    "hard_inside": {"mining_type": "HARD_EXAMPLE", "ignore_cross_boundary_bbox": True},
    "suppressed": {"nms_param": {"nms_threshold": 0.2, "top_k": 12}},
    "suppressed_priors": {
        "nms_param": {"nms_threshold": 0.1, "top_k": -1},
        "use_prior_for_nms": True,
    },
    "predicted_boxes": {"use_prior_for_matching": False, "bp_inside": True},
    "inside": {"bp_inside": True, "overlap_threshold": 0.2, "normalization": "NONE"},
    "variance_in_target": {"encode_variance_in_target": True, "code_type": "CENTER_SIZE"},
    "easy_only": {"use_difficult_gt": False},
    "scores_only": {"propagate_down": [False, True, False, False]},
}

OUTPUT = {
    "defaults": {},
    "ssd": {
        "code_type": "CENTER_SIZE",
        "confidence_threshold": 0.3,
        "keep_top_k": 9,
        "nms_param": {"nms_threshold": 0.45, "top_k": 15},
    },
    "adaptive": {"code_type": "CORNER_SIZE", "nms_param": {"nms_threshold": 0.8, "eta": 0.6}},
    "by_class": {"share_location": False, "variance_encoded_in_target": True, "keep_top_k": 12},
    "other_background": {"background_label_id": 2, "confidence_threshold": 0.9},
    "nothing": {"confidence_threshold": 2},
}

EVALUATE = {
    "defaults": {},
    "easy_only": {"evaluate_difficult_gt": False},
    "strict": {"overlap_threshold": 0.7},
    "pixels": {"overlap_threshold": 0.7, "name_size_file": "sizes.txt"},
}
SIZES = "a 9 14\nb 300 200\nc 12 7\n"


@functools.cache
def recorded():
    with np.load(Path(__file__).with_name("fork.npz")) as arrays:
        return dict(arrays)


def boxes(rng, count):
    centres, sizes = rng.uniform(0.2, 0.8, (count, 2)), rng.uniform(0.25, 0.55, (count, 2))
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def truth(rng):
    """The middle sample has none. Two are so alike that they want the same prior."""
    corners = boxes(rng, 7).clip(0, 1)
    corners[1] = corners[0] + 0.004
    names = [[0, 1, 0], [0, 2, 0], [0, 1, 1], [2, 2, 0], [2, 2, 1], [2, 1, 0], [2, 2, 2]]
    table = np.column_stack([names, corners, [0, 0, 1, 0, 1, 0, 0]])
    return table.reshape(1, 1, -1, 8).astype(np.float32)


def predictions(options, seed=0):
    """Offsets, scores, priors and true boxes."""
    rng = np.random.RandomState(seed)
    groups = 1 if options.get("share_location", True) else CLASSES
    priors = [boxes(rng, PRIORS), np.tile([0.1, 0.15, 0.2, 0.25], (PRIORS, 1))]
    offsets = rng.normal(0, 0.5, (SAMPLES, PRIORS * groups * 4))
    scores = rng.normal(0, 1, (SAMPLES, PRIORS * CLASSES))
    return [*map(np.float32, (offsets, scores, np.reshape(priors, (1, 2, -1)))), truth(rng)]


def detections(seed=0):
    """Several near each true box, some in the wrong class or sample, and the true boxes."""
    rng = np.random.RandomState(seed)
    table = truth(rng)
    near = np.repeat(table[0, 0], 5, axis=0)
    near[::6, 0], near[::4, 1] = 1, 2
    near[:, 2] = rng.uniform(0, 1, len(near))
    near[:, 3:7] += rng.normal(0, 0.04, (len(near), 4))
    return [rng.permutation(near[:, :7]).reshape(1, 1, -1, 7), table]


def ranking(seed):
    """Scores, some of them equal, whether each is right, and the number of true boxes."""
    rng = np.random.RandomState(seed)
    scores = rng.randint(1, 12, 25) / 12
    is_right = rng.uniform(0, 1, 25) < scores * 0.6
    return scores, is_right, max(int(is_right.sum()), 10)
