"""What the CUDA back end promises beyond the conformance suite."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from grouphead.backends.cuda import transfers
from grouphead.backends.selection import open_backend
from grouphead.errors import DeviceError
from grouphead.ir import ops
from grouphead.ir.expressions import exp
from grouphead.ir.tensors import Tensor
from tests.backends.cases import CASES
from tests.backends.harness import Case, Trial

ONE_OF_EACH = list({type(case.ops[0]): case for case in reversed(CASES)}.values())


@pytest.fixture
def backend(cuda_device):
    return open_backend(cuda_device)


def filled(backend, values):
    buffer = backend.allocate(len(values))
    backend.upload(buffer, np.array(values, np.float32))
    return buffer


def card_of(backend):
    return backend.xp.cuda.Device(int(backend.device.partition(":")[2]))


def test_device_has_the_name_and_the_stream(backend, cuda_device):
    assert backend.device == cuda_device
    assert copy.copy(backend.device) is copy.deepcopy(backend.device) is backend.device
    with backend.activate():
        assert backend.xp.cuda.get_current_stream() == backend.device.stream
        assert isinstance(backend.allocate(1), backend.xp.ndarray)
    assert backend.xp.cuda.get_current_stream().ptr == 0


def test_work_inside_is_in_order_with_the_callers_stream(backend):
    with backend.activate():
        buffer = filled(backend, [1, 2, 3])
    with card_of(backend), backend.xp.cuda.Stream(non_blocking=True):
        backend.xp.cuda.runtime.deviceSynchronize()
        buffer += 1
        with backend.activate():
            buffer *= 10
        assert buffer.get().tolist() == [20, 30, 40]


def test_a_stream_chosen_with_use_comes_back_after_an_error(backend):
    cuda = backend.xp.cuda
    with card_of(backend):
        own = cuda.Stream().use()
        with pytest.raises(KeyError), backend.activate():
            raise KeyError
        current = cuda.get_current_stream()
        cuda.Stream.null.use()
    assert current == own


def test_users_handle_multiplies_on_the_nets_stream(backend):
    blas, one, zero = backend.xp.cuda.cublas, np.ones(1, np.float32), np.zeros(1, np.float32)

    def square(matrix, out):
        factor = (matrix.data.ptr, 2)
        blas.sgemm(
            *(backend.device.cublas_handle, blas.CUBLAS_OP_N, blas.CUBLAS_OP_N, 2, 2, 2),
            *(one.ctypes.data, *factor, *factor, zero.ctypes.data, out.data.ptr, 2),
        )

    with backend.activate():
        matrix, out = filled(backend, [1, 2, 3, 4]), backend.allocate(4)
        square(matrix, out)
        assert backend.download(out).tolist() == [7, 10, 15, 22]
        with backend.xp.cuda.Stream() as other:
            square(matrix, out)
            other.synchronize()
        assert blas.getStream(backend.device.cublas_handle) == backend.device.stream.ptr


@pytest.mark.parametrize("allocate", [lambda b, n: b.allocate(n), lambda b, n: b.xp.empty(n)])
def test_running_out_of_memory_is_named_and_survived(backend, allocate):
    message = f'"{backend.device}" is out of memory .* bytes.* smaller shard_size'
    with pytest.raises(DeviceError, match=message), backend.activate():
        allocate(backend, 1 << 40)
    with backend.activate():
        assert backend.download(filled(backend, [5])).tolist() == [5]


@pytest.mark.parametrize(("status", "message"), [(2, "out of memory"), (700, "failed: .*illegal")])
def test_cudas_errors_are_device_errors(backend, status, message):
    with pytest.raises(DeviceError, match=message), backend.activate():
        raise backend.xp.cuda.runtime.CUDARuntimeError(status)


def test_a_tensor_that_overruns_its_buffer_is_refused(backend):
    out = Tensor.new("out", (5,))
    with backend.activate(), pytest.raises(ValueError, match="overruns its buffer of 4 elements"):
        backend.bind(ops.Map(out, out + 1), {out.storage: backend.allocate(4)})


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=lambda case: case.name)
@pytest.mark.slow
def test_launches_replay_from_a_graph(backend, monkeypatch, case):
    """A capture fails if a launch allocates, waits or copies to or from the host."""
    bind, stream = backend.bind, backend.device.stream

    def bind_to_graph(op, memory):
        launch, graphs = bind(op, memory), []

        def run():
            if graphs:
                return graphs[0].launch(stream)
            launch()
            # Destroying an old back end's handles waits for the device, which ends a capture.
            gc.collect()
            stream.begin_capture()
            launch()
            return graphs.append(stream.end_capture())

        return run

    monkeypatch.setattr(backend, "bind", bind_to_graph)
    trial = Trial(backend, case)
    trial.check(seed=0)
    trial.check(seed=1)


def test_a_launch_keeps_its_buffers(backend):
    x, y = Tensor.new("x", (2, 2)), Tensor.new("y", (2, 2))
    for op, expected in (
        (ops.Map(y, x * x), [1, 4, 9, 16]),
        (ops.MatMul(y, x, x), [7, 10, 15, 22]),
    ):
        with backend.activate():
            out = backend.allocate(4)
            launch = backend.bind(op, {x.storage: filled(backend, [1, 2, 3, 4]), y.storage: out})
            backend.allocate(4)
            launch()
            assert backend.download(out).tolist() == expected


def test_new_shapes_and_constants_take_no_new_kernel_or_memory(backend, monkeypatch):
    sources, kernel, pool = set(), backend.xp.RawKernel, backend.xp.get_default_memory_pool()
    monkeypatch.setattr(
        backend.xp, "RawKernel", lambda code, name: sources.add(code) or kernel(code, name)
    )

    def used_after(rows):
        x, total = Tensor.new("x", (rows, 3)), Tensor.new("total", (1, 3))
        Trial(backend, Case("rows", (ops.Reduce(total, exp(x / rows)),))).check(seed=0)
        with backend.activate():
            return pool.used_bytes()

    gc.collect()
    first = used_after(2)
    assert max(map(used_after, range(3, 30))) <= first
    assert len(sources) == 1


def test_uploads_wait_only_once_much_is_staged(emulator, monkeypatch):
    backend = open_backend("cuda")
    monkeypatch.setattr(transfers, "_STAGING_LIMIT", 1000)
    monkeypatch.setattr(backend.xp.cuda.Event, "done", False)
    waits = []
    monkeypatch.setattr(backend.xp.cuda.Event, "synchronize", lambda event: waits.append(event))
    with backend.activate():
        buffer = backend.allocate(100)
        for uploads in range(1, 7):
            backend.upload(buffer, np.zeros(100, np.float32))
            assert len(waits) == max(0, uploads - 3)
    assert emulator.copies == {"to_device": 6}


def test_an_upload_outlives_its_back_end(cuda_device):
    backend = open_backend(cuda_device)
    with backend.activate():
        buffer = filled(backend, [1, 2])
    del backend
    gc.collect()
    with buffer.device:
        assert buffer.get().tolist() == [1, 2]


def test_a_back_end_gives_all_its_memory_back(emulator):
    backend = open_backend("cuda:1")
    for case in ONE_OF_EACH:
        Trial(backend, case).check(seed=0)
    assert emulator.cards[1].used_bytes > 0
    del backend
    gc.collect()
    assert emulator.cards[1].used_bytes == 0


def test_two_back_ends_work_side_by_side_from_any_thread(cuda_device):
    backends = [open_backend("cuda:0"), open_backend(cuda_device)]
    for case in ONE_OF_EACH:
        trials = [Trial(backend, case) for backend in backends]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda trial: trial.check(seed=0), trials))
        with backends[0].activate():
            trials[1].check(seed=1)
            assert backends[0].xp.cuda.get_current_stream() == backends[0].device.stream


def test_nothing_lands_on_another_gpu(emulated_gpus):
    program = """
from concurrent.futures import ThreadPoolExecutor
from grouphead.backends.selection import open_backend
from tests.backends.cuda.test_backend import ONE_OF_EACH, Trial

def in_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()

backend = open_backend("cuda:2")
for case in ONE_OF_EACH:
    in_new_thread(lambda: Trial(backend, case).check(seed=0))
in_new_thread(lambda: backend.device.cublas_handle)
with backend.activate():
    later = backend.download_later(backend.allocate(1))
in_new_thread(later)
in_new_thread(lambda: globals().update(backend=None))
"""
    machine = emulated_gpus(3)
    subprocess.run([sys.executable, "-c", program], env=machine.env, check=True)
    assert list(machine.touched().values()) == [{2}]
