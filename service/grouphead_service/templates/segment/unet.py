"""A U-Net (Ronneberger, Fischer and Brox, 2015), with padding and BatchNorm."""

NO_LABEL = 255


def build(classes, width=16, depth=3):
    """Each of the `depth` levels halves the picture, so its sides must be multiples of 2**depth."""
    layers, blob = [], "data"
    for level in range(depth):
        layers += _two_convolutions(f"down{level}", blob, width << level)
        blob = f"down{level}.pool"
        layers.append({"name": blob, "type": "Pooling", "kernel_size": 2, "stride": 2})
    layers += _two_convolutions("middle", blob, width << depth)
    for level in reversed(range(depth)):
        name, channels = f"up{level}", width << level
        doubling = {"num_output": channels, "kernel_size": 2, "stride": 2}
        layers += [
            {"name": f"{name}.double", "type": "Deconvolution", **doubling},
            {
                "name": f"{name}.join",
                "type": "Concat",
                "bottom": [f"{name}.double", f"down{level}"],
            },
            *_two_convolutions(name, f"{name}.join", channels),
        ]
    compared = {"bottom": ["scores", "label"], "ignore_label": NO_LABEL}
    return [
        *layers,
        {"name": "scores", "type": "Convolution", "num_output": classes, "kernel_size": 1},
        {"name": "loss", "type": "SoftmaxWithLoss", **compared},
        {"name": "confusion", "type": "Confusion", **compared},
    ]


def _two_convolutions(name, bottom, channels):
    """The last layer is called `name`."""
    filters = {"num_output": channels, "kernel_size": 3, "pad": 1, "bias_term": False}
    layers = []
    for number, last in ((1, f"{name}.relu"), (2, name)):
        layers += [
            {"name": f"{name}.conv{number}", "type": "Convolution", "bottom": bottom, **filters},
            {"name": f"{name}.bn{number}", "type": "BatchNorm", "moving_average_fraction": 0.9},
            {"name": f"{name}.bn{number}.scale", "type": "Scale", "bias_term": True},
            {"name": last, "type": "ReLU"},
        ]
        bottom = last
    return layers
