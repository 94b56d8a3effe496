"""Whole jobs behind walls, with a limit on memory, and with environments of their own."""

import json

import pytest

import grouphead
from tests.commands import run_grouphead
from tests.service.agent.isolation.boxes import require_sandbox, write_wheel
from tests.service.cluster import kill, until
from tests.service.tiny_jobs import ENDLESS, HeldJob

pytestmark = pytest.mark.slow

_GREEDY = """
subprocess.run([sys.executable, "-c", "x = [b'x' * (1 << 20) for _ in range(1500)]; input()"],
               stdin=os.pipe()[0], start_new_session=True)
"""


def environment(wheel, **variables):
    given = {"variables": {"PIP_NO_INDEX": "1", **variables}, "packages": [str(wheel)]}
    return f"environment={json.dumps(given)}"


def test_jobs_on_one_host_are_kept_apart(
    cluster, held, tiny_beside, unbroken, tmp_path, monkeypatch
):
    require_sandbox(tmp_path)
    monkeypatch.chdir(tmp_path)
    (given := tmp_path / "given.token").write_text("0123456789abcdef" * 2)
    cluster.serve("--no-agent", "--agent-token-file", given)
    # The three programs can then learn of each other only through the coordinator.
    cluster.env["XDG_STATE_HOME"] = str(tmp_path / "of-b")
    cluster.add_agent("b", "--cpu-workers", "1").terminate()
    cluster.agents["b"].wait(120)
    cluster.env["XDG_STATE_HOME"] = str(tmp_path / "of-a")
    agent = cluster.add_agent("a", "--cpu-workers", "3", "--sandbox", "on")
    held.write_layer(
        at_step_3=f"""
        import gh_sample
        environments = subprocess.getoutput("cat /proc/[0-9]*/environ")
        open(f"note-{{self.shard}}", "w").close()
        tell(own=[gh_sample.VALUE, os.environ["COLOUR"]], shared=shared_memory(), open=[
            os.path.exists({str(cluster.state / "admin.token")!r}),
            os.path.exists({str(cluster.folder / "b/lock")!r}),
            "0123" in subprocess.getoutput("cat given.token"),
            os.path.exists("/proc/{agent.pid}"),
            "GROUPHEAD_TOKEN=" in environments or "TEST_CLUSTER=" not in environments,
        ])
        hold()
        """
    )
    changes = environment(write_wheel(tmp_path, 7), COLOUR="red"), "resources.host_memory=2G"
    job = held.submit_and_hold(cluster, *changes, f"solver.snapshot_prefix={tmp_path}/s/net")
    assert [(each["own"], each["open"]) for each in held.told] == [([7, "red"], [False] * 5)] * 2
    assert held.told[0]["shared"] == held.told[1]["shared"] != []

    def failure(*changes):
        spec = grouphead.load_job(
            tiny_beside.folder / "job.yaml", ["resources.workers=1", *changes]
        )
        status = cluster.client.wait(cluster.client.submit(spec).id, timeout=120)
        assert (status.state, status.attempt) == ("failed", 1)
        return status

    assert (
        "No matching distribution found for gh-absent"
        in failure(environment("gh-absent")).failure.message
    )
    tiny_beside.write_layer(at_step_3="open(grouphead.__file__, 'r+')")
    assert "the likely cause is the cluster's sandbox" in failure().failure.message
    tiny_beside.write_layer(at_step_3=_GREEDY)
    greedy = failure("resources.host_memory=500M")
    assert "resources.host_memory is 500M" in greedy.failure.message
    assert cluster.run("resume", greedy.id, "--host-memory", "600M").returncode == 0
    assert "host_memory is 600M" in cluster.client.wait(greedy.id, timeout=120).failure.message
    held.release()
    assert cluster.weights(job.id) == unbroken(2)
    assert cluster.client.status(job.id).attempt == 1
    assert all((tmp_path / name).exists() for name in ("note-0", "s/net_iter_2.caffemodel"))


@pytest.fixture
def tiny_beside(tmp_path):
    (tmp_path / "beside").mkdir()
    job = HeldJob(tmp_path / "beside")
    yield job
    job.close()


def test_run_honours_both_and_worker_refuses_an_environment(tiny):
    wheel = write_wheel(tiny.folder, 7)
    told = "import gh_sample; tell(own=[gh_sample.VALUE, os.environ['COLOUR']])"
    tiny.write_layer(at_step_3=told + _GREEDY)
    flags = "--set", environment(f"./{wheel.name}", COLOUR="red")
    done = tiny.run(*flags, "--workers", "1", "--set", "resources.host_memory=500M")
    assert done.returncode == 1, done.stderr
    assert "resources.host_memory is 500M" in done.stderr
    assert tiny.events(1)[0]["own"] == [7, "red"]
    done = run_grouphead("worker", "job.yaml", *flags, cwd=tiny.folder)
    assert done.returncode == 2
    assert "--set environment=null" in done.stderr


def test_workers_keep_the_time_limit_while_the_coordinator_is_away(cluster, held):
    cluster.serve("--no-agent").add_agent("a", "--cpu-workers", "1")
    held.write_layer(at_step_3="pass")
    changes = [ENDLESS, "resources.workers=1", "resources.time_limit=10s"]
    job = cluster.client.submit(grouphead.load_job(held.folder / "job.yaml", changes))
    cluster.reach(job.id, lambda status: status.progress.step > 0)
    kill(cluster.coordinator)
    until(lambda: [*(cluster.folder / "a").glob("*/output/weights.safetensors")])
    status = cluster.serve("--no-agent").client.wait(job.id, timeout=120)
    assert (status.outcome, status.attempt) == ("timed out", 1)
    assert status.checkpoint_step == status.progress.step
