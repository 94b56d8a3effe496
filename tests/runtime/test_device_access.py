"""Other libraries reach a blob's memory, and no copy is made that a layer did not ask for."""

import ctypes
import gc

import numpy as np
import pytest

import grouphead
from grouphead import Blob, DeviceError, Net
from tests.nets import assert_close, inputs, layer, python, random
from tests.runtime.test_python_layers import Gain, PortableGain, SameShape


def square_by_cublas(handle, source, target, size):
    """Calls NVIDIA's C library itself, which knows nothing of CuPy or of blobs."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    matrix, out = (ctypes.c_void_p(source), size), (ctypes.c_void_p(target), size)
    sizes = (0, 0, size, size, size)
    status = library.cublasSgemm_v2(
        ctypes.c_void_p(handle), *sizes, one, *matrix, *matrix, zero, *out
    )
    assert status == 0


class Squares(SameShape):
    def forward_gpu(self, bottom, top):
        pointers = bottom[0].gpu_data_ptr, top[0].gpu_data_ptr
        square_by_cublas(self.device.cublas_handle, *pointers, top[0].num)


class KeepsPointers(SameShape):
    def setup(self, bottom, top):
        self.reshape(bottom, top)
        self.arguments = self.device.cublas_handle, bottom[0].gpu_data_ptr, top[0].gpu_data_ptr

    def forward_gpu(self, bottom, top):
        square_by_cublas(*self.arguments, top[0].num)


@pytest.mark.parametrize("keep", ["all", ()])
@pytest.mark.parametrize("squares", [Squares, KeepsPointers])
def test_another_library_writes_through_the_pointer_in_the_nets_order(squares, keep, cuda_device):
    layers = [
        inputs(x=(3, 3)),
        layer("before", "TanH"),
        python("squared", squares),
        python("on host", Gain),
        layer("after", "TanH"),
    ]
    net = Net(layers, device=cuda_device, keep=keep)
    for seed in range(3):
        x = random(3, 3, seed=seed)
        assert_close(net.forward(x=x)["after"], np.tanh(3 * np.tanh(x) @ np.tanh(x)))


def test_another_library_fills_an_input_from_outside_the_net(cuda_device):
    net = Net([inputs(a=(3, 3), x=(3, 3)), layer("y", "TanH", bottom="x")], device=cuda_device)
    source, target = net.blobs["a"], net.blobs["x"]
    for seed in range(2):
        source.data[...] = a = random(3, 3, seed=seed)
        square_by_cublas(net.device.cublas_handle, source.gpu_data_ptr, target.gpu_data_ptr, 3)
        assert_close(net.forward()["y"], np.tanh(a @ a))
        assert_close(target.data, a @ a)


def test_a_net_takes_another_librarys_device_array(cuda_device):
    class Foreign:
        def __init__(self, blob):
            self.__cuda_array_interface__ = blob.device_data.__cuda_array_interface__

    blob, net = (
        Blob(4, device=cuda_device),
        Net([inputs(x=(1,)), layer("y", "TanH")], device=cuda_device),
    )
    blob.data = x = random(4)
    assert_close(net.forward(x=Foreign(blob))["y"], np.tanh(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_dlpack_shares_a_blobs_memory(device):
    class Doubles(SameShape):
        def forward(self, bottom, top):
            source, target = (self.xp.from_dlpack(each[0].device_data) for each in (bottom, top))
            target[...] = 2 * source

    net, x = Net([inputs(x=(3,)), python("y", Doubles)], device=device), random(3)
    assert_close(net.forward(x=x)["y"], 2 * x)


@pytest.mark.parametrize("name", ["stream", "cublas_handle"])
def test_a_cpu_has_no_stream_and_no_handle(name):
    with pytest.raises(DeviceError, match='build the net with device="cuda"'):
        getattr(Blob(1).device, name)


def test_the_gpu_sees_as_many_copies_as_the_net_reports(emulator):
    def copies_in_a_pass(*middle):
        layers = [inputs(x=(2, 3)), layer("a", "Scale"), *middle, layer("b", "TanH", loss_weight=1)]
        net = Net(layers, device="cuda:1", keep=())
        for seed in range(2):
            before = emulator.copies.copy()
            net.forward(x=random(2, 3, seed=seed))
            net.backward()
        return np.array([emulator.copies[way] - before[way] for way in ("to_host", "to_device")])

    without = copies_in_a_pass()
    assert (copies_in_a_pass(python("gain", PortableGain)) - without).tolist() == [0, 0]
    assert (copies_in_a_pass(python("gain", Gain)) - without).tolist() == [2, 3]


@pytest.mark.slow
def test_gpu_memory_stays_bounded_when_every_pass_has_a_new_shape(emulator):
    import cupy

    layers = [inputs(x=(1, 64)), python("gain", PortableGain), layer("a", "TanH")]
    net = Net([*layers, layer("b", "TanH")], device="cuda:1", keep=(), force_backward=True)

    def memory_after(row_counts):
        for rows in row_counts:
            net.forward(x=np.ones((rows, 64)))
            net.backward()
        gc.collect()
        with cupy.cuda.Device(1):
            return cupy.get_default_memory_pool().used_bytes()

    early = memory_after(range(100, 110))
    assert memory_after(range(110, 140)) < 1.5 * early


def test_a_net_moves_between_gpus_with_a_python_layers_weights(emulator):
    first, x = Net([inputs(x=(3,)), python("y", PortableGain)], device="cuda:0"), random(3)
    first.params["y"][0].data[...] = 5
    second = first.to("cuda:1")
    assert isinstance(second.layer("y"), grouphead.Layer)
    assert second.blobs["y"].device_data.device.id == 1
    assert_close(second.forward(x=x)["y"], 5 * x)
    assert_close(first.forward(x=2 * x)["y"], 10 * x)
