"""`grouphead doctor` on sound machines, and on ones with a planted fault."""

import json
import os
import re
import shutil
from types import SimpleNamespace

import pynvml
import pytest

from grouphead.diagnostics.doctor.checks import check_driver
from grouphead.diagnostics.network import Rate
from grouphead.host.environment import check_shared_memory
from tests.commands import run_grouphead

slow = pytest.mark.slow

_WHEN_IMPORTED = """
import importlib.util, sys

class Spoiler:
    def find_spec(self, name, path, target=None):
        if name != {module!r}:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), exec({code!r}, vars(module)))
        return spec

sys.meta_path.insert(0, Spoiler())
"""


def doctor(*flags, env=None):
    done = run_grouphead("doctor", "--json", *flags, env=env)
    rows = json.loads(done.stdout)["checks"]
    own = [row for row in rows if row["device"] != "host"]
    assert done.returncode == any(row["status"] == "failed" for row in rows), done.stderr
    return {(row["check"], row["device"]): (row["status"], row["message"]) for row in own}


def spoilt(env, folder, module, code):
    """An environment in which `code` runs in `module` once that is imported."""
    (folder / "sitecustomize.py").write_text(_WHEN_IMPORTED.format(module=module, code=code))
    return env | {"PYTHONPATH": os.pathsep.join([str(folder), env.get("PYTHONPATH", "")])}


@pytest.mark.slow
def test_the_cpu_passes():
    done = run_grouphead("doctor", "--device", "cpu")
    assert done.returncode == 0, done.stdout
    assert re.search(r"cpu +convolution +passed", done.stdout)
    assert re.search(r"cpu +MPI +passed +MPICH", done.stdout)
    assert re.search(r"cpu +all-reduce +passed +16 MiB among 2 workers in [0-9.]+ ms", done.stdout)
    assert re.search(r"cpu +transport +passed +shared memory; .* libfabric/tcp", done.stdout)


@slow
def test_the_hosts_provider_and_the_rate_are_in_the_json():
    done = run_grouphead("doctor", "--json", "--device", "cpu", env={"FI_PROVIDER": "sockets"})
    details = {row["check"]: row["details"] for row in json.loads(done.stdout)["checks"]}
    assert details["transport"] == {
        "transports": ["shared memory"],
        "between_hosts": "libfabric/sockets",
    }
    rate = details["all-reduce"]
    assert (rate["bytes"], rate["workers"]) == (16 << 20, 2)
    assert rate["algorithm_bytes_per_second"] * rate["seconds"] == pytest.approx(16 << 20)


def test_the_bus_bandwidth_is_what_each_link_of_a_ring_carries():
    # Of eight ranks, each sends seven eighths of the buffer, twice.
    assert Rate(bytes=800, workers=8, seconds=2).bus_bandwidth == 700


@slow
def test_each_gpu_passes(two_gpus):
    rows = doctor("--gpus", two_gpus.gpus, env=two_gpus.env)
    checks = [(name, "cuda") for name in ("driver", "CuPy", "cuDNN", "NCCL")]
    checks += [("all-reduce", "cuda"), ("transport", "cuda")]
    checks += [("convolution", f"cuda:{index}") for index in two_gpus.gpus.split(",")]
    assert {key: status for key, (status, _) in rows.items()} == dict.fromkeys(checks, "passed")


@slow
def test_a_single_gpu_has_no_all_reduce(emulated_gpus):
    rows = doctor("--device", "cuda", env=emulated_gpus(1).env)
    assert rows["convolution", "cuda:0"][0] == "passed"
    assert rows["all-reduce", "cuda"] == ("skipped", "it needs two GPUs")


@slow
@pytest.mark.parametrize(
    ("module", "code", "check", "message"),
    [
        ("cupy", "__version__ = '12.0.0'", "CuPy", "too old.* install"),
        ("cudnn", "backend_version = lambda: 8900", "cuDNN", "too old.* install"),
        ("cupy.cuda.nccl", "available = False", "NCCL", "install"),
        (
            "cupy.cuda.nccl",
            "NcclCommunicator.allReduce = lambda *_: None",
            "all-reduce",
            "NCCL_DEBUG",
        ),
        (
            "grouphead.backends.reference.dense",
            "bind_matmul = lambda *_: lambda: None",
            "convolution",
            "NumPy's",
        ),
    ],
)
def test_a_fault_on_the_gpus_is_named(module, code, check, message, emulated_gpus, tmp_path):
    rows = doctor("--device", "cuda", env=spoilt(emulated_gpus(2).env, tmp_path, module, code))
    failed = {key[0]: text for key, (status, text) in rows.items() if status == "failed"}
    assert list(failed) == [check]
    assert re.search(message, failed[check])


@slow
@pytest.mark.parametrize(
    ("module", "code", "check", "status", "message"),
    [
        ("grouphead.backends.cpu.library", "_candidates = list", "oneDNN", "warning", "install"),
        ("grouphead.comm.mpi", "import os; os.abort()", "MPI", "failed", "SIGABRT.* reinstall"),
    ],
)
def test_a_fault_on_the_cpu_is_named(module, code, check, status, message, tmp_path):
    rows = doctor("--device", "cpu", env=spoilt(dict(os.environ), tmp_path, module, code))
    assert rows["convolution", "cpu"][0] == "passed"
    assert rows[check, "cpu"][0] == status
    assert re.search(message, rows[check, "cpu"][1])


@slow
def test_a_hang_meets_the_deadline(tmp_path):
    hang = "import threading; Probe.setup = lambda *_: threading.Event().wait()"
    env = spoilt(dict(os.environ), tmp_path, "grouphead.diagnostics.doctor.probe", hang)
    rows = doctor("--device", "cpu", "--timeout", 2, env=env)
    assert rows["oneDNN", "cpu"][0] == "failed"
    assert "did not finish in 2 s" in rows["oneDNN", "cpu"][1]


@pytest.mark.parametrize(
    ("megabytes", "gpus", "status"), [(1024, 8, "passed"), (64, 1, "warning"), (64, 2, "failed")]
)
def test_shared_memory_must_be_enough(megabytes, gpus, status, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=megabytes << 20))
    row = check_shared_memory(tmp_path, gpus)
    assert (row.status, "--shm-size" in row.message) == (status, status != "passed")
    assert check_shared_memory(tmp_path / "absent", gpus).status == "failed"


@pytest.mark.parametrize(
    ("code", "required", "status", "fix"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False, "skipped", "--gpus all"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, "failed", "--gpus all"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, "failed", "reboot"),
    ],
)
def test_no_driver_is_told_from_a_broken_one(code, required, status, fix, monkeypatch):
    def refuse():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    row, gpus = check_driver(required)
    assert (row.status, fix in row.message, gpus) == (status, True, [])
