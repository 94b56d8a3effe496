"""The lines are made from the format strings in NCCL's src/transport/, of 2.26 to 2.30."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grouphead.comm.nccl_log import NcclLog, transports
from tests.emulator.installation import child_environment

_INFO = "node1:71:93 [0] NCCL INFO "
_CHANNEL = f"{_INFO}Channel 03/0 : 7[7] -> 8[0] "
_WARNING = "[2026-01-01 10:00:00] node1:71:93 [0] misc/ibvwrap.cc:313 NCCL WARN Call to %s failed"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{_CHANNEL}via P2P/CUMEM/read", "P2P"),
        (f"{_CHANNEL}via P2P/direct pointer", "P2P"),
        (f"{_CHANNEL}via P2P/indirect/4[4]", "P2P"),
        (f"{_INFO}Channel 00 : 0[0] -> 1[1] via SHM/direct/direct", "SHM"),
        (f"{_INFO}Channel 00 : 0[0] -> 1[1] via SHM/direct", "SHM"),
        (f"{_CHANNEL}[send] via NET/Socket/0", "NET/Socket"),
        (f"{_CHANNEL}[receive] via NET/IB/12/Shared", "NET/IB"),
        (f"{_CHANNEL}[send] via NET/IB/1(6)/GDRDMA", "NET/IB with GPUDirect"),
        (f"{_CHANNEL}[receive] via NET/IB/1/GDRDMA(PCI)/Shared", "NET/IB with GPUDirect"),
        (f"{_CHANNEL}[send] via NET/AWS Libfabric/2/GDRDMA", "NET/AWS Libfabric with GPUDirect"),
        (f"{_INFO}CollNet 00/0 : 3 [send] via COLLNET/SHARP/0", "COLLNET/SHARP"),
        # NCCL names a network on one host too, where nothing goes through it.
        (f"{_INFO}Using network IB", None),
        (f"{_INFO}NET/Socket : Using [0]eth0:10.0.0.1<0>", None),
        (f"{_INFO}Channel 00/02 : 0 1", None),
    ],
)
def test_a_connection_names_its_transport(line, expected):
    assert transports([line, line]) == [expected] * bool(expected)


@pytest.fixture
def log(monkeypatch, tmp_path):
    for name in ("NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setattr(NcclLog, "_follow", lambda _: None)
    log = NcclLog()
    yield log
    if log._file:
        log._file.close()


@pytest.mark.parametrize("level", ["", "warn"])
def test_the_log_is_read_as_it_grows_and_leaves_nothing_behind(log, level, monkeypatch, capsys):
    monkeypatch.setenv("NCCL_DEBUG", level)
    before = dict(os.environ)
    with log.captured():
        name = os.environ["NCCL_DEBUG_FILE"]
        nccl = open(name, "w")  # noqa: PTH123, SIM115
        # Even a rank that is killed now leaves no file.
        assert os.fstat(nccl.fileno()).st_nlink == 0
    assert dict(os.environ) == before
    with nccl:
        print(
            f"{_CHANNEL}via P2P/IPC\n{_CHANNEL}[send] via NET/IB/0", end="", file=nccl, flush=True
        )
        assert (log.transports(), log.last_warning()) == (["P2P"], None)
        print(f"/GDRDMA\n\n{_WARNING % 'ibv_reg_mr'}", file=nccl)
    assert log.transports() == ["NET/IB with GPUDirect", "P2P"]
    assert log.last_warning() == "Call to ibv_reg_mr failed"
    assert capsys.readouterr().err == f"{_WARNING % 'ibv_reg_mr'}\n" * bool(level)


def test_a_job_goes_on_where_no_file_can_be_made(log, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with log.captured():
        assert "NCCL_DEBUG" not in os.environ
    assert log.transports() == []


@pytest.mark.parametrize("level", ["", "VERSION", "WARN"])
def test_the_version_is_shown_to_whoever_has_asked(log, level, monkeypatch, capsys):
    monkeypatch.setenv("NCCL_DEBUG", level)
    line = f"{_INFO}NCCL version 2.28.9+cuda13.0\n"
    with log.captured():
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(f"{line}{_CHANNEL}via P2P/IPC\n")
    assert capsys.readouterr().err == line * bool(level)


@pytest.mark.parametrize(
    "setting", ["NCCL_DEBUG=INFO", "NCCL_DEBUG_FILE=/logs/%h", "NCCL_WARN_ENABLE_DEBUG_INFO=1"]
)
def test_a_log_that_was_asked_for_is_left_alone(log, setting, tmp_path):
    (tmp_path / "nccl.conf").write_text(setting)
    before = dict(os.environ)
    with log.captured():
        assert dict(os.environ) == before
    assert log.transports() == []


@pytest.mark.nvidia
def test_the_real_nccl_writes_its_reason_to_the_captured_log():
    program = """
from grouphead.comm import nccl
with nccl.nccl_log.captured():
    nccl.new_unique_id()
"""
    env = child_environment() | {"NCCL_SOCKET_IFNAME": "=absent0"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert re.search(r'NCCL cannot start a group .*; it says ".*interface', done.stderr)
    assert done.stdout == ""
