"""The calls of a program that has a solver. It must stay valid Python 3.7."""

from pathlib import Path

import numpy as np
from interpreter import Script, is_split, noise, prototxt

LARGEST = 1e3
"""See `limits.DIVERGENCE`."""

NUDGE = 3e-7
"""A few steps of float32. See `limits.MAGNIFIED_ROUNDING`."""


class SolverScript(Script):
    """`net` is the solver's, so all of `Script`'s calls work on that."""

    def __init__(self, caffe, program):
        super().__init__(caffe, program)
        self.solver, self.other, self.rival, self.saved = None, None, None, None
        self.is_by_hand, self.edit_at_update = False, None

    def see(self, label, values):
        if self.is_bvlc and not np.all(np.abs(values) < LARGEST):
            raise OverflowError(label)
        super().see(label, values)

    def look_around(self):
        super().look_around()
        self.see("iter", self.solver.iter)
        for index, net in enumerate(self.solver.test_nets):
            self.look(net, f"test net {index} ")
        if self.other is not None:
            self.look(self.other, "other net ")

    def fill_weights(self, net):
        super().fill_weights(net)
        for name, blobs in net.params.items() if self.program.get("nudged") else ():
            for blob in blobs:
                blob.data[...] *= 1 + NUDGE * noise(blob.data.shape, name, "nudge")

    def write_data(self):
        import h5py

        for layer in self.program["net"]["layer"]:
            if layer["type"] == "HDF5Data":
                with h5py.File("data.h5", "w") as file:
                    file["data"] = noise([7, *self.program["sample"]], "data")
                Path("list.txt").write_text("data.h5\n")

    def write_solver(self, prefix="snap"):
        fields = dict(self.program["solver"], net=self.write_net(), snapshot_prefix=prefix)
        quoted = f'regularization_type: "{fields.pop("regularization_type", "L2")}" '
        Path("solver.prototxt").write_text(quoted + prototxt(fields))
        return "solver.prototxt"

    def prepare(self, net, seed):
        self.share_early(net)
        for name in net.inputs:
            data = net.blobs[name].data
            data[...] = self.values_for(name, data.shape, seed)

    def new_solver(self):
        solver = self.caffe.get_solver(self.write_solver())
        self.fill_weights(solver.net)
        for net in solver.test_nets:
            net.share_with(solver.net)  # See `limits.TEST_NETS_SHARE_AT_ONCE`.
        for seed, net in enumerate([solver.net, *solver.test_nets]):
            self.prepare(net, seed)
        return solver

    def before_update(self):
        if self.edit_at_update is not None:
            self.edit_param(**self.edit_at_update)

    # The calls.

    def build(self):
        if self.solver is None:
            self.write_data()
        self.solver = self.new_solver()
        self.net = self.solver.net
        self.held.clear()
        self.solver.add_callback(lambda: None, self.before_update)

    def step(self, count, seed=None):
        if seed is not None:
            self.feed(seed)
        self.solver.step(count)

    def solve(self):
        self.solver.solve()
        self.see(
            "snapshots", sorted(int(p.name.split("_")[2].split(".")[0]) for p in self.states())
        )

    def states(self):
        return Path().glob("snap_iter_*.solverstate*")

    def apply_update(self, edit=None):
        """A step made by hand. Caffe 1.0 has no such method, and so takes one of its own."""
        fields, count = self.program["solver"], self.solver.iter
        self.is_by_hand, self.edit_at_update = True, edit
        intervals = [(fields.get("test_interval"), count), (fields.get("snapshot"), count + 1)]
        if self.is_bvlc or any(every and at % every == 0 for every, at in intervals):
            self.solver.step(1)
        else:
            self.net.clear_param_diffs()
            for _ in range(fields["iter_size"]):
                self.net.forward()
                self.net.backward()
            self.before_update()
            self.solver.apply_update()
        self.is_by_hand, self.edit_at_update = False, None

    def descend_all(self):
        """The usual update by hand, which takes no care of running statistics."""
        self.net.clear_param_diffs()
        self.net.forward()
        self.net.backward()
        for blobs in self.net.params.values():
            for blob in blobs:
                blob.data[...] -= 0.02 * blob.diff

    def add_callback(self, edit):
        net = self.net

        def on_start():
            if not self.is_by_hand:
                self.look(net, "at the start ")
                self.feed(self.solver.iter)

        def on_gradients_ready():
            if not self.is_by_hand:
                self.look(net, "before the update ")
                if edit:
                    self.edit_param(**edit)

        self.solver.add_callback(on_start, on_gradients_ready)

    def watch_layers(self, when, net, blob):
        net = [self.net, *self.solver.test_nets][net]
        names = list(net._layer_names)

        def callback(index):
            if not is_split(names[index]) and not self.is_settling:
                self.see(f"{blob}.data {when} {names[index]}", net.blobs[blob].data)

        getattr(net, when)(callback)

    def test_by_hand(self, net, backward):
        self.solver.test_nets[net].forward()
        if backward:
            self.solver.test_nets[net].backward()

    def hold_param(self, layer, part):
        self.held[f"{layer}[0].{part}"] = getattr(self.net.params[layer][0], part)

    def snapshot(self):
        self.solver.snapshot()
        self.saved = next(p for p in self.states() if f"_{self.solver.iter}." in p.name)

    def restore(self):
        self.solver.restore(str(self.saved))

    def job(self):
        """Three steps as a job takes them, with fused layers and statistics that wait."""
        seen, self.seen = self.seen, []
        if self.is_bvlc:
            solver = self.caffe.get_solver(self.write_solver("job"))
        else:
            import grouphead

            device = self.caffe.defaults.device_name()
            solver = grouphead.Solver(self.write_solver("job"), keep=(), device=device)
            solver.net.layer_dict = {name: solver.net.layer(name) for name in solver.net.params}
        self.fill_weights(solver.net)
        for seed in range(3):
            for net in (solver.net, *solver.test_nets):
                for name in net.inputs:
                    data = net.blobs[name].data
                    data[...] = self.values_for(name, data.shape, seed)
            solver.step(1)
        self.seen = seen
        for name, blobs in solver.net.params.items():
            for index, blob in enumerate(blobs):
                self.see(f"job {name}[{index}].data", blob.data)

    def share(self, taker, kind):
        """Between the solver's net and a plain one, or that of a second solver."""
        self.rival = self.new_solver() if kind == "solver" else None
        other = self.rival.net if self.rival else self.caffe.Net(self.write_net(), self.caffe.TRAIN)
        self.fill_weights(other)
        for blobs in other.params.values():
            blobs[0].data[...] *= 0.5
        self.prepare(other, 5)
        self.other = other
        self.held.clear()
        if taker == "solver":
            self.net.share_with(other)
        else:
            other.share_with(self.net)

    def drive_other(self):
        if self.rival:
            self.rival.step(1)
        else:
            self.other.forward()
