"""All that programs avoid, or that is not compared. docs/caffe-differences.md has each of them."""

NO_SPLIT_LAYERS = """Caffe's own Split layers and their tops are not looked at. If a backward pass
ends above one of them, but has run a reader of its blob, Caffe is made to run it too."""

SHARED_FROM_THE_START = """Caffe's Flatten and Split share memory only once they have run, so Caffe
is made to run them whenever the net has been built or resized.
Until then, callbacks look at nothing, and layers at no data in setup."""

PYTHON_DIFFS_START_AT_ZERO = """In backward, a Python layer may add to a bottom's diff and assign a
parameter's. Under Caffe such layers clear the first and add to the second. What a bottom's diff
holds as backward begins is not looked at."""

RANDOM_DRAWS = """The generators differ, so the script sets all weights, and Dropout drops none."""


NOT_IN_PLACE = ("AbsVal", "BNLL", "Log", "MVN", "Power")
"""In place, Caffe refuses these, or overwrites what their gradient needs. Ours is the true one."""

EMPTY_BLOBS = """A top that has no shape yet, and what follows from it, has no axes in Caffe,
and one of length 0 in Grouphead. Nobody looks at these."""

HINGE_LOSS = """Caffe's HingeLoss keeps working values in its bottom's diff, so no net has one."""

DIVERGENCE = """Grouphead stops at a NaN, and large values magnify rounding. So a solver's program
counts only if all that Caffe shows stays below 1,000. Its `delta` is too large to magnify any."""

MAGNIFIED_ROUNDING = """Steps can magnify rounding errors. A solver's program that differs does not
count if Caffe also differs from itself, once its first weights are nudged in their last bits."""

TEST_NETS_SHARE_AT_ONCE = """Caffe's test nets have weights of their own until the first test, so
the script makes them share from the start."""


def restore_moves_data(program):
    """After a restore, Grouphead reads on where the snapshot was. Caffe stays where it is."""
    return bool(_layers(program, "HDF5Data")) and any(n == "restore" for n, _ in program["calls"])


def backward_before_forward(program):
    """Caffe would use whatever its layers' buffers hold. Grouphead asks for a forward pass."""
    return _goes_back_unready(program, spent=set())


def scale_leaves_scratch(program):
    """Caffe's Scale works in its bottom's diff, and leaves that there unless it propagates down.

    In place, it works in its copy of the input, which spoils a second backward pass. With one
    sample, it assigns its weight's diff, where it should add to it.
    """
    scales = [each for each in _layers(program, "Scale") if len(each["bottom"]) == 1]
    in_place = {each["name"] for each in scales if each["top"] == each["bottom"]}
    return (
        any(each.get("propagate_down") != [True] for each in scales if each["name"] not in in_place)
        or _goes_back_unready(program, spent=in_place)
        or (bool(scales) and 1 in _batches(program))
    )


def flatten_of_a_view(program):
    """Caffe's Flatten takes over its bottom's diff, so the gradient misses a Reshape below it."""
    views = [
        each["top"]
        for each in _layers(program, "Reshape", "Concat", "Slice")
        if len(each["bottom"]) == len(each["top"])
    ]
    return any(each["bottom"] in views for each in _layers(program, "Flatten"))


def weighted_top_grows(program):
    """Caffe forgets the loss weight of a top that outgrows its memory. Grouphead keeps it."""
    return max(_batches(program)) > 2 and any(
        any(each.get("loss_weight", ()))
        and "Loss" not in repr(each)
        and each["type"] != "Reduction"
        for each in program["net"]["layer"]
    )


def lrn_blobs_change(program):
    """If an LRN's blobs change before backward, oneDNN goes by the bottom alone. Caffe does not."""
    layers = program["net"]["layer"]
    views = _layers(program, "Concat", "Flatten", "Reshape", "Slice", "Split")
    edited = {given.get("blob") for _, given in program["calls"] if given.get("part") == "data"}
    for lrn in _layers(program, "LRN"):
        shared, changed = {*lrn["bottom"], *lrn["top"]}, set(edited)
        for view in views * len(views):
            if shared.intersection(own := view["bottom"] + view["top"]):
                shared.update(own)
        for layer in layers[layers.index(lrn) :]:
            bottoms = set(layer.get("bottom", ()))
            changed |= bottoms if "SpoilsBottom" in repr(layer) else bottoms & set(layer["top"])
        if shared & changed:
            return True
    return False


def shared_parameter_grows(program):
    """In Caffe that silently ends the sharing. In Grouphead it stays shared."""
    grown = {given["layer"] for name, given in program["calls"] if name == "reshape_param"}
    has_sharers = any(name == "share" for name, _ in program["calls"])
    if grown and (has_sharers or "test_iter" in program.get("solver", ())):
        return True
    names = [
        (spec["name"], layer["name"])
        for layer in program["net"]["layer"]
        for spec in layer.get("param", ())
        if "name" in spec
    ]
    return any(a == b and one != other and one in grown for a, one in names for b, other in names)


def too_few_labels(program):
    """Caffe's ContrastiveLoss never counts its labels, and reads past them. Grouphead refuses."""
    has_fixed_batch = any(each.get("bottom") == [] for each in program["net"]["layer"])
    return (
        has_fixed_batch and _batches(program) != {2} and bool(_layers(program, "ContrastiveLoss"))
    )


def job_meets_a_quirk(program):
    """Jobs compute what the layers say, where Caffe's shared memory makes it compute otherwise.

    So the net of a job overwrites in place nothing but the top of a convolution or the like, has
    no loss whose weight a gradient replaces, and no layer that ignores its `propagate_down`.
    """
    if all(name != "job" for name, _ in program["calls"]):
        return False
    makers = {}
    for layer in program["net"]["layer"]:
        bottoms = layer.get("bottom", [])
        if bottoms and layer["top"][:1] == bottoms[:1]:
            if makers.get(bottoms[0]) not in _NEVER_READ_TOP or any(layer.get("loss_weight", ())):
                return True
        elif any("Loss" in makers.get(each, "") for each in bottoms):
            return True
        if layer["type"] in _HEEDLESS and "propagate_down" in layer:
            return True
        makers |= dict.fromkeys(layer["top"], layer["type"])
    return False


def job_drops_a_stray_gradient(program):
    """Caffe uses what a spare top's diff still holds, and what a loss of weight 0 has written."""
    if all(name != "job" for name, _ in program["calls"]):
        return False
    return any(
        (len(each["top"]) > 1 and each["top"][:1] == each["bottom"][:1])
        or (program["net"]["force_backward"] and each.get("loss_weight") == [0])
        for each in _layers(program, "Python")
    )


def sign_of_rounding(program):
    """What MVN leaves of a constant is rounding alone, and a later layer may take its sign."""
    constants = [each["top"] for each in _layers(program, "DummyData")]
    return any(each["bottom"] in constants for each in _layers(program, "MVN"))


def job_is_refused_or_noted(program):
    """A job needs a loss, and `training/caffe_notes.py` has the nets that it trains otherwise."""
    if "solver" not in program or all(name != "job" for name, _ in program["calls"]):
        return False
    net, solver, norms = program["net"], program["solver"], _layers(program, "BatchNorm")
    modes = [each["batch_norm_param"].get("use_global_stats") for each in norms]
    frozen, moved = (
        {
            p.get("name")
            for n, m in zip(norms, modes, strict=True)
            if bool(m) == is_frozen
            for p in n["param"]
        }
        for is_frozen in (True, False)
    )
    has_unused_gradient = any(
        spec.get("lr_mult") == 0 and (net["force_backward"] or layer["type"] == "Python")
        for layer in net["layer"]
        for spec in layer.get("param", ())
        if layer not in norms
    )
    return (
        not any(any(each.get("loss_weight", ["Loss" in each["type"]])) for each in net["layer"])
        or (False in modes and "test_iter" in solver)
        or bool(frozen & moved - {None})
        or (has_unused_gradient and solver["clip_gradients"] >= 0)
    )


_HEEDLESS = {"BatchNorm", "Im2col", "LRN", "MVN", "Python", "Softmax"}
_HEEDLESS |= {"Concat", "Flatten", "Reshape", "Slice"}
_NEVER_READ_TOP = {"BatchNorm", "Bias", "Convolution", "Deconvolution", "InnerProduct", "Scale"}

AVOIDED = [
    restore_moves_data,
    backward_before_forward,
    scale_leaves_scratch,
    flatten_of_a_view,
    weighted_top_grows,
    lrn_blobs_change,
    shared_parameter_grows,
    too_few_labels,
    job_meets_a_quirk,
    job_is_refused_or_noted,
    job_drops_a_stray_gradient,
    sign_of_rounding,
]


def broken_by(program):
    return any(rule(program) for rule in AVOIDED)


_STEPS = ("step", "solve", "apply_update", "descend_all")


def _layers(program, *kinds):
    return [layer for layer in program["net"]["layer"] if layer["type"] in kinds]


def _batches(program):
    return {2} | {given["batch"] for name, given in program["calls"] if name == "resize"}


def _goes_back_unready(program, spent):
    """Layers are ready after a forward pass. Those in `spent` are so for one backward pass."""
    names = [layer["name"] for layer in program["net"]["layer"]]
    ready = set()

    def between(first, last):
        return set(names[names.index(first or names[0]) : names.index(last or names[-1]) + 1])

    for name, given in program["calls"]:
        start, end = given.get("start"), given.get("end")
        if name == "resize":
            ready = set(names) if given["how"] == "forward" else set()
        elif name == "build":
            ready = set()
        elif name in ("forward", "loss", *_STEPS):
            ready |= between(start, end)
        if name in ("backward", "layer_by_layer", *_STEPS):
            if not between(end, start) <= ready:
                return True
            ready -= spent & between(end, start)
    return False
