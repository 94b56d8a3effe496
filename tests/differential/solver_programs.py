"""Random programs that have a solver."""

import random

from tests.differential import limits
from tests.differential.nets import NetMaker
from tests.differential.programs import CallMaker


def generate(seed):
    """The same program for the same seed. It is drawn again until it is within `limits`."""
    rng = random.Random(f"solver {seed}")
    while True:
        maker = TrainedNetMaker(rng)
        net, solver = maker.make(), solver_fields(rng)
        if not maker.learners:
            continue
        program = {
            "seed": seed,
            "net": net,
            "solver": solver,
            "sample": maker.sample,
            "calls": SolverCallMaker(rng, net, maker.learners, solver).make(),
            "looks": rng.choice(["always", "always", "at the end"]),
        }
        if not limits.broken_by(program):
            return program


def solver_fields(rng):
    kind = rng.choice(["SGD", "SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
    policies = {
        "fixed": {},
        "step": {"gamma": 0.5, "stepsize": rng.randint(1, 3)},
        "exp": {"gamma": 0.8},
        "inv": {"gamma": 0.3, "power": 0.75},
        "multistep": {"gamma": 0.5, "stepvalue": rng.choices(range(5), k=rng.randint(1, 3))},
        "poly": {"power": rng.choice([0.5, 1, 2])},
        "sigmoid": {"gamma": 0.7, "stepsize": 2},
    }
    policy = rng.choice(list(policies))
    fields = {
        "type": kind,
        "base_lr": 0.5 if kind == "AdaDelta" else rng.choice([0.01, 0.04]),
        "lr_policy": policy,
        **policies[policy],
        "momentum": 0 if kind in ("AdaGrad", "RMSProp") else rng.choice([0, 0.5, 0.9]),
        "momentum2": rng.choice([0.9, 0.999]),
        "rms_decay": rng.choice([0.5, 0.99]),
        "delta": rng.choice([0.01, 0.1]),  # See `limits.DIVERGENCE`.
        "weight_decay": rng.choice([0, 0.1, 0.5]),
        "regularization_type": rng.choice(["L1", "L2", "L2"]),
        "clip_gradients": rng.choice([-1, -1, 0.1, 3]),
        "iter_size": rng.choice([1, 1, 2, 3]),
        "max_iter": 30 if policy == "poly" else rng.randint(2, 5),
        "display": rng.choice([0, 1, 2]),
        "snapshot": rng.choice([0, 0, 0, 2]),
        "snapshot_format": rng.choice(["BINARYPROTO", "HDF5"]),
        "snapshot_after_train": rng.random() < 0.7,
        "solver_mode": "CPU",
    }
    if tests := rng.choice([0, 0, 1, 1, 2]):
        fields["test_iter"] = rng.choices([1, 2], k=tests)
        fields["test_interval"] = rng.randint(1, 3)
        fields["test_initialization"] = rng.random() < 0.5
    return fields


class TrainedNetMaker(NetMaker):
    """Its nets have more that a solver acts on: multipliers, statistics and data layers."""

    def make(self):
        net = super().make()
        data = next(layer for layer in net["layer"] if layer["name"] == "data")
        self.sample = data["input_param"]["shape"]["dim"][1:]
        if self.rng.random() < 0.3:
            del data["input_param"]
            data |= {"type": "HDF5Data", "hdf5_data_param": {"source": "list.txt", "batch_size": 2}}
        return net

    def map(self, x):
        if self.rng.random() < 0.75:
            super().map(x)
            return
        options = {"eps": 0.1, "moving_average_fraction": self.rng.choice([0.999, 0.5])}
        options |= self.rng.choice([{}, {}, *({"use_global_stats": b} for b in (True, False))])
        shapes = [self.shapes[x]]
        self.add("BatchNorm", [x], shapes, in_place=True, params=3, batch_norm_param=options)

    def describe_params(self, layer, count, signature):
        rng, is_new = self.rng, signature not in self.shared
        super().describe_params(layer, count, signature)
        if layer["type"] == "BatchNorm":
            if rng.random() < 0.5:
                size = (signature[1] or "?")[0]
                layer["param"] = [{"name": f"moment{size}{i}", "lr_mult": 0} for i in range(3)]
        elif is_new:
            for spec in layer["param"]:
                spec.setdefault("lr_mult", rng.choice([1, 1, 2, 0.1]))
                spec["decay_mult"] = rng.choice([1, 1, 0, 2])


class SolverCallMaker(CallMaker):
    """Each method from `step` on adds a few calls of `solver_script.SolverScript`."""

    def __init__(self, rng, net, learners, solver):
        super().__init__(rng, net, learners)
        self.test_nets, self.policy = len(solver.get("test_iter", ())), solver["lr_policy"]

    def make(self):
        self.call("build")
        kinds = {
            self.step: 6,
            self.by_hand: 3,
            self.both_passes: 2,
            self.forward: 2,
            self.backward: 1,
            self.edit: 2,
            self.parameters: 2,
            self.callbacks: 2,
            self.test_by_hand: 1,
            self.resume: 2,
            self.share: 2,
            self.other: 1,
            self.job: 3,
        }
        for _ in range(self.rng.randint(2, 6)):
            self.rng.choices(list(kinds), list(kinds.values()))[0]()
        if self.rng.random() < 0.25 and self.policy != "poly":
            self.call("solve")
        else:
            self.step()
        return self.calls

    def step(self):
        count = self.rng.choice([1, 1, 2, 3])
        self.call("step", count=count, seed=self.rng.choice([None, self.seed()]))

    def diff_edit(self):
        rng = self.rng
        place = {"layer": rng.choice(self.learners), "index": rng.randrange(3), "part": "diff"}
        return rng.choice([{}, place | {"how": rng.choice(["set", "halve"]), "seed": self.seed()}])

    def by_hand(self):
        if self.rng.random() < 0.35:
            self.call("descend_all")
        else:
            self.call("apply_update", edit=self.diff_edit() or None)

    def callbacks(self):
        rng = self.rng
        kind = rng.choice(["add_callback", "watch_layers", "hold_param"])
        if kind == "add_callback":
            self.call(kind, edit=self.diff_edit())
        elif kind == "hold_param":
            self.call(kind, layer=rng.choice(self.learners), part=rng.choice(["data", "diff"]))
        else:
            when = f"{rng.choice(['before', 'after'])}_{rng.choice(['forward', 'backward'])}"
            self.call(kind, when=when, net=rng.randint(0, self.test_nets), blob=self.blobs[0])

    def test_by_hand(self):
        if self.test_nets:
            net = self.rng.randrange(self.test_nets)
            self.call("test_by_hand", net=net, backward=self.rng.random() < 0.3)

    def resume(self):
        self.step()
        self.call("snapshot")
        self.rng.choice([self.step, self.by_hand, self.parameters, lambda: self.call("build")])()
        self.call("restore")

    def job(self):
        self.call("job")

    def share(self):
        rng = self.rng
        self.call(
            "share", taker=rng.choice(["solver", "other"]), kind=rng.choice(["solver", "net"])
        )
        self.step()
        self.call("drive_other")
