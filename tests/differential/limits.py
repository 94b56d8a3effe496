"""All that programs avoid, or that is not compared. docs/caffe-differences.md has each of them."""

NO_SPLIT_LAYERS = """Caffe's own Split layers and their tops are not looked at. If a backward pass
ends above one of them, but has run a reader of its blob, Caffe is made to run it too."""

SHARED_FROM_THE_START = """Caffe's Flatten and Split share memory only once they have run, so Caffe
is made to run them whenever the net has been built or resized."""

PYTHON_DIFFS_START_AT_ZERO = """In backward, a Python layer may add to a bottom's diff and assign a
parameter's. Under Caffe such layers clear the first and add to the second. What a bottom's diff
holds as backward begins is not looked at."""

RANDOM_DRAWS = """The generators differ, so the script sets all weights, and Dropout drops none."""


def backward_before_forward(program):
    """Caffe would use whatever its layers' buffers hold. Grouphead asks for a forward pass."""
    names = [layer["name"] for layer in program["net"]["layer"]]
    ready = set()

    def between(first, last):
        return set(names[names.index(first or names[0]) : names.index(last or names[-1]) + 1])

    for name, given in program["calls"]:
        start, end = given.get("start"), given.get("end")
        if name == "resize":
            ready = set(names) if given["how"] == "forward" else set()
        elif name in ("forward", "loss", "step"):
            ready |= between(start, end)
        elif name in ("backward", "layer_by_layer") and not between(end, start) <= ready:
            return True
    return False


AVOIDED = [backward_before_forward]


def broken_by(program):
    return any(rule(program) for rule in AVOIDED)
