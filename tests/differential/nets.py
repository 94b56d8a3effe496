"""Random small nets, as the plain data of a prototxt.

Shapes leave out the batch, and come from a short list, so that programs reuse compiled kernels.
"""

import math

from tests.differential.limits import NOT_IN_PLACE

_SAMPLES = [(2, 4, 4), (2, 4, 4), (4,)]
_WEIGHTS = [1, 1, 0.5, -2]
_MAPS = [
    ("ReLU", {}),
    ("ReLU", {}),
    ("ReLU", {"relu_param": {"negative_slope": 0.25}}),
    ("Sigmoid", {}),
    ("TanH", {}),
    ("ELU", {}),
    ("AbsVal", {}),
    ("BNLL", {}),
    ("Exp", {"exp_param": {"scale": 0.25}}),
    ("Power", {"power_param": {"scale": 0.5, "shift": 1}}),
    ("Power", {"power_param": {"power": 2, "scale": 0.5}}),
    ("Dropout", {"dropout_param": {"dropout_ratio": 0}}),
    ("Softmax", {}),
    ("MVN", {"mvn_param": {"across_channels": True, "normalize_variance": False}}),
    ("MVN", {"mvn_param": {"across_channels": True, "eps": 0.1}}),
    ("Log", {"log_param": {"scale": 0.1, "shift": 5}}),
    ("PReLU", {"prelu_param": {"channel_shared": True}}),
    ("PReLU", {}),
    ("Bias", {}),
    ("Scale", {}),
    ("Scale", {"scale_param": {"bias_term": True}}),
    ("BatchNorm", {"batch_norm_param": {"eps": 0.1}}),
    ("BatchNorm", {"batch_norm_param": {"eps": 0.1, "use_global_stats": True}}),
]
_PYTHON_IN_PLACE = [
    *("Double", "Stops", "ReadsBottom", "ReadsTop", "KeepsView", "SpoilsTopDiff", "SpoilsBottom"),
    *("Accumulates", "ShapesInForward", "Gain", "AssignsGain", "LearnsInForward", "UpdatesItself"),
]
_PYTHON_LEARNERS = ("Gain", "AssignsGain", "LearnsInForward", "UpdatesItself")
_PYTHON_LOSSES = [
    *("Loss", "UnweightedLoss", "LossInForward", "LossAllInForward", "LossKeepsDiff"),
    "LossSetsWeight",
]


class NetMaker:
    """Each method from `map` on adds one layer, if the blob that it is given suits it."""

    def __init__(self, rng):
        self.rng, self.layers, self.shapes = rng, [], {}
        self.readers, self.learners, self.shared = {}, [], {}

    def make(self):
        rng = self.rng
        self.is_forced = rng.random() < 0.35
        self.input("data", rng.choice(_SAMPLES))
        if rng.random() < 0.25:
            self.input("more", rng.choice(_SAMPLES))
        if rng.random() < 0.12:
            self.source()
        kinds = {
            self.map: 8,
            self.dense: 4,
            self.image: 3,
            self.view: 3,
            self.join: 3,
            self.cut: 1,
            self.python: 6,
            self.rare: 2,
        }
        wanted = len(self.layers) + rng.randint(2, 6)
        while len(self.layers) < wanted:
            rng.choices(list(kinds), list(kinds.values()))[0](self.pick())
        for _ in range(rng.choice([0, 1, 1, 1, 2, 2])):
            self.loss(self.pick())
        if rng.random() < 0.15:
            self.read_loss()
        if rng.random() < 0.3:
            self.bystander(self.pick())
        return {"force_backward": self.is_forced, "layer": self.layers}

    def pick(self, shape=None):
        names = [name for name, own in self.shapes.items() if shape in (None, own)]
        return names[-1] if self.rng.random() < 0.7 else self.rng.choice(names)

    def input(self, name, shape):
        dims = {"shape": {"dim": [2, *shape]}}
        self.layers.append({"name": name, "type": "Input", "top": [name], "input_param": dims})
        if name != "label":
            self.shapes[name] = shape

    def label(self):
        if all(layer["name"] != "label" for layer in self.layers):
            self.input("label", ())
            self.layers.insert(0, self.layers.pop())
        return "label"

    def source(self):
        """Its batch never changes, so Caffe may refuse to join it to an input that has."""
        shape = self.rng.choice(_SAMPLES)
        kind = self.rng.choice(["DummyData", "Counter", "Constant"])
        if kind == "DummyData":
            options = {"shape": {"dim": [2, *shape]}, "data_filler": {"value": 0.3}}
            self.add(kind, [], [shape], dummy_data_param=options)
        else:
            self.add_python(kind, [], [shape], words=["image"] * (len(shape) > 1))

    def read_loss(self):
        last = self.layers[-1]
        if "Loss" in last["type"] and not any(last.get("loss_weight", ())):
            options = {"scale": 0.5}
            self.add("Power", last["top"], [None], weight=1, power_param=options)

    def add(self, kind, bottoms, shapes, *, in_place=False, params=0, weight=None, **fields):
        """A shape of None is that of a top which no later layer reads."""
        rng, name = self.rng, f"{kind.lower()}{len(self.layers)}"
        tops = [f"{name}{'abc'[index]}" for index in range(len(shapes))]
        if in_place and not self.readers.get(bottoms[0]) and rng.random() < 0.55:
            tops[0] = bottoms[0]
        layer = {"name": name, "type": kind, "bottom": bottoms, "top": tops, **fields}
        for bottom in bottoms:
            self.readers[bottom] = self.readers.get(bottom, 0) + 1
        for top, shape in zip(tops, shapes, strict=True):
            self.readers[top] = 0
            self.shapes.pop(top, None)
            if shape is not None:
                self.shapes[top] = shape
        if weight is None and tops and rng.random() < 0.06:
            weight = rng.choice(_WEIGHTS)
        if weight is not None and weight != "default":
            layer["loss_weight"] = [weight] + [0] * (len(tops) - 1)
            self.readers[tops[0]] += bool(weight)
        if bottoms and rng.random() < 0.08:
            layer["propagate_down"] = [rng.random() < 0.4 and b != "label" for b in bottoms]
        if kind == "Scale" and params and tops != bottoms:
            layer["propagate_down"] = [True]  # See `limits.scale_leaves_scratch`.
        if params:
            self.learners.append(name)
            self.describe_params(layer, params, (kind, self.shapes.get(bottoms[0]), repr(fields)))
        self.layers.append(layer)
        return layer

    def describe_params(self, layer, count, signature):
        rng = self.rng
        if layer["type"] == "BatchNorm":
            layer["param"] = [{"lr_mult": 0}] * rng.choice([0, 3])
        elif signature in self.shared and rng.random() < 0.7:
            layer["param"] = [{"name": each["name"]} for each in self.shared[signature]]
        else:
            layer["param"] = self.shared[signature] = [
                {"name": f"{layer['name']}p{index}", **rng.choice([{}] * 4 + [{"lr_mult": 0}])}
                for index in range(count)
            ]

    def map(self, x):
        kind, fields = self.rng.choice(_MAPS)
        params = {"PReLU": 1, "Bias": 1, "Scale": 1 + bool(fields), "BatchNorm": 3}.get(kind, 0)
        shape = self.shapes[x] + (1,) * (3 - len(self.shapes[x])) * (kind == "MVN")
        self.add(kind, [x], [shape], in_place=kind not in NOT_IN_PLACE, params=params, **fields)

    def dense(self, x):
        options = {"num_output": 4, "bias_term": self.rng.random() < 0.8}
        params = 1 + options["bias_term"]
        self.add("InnerProduct", [x], [(4,)], params=params, inner_product_param=options)

    def image(self, x):
        shape = self.shapes[x]
        if len(shape) != 3:
            return
        kind = self.rng.choice(["Convolution", "Convolution", "Deconvolution", "Pooling", "LRN"])
        if kind == "LRN":
            self.add(kind, [x], [shape], lrn_param={"local_size": 3})
        elif kind != "Pooling":
            options = {"num_output": 2, "kernel_size": 3, "pad": 1}
            self.add(kind, [x], [(2, *shape[1:])], params=2, convolution_param=options)
        elif shape[1] > 1:
            options = {"pool": self.rng.choice(["MAX", "AVE"]), "kernel_size": 2, "stride": 2}
            self.add(kind, [x], [(shape[0], shape[1] // 2, shape[2] // 2)], pooling_param=options)

    def view(self, x):
        shape, flat = self.shapes[x], (math.prod(self.shapes[x]),)
        kind = self.rng.choice(["Reshape", "Reshape", "Flatten", "Split", "Concat", "Slice"])
        if kind == "Reshape":
            self.add(kind, [x], [flat], reshape_param={"shape": {"dim": [0, -1]}})
        else:
            self.add(kind, [x], {"Flatten": [flat], "Split": [shape] * 2}.get(kind, [shape]))

    def join(self, x):
        shape = self.shapes[x]
        others = [name for name, own in self.shapes.items() if own == shape]
        pair = [x, self.rng.choice(others)]
        kind = self.rng.choice(["SUM", "SUM", "PROD", "MAX", "Concat", "Scale", "Bias", "Python"])
        if kind == "Concat":
            self.add(kind, pair, [(2 * shape[0], *shape[1:])])
        elif kind in ("Scale", "Bias"):
            options = {f"{kind.lower()}_param": {"axis": 0}}
            self.add(kind, pair, [shape], in_place=kind == "Bias" and x != pair[1], **options)
        elif kind == "Python":
            self.add_python("Product", pair, [shape])
        else:
            self.add("Eltwise", pair, [shape], eltwise_param={"operation": kind})

    def cut(self, x):
        first, *rest = self.shapes[x]
        if first % 2 == 0:
            self.add("Slice", [x], [(first // 2, *rest)] * 2)

    def rare(self, x):
        shape = self.shapes[x]
        kind = self.rng.choice(["Tile", "Reduction", "Crop", "Im2col", "SPP", "Embed", "Late"])
        if kind == "Tile" and shape[0] <= 4:
            self.add(kind, [x], [(2 * shape[0], *shape[1:])], tile_param={"tiles": 2})
        elif kind == "Embed" and not self.is_forced:
            options = {"num_output": 4, "input_dim": 2}
            layer = self.add(kind, [self.label()], [(4,)], params=2, embed_param=options)
            layer.pop("propagate_down", None)
        elif kind == "Late":
            self.add_python(
                self.rng.choice(["OneRowAtFirst", "ShapesLate"]), [x], [None], weight="default"
            )
            self.add("TanH", self.layers[-1]["top"], [None], weight="default")
            self.add_python("Loss", self.layers[-1]["top"], [None], weight=1)
        elif shape[1:] != (4, 4):
            return
        elif kind == "Reduction":
            options = {"axis": 2, "operation": self.rng.choice(["MEAN", "SUMSQ", "ASUM"])}
            self.add(kind, [x], [shape[:1]], reduction_param=options)
        elif kind == "Crop":
            like = self.rng.choice([n for n, own in self.shapes.items() if len(own) == 3])
            self.add(kind, [x, like], [(shape[0], *self.shapes[like][1:])])
        elif kind == "Im2col":
            options = {"kernel_size": 2, "stride": 2}
            self.add(kind, [x], [(4 * shape[0], 2, 2)], convolution_param=options)
        elif kind == "SPP":
            self.add(kind, [x], [(5 * shape[0],)], spp_param={"pyramid_height": 2})

    def python(self, x):
        kind = self.rng.choice([*_PYTHON_IN_PLACE, "Adds", "ClearsThenAdds", "TwoTops"])
        self.add_python(
            kind,
            [x],
            [self.shapes[x]] * (2 if kind == "TwoTops" else 1),
            in_place=kind not in ("Adds", "ClearsThenAdds"),
            params=int(kind in _PYTHON_LEARNERS),
        )

    def add_python(self, kind, bottoms, shapes, words=(), **fields):
        words = [*words, *(word for word in ("looks", "asks") if self.rng.random() < 0.5)]
        options = {"module": "differential_layers", "layer": kind}
        layer = self.add("Python", bottoms, shapes, python_param=options, **fields)
        layer["python_param"] = options | {"param_str": " ".join([layer["name"], *words])}

    def loss(self, x):
        rng, shape = self.rng, self.shapes[x]
        weight = rng.choice(["default", "default", 0, *_WEIGHTS])
        kind = rng.choice(
            ["Python"] * 3 + ["Softmax", "Euclidean", "Contrastive", "Sigmoid", "Sum"]
        )
        if kind == "Python":
            weight = 1 if weight == "default" else weight
            self.add_python(rng.choice(_PYTHON_LOSSES), [x], [None], weight=weight)
        elif kind == "Softmax" and len(shape) == 1 and shape[0] > 1:
            self.add("SoftmaxWithLoss", [x, self.label()], [None], weight=weight)
        elif kind == "Contrastive" and len(shape) == 1:
            other = self.rng.choice([name for name, own in self.shapes.items() if own == shape])
            self.add("ContrastiveLoss", [x, other, self.label()], [None], weight=weight)
        elif kind == "Sum":
            options = {"operation": rng.choice(["SUM", "MEAN", "SUMSQ", "ASUM"])}
            weight = rng.choice(_WEIGHTS)
            self.add("Reduction", [x], [None], weight=weight, reduction_param=options)
        else:
            others = [name for name, own in self.shapes.items() if own == shape]
            name = "SigmoidCrossEntropyLoss" if kind == "Sigmoid" else "EuclideanLoss"
            if kind == "Sigmoid":
                self.input(f"target{len(self.layers)}", shape)
                others = [self.shapes.popitem()[0]]
            layer = self.add(name, [x, rng.choice(others)], [None], weight=weight)
            if kind == "Sigmoid" and "propagate_down" in layer:
                layer["propagate_down"][1] = False

    def bystander(self, x):
        kind = self.rng.choice(["Silence", "Monitor", "ShapesLate", "Threshold", "ArgMax"])
        if self.is_forced and kind in ("Threshold", "ArgMax"):
            return  # They have no backward pass, and Caffe would abort.
        if kind == "Silence":
            self.add(kind, [x], [])
        elif kind == "ArgMax":
            options = {"axis": 1, "out_max_val": True}
            self.add(kind, [x], [None], weight="default", argmax_param=options)
        elif kind == "Threshold":
            self.add(kind, [x], [None], weight="default", threshold_param={"threshold": 0.123})
        else:
            self.add_python(kind, [x], [None] * (kind == "ShapesLate"), weight="default")
