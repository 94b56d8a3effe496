"""Random programs: a net, and what a script does with it."""

import random

from tests.differential import limits
from tests.differential.interpreter import prototxt
from tests.differential.nets import NetMaker


def generate(seed):
    """The same program for the same seed. It is drawn again until it is within `limits`."""
    rng = random.Random(seed)
    while True:
        maker = NetMaker(rng)
        net = maker.make()
        program = {
            "seed": seed,
            "net": net,
            "calls": CallMaker(rng, net, maker.learners).make(),
            # Looking is itself an access, which could hide a copy that is missing.
            "looks": rng.choice(["always", "always", "at the end"]),
        }
        if not limits.broken_by(program):
            return program


def describe(program):
    calls = [
        f"  {number}. {name}({', '.join(f'{key}={value!r}' for key, value in given.items())})"
        for number, (name, given) in enumerate(program["calls"])
    ]
    files = [" " + prototxt(program[key]).rstrip() for key in ("net", "solver") if key in program]
    return "\n".join([*files, *calls])


class CallMaker:
    """Each method from `both_passes` on adds a few calls of `interpreter.Script`."""

    def __init__(self, rng, net, learners):
        self.rng, self.learners, self.calls = rng, learners, []
        self.layers = [layer["name"] for layer in net["layer"]]
        self.blobs = list(dict.fromkeys(top for layer in net["layer"] for top in layer["top"]))

    def make(self):
        self.call("build", phase=self.rng.choice(["TRAIN", "TRAIN", "TEST"]))
        kinds = {
            self.both_passes: 4,
            self.forward: 4,
            self.backward: 5,
            self.edit: 5,
            self.parameters: 2,
            self.resize: 1,
            self.other: 2,
        }
        for _ in range(self.rng.randint(2, 6)):
            self.rng.choices(list(kinds), list(kinds.values()))[0]()
        self.both_passes()
        return self.calls

    def call(self, name, **given):
        self.calls.append([name, {key: value for key, value in given.items() if value is not None}])

    def seed(self):
        return self.rng.randrange(100)

    def span(self):
        ends = sorted(self.rng.choices(range(len(self.layers)), k=2))
        return [self.layers[end] if self.rng.random() < 0.45 else None for end in ends]

    def both_passes(self):
        self.call("forward", seed=self.rng.choice([None, self.seed()]))
        if self.rng.random() < 0.4:
            self.edit()
        self.call("backward", seed=self.rng.choice([None, self.seed()]))

    def forward(self):
        start, end = self.span()
        self.call("forward", start=start, end=end, seed=self.rng.choice([None, self.seed()]))

    def backward(self):
        end, start = self.span()
        if self.rng.random() < 0.6:
            self.call("forward", end=self.rng.choice([None, start]))
        if self.rng.random() < 0.5:
            self.edit("diff")
        self.call("backward", start=start, end=end)

    def edit(self, part=None):
        blob, part = self.rng.choice(self.blobs), part or self.rng.choice(["data", "diff", "diff"])
        how = "set" if blob == "label" else self.rng.choice(["set", "set", "halve", "zero"])
        self.call("edit", blob=blob, part=part, how=how, seed=self.seed())

    def parameters(self):
        rng = self.rng
        if not self.learners or rng.random() < 0.4:
            self.call(rng.choice(["clear_param_diffs", "descend"]))
            return
        place = {"layer": rng.choice(self.learners), "index": rng.randrange(3)}
        is_statistic = place["layer"].startswith("batchnorm")
        if rng.random() < 0.25 and not is_statistic:
            self.call("reshape_param", **place)
        else:
            how = "halve" if is_statistic else rng.choice(["set", "halve", "zero"])
            part = rng.choice(["data", "diff"])
            self.call("edit_param", **place, part=part, how=how, seed=self.seed())

    def resize(self):
        how = self.rng.choice(["reshape", "forward"])
        self.call("resize", batch=self.rng.choice([1, 3]), seed=self.seed(), how=how)

    def other(self):
        rng = self.rng
        kind = rng.choice(["loss", "layer_by_layer", "watch", "hold", "twin", "job", "job"])
        if kind == "watch":
            self.call(kind, blob=rng.choice(self.blobs))
        elif kind == "hold":
            self.call(kind, blob=rng.choice(self.blobs), part=rng.choice(["data", "diff"]))
            self.both_passes()
            self.call("edit_held", seed=self.seed())
        elif kind == "twin":
            how = rng.choice(["share", "copy"]) if self.learners else "share"
            self.call(kind, phase=rng.choice(["TRAIN", "TEST"]), how=how)
        else:
            self.call(kind)
