"""Random valid nets: branches, sums, in-place layers, frozen and shared weights."""

import random


class _Builder:
    """Every blob has the same height and width, so that any two may be joined."""

    def __init__(self, seed, smooth, size):
        self.rng, self.smooth = random.Random(seed), smooth
        shape = [self.rng.choice([1, 3, 17]), self.rng.choice([1, 3, 16]), size, size + 1]
        self.layers = [{"name": "data", "type": "Input", "shape": shape}]
        self.channels, self.pixels = {"data": shape[1]}, shape[2:]
        self.last, self.unread = "data", {"data"}

    def add(self, type, bottoms=None, channels=None, **options):
        bottoms = bottoms or [self.last]
        name = f"{type}{len(self.layers)}"
        in_place = channels is None and self.last != "data" and self.rng.random() < 0.3
        top = bottoms[0] if in_place and bottoms == [self.last] else name
        self.layers.append({"name": name, "type": type, "bottom": bottoms, "top": top, **options})
        self.channels[top] = channels or self.channels[bottoms[0]]
        self.last, self.unread = top, self.unread - set(bottoms) | {top}

    def any_blob(self, channels=None):
        return self.rng.choice([k for k, c in self.channels.items() if channels in (None, c)])

    def convolution(self):
        rng, bottom = self.rng, self.any_blob() if self.rng.random() < 0.3 else self.last
        outputs, size = rng.choice([1, 4, 16, 20]), rng.choice([1, 3])
        shared = {"name": f"{self.channels[bottom]} {outputs} {size}"}
        self.add(
            "Convolution",
            [bottom],
            outputs,
            num_output=outputs,
            kernel_size=size,
            pad=size // 2,
            bias_term=rng.random() < 0.5,
            param=rng.choice([{}, {"lr_mult": 0}, shared]),
        )

    def normalization(self):
        self.add("BatchNorm", use_global_stats=self.rng.choice([None, None, True]))
        if self.rng.random() < 0.8:
            frozen = {"lr_mult": self.rng.choice([0, 1, 1])}
            self.add("Scale", bias_term=self.rng.random() < 0.7, param=frozen)

    def activation(self):
        kinked = [("ReLU", {})] * 5 + [("ReLU", {"negative_slope": 0.1})]
        smooth = [("Sigmoid", {}), ("TanH", {}), ("Dropout", {}), ("Bias", {})]
        type, options = self.rng.choice(smooth + kinked * (not self.smooth))
        self.add(type, **options)

    def join(self):
        if self.rng.random() < 0.3:
            bottoms = [self.last, self.any_blob()]
            self.add("Concat", bottoms, sum(map(self.channels.get, bottoms)))
            return
        others = [self.any_blob(self.channels[self.last]) for _ in range(self.rng.randint(1, 2))]
        operation = self.rng.choice(["SUM"] * 4 + ["PROD"] + ["MAX"] * (not self.smooth))
        self.add("Eltwise", [self.last, *others], operation=operation)

    def detour(self):
        """Out of the image's shape or order, and back."""
        channels = self.channels[self.last]
        match self.rng.choice(["flat", "permuted", "sliced"]):
            case "flat":
                self.add("Flatten", None, channels)
                there = ("Reshape", {"shape": [0, channels, *self.pixels]})
            case "permuted":
                self.add("Permute", None, channels, order=[0, 1, 3, 2])
                there = ("Permute", {"order": [0, 1, 3, 2]})
            case "sliced":
                whole, half = self.last, f"half of {len(self.layers)}"
                self.add("Slice", [whole], channels, axis=2, slice_point=1)
                self.layers[-1]["top"] = [self.last, half]
                there = ("Concat", {"axis": 2, "bottom": [half, self.last]})
        other = self.last
        self.add(there[0], None, channels, **there[1])
        del self.channels[other]

    def rarity(self):
        channels = self.channels[self.last]
        smooth = [
            ("LRN", {"local_size": 3}),
            ("Softmax", {}),
            ("MVN", {"normalize_variance": False}),
            ("Power", {"scale": 0.5, "shift": 1}),
            ("Deconvolution", {"num_output": channels, "kernel_size": 3, "pad": 1}),
        ]
        kinked = [("PReLU", {}), ("ELU", {}), ("AbsVal", {})]
        type, options = self.rng.choice(smooth + kinked * (not self.smooth))
        self.add(type, None, channels, **options)

    def pooling(self):
        pool = "AVE" if self.smooth else self.rng.choice(["MAX", "AVE"])
        self.add("Pooling", None, self.channels[self.last], pool=pool, kernel_size=3, pad=1)


def random_net(seed, smooth=False, size=4, common=False):
    """The layers, and names of blobs to keep.

    A `smooth` net has no kinks to magnify rounding, and a `common` one no rare layers or detours.
    """
    net = _Builder(seed, smooth, size)
    for _ in range(net.rng.randint(2, 5)):
        chances = {net.convolution: 0.9, net.normalization: 0.6, net.join: 0.5}
        chances |= {net.activation: 0.8, net.pooling: 0.2}
        chances |= {} if common else {net.detour: 0.25, net.rarity: 0.25}
        for step, chance in chances.items():
            if net.rng.random() < chance:
                step()
    keep = [net.any_blob() for _ in range(net.rng.choice([0, 0, 1, 2]))]
    for name in sorted(net.unread):
        net.add("InnerProduct", [name], 2, num_output=2, loss_weight=0.5)
    return net.layers, keep


def any_size(layers):
    """A random net in which no weight, and no reshape, fixes the size of the images."""
    changed = []
    for each in layers:
        if each["type"] == "InnerProduct":
            each = each | {"type": "Convolution", "kernel_size": 1}
        elif each["type"] == "Flatten":
            each = each | {"type": "Reshape", "shape": [0, 0, 0, -1, 1]}
        elif each["type"] == "Reshape":
            each = each | {"shape": [0, 0, 0, -1]}
        changed.append(each)
    return changed


class _ResidualBuilder(_Builder):
    def unit(self, bottom, outputs, size=1, stride=1):
        """A convolution, which is mostly normalised."""
        rng = self.rng
        groups = 2 if rng.random() < 0.1 and (outputs | self.channels[bottom]) % 2 == 0 else 1
        options = {"kernel_size": size, "stride": stride, "pad": size // 2, "group": groups}
        options |= {"bias_term": rng.random() < 0.2, "param": {"lr_mult": rng.choice([0, 1, 1, 1])}}
        self.add("Convolution", [bottom], outputs, num_output=outputs, **options)
        if rng.random() < 0.9:
            self.normalization()

    def relu(self):
        self.add("ReLU", negative_slope=self.rng.choice([0, 0, 0, 0.1]))

    def stem(self, width):
        self.unit("data", width, 3)
        self.relu()
        size, stride = self.rng.choice([(3, 2), (3, 2), (2, 2), (2, 3), (4, 2), (5, 2)])
        options = {"kernel_size": size, "stride": stride, "pad": self.rng.choice([0, 1])}
        self.add("Pooling", None, width, round_mode=self.rng.choice(["CEIL", "FLOOR"]), **options)

    def block(self, width):
        rng, start = self.rng, self.last
        stride, branches = rng.choice([1, 1, 1, 2]), [start]
        if stride > 1 or width != self.channels[start] or rng.random() < 0.2:
            self.unit(start, width, stride=stride)
            branches = [self.last]
        for _ in range(rng.choice([1, 1, 1, 2])):
            self.unit(start, rng.choice([3, 8]), rng.choice([1, 1, 1, 3]))
            self.relu()
            self.unit(self.last, width, stride=stride)
            branches.append(self.last)
        self.add("Eltwise", rng.sample(branches, len(branches)))
        self.relu()


def random_residual_net(seed):
    """A stem that pools, and blocks with shortcuts: the layers, and names of blobs to keep."""
    net = _ResidualBuilder(seed, smooth=False, size=10 + seed % 3)
    rng, widths = net.rng, [8, 8, 16, 16, 5, 12]
    net.layers[0]["shape"][0] = rng.choice([3, 4])
    net.stem(width := rng.choice(widths))
    for _ in range(rng.randint(1, 4)):
        net.block(width := rng.choice(widths) if rng.random() < 0.2 else width)
    keep = [net.any_blob() for _ in range(rng.choice([0, 0, 0, 1]))]
    net.add("Convolution", None, 2, num_output=2, kernel_size=1, loss_weight=0.5)
    return net.layers, keep
