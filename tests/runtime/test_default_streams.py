"""Users' code may launch on a default stream, as PyTorch, PyCUDA and most C libraries do."""

import json

import numpy as np
import pytest

import grouphead
from grouphead import Blob, LayerError, Net
from grouphead.pycaffe.solver import _Callbacks
from grouphead.runs.solver import add_hook
from tests.nets import assert_close, inputs, layer, python, random
from tests.runtime.test_python_layers import PortableGain, SameShape

# It reads at once and writes late, so that on a card a missing wait on either side shows.
SCALE = """
extern "C" __global__ void scale(const float* x, float* y, float factor) {
    float value = *(const volatile float*)(x + threadIdx.x);
    for (volatile int i = 0; i < 5000; i = i + 1) {}
    *(volatile float*)(y + threadIdx.x) = factor * value;
}
"""

X = random(2, 3)

each_default_stream = pytest.mark.parametrize("stream", ["null", "ptds"])


def scale(stream, source, target, factor, count):
    """Takes raw pointers, and launches on the legacy stream or on the thread's own."""
    import cupy

    with getattr(cupy.cuda.Stream, stream):
        cupy.RawKernel(SCALE, "scale")((1,), (count,), (source, target, np.float32(factor)))


class Triples(SameShape):
    def forward_gpu(self, bottom, top):
        scale(self.param_str, bottom[0].gpu_data_ptr, top[0].gpu_data_ptr, 3, top[0].count)

    def backward_gpu(self, top, propagate_down, bottom):
        scale(self.param_str, top[0].gpu_diff_ptr, bottom[0].gpu_diff_ptr, 3, top[0].count)


class KeepsPointers(SameShape):
    """Calls nothing of the engine's in a pass."""

    def setup(self, bottom, top):
        self.reshape(bottom, top)
        self.data = bottom[0].gpu_data_ptr, top[0].gpu_data_ptr
        self.diffs = top[0].gpu_diff_ptr, bottom[0].gpu_diff_ptr

    def forward_gpu(self, bottom, top):
        scale(self.param_str, *self.data, 3, X.size)

    def backward_gpu(self, top, propagate_down, bottom):
        scale(self.param_str, *self.diffs, 3, X.size)


class WorksInReshape(Triples):
    def reshape(self, bottom, top):
        super().reshape(bottom, top)
        super().forward_gpu(bottom, top)

    def forward_gpu(self, bottom, top):
        top[0].device_data[...] *= 1


class ChangesSides(Triples):
    """The engine copies, allocates and clears in the middle of the hook."""

    def forward_gpu(self, bottom, top):
        own = Blob(X.shape, device=self.device)
        scale(self.param_str, bottom[0].gpu_data_ptr, own.gpu_data_ptr, 6, own.count)
        top[0].data[...] = own.data / 4
        scale(self.param_str, top[0].gpu_data_ptr, top[0].gpu_data_ptr, 4, own.count)
        top[0].data[...] /= 2


class LeavesItsStreamCurrent(Triples):
    def forward_gpu(self, bottom, top):
        own = self.xp.cuda.Stream(non_blocking=True)
        own.wait_event(self.device.stream.record())
        own.use()
        top[0].device_data[...] = 3 * bottom[0].device_data


class BothDevices(Triples):
    def forward(self, bottom, top):
        top[0].data[...] = 3 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 3 * top[0].diff


def between_built_ins(layer_class, stream):
    middle = python("middle", layer_class, param_str=stream)
    return [inputs(x=X.shape), layer("before", "TanH"), middle, layer("after", "TanH")]


@each_default_stream
@pytest.mark.parametrize(
    "layer_class", [Triples, KeepsPointers, WorksInReshape, ChangesSides, LeavesItsStreamCurrent]
)
def test_a_layers_passes_are_in_order_with_the_nets(cuda_device, stream, layer_class):
    layers = between_built_ins(layer_class, stream)
    net = Net(layers, device=cuda_device, keep=(), force_backward=True)
    for seed in range(2):
        x, dy = random(*X.shape, seed=seed), random(*X.shape, seed=9)
        y = np.tanh(3 * np.tanh(x))
        assert_close(net.forward(x=x)["after"], y)
        assert_close(net.backward(after=dy)["x"], dy * (1 - y**2) * 3 * (1 - np.tanh(x) ** 2))


@each_default_stream
def test_setup_and_state_are_in_order(cuda_device, stream):
    class Gains(PortableGain):
        def setup(self, bottom, top):
            self.blobs.add_blob(1).data[...] = 1
            scale(stream, *[self.blobs[0].gpu_data_ptr] * 2, 5, 1)

        def state_dict(self):
            twice = self.xp.empty(1, np.float32)
            scale(stream, self.blobs[0].gpu_data_ptr, twice.data.ptr, 2, 1)
            return {"twice": twice}

        def load_state_dict(self, state):
            self.twice = state["twice"]
            scale(stream, *[self.blobs[0].gpu_data_ptr] * 2, 3, 1)

    net = Net([inputs(x=X.shape), python("y", Gains)], device=cuda_device)
    assert_close(net.forward(x=X)["y"], 5 * X)
    twin = net.to(cuda_device)
    assert twin.layer("y").twice.tolist() == [10]
    assert twin.layer("y").blobs[0].data.tolist() == [15]


def test_a_hook_that_fails_leaves_the_streams_in_order(cuda_device):
    class Fails(Triples):
        def forward_gpu(self, bottom, top):
            super().forward_gpu(bottom, top)
            raise KeyError

    net = Net(between_built_ins(Fails, "ptds"), device=cuda_device)
    with pytest.raises(LayerError, match="KeyError"):
        net.forward(x=X)
    assert_close(net.blobs["middle"].data, 3 * np.tanh(X))


@each_default_stream
@pytest.mark.parametrize("current", ["the net's", "another"])
def test_a_script_uses_blobs_between_calls_whichever_stream_is_current(
    cuda_device, stream, current
):
    net = Net([inputs(x=X.shape), layer("y", "TanH")], device=cuda_device)
    import cupy

    x, y = net.blobs["x"], net.blobs["y"]
    with x.device_data.device:
        own = cupy.cuda.Stream(non_blocking=True) if current == "another" else net.device.stream
        with own:
            x.data[...] = X
            scale(stream, x.gpu_data_ptr, x.gpu_data_ptr, 2, X.size)
            net.forward()
            scale(stream, y.gpu_data_ptr, y.gpu_data_ptr, 3, X.size)
            assert_close(y.data, 3 * np.tanh(2 * X))


def job_of(folder, layers):
    job = {"net": {"layers": layers}, "batch_size": 2, "solver": {"base_lr": 1, "max_iter": 2}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return grouphead.load_job(folder / "job.yaml")


ONES = layer("x", "DummyData", shape=[[2, 3]], data_filler=[{"type": "constant", "value": 1}])


@each_default_stream
def test_a_solvers_callback_changes_the_gradients(cuda_device, stream, tmp_path):
    product = layer("y", "InnerProduct", num_output=1, bias_term=False, loss_weight=1)
    solver = grouphead.Solver(job_of(tmp_path, [ONES, product]), device=cuda_device)
    callbacks = _Callbacks(solver.net, solver.test_nets)
    add_hook(solver, callbacks)
    [weights] = solver.net.params["y"]
    before, pointer = weights.data.copy(), weights.gpu_diff_ptr
    callbacks.on_gradients_ready.append(lambda: scale(stream, pointer, pointer, 5, 3))
    solver.step(1)
    assert_close(weights.data, before - 5 * 2)


@each_default_stream
def test_the_gradient_check_and_the_audit_pass_such_a_layer(cuda_device, stream, tmp_path):
    grouphead.check_gradients(Triples, X, device=cuda_device, param_str=stream)
    middle = layer("middle", "Python", module=__name__, layer="BothDevices", param_str=stream)
    layers = [ONES, layer("before", "Scale"), middle, layer("after", "TanH", loss_weight=1)]
    findings = grouphead.check_job(job_of(tmp_path, layers), device=cuda_device, audit=True)
    statuses = {each.check: each.status for each in findings.findings}
    assert statuses["gradient"] == statuses["devices"] == "passed"
    assert "failed" not in statuses.values()


def test_a_gradient_that_forward_writes_only_in_later_passes_counts(device):
    class StartsLate(SameShape):
        passes = 0

        def forward(self, bottom, top):
            self.passes += 1
            diff = bottom[0].device_diff
            if self.passes > 4:
                diff[...] = self.passes

        def backward(self, top, propagate_down, bottom):
            bottom[0].device_diff[...] += 0.5

    layers = [inputs(x=X.shape), python("y", StartsLate)]
    net, found = Net(layers, device=device, force_backward=True), []
    for _ in range(6):
        net.forward(x=X)
        found.append(net.backward(y=X)["x"].max())
    assert found == [0.5, 0.5, 0.5, 0.5, 5.5, 6.5]


def test_a_hook_costs_two_events_and_no_wait_by_the_host(emulator, monkeypatch):
    import cupy

    def cost_of_a_pass(count):
        middle = [python(f"layer {n}", KeepsPointers, param_str="null") for n in range(count)]
        net = Net([inputs(x=X.shape), *middle], device="cuda:1")
        net.forward(x=X)
        events.clear()
        emulator.calls.clear()
        net.forward(x=X)
        return np.array([len(events), emulator.calls["synchronization"]])

    events, record = [], cupy.cuda.Event.record
    monkeypatch.setattr(cupy.cuda.Event, "record", lambda *given: events.append(record(*given)))
    # A layer's forward pass is two hooks, with `reshape`.
    assert (cost_of_a_pass(2) - cost_of_a_pass(1)).tolist() == [4, 0]
