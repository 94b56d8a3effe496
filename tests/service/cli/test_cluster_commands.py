"""The commands that speak to a coordinator, against one real `serve`."""

import json
import os
import pty
import re
import select
import stat
import urllib.request
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

from grouphead_service.cli.main import main
from tests import commands
from tests.service.cluster import PATIENCE, Cluster, own_pid
from tests.service.tiny_jobs import ENDLESS, assert_same_to_rounding


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster.serve("--cpu-workers", "2", "--name", "box", "--metrics", "0")


@pytest.fixture
def ask(cluster, monkeypatch, capfd):
    """Runs a command in this process, and gives its stdout if it exits with the code expected."""
    monkeypatch.setenv("GROUPHEAD_ADDRESS", cluster.address)
    monkeypatch.setenv("GROUPHEAD_TOKEN", cluster.token)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("grouphead_service.cli.output.show_engine_notices", lambda: None)

    def ask(*words, code=0):
        actual = main(list(map(str, words)))
        out, ask.stderr = capfd.readouterr()
        assert actual == code, ask.stderr
        return json.loads(out) if "--json" in words else out

    return ask


@pytest.mark.slow
def test_a_job_is_submitted_cancelled_resumed_on_fewer_workers_and_downloaded(cluster, ask, tiny):
    tiny.write_layer(at_step_3="print('said by', self.shard, '\\x1b[2J'); tell()")
    job = ask("submit", tiny.folder / "job.yaml", "--set", ENDLESS, "--priority", "-3")
    assert re.fullmatch("[0-9a-f]{12}\n", job)
    job = job.strip()
    (tiny.folder / "probe_layer.py").rename(tiny.folder / "edited.py")
    pids = {event["pid"] for event in tiny.events(2)}
    status = ask("status", job[:5], "--json")
    assert (status["state"], status["attempt"], status["priority"]) == ("running", 1, -3)
    assert {own_pid(worker["pid"]) for worker in status["workers"]} == pids
    assert len(re.findall(f"^box +cpu +held +{job} +admin", ask("devices"), re.MULTILINE)) == 2
    ask("wait", job, "--timeout", "0.1", code=1)

    step = ask("cancel", job, "--json")["step"]
    assert f"with a checkpoint of step {step}" in ask.stderr
    ask("wait", job, code=6)
    assert ask("resume", job, "--workers", "1", "--max-iter", step + 30) == f"{job}\n"
    assert f"Resuming tiny from step {step}" in ask.stderr
    assert "said by 0 \\x1b[2J\n" in (followed := ask("logs", job, "-f"))
    assert f"step {step + 30}, test" in followed
    assert "said by 1" in (log := ask("logs", job, "--rank", "1", "--json"))["text"]
    assert ask("logs", job, "--rank", "1", "--offset", log["next_offset"]) == ""
    assert ask("wait", job).endswith("accuracy 1.0000\n")
    assert re.search(rf"^{job} +tiny +admin +succeeded +{step + 30}/", ask("list"), re.MULTILINE)

    ask("download", job, tiny.out)
    ask("download", job, tiny.out, code=2)
    (tiny.folder / "edited.py").rename(tiny.folder / "probe_layer.py")
    ended = (tiny.out / "weights.safetensors").read_bytes()
    words = "--workers", "1", "--set", f"solver.max_iter={step + 30}", "--overwrite"
    assert tiny.run(*words).returncode == 0
    assert_same_to_rounding(ended, (tiny.out / "weights.safetensors").read_bytes())
    assert ask("delete", job, "--json") == {"id": job}
    ask("status", job, code=5)


@pytest.mark.slow
def test_weights_beyond_grpcs_usual_limit_go_up_and_come_back(cluster, ask, tiny):
    weights = np.random.default_rng(1).normal(size=(400_000, 3)).astype("float32")
    tensors = {"hidden/0": weights, "hidden/1": np.zeros(400_000, "float32")}
    safetensors.numpy.save_file(tensors, start := tiny.folder / "start.safetensors")
    changes = f"weights={start}", "net.layers.hidden.num_output=400000", "solver.max_iter=0"
    flags = [f"--set={change}" for change in changes]
    job = ask("submit", tiny.folder / "job.yaml", "--workers", "1", *flags).strip()
    start.unlink()
    ask("wait", job)
    ask("download", job, tiny.out)
    result = safetensors.numpy.load_file(tiny.out / "weights.safetensors")
    np.testing.assert_array_equal(result["hidden/0"], weights)
    assert str(start) in (tiny.out / "job.yaml").read_text()


@pytest.mark.slow
def test_a_failure_is_told_as_run_tells_it(ask, tiny):
    tiny.write_layer(at_step_3="raise KeyError('no luck')")
    job = ask("submit", tiny.folder / "job.yaml", "--workers", "1", "--json")["id"]
    status = ask("wait", job, "--json", code=1)
    assert (status["attempt"], status["failure"]["layer"]) == (1, "probe")
    assert "in at_step_3" in ask.stderr
    assert re.search("^error +rank 0 on cpu failed after step 3", ask("status", job), re.MULTILINE)
    assert [each["id"] for each in ask("list", "--state", "failed", "--json")] == [job]


def test_a_job_that_cannot_fit_is_told_so_at_once(ask, tiny):
    job = ask("submit", tiny.folder / "job.yaml", "--device", "cuda").strip()
    assert "warning: no known cluster could hold it: it needs 2 GPU(s)" in ask.stderr
    assert ask("status", job, "--json")["waiting"]["is_too_large"]
    assert ask("logs", job) == ""
    assert ask("cancel", job, "--json")["state"] == "cancelled"


def test_tokens_and_the_exit_codes(cluster, ask, tiny, monkeypatch):
    assert stat.S_IMODE((cluster.state / "admin.token").stat().st_mode) == 0o600
    (file := tiny.folder / "token").write_bytes(ask("token", "create", "ann").encode("utf-16"))
    assert [token["name"] for token in ask("token", "list", "--json")] == ["admin", "ann"]
    ask("list", "--token-file", file)
    ask("token", "list", "--token-file", file, code=4)
    assert "ann" in ask("token", "revoke", "ann")
    assert "revoked" in ask("list", "--token-file", file, "--json", code=4)["error"]
    ask("list", "--token", "wröng", code=4)
    ask("status", "ffffffffffff", code=5)
    ask("devices", "--forget", "nowhere", code=5)
    ask("submit", tiny.folder / "job.yaml", "--workers", "3", code=2)
    ask("submit", tiny.folder / "job.yaml", "--priority", 2**40, code=2)
    ask("list", "--address", "http://127.0.0.1", code=2)
    monkeypatch.delenv("GROUPHEAD_TOKEN")
    ask("list", code=4)


@pytest.mark.slow
def test_watch_draws_the_loss_live_and_prometheus_sees_the_job(cluster, ask, held):
    job = held.submit_and_hold(cluster, "resources.workers=1").id
    address = re.search(r"http://\S+", cluster.log("serve"))[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as page:
        families = text_string_to_metric_families(page.read().decode())
        seen = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert seen["grouphead_job_step", job] == 3
    assert seen["grouphead_jobs", "running"] == seen["grouphead_host_attached", "box"] == 1
    assert seen["grouphead_devices", "box", "cpu", "held"] == 1
    assert seen["grouphead_calls_total", "OK", "SubmitJob"] >= 1
    assert seen["grouphead_attempts_total",] >= 1
    assert seen["grouphead_scheduling_seconds_count",] >= 1

    ours, theirs = pty.openpty()
    env, screen = {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}, b""
    with cluster.start("status", job, "--watch", env=env, stderr=theirs) as process:
        while b"steps 1 to 3" not in screen:
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 1 << 16)
        held.release()
        while process.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                os.read(ours, 1 << 16)
        result = commands.finish(process)
    os.close(ours), os.close(theirs)
    assert "running, attempt 1" in screen.decode()
    assert "succeeded, attempt 1" in result.stdout
    assert result.stdout.endswith("steps 1 to 9\n")
