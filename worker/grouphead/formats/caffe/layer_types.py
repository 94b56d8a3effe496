"""Facts about Caffe's layer types: their older names, and the messages that hold their options."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

from grouphead.formats.caffe import forks
from grouphead.spec.forks import TYPES_VARIABLE

# Layers that make their tops from nothing.
DATA_LAYER_TYPES = frozenset(
    ("data", "dummydata", "hdf5data", "imagedata", "input", "memorydata", "parameter", "windowdata")
) | {name.lower() for name in forks.DATA_TYPES}

# Layers that have no top.
SINK_LAYER_TYPES = frozenset(("hdf5output", "silence"))

# Each is a field of LayerParameter, less its "_param". Caffe ignores all others in such a layer.
_MESSAGES = {
    "Accuracy": "accuracy",
    "ArgMax": "argmax",
    "BatchNorm": "batch_norm",
    "Bias": "bias",
    "Clip": "clip",
    "Concat": "concat",
    "ContrastiveLoss": "contrastive_loss",
    "Convolution": "convolution",
    "ConvolutionDepthwise": "convolution",
    "Crop": "crop",
    "Data": "data transform",
    "Deconvolution": "convolution",
    "Dropout": "dropout",
    "DummyData": "dummy_data",
    "ELU": "elu",
    "Eltwise": "eltwise",
    "Embed": "embed",
    "Exp": "exp",
    "Flatten": "flatten",
    "HDF5Data": "hdf5_data transform",
    "HDF5Output": "hdf5_output",
    "HingeLoss": "hinge_loss",
    "Im2col": "convolution",
    "ImageData": "image_data transform",
    "InfogainLoss": "infogain_loss loss",
    "InnerProduct": "inner_product",
    "Input": "input",
    "Interp": "interp",
    "LRN": "lrn",
    "LSTM": "recurrent",
    "Log": "log",
    "MVN": "mvn",
    "MemoryData": "memory_data transform",
    "PReLU": "prelu",
    "Parameter": "parameter",
    "Permute": "permute",
    "Pooling": "pooling",
    "Power": "power",
    "Python": "python",
    "RNN": "recurrent",
    "ROIPooling": "roi_pooling",
    "ReLU": "relu",
    "Reduction": "reduction",
    "Reshape": "reshape",
    "SPP": "spp",
    "Scale": "scale",
    "Sigmoid": "sigmoid",
    "SigmoidCrossEntropyLoss": "loss",
    "Slice": "slice",
    "SmoothL1Loss": "smooth_l1_loss",
    "Softmax": "softmax",
    "SoftmaxWithLoss": "softmax loss",
    "Swish": "swish",
    "TanH": "tanh",
    "Threshold": "threshold",
    "Tile": "tile",
    "WindowData": "window_data transform",
    **forks.MESSAGES,
}
_MESSAGES_BY_LOWER_CASE = {name.lower(): fields for name, fields in _MESSAGES.items()}

_WITHOUT_OPTIONS = (
    "AbsVal",
    "BNLL",
    "BatchReindex",
    "EuclideanLoss",
    "Filter",
    "LSTMUnit",
    "MultinomialLogisticLoss",
    "Silence",
    "Split",
)

_MISSING_BY_FORK = {
    "C3D's fork": "Convolution3D Pooling3D",
    "DeepLab's fork": "BiasChannel DenseCRF DomainTransform MatRead MatWrite",
    "DIGITS and NVIDIA's fork": "DetectNetTransformation",
    "FlowNet's fork": "ChannelNorm Correlation DataAugmentation Downsample FlowWarp Resample",
    "Mask R-CNN's ports to Caffe": "ROIAlign",
    "R-FCN's fork": "BoxAnnotatorOHEM",
    "SSD's fork": "VideoData",
    "the forks of NVIDIA and FlowNet": "L1Loss",
    "the forks for deformable convolution": "DeformableConvolution DeformablePSROIPooling",
    "the forks for face recognition": "LabelSpecificAdd LargeMarginInnerProduct TripletLoss",
    "the forks for focal loss": "FocalLoss",
    "the forks for text recognition": "CTCLoss ContinuationIndicator WarpCTCLoss",
    "YOLO's ports to Caffe": "Reorg YoloDetectionOutput Yolov3 Yolov3DetectionOutput",
}
_FORK_OF_MISSING = {
    name.lower(): fork for fork, names in _MISSING_BY_FORK.items() for name in names.split()
}

SUPPORTED_TYPES = (*_MESSAGES, *_WITHOUT_OPTIONS)
"""The types of Caffe and its forks that the engine has."""

# The V1 names that are not simply the current name's words in upper case.
_IRREGULAR_V1_NAMES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "CROP": "AlignedCrop",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# The V0 names that are not simply the V1 name in lower case.
_IRREGULAR_V0_NAMES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}


def option_name(message: str, field: str) -> str:
    """An option has its field's name, unless every layer has a key of that name."""
    return "margin" if (message, field) == ("margin_inner_product_param", "type") else field


def option_messages(layer_type: str) -> list[str]:
    """The fields of a LayerParameter that a layer of this type reads."""
    return [f"{name}_param" for name in _MESSAGES_BY_LOWER_CASE.get(layer_type.lower(), "").split()]


def explain_type(name: str, known: Iterable[str]) -> str:
    """The message for a type that is not among the known ones."""
    how = f"register a Python class for it, with net.layer_types or {TYPES_VARIABLE}"
    if fork := _FORK_OF_MISSING.get(name.lower()):
        return f'type "{name}" is from {fork}, and is not built in; {how}'
    # Forks name their layers much as Caffe does, so only a slip of the hand earns a suggestion.
    near = get_close_matches(name, [each for each in known if is_slip(name, each)], cutoff=0)
    advice = f'did you mean "{near[0]}"?' if near else f"if it is from a fork of Caffe, {how}"
    return f'unknown type "{name}"; {advice}'


def is_slip(typed: str, meant: str) -> bool:
    """Whether they differ as by a slip in typing, or the one begins the other."""
    typed, meant = (each.lower().replace("_", "") for each in (typed, meant))
    is_cut = len(typed) >= 4 and meant.startswith(typed)
    is_swapped = sorted(typed) == sorted(meant) and typed[:1] == meant[:1]
    return is_cut or is_swapped or SequenceMatcher(None, typed, meant).ratio() >= 0.85


def type_from_v1(name: str) -> str:
    return _IRREGULAR_V1_NAMES.get(name, "".join(map(str.capitalize, name.split("_"))))


def v1_type_from_v0(name: str) -> str:
    return _IRREGULAR_V0_NAMES.get(name.lower(), name.upper())
