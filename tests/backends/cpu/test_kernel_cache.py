import ctypes
import os

import pytest
from llvmlite import binding

from grouphead.backends.cpu import jit, kernel_cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path))
    return tmp_path / "cpu-kernels-v1"


@pytest.fixture
def compiled(monkeypatch):
    calls, emit = [], binding.TargetMachine.emit_object
    monkeypatch.setattr(
        binding.TargetMachine, "emit_object", lambda *a: calls.append(1) or emit(*a)
    )
    return calls


def stored_by_a_kernel(number):
    text = f"define void @fused_loop(ptr %out) {{\n store i32 {number}, ptr %out\n ret void\n}}"
    out = ctypes.c_int()
    jit.compile_kernel.__wrapped__(text)(ctypes.byref(out))
    return out.value


def test_a_kernel_is_compiled_once(compiled):
    assert [stored_by_a_kernel(number) for number in (7, 8, 7, 8)] == [7, 8, 7, 8]
    assert len(compiled) == 2


def test_another_processor_does_not_take_the_entry(compiled, monkeypatch):
    stored_by_a_kernel(7)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "generic")
    assert stored_by_a_kernel(7) == 7
    assert len(compiled) == 2


def test_kernels_that_share_a_name_take_turns(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_ENTRIES", 1)
    assert [stored_by_a_kernel(number) for number in (7, 8, 7)] == [7, 8, 7]
    assert len(list(folder.iterdir())) == 1


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)


def make_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        make_a_pipe,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 200),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_spoilt_entry_is_replaced(folder, compiled, spoil):
    stored_by_a_kernel(7)
    spoil(*folder.iterdir())
    assert [stored_by_a_kernel(7) for _ in range(2)] == [7, 7]
    assert len(compiled) == 2


def test_another_users_entry_is_not_run(compiled, monkeypatch):
    stored_by_a_kernel(7)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert stored_by_a_kernel(7) == 7
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_is_done_without(folder, caplog):
    folder.write_text("in the way")
    assert stored_by_a_kernel(7) == 7
    assert not caplog.messages
