"""A few cases of each layer type, on which its gradient, its fusion and its export are checked."""

from dataclasses import dataclass

import numpy as np

import grouphead

NO_GRADIENT = [
    "Accuracy",
    "Confusion",
    "ArgMax",
    "Data",
    "DummyData",
    "HDF5Data",
    "HDF5Output",
    "ImageData",
    "Input",
    "MemoryData",
    "RequireShape",
    "Silence",
    "Threshold",
    "WindowData",
]
"""The types that never run backward."""


@dataclass(frozen=True)
class Case:
    type: str
    bottoms: tuple
    options: dict

    def __str__(self):
        shapes = ("x".join(map(str, getattr(each, "shape", each))) for each in self.bottoms)
        options = (f"{k}={v}" if k != "parameters" else k for k, v in self.options.items())
        return "-".join([self.type, *shapes, *options]).replace(" ", "")

    def arrays(self):
        rng = np.random.default_rng(0)
        return [b if isinstance(b, np.ndarray) else rng.normal(size=b) for b in self.bottoms]


def case(layer_type, /, *bottoms, **options):
    """A bottom is an array, or the shape of normal numbers. One of integers is not perturbed.

    `options` are the layer's own, and those of `check_gradients`.
    """
    return Case(layer_type, bottoms, options)


def labels(classes, *shape):
    return np.random.default_rng(1).integers(classes, size=shape)


def uniform(low, high, *shape):
    return np.random.default_rng(2).uniform(low, high, shape)


def classifier_cases():
    """The layers of a plain convolutional classifier."""
    image = (2, 4, 5, 6)
    rows = (3, 4)
    statistics = [uniform(-1, 1, 4), uniform(1, 3, 4), [2.0]]
    frozen = {"lr_mult": 0}
    return [
        case("ReLU", rows),
        case("ReLU", rows, negative_slope=0.1),
        case("ReLU", rows, negative_slope=-0.5, bottom="x", top="x"),
        case("Sigmoid", rows),
        case("TanH", rows),
        case("Dropout", image, dropout_ratio=0.3),
        case("Dropout", rows, phase="test"),
        case("Scale", image),
        case("Scale", image, bias_term=True, axis=2, num_axes=-1),
        case("Scale", rows, bias_term=True, num_axes=0),
        case("Scale", image, (4, 5), bias_term=True),
        case("Scale", rows, ()),
        case("Bias", image),
        case("Bias", image, axis=0, num_axes=2),
        case("Bias", image, (5, 6), axis=-2),
        case("BatchNorm", image),
        case("BatchNorm", rows, eps=0.1),
        case("BatchNormalization", image),
        case("BatchNormalization", rows, phase="test"),
        case("BatchNorm", image, use_global_stats=True, parameters=statistics),
        case("BatchNorm", rows, phase="test", parameters=statistics),
        case("Softmax", rows),
        case("Softmax", image, axis=2),
        case("InnerProduct", image, num_output=3),
        case("InnerProduct", rows, num_output=5, transpose=True),
        case("InnerProduct", image, num_output=3, axis=2, bias_term=False),
        case("Convolution", image, num_output=3, kernel_size=3),
        case("Convolution", image, num_output=3, kernel_size=1, bias_term=False),
        case("Convolution", image, num_output=6, kernel_size=3, stride=2, pad=1, group=2),
        case("Convolution", image, num_output=4, kernel_size=2, dilation=2, group=4),
        case("Convolution", image, num_output=2, kernel_h=3, kernel_w=2, stride=[1, 2], pad=[2, 0]),
        case("Convolution", image, num_output=2, kernel_size=3, param=[frozen]),
        case("Convolution", image, image, num_output=2, kernel_size=3, tops=2),
        case("Convolution", image, num_output=2, kernel_size=3, axis=2),
        case("Convolution", (2, 2, 3, 4, 4), num_output=2, kernel_size=2, pad=1),
        case("Pooling", image, pool="MAX", kernel_size=2, stride=2),
        case("Pooling", image, pool="MAX", kernel_size=3, stride=2, pad=1),
        case("Pooling", image, pool="MAX", kernel_h=3, kernel_w=2, tops=2),
        case("Pooling", image, pool="MAX", global_pooling=True),
        case("Pooling", image, pool="AVE", kernel_size=2, stride=2),
        case("Pooling", image, pool="AVE", kernel_size=3, stride=2, pad=1),
        case("Pooling", image, pool="AVE", kernel_size=2, stride=2, round_mode="FLOOR"),
        case("Pooling", image, pool="AVE", global_pooling=True),
        case("Eltwise", rows, rows),
        case("Eltwise", rows, rows, rows, coeff=[1, -0.5, 2]),
        case("Eltwise", rows, rows, rows, operation="PROD"),
        case("Eltwise", *[(2,)] * 10, operation="PROD"),
        case("Eltwise", rows, rows, operation="PROD", bottom=["x", "x"]),
        case("Eltwise", rows, rows, rows, operation="MAX"),
        case("Concat", (2, 3, 2), (2, 1, 2), (2, 2, 2)),
        case("Concat", (2, 3), (1, 3), axis=0, check_bottoms=[1]),
        case("Slice", image, tops=2),
        case("Slice", image, tops=3, axis=-1, slice_point=[1, 4]),
        case("SoftmaxWithLoss", rows, labels(4, 3)),
        case("SoftmaxWithLoss", rows, labels(4, 3), tops=2),
        case("SoftmaxWithLoss", image, labels(5, 2, 4, 6), axis=2, normalize=False),
        *(
            case("SoftmaxWithLoss", image, labels(4, 2, 5, 6), ignore_label=1, normalization=mode)
            for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")
        ),
        case("EuclideanLoss", rows, rows),
        case("EuclideanLoss", (3, 2, 2), rows, loss_weight=0.3),
    ]


def pointwise_cases():
    """Activations and arithmetic."""
    rows = (3, 4)
    positive = uniform(0.5, 2, *rows)
    return [
        case("PReLU", (2, 3, 2, 2)),
        case("PReLU", rows, channel_shared=True, bottom="x", top="x"),
        case("ELU", rows, alpha=0.7),
        case("ELU", rows, alpha=-0.7),
        case("Swish", rows, beta=1.5),
        case("BNLL", rows),
        case("Clip", rows, min=-0.5, max=0.3),
        case("AbsVal", rows),
        *(case("Power", positive, power=p, scale=2, shift=0.3) for p in (-1, 0.5, 1, 1.5, 2, 2.7)),
        case("Power", rows, power=3),
        case("Exp", rows),
        case("Exp", rows, base=2, scale=-1.5, shift=1),
        case("Log", positive),
        case("Log", positive, base=10, scale=3, shift=1),
    ]


def arranging_cases():
    """Layers that move, pick or reduce elements."""
    image = (2, 3, 4, 5)
    return [
        case("Flatten", image, end_axis=2),
        case("Reshape", image, shape=[0, -1, 2]),
        case("Permute", image, order=[0, 2, 3, 1]),
        case("Permute", image, order=[2]),
        case("Crop", image, (1, 1, 2, 3), offset=[1, 2]),
        case("Crop", image, (2, 2, 2, 2), axis=1, offset=1),
        case("Tile", image, tiles=3),
        case("Tile", (2, 3), tiles=2, axis=-2),
        case("Split", (2, 3), tops=10),
        *(
            case("Reduction", image, operation=operation, axis=axis, coeff=-2)
            for operation, axis in [("SUM", 0), ("ASUM", 1), ("SUMSQ", -1), ("MEAN", 2)]
        ),
        case("Embed", labels(4, 3, 3), input_dim=5, num_output=3),
        case("Embed", labels(4, 6), input_dim=4, num_output=1, bias_term=False),
        case("BatchReindex", (4, 2, 2), np.array([3, 0, 3, 1, 3])),
        case("Filter", (4, 2), (4,), np.array([1, 0, 2, 1]), tops=2),
        case("Parameter", shape=[2, 3]),
    ]


def vision_cases():
    """Layers on images, beyond those of a plain classifier."""
    image = (2, 4, 5, 6)
    positive = uniform(0.1, 2, *image)
    regions = np.array([[0, 0, 0, 11, 9], [1, 2, 2, 7, 5], [0, 3, 1, 30, 4], [1, 20, 20, 22, 22]])
    return [
        case("Deconvolution", image, num_output=3, kernel_size=4, stride=2, pad=1),
        case("Deconvolution", image, num_output=6, kernel_size=2, dilation=2, group=2),
        case("Deconvolution", image, image, num_output=2, kernel_size=1, stride=2, tops=2),
        case("Deconvolution", (2, 3, 4), num_output=2, kernel_size=3, stride=2, bias_term=False),
        case("Deconvolution", (1, 2, 2, 3, 2), num_output=2, kernel_size=2, stride=[1, 2, 3]),
        case("ConvolutionDepthwise", image, kernel_size=3, stride=2, pad=1),
        case("Im2col", image, kernel_size=2),
        case("Im2col", image, kernel_size=[4, 3], stride=2, pad=1, dilation=[1, 2]),
        case("Im2col", (2, 2, 3, 4, 3), kernel_size=2, pad=[1, 0, 1]),
        case("Im2col", image, kernel_size=3, axis=2),
        case("LRN", image, local_size=3, alpha=2, k=1.5),
        case("LRN", image, beta=0.4),
        case("LRN", image, local_size=3, alpha=2, norm_region="WITHIN_CHANNEL"),
        case("MVN", image),
        case("MVN", (3, 5), across_channels=True),
        case("MVN", image, normalize_variance=False),
        case("Pooling", image, kernel_size=3, stride=2, ceil_mode=False),
        case("Pooling", positive, pool="STOCHASTIC", kernel_size=3, stride=2),
        case("Pooling", positive, pool="STOCHASTIC", kernel_size=3, stride=2, phase="test"),
        case("SPP", image, pyramid_height=1),
        case("SPP", (2, 2, 7, 8), pyramid_height=3),
        case("SPP", image, pyramid_height=2, pool="AVE"),
        case("SPP", positive, pyramid_height=2, pool="STOCHASTIC"),
        case("Interp", image, zoom_factor=3),
        case("Interp", image, shrink_factor=2, pad_beg=-1),
        case("Interp", image, height=1, width=11),
        case("Interp", (2, 2, 1, 1), (1, 1, 3, 4)),
        case("ROIPooling", image, regions, pooled_h=2, pooled_w=3, spatial_scale=0.5),
    ]


def loss_cases():
    """Losses, beyond those of a plain classifier."""
    rows = (5, 4)
    maps = (2, 4, 3)
    matrix = uniform(0, 1, 4, 4)
    similar = np.array([1, 0, 0, 1, 0])
    # Caffe's gradient divides by the distance plus 1e-4, which is negligible only for far pairs.
    far = [1000 * uniform(-1, 1, *rows), 1000 * uniform(-1, 1, *rows)[::-1].T.reshape(rows)]
    return [
        case("SoftmaxWithLoss", rows, labels(4, 5), label_smoothing=0.1),
        case("SoftmaxWithLoss", rows, labels(4, 5), class_weight=[0.1, 0, 0.05, 0.2]),
        case(
            "SoftmaxWithLoss",
            maps,
            labels(4, 2, 3),
            class_weight=[1, 2, 3, 0.5],
            label_smoothing=0.2,
            ignore_label=2,
        ),
        case("SoftmaxWithLoss", maps, labels(4, 2, 3), label_smoothing=0.3, ignore_label=2),
        case("InfogainLoss", rows, labels(4, 5), matrix),
        case("InfogainLoss", maps, labels(5, 2, 3), matrix, ignore_label=4, tops=2),
        case("InfogainLoss", (2, 3, 4), labels(4, 6), matrix, axis=-1, normalization="BATCH_SIZE"),
        case("MultinomialLogisticLoss", uniform(0.1, 1, *rows), labels(4, 5)),
        case("HingeLoss", rows, labels(4, 5)),
        case("HingeLoss", maps, labels(12, 2), norm="L2"),
        case("HingeLoss", rows, labels(4, 5), ignore_label=3),
        case("SigmoidCrossEntropyLoss", rows, uniform(0, 1, *rows)),
        case("SigmoidCrossEntropyLoss", maps, labels(3, 2, 12), ignore_label=2, normalize=True),
        case("ContrastiveLoss", *far, similar, margin=2000),
        case("ContrastiveLoss", rows, rows, similar, margin=6, legacy_version=True),
        case("SmoothL1Loss", rows, rows),
        case("SmoothL1Loss", rows, rows, rows),
        case("SmoothL1Loss", maps, maps, maps, maps, sigma=1.5, loss_weight=3),
    ]


def recurrent_cases():
    """Layers that step through time."""
    sequence, static, state = (4, 2, 3), (2, 2), (1, 2, 3)
    cont = np.array([[0, 1], [1, 1], [1, 0], [1, 1]])
    return [
        case("RNN", sequence, cont, num_output=3),
        case("RNN", sequence, cont, static, state, num_output=3, expose_hidden=True, tops=2),
        case("LSTM", (4, 2, 2, 2), cont, num_output=3),
        case("LSTM", sequence, cont, static, num_output=2),
        case("LSTM", sequence, cont, state, state, num_output=3, expose_hidden=True, tops=3),
        case("LSTM", (1, 2, 3), cont[:1], state, state, num_output=3, expose_hidden=True, tops=3),
        case("LSTMUnit", state, (1, 2, 12), cont[:1], tops=2),
    ]


def caffe2_cases():
    """The layers that Caffe2's operators need and Caffe lacks."""
    image = (2, 2, 5, 4)
    operations = ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "POWER", "MINIMUM")
    reductions = ("SUM", "MEAN", "L1", "L2", "MAX", "MIN")
    return [
        case("Pad", image, before=[1, -1], after=[-2, 3], value=2),
        case("Pad", image, before=[1, 2, 0], after=[0, 1, 3], mode="REFLECT"),
        case("Pad", image, before=[2, 0], after=[1, 3], mode="EDGE"),
        case("Pad", (3,), mode="EDGE"),
        case("Pad", image, same_kernel=[3, 3], same_stride=[2, 2]),
        case("Narrow", image, axis=-2, start=1, stop=-1),
        *(
            case("PoolingND", shape, pool=pool, kernel_size=3, stride=2, pad=1, pad_after=2)
            for pool in ("MAX", "AVE")
            for shape in ((2, 2, 5), image, (1, 2, 3, 4, 3))
        ),
        case("PoolingND", image, pool="AVE", kernel_size=2, padding="SAME", count_include_pad=True),
        *(
            case("Arithmetic", uniform(1, 2, 2, 1, 3), uniform(0.5, 3, 4, 1), operation=operation)
            for operation in operations
        ),
        case("Arithmetic", image, (2, 5), operation="MULTIPLY", axis=1),
        case("Arithmetic", (2, 3), (), operation="ADD"),
        case("MatrixProduct", (2, 3, 4), (4, 2)),
        case("MatrixProduct", (2, 3, 4), (2, 4), transpose_b=True),
        case("MatrixProduct", (2, 1, 4, 3), (3, 4, 2), transpose_a=True),
        case("MatrixProduct", (4, 3), (2, 2, 4), transpose_a=True, transpose_b=True),
        *(case("ReduceAxes", (2, 3, 4), operation=each, axes=[0, -1]) for each in reductions),
        case("ReduceAxes", (2, 3), operation="MAX", keep_dims=False),
        case("Standardize", image),
        case("Standardize", (3, 4), axis=1, eps=0.1),
        case("ReshapeLike", (2, 6), shape=[{"of": [[0, 1]], "divided_by": 2}, {"times": -1}]),
        case("ReshapeLike", (2, 6), (3, 4), check_bottoms=[0]),
        case("ReverseAxes", (2, 3, 4)),
        case("Resize", image, height_scale=2, width_scale=3),
        case("Resize", image, height_scale=1.5, width_scale=0.5),
        case("Resize", image, height_scale=1.5, width_scale=2, mode="BILINEAR"),
    ]


def transformer_cases():
    """The layers of newer nets, which neither Caffe nor Caffe2 has."""
    tokens, image = (2, 3, 5), (2, 6, 3, 2)
    return [
        case("Attention", (2, 3, 12), num_heads=2, causal=True),
        case("Attention", (2, 3, 4), (2, 5, 4), (2, 5, 6), num_heads=2, scale=0.3),
        case("Attention", (2, 3, 6), labels(2, 2, 3, 3), mask="keep", causal=True),
        case("Attention", (2, 3, 6), labels(2, 2, 3), mask="ignore", dropout_ratio=0.3),
        case("Attention", *[(2, 2, 3, 2)] * 3, (2, 1, 3), mask="additive"),
        case("LayerNorm", tokens),
        case("LayerNorm", tokens, axis=1, bias_term=False, eps=0.1),
        case("LayerNorm", (5,), affine=False),
        case("LayerNorm", image, axis=1, num_axes=1),
        case("RMSNorm", tokens),
        case("RMSNorm", image, axis=1, num_axes=2, affine=False, eps=0.1),
        case("GroupNorm", image, groups=2),
        case("GroupNorm", (3, 6), groups=2, affine=False),
        case("DynamicConvolution", image, (4, 3, 2, 2), (4,), num_output=4, kernel_size=2, group=2),
        case("Expression", tokens, (5,), formula="tanh(x0[:, 1:] * x1) / x0.shape[1]"),
        case("GELU", tokens),
        case("GELU", tokens, approximate="tanh"),
        case("DropPath", (6, 2, 3), dropout_ratio=0.4),
        case("Constant", shape=[2, 3], learn=True, filler="gaussian"),
        case("Constant", tokens, shape=[1, 4], learn=True, filler="gaussian", check_bottoms=[]),
    ]


class Wave(grouphead.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels).data[...] = 1

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = np.sin(self.x * self.blobs[0].data)

    def backward(self, top, propagate_down, bottom):
        inner = top[0].diff * np.cos(self.x * self.blobs[0].data)
        self.blobs[0].diff[...] += (inner * self.x).sum(axis=0)
        bottom[0].diff[...] = inner * self.blobs[0].data


def python_cases():
    """The engine's side of a Python layer: private diffs, parameters and work in place."""
    return [
        case("Python", (3, 4), layer=Wave),
        case("Python", (3, 4), layer=Wave, bottom="x", top="x"),
    ]


def all_cases():
    return [
        *classifier_cases(),
        *pointwise_cases(),
        *arranging_cases(),
        *vision_cases(),
        *loss_cases(),
        *recurrent_cases(),
        *caffe2_cases(),
        *transformer_cases(),
        *python_cases(),
    ]
