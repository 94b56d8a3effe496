"""`grouphead run` when all goes well, and when its input is bad."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from tests import commands


@pytest.mark.slow
def test_a_run_ends_by_printing_its_evaluation(tiny):
    result = tiny.run()
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"loss 0\.0\d{3}\naccuracy 1\.0000\n", result.stdout)
    assert "2 workers on cpu" in result.stderr
    assert "shard_size 4" in result.stderr
    assert str(tiny.out) in result.stderr
    assert re.search(r"^step 30/30  loss \S+  [\d.]+ samples/s$", result.stderr, re.MULTILINE)
    assert "\x1b" not in result.stderr
    assert (tiny.out / "weights.safetensors").exists()
    assert tiny.processes() == []


def test_json_is_all_that_goes_to_stdout(tiny):
    tiny.write_layer(at_step_3="print('said by', self.shard); tell(rank=self.shard)")
    result = tiny.run("--json")
    pids = {event["rank"]: event["pid"] for event in tiny.events(2)}
    status = json.loads(result.stdout)
    assert result.returncode == 0, result.stderr
    assert status["workers"] == [
        {"rank": rank, "host": socket.gethostname(), "device": "cpu", "pid": pids[rank]}
        for rank in (0, 1)
    ]
    expected = {"name": "tiny", "state": "succeeded", "step": 30, "attempt": 1, "error": None}
    assert {key: status[key] for key in expected} == expected
    assert status["test"]["accuracy"] == 1
    assert status["images_per_s"] > 0
    assert 0 < status["loss"] < 0.1
    for rank in (0, 1):
        assert f"said by {rank}" in (tiny.out / "logs" / f"rank-{rank}.log").read_text()


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_notices_once_as_plain_text(tiny):
    notice = "[bold]x[/nope] :smile: \\x1b[2J"
    tiny.write_layer(
        at_step_3=f"import logging; logging.getLogger('grouphead').warning('{notice}')"
    )
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "120"}
    screen = b""
    with tiny.start(env=env, stderr=theirs) as process:
        os.close(theirs)
        # Reading a terminal whose other end has closed is an error, not an end of file.
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                screen += chunk
        assert commands.finish(process).returncode == 0
    assert "━" in screen.decode()
    assert "step 30/30" in screen.decode()
    assert screen.decode().count(f"note: {notice}") == 1


@pytest.mark.slow
def test_mpi_over_tcp_gets_its_addresses_through_the_coordinator(tiny):
    tiny.write_layer(at_step_3="tell(shared_memory=shared_memory())")
    result = tiny.run(env={"MPIR_CVAR_NOLOCAL": "1"})
    assert result.stdout.endswith("accuracy 1.0000\n"), result.stderr
    first, second = (set(event["shared_memory"]) for event in tiny.events(2))
    assert first.isdisjoint(second)


@pytest.mark.slow
def test_proxy_settings_do_not_divert_loopback_calls(tiny):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), address)
        env |= dict.fromkeys(("no_grpc_proxy", "no_proxy"))
        result = tiny.run("--start-timeout", "60", env=env)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "3"], "3 workers cannot divide"),
        (["--workers", "0"], "not a whole number of 1 or more"),
        (["--device", "cuda"], "asks for a GPU, but none is visible"),
        (["--device", "cuda:1"], "--gpus picks GPUs by id"),
        (["--gpus", "0", "--device", "cpu"], "contradict"),
        (["--gpus", "a,b"], "not a list of GPU ids"),
        (["--set", "solver.base_rl=1"], "base_lr"),
        (["--stop-timeout", "nan"], "not a number of seconds"),
        (["--resume", "--overwrite"], "not allowed with"),
    ],
)
@pytest.mark.slow
def test_bad_input_exits_2_and_writes_nothing(tiny, flags, message):
    result = tiny.run(*flags)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not tiny.out.exists()


def test_bad_input_is_json_too(tmp_path):
    result = commands.run_grouphead("run", "absent.yaml", "--json", cwd=tmp_path)
    assert result.returncode == 2
    assert "absent.yaml" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], *([name, "--help"] for name in ("run", "serve", "submit"))]
)
def test_help_loads_nothing_heavy(words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grouphead_service", *words],
        env=commands.environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"grpc", "google.protobuf", "numpy", "pydantic", "rich"}
    assert "grouphead" in result.stdout
