"""Builders of the nets that are only timed, each as its paper describes it."""

from typing import Any

Layers = list[dict[str, Any]]

# Each stage's expansion, outputs, blocks, first stride and kernel size.
_MOBILENET_V2 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)
_EFFICIENTNET_B0 = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)
# The outputs of the 1 x 1, of the 3 x 3 and 5 x 5 with their reductions, and of the projection.
_INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


class _Net:
    """Each method adds layers that read the last top unless told otherwise, and gives their top."""

    def __init__(self) -> None:
        self.layers: Layers = []
        self.top = "data"

    def add(self, kind: str, *bottoms: str, name: str = "", **options: Any) -> str:
        name = name or f"{kind.lower()}{len(self.layers)}"
        wiring = {"bottom": list(bottoms) or [self.top], "top": name}
        self.layers.append({"name": name, "type": kind, **wiring, **options})
        self.top = name
        return name

    def convolve(self, outputs: int, size: int, *bottoms: str, **options: Any) -> str:
        window = {"num_output": outputs, "kernel_size": size, "pad": size // 2}
        return self.add("Convolution", *bottoms, **window | options)

    def rectified(self, outputs: int, size: int, *bottoms: str, **options: Any) -> str:
        self.convolve(outputs, size, *bottoms, **options)
        return self.add("ReLU")

    def normalized(self, outputs: int, size: int, *bottoms: str, **options: Any) -> str:
        self.convolve(outputs, size, *bottoms, bias_term=False, **options)
        self.add("BatchNorm", moving_average_fraction=0.9)
        return self.add("Scale", bias_term=True)

    def enlarge(self, outputs: int, size: int, stride: int, **options: Any) -> str:
        window = {"num_output": outputs, "kernel_size": size, "stride": stride}
        return self.add("Deconvolution", **window, **options)

    def pool(self, size: int, stride: int, *bottoms: str, **options: Any) -> str:
        return self.add("Pooling", *bottoms, pool="MAX", kernel_size=size, stride=stride, **options)

    def average(self) -> str:
        return self.add("Pooling", pool="AVE", global_pooling=True)

    def project(self, outputs: int, *bottoms: str, **options: Any) -> str:
        """A matrix times each position of a sequence."""
        return self.add("InnerProduct", *bottoms, num_output=outputs, axis=2, **options)

    def classify(self, classes: int, dropout: float) -> Layers:
        self.average()
        self.add("Dropout", dropout_ratio=dropout)
        self.add("InnerProduct", name="scores", num_output=classes)
        return self.with_loss()

    def with_loss(self, label: str = "label", **options: Any) -> Layers:
        self.add("SoftmaxWithLoss", self.top, label, name="loss", **options)
        return self.layers


def mobilenet_v2() -> Layers:
    """Sandler et al., 2018."""
    return _inverted_residuals(_MOBILENET_V2, "Clip", {"min": 0, "max": 6}, squeezes=False)


def efficientnet_b0() -> Layers:
    """Tan and Le, 2019, without stochastic depth."""
    return _inverted_residuals(_EFFICIENTNET_B0, "Swish", {}, squeezes=True)


def _inverted_residuals(
    stages: tuple[tuple[int, ...], ...], activation: str, options: dict[str, Any], squeezes: bool
) -> Layers:
    net, width = _Net(), 32
    net.normalized(width, 3, stride=2)
    net.add(activation, **options)
    for expansion, outputs, blocks, first_stride, size in stages:
        for block in range(blocks):
            shortcut, wide = net.top, width * expansion
            if expansion > 1:
                net.normalized(wide, 1)
                net.add(activation, **options)
            net.normalized(wide, size, stride=1 if block else first_stride, group=wide)
            features = net.add(activation, **options)
            if squeezes:
                net.average()
                net.add("InnerProduct", num_output=width // 4)
                net.add(activation, **options)
                net.add("InnerProduct", num_output=wide)
                net.add("Scale", features, net.add("Sigmoid"), axis=0)
            net.normalized(outputs, 1)
            if block:
                net.add("Eltwise", shortcut, net.top)
            width = outputs
    net.normalized(1280, 1)
    net.add(activation, **options)
    return net.classify(1000, dropout=0.2)


def googlenet() -> Layers:
    """Szegedy et al., 2015, without the two auxiliary classifiers."""
    net = _Net()
    net.rectified(64, 7, stride=2)
    net.pool(3, 2)
    net.add("LRN", local_size=5, alpha=1e-4, beta=0.75)
    net.rectified(64, 1)
    net.rectified(192, 3)
    net.add("LRN", local_size=5, alpha=1e-4, beta=0.75)
    for name, (one, into_three, three, into_five, five, projection) in _INCEPTIONS.items():
        bottom = net.pool(3, 2) if name.endswith("a") else net.top
        branches = [
            net.rectified(one, 1, bottom),
            net.rectified(three, 3, net.rectified(into_three, 1, bottom)),
            net.rectified(five, 5, net.rectified(into_five, 1, bottom)),
            net.rectified(projection, 1, net.pool(3, 1, bottom, pad=1)),
        ]
        net.add("Concat", *branches)
    return net.classify(1000, dropout=0.4)


def unet() -> Layers:
    """Ronneberger et al., 2015, with padded convolutions, so that nothing is cropped."""
    net, skips = _Net(), {}
    for width in (64, 128, 256, 512):
        skips[width] = net.rectified(width, 3, net.rectified(width, 3))
        net.pool(2, 2)
    net.rectified(1024, 3, net.rectified(1024, 3))
    for width, skip in reversed(skips.items()):
        net.add("Concat", skip, net.enlarge(width, 2, 2))
        net.rectified(width, 3, net.rectified(width, 3))
    net.convolve(2, 1, name="scores")
    return net.with_loss()


def fcn() -> Layers:
    """FCN-8s (Long et al., 2015), on images that change their size in every step.

    Its trunk is ResNet-34 and not VGG-16, whose arithmetic would hide what a new shape costs.
    """
    net, classes, stages = _Net(), 21, []
    source = {"module": "benchmarks.changing_images", "layer": "ChangingImages"}
    wiring = {"bottom": [], "top": ["data", "label"]}
    net.layers.append({"name": "data", "type": "Python", **wiring, **source})
    net.normalized(64, 7, stride=2)
    net.add("ReLU")
    net.pool(3, 2, pad=1, round_mode="FLOOR")
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            bottom, stride = net.top, 2 if width > 64 and not block else 1
            shortcut = net.normalized(width, 1, stride=2) if stride > 1 else bottom
            net.normalized(width, 3, bottom, stride=stride)
            net.add("Eltwise", shortcut, net.normalized(width, 3, net.add("ReLU")))
            net.add("ReLU")
        stages.append(net.top)
    net.convolve(classes, 1)
    for stage in (stages[2], stages[1]):
        coarse = net.enlarge(classes, 4, 2, bias_term=False)
        fine = net.convolve(classes, 1, stage)
        net.add("Eltwise", fine, net.add("Crop", coarse, fine, offset=1))
    net.add("Crop", net.enlarge(classes, 16, 8, bias_term=False), "data", name="scores", offset=4)
    return net.with_loss()


def lstm(words: int, width: int) -> Layers:
    """A language model of two LSTM layers. Time comes first, as the layer has it."""
    net = _Net()
    data, goes_on, label = (net.add("Permute", x, order=[1, 0]) for x in ("data", "cont", "label"))
    net.add("Embed", data, input_dim=words, num_output=width, bias_term=False)
    for _ in range(2):
        net.add("LSTM", net.top, goes_on, num_output=width)
    net.project(words, name="scores")
    return net.with_loss(label, axis=2)


def transformer(words: int, width: int, heads: int, depth: int, spelt_out: bool = False) -> Layers:
    """The encoder of Vaswani et al., 2017, with learned positions and without dropout.

    With `spelt_out` it does without the Attention and LayerNorm layers.
    """
    net = _Net()

    def attend(bottom: str) -> None:
        if not spelt_out:
            net.add("Attention", net.project(3 * width, bottom), num_heads=heads)
            return
        split = {"shape": [0, 0, heads, -1]}
        query, key, value = (
            net.add("Permute", net.add("Reshape", each, **split), order=[0, 2, 1, 3])
            for each in [net.project(width, bottom) for _ in range(3)]
        )
        net.add("MatrixProduct", query, key, transpose_b=True)
        net.add("Power", scale=(width / heads) ** -0.5)
        net.add("MatrixProduct", net.add("Softmax", axis=3), value)
        net.add("Permute", order=[0, 2, 1, 3])
        net.add("Reshape", shape=[0, 0, -1])

    def add_and_normalize(shortcut: str) -> str:
        net.add("Eltwise", shortcut, net.top)
        if not spelt_out:
            return net.add("LayerNorm", axis=2)
        return net.add("Scale", net.add("Standardize", axis=2), axis=2, bias_term=True)

    net.add("Embed", input_dim=words, num_output=width, bias_term=False)
    stream = net.add("Bias", axis=1, num_axes=2, filler={"type": "gaussian", "std": 0.02})
    for _ in range(depth):
        attend(stream)
        net.project(width)
        stream = add_and_normalize(stream)
        net.project(width, net.add("ReLU", net.project(4 * width)))
        stream = add_and_normalize(stream)
    net.project(words, name="scores")
    return net.with_loss(axis=2)
