"""Runs programs against whichever `caffe` it is given. It must stay valid Python 3.7.

A program is plain data: a net, and a list of calls, each the name of a method of `Script` with its
arguments. The result lists every array that the script or a Python layer saw, with a label.
As a main program under Caffe's Python, it answers each line of JSON with another.
"""

import base64
import json
import os
import sys
import tempfile
import traceback
import zlib
from pathlib import Path

import numpy as np

HERE = str(Path(__file__).resolve().parent)


def prototxt(message):
    """Lists are repeated fields, and words in capitals are the values of enums."""
    fields = []
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                fields.append(f"{key} {{ {prototxt(value)} }}" + "\n" * (key == "layer"))
            elif isinstance(value, str) and value.isupper() and key != "type":
                fields.append(f"{key}: {value}")
            else:
                fields.append(f"{key}: {json.dumps(value)}")
    return " ".join(fields)


def noise(shape, *key):
    generator = np.random.RandomState(zlib.crc32(repr(key).encode()))
    return generator.uniform(-1, 1, tuple(shape)).astype(np.float32)


def is_split(name):
    return "_split" in name


def has_shape(name, blob):
    """See `limits.EMPTY_BLOBS`."""
    return blob.count and (len(blob.shape) or not name.startswith("tanh"))


class Script:
    """One program's objects, and the calls that it can make."""

    def __init__(self, caffe, program):
        self.caffe, self.program, self.seen = caffe, program, []
        self.is_bvlc = not hasattr(caffe, "get_mode")
        self.net, self.held, self.moment = None, {}, "start"
        self.is_settling = False

    def see(self, label, values):
        self.seen.append((f"{self.moment}: {label}", np.array(values, np.float32)))

    def look(self, net, prefix=""):
        for name, blob in net.blobs.items():
            if not is_split(name) and has_shape(name, blob):
                self.see(f"{prefix}{name}.data", blob.data)
                self.see(f"{prefix}{name}.diff", blob.diff)
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                self.see(f"{prefix}{name}[{index}].data", blob.data)
                self.see(f"{prefix}{name}[{index}].diff", blob.diff)

    def look_around(self):
        self.look(self.net)
        for label, array in sorted(self.held.items()):
            self.see(f"held {label}", array)

    def write_net(self):
        Path("net.prototxt").write_text(prototxt(self.program["net"]))
        return "net.prototxt"

    def fill_weights(self, net):
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                values = noise(blob.data.shape, name, index)
                is_statistic = net.layer_dict[name].type == "BatchNorm"
                blob.data[...] = 1 + values / 2 if is_statistic else 0.7 * values

    def values_for(self, name, shape, seed):
        values = noise(shape, name, seed)
        return values > 0 if name.startswith("label") else values

    def share_early(self, net):
        """See `limits.SHARED_FROM_THE_START`."""
        kinds = [layer.type for layer in net.layers] if self.is_bvlc else []
        for index, kind in enumerate(kinds):
            is_single = len(net._bottom_ids(index)) == len(net._top_ids(index))
            if kind in ("Split", "Flatten", "Reshape") or (
                kind in ("Concat", "Slice") and is_single
            ):
                net._forward(index, index)
        for index in reversed(range(len(kinds))):
            if kinds[index] == "Flatten":
                net._backward(index, index)

    def finish_splits(self, first, last):
        """See `limits.NO_SPLIT_LAYERS`."""
        net, names = self.net, list(self.net._layer_names)
        read = {blob for name in names[first : last + 1] for blob in net.bottom_names[name]}
        for index in reversed(range(first)):
            if is_split(names[index]) and read.intersection(net.top_names[names[index]]):
                net._backward(index, index)

    def position(self, layer, default):
        names = list(self.net._layer_names)
        return names.index(layer) if layer else default % len(names)

    def see_result(self, arrays):
        for name, values in sorted(arrays.items()):
            if not is_split(name):
                self.see(f"returned {name}", values)

    # The calls.

    def build(self, phase):
        self.net = self.caffe.Net(self.write_net(), getattr(self.caffe, phase))
        self.fill_weights(self.net)
        self.share_early(self.net)
        self.feed(0)

    def feed(self, seed):
        for name in self.net.inputs:
            data = self.net.blobs[name].data
            data[...] = self.values_for(name, data.shape, seed)

    def forward(self, start=None, end=None, seed=None):
        given = {}
        for name in self.net.inputs if seed is not None else ():
            given[name] = self.values_for(name, self.net.blobs[name].data.shape, seed)
        self.see_result(self.net.forward(start=start, end=end, **given))

    def loss(self):
        self.see("loss", self.net._forward(0, len(self.net.layers) - 1))

    def backward(self, start=None, end=None, seed=None):
        outputs = {name: self.net.blobs[name].diff for name in self.net.outputs}
        given = {}
        if seed is not None and all(diff.ndim for diff in outputs.values()):
            for name, diff in outputs.items():
                given[name] = diff if is_split(name) else noise(diff.shape, name, seed)
        arrays = self.net.backward(start=start, end=end, **given)
        self.finish_splits(self.position(end, 0), self.position(start, -1))
        if end is None:
            self.see_result(arrays)

    def layer_by_layer(self):
        for name in reversed(list(self.net._layer_names)):
            self.net.backward(start=name, end=name)

    def watch(self, blob):
        """Looks at a blob from callbacks, after each layer of every later pass."""
        names = list(self.net._layer_names)

        def callback(index):
            if not is_split(names[index]) and not self.is_settling:
                self.see(f"{blob}.data after {names[index]}", self.net.blobs[blob].data)

        self.net.after_forward(callback)

    def edit(self, blob, part, how, seed):
        self.change(getattr(self.net.blobs[blob], part), blob, how, seed)

    def edit_param(self, layer, index, part, how, seed):
        blobs = self.net.params[layer]
        self.change(getattr(blobs[index % len(blobs)], part), layer, how, seed)

    def change(self, array, name, how, seed):
        if how == "set":
            array[...] = self.values_for(name, array.shape, seed)
        elif how == "halve":
            array *= 0.5
        else:
            array[...] = 0

    def hold(self, blob, part):
        self.held[f"{blob}.{part}"] = getattr(self.net.blobs[blob], part)

    def edit_held(self, seed):
        for label, array in sorted(self.held.items()):
            if label.endswith("diff"):
                array[...] = noise(array.shape, label, seed)

    def clear_param_diffs(self):
        self.net.clear_param_diffs()

    def descend(self):
        for name, blobs in self.net.params.items():
            for blob in blobs if self.net.layer_dict[name].type != "BatchNorm" else ():
                blob.data[...] -= 0.05 * np.clip(blob.diff, -1, 1)

    def resize(self, batch, seed, how):
        """Gives the inputs another number of samples, and lets the net follow."""
        self.held.clear()
        for name in self.net.inputs:
            blob = self.net.blobs[name]
            blob.reshape(batch, *blob.data.shape[1:])
        self.feed(seed)
        self.is_settling = True
        if how == "reshape":
            self.net.reshape()
        else:
            self.net.forward()
        self.share_early(self.net)
        self.is_settling = False

    def reshape_param(self, layer, index):
        """Looks at a parameter in another shape, and puts the first one back."""
        blobs = self.net.params[layer]
        blob = blobs[index % len(blobs)]
        shape = blob.data.shape
        blob.reshape(1, blob.count)
        self.see("reshaped", blob.data)
        blob.reshape(blob.count + 2)
        self.see("grown", blob.data.shape)
        blob.reshape(*shape)
        blob.data[...] = noise(shape, layer, index)
        blob.diff[...] = 0

    def job(self):
        """Two passes of a net that keeps no more blobs than a job's does. Layers see less there."""
        seen, self.seen = self.seen, []
        if self.is_bvlc:
            net = self.caffe.Net(self.write_net(), self.caffe.TRAIN)
        else:
            import grouphead

            device = self.caffe.defaults.device_name()
            net = grouphead.Net(self.write_net(), phase="train", keep=(), device=device)
            net.layer_dict = {name: net.layer(name) for name in net.params}
        self.fill_weights(net)
        for seed in range(2):
            for name in net.inputs:
                net.blobs[name].data[...] = self.values_for(name, net.blobs[name].data.shape, seed)
            net.forward()
            net.backward()
        self.seen = seen
        layers = self.program["net"]["layer"]
        specs = {layer["name"]: layer.get("param", []) for layer in layers}
        frozen = [s.get("name") for each in specs.values() for s in each if s.get("lr_mult") == 0]
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                self.see(f"job {name}[{index}].data", blob.data)
                if specs[name][index:] and specs[name][index].get("name") not in frozen:
                    self.see(f"job {name}[{index}].diff", blob.diff)

    def twin(self, phase, how):
        """Runs a second net on the same weights."""
        other = self.caffe.Net(self.write_net(), getattr(self.caffe, phase))
        if how == "share":
            other.share_with(self.net)
        else:
            self.net.save("net.caffemodel")
            other.copy_from("net.caffemodel")
        self.share_early(other)
        for name in other.inputs:
            other.blobs[name].data[...] = self.values_for(name, other.blobs[name].data.shape, 1)
        other.forward()
        other.backward()
        self.look(other, "twin ")


def run(caffe, program):
    """In the current folder. An exception ends the program, and is returned beside what it saw."""
    if HERE not in sys.path:
        sys.path.append(HERE)
    import differential_layers
    from solver_script import SolverScript

    script_class = SolverScript if "solver" in program else Script
    script = differential_layers.Probe.script = script_class(caffe, program)
    try:
        for number, (name, arguments) in enumerate(program["calls"]):
            script.moment = f"call {number} ({name})"
            getattr(script, name)(**arguments)
            if program["looks"] == "always" or number == len(program["calls"]) - 1:
                script.look_around()
    except Exception:
        return script.seen, f"{script.moment}: {traceback.format_exc(limit=-3)}"
    return script.seen, None


def encode(seen, error):
    rows = [(label, a.shape, base64.b64encode(a.tobytes()).decode()) for label, a in seen]
    return json.dumps([rows, error])


def decode(line):
    rows, error = json.loads(line)
    return [
        (label, np.frombuffer(base64.b64decode(text), np.float32).reshape(shape))
        for label, shape, text in rows
    ], error


def serve():
    """Each program runs in a child, since Caffe aborts on what it does not accept."""
    import caffe
    import h5py  # noqa: F401 (so that no child has to)

    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            child = os.fork()
            if not child:
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
                try:
                    Path("answer").write_text(encode(*run(caffe, json.loads(line))))
                except Exception:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            failed = os.waitpid(child, 0)[1]
            text = Path("log" if failed else "answer").read_text()
            print(encode([], "aborted: " + text[:400]) if failed else text, flush=True)


if __name__ == "__main__":
    serve()
