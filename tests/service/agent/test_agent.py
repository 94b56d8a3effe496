"""A real agent in this process, whose workers are programs that only wait."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from grouphead.host.devices import CPU, HostDevice
from grouphead_api.connection import Endpoint
from grouphead_service import DeniedError
from grouphead_service.agent import supervisor
from grouphead_service.agent.agent import Agent
from grouphead_service.agent.host import AgentSettings
from grouphead_service.tasks import race
from tests import commands
from tests.service.cluster import until
from tests.service.staging import SECONDS, Staging
from tests.service.tiny_jobs import job_spec, wait_until_gone


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", commands.environment()["PYTHONPATH"])
    waiting = sys.executable, "-c", "import signal; signal.pause()"
    monkeypatch.setattr(supervisor, "_COMMAND", waiting)
    with closing(Staging(tmp_path / "state")) as staging:
        yield staging.start()


@contextmanager
def agent_of(server, devices=(CPU,), **settings):
    """Gives the future of its run."""
    (work := server.folder.parent / "work").mkdir()
    host, stop = AgentSettings("a", devices, work, **settings), []

    async def stopped():
        while not stop:
            await asyncio.sleep(0.02)

    async def run():
        await race(Agent(Endpoint(server.address), server.tokens["agent"], host).run(), stopped())

    with ThreadPoolExecutor() as threads:
        running = threads.submit(asyncio.run, run())
        try:
            yield running
        finally:
            stop.append(True)
    with suppress(DeniedError):
        running.result()
    assert {path.name for path in work.iterdir()} <= {"alive", "attached"}


def worker_of(server, job):
    return server.reach(job, lambda job: job.workers and job.workers[0].pid).workers[0]


def test_a_gpu_that_others_use_is_avoided_and_our_own_use_is_not_counted(server):
    gpus, in_use = (
        [HostDevice("cuda:0", "GPU-a"), HostDevice("cuda:1", "GPU-b")],
        {"GPU-a": "process 1"},
    )
    with agent_of(server, gpus, busy_with=lambda gpu: in_use.get(gpu.uuid, "")):
        first = server.submit()
        assert worker_of(server, first).device == "cuda:1"
        in_use["GPU-b"] = "process 2"
        second = server.submit()
        server.client.cancel(first)
        server.reach(second, lambda job: "2 in use outside" in job.waiting.reason)
        in_use["GPU-a"] = ""
        assert worker_of(server, second).device == "cuda:0"


def test_workers_are_killed_when_the_coordinator_stays_away(server):
    with agent_of(server, patience=0.3):
        first = worker_of(server, job := server.submit())
        server.stop()
        wait_until_gone([first.pid])
        server.start()
        assert "lost the coordinator" in server.reach(job, lambda job: job.attempt == 2).notices[0]


def test_an_agent_shows_that_it_lives_while_the_coordinator_is_away(server, tmp_path, monkeypatch):
    monkeypatch.setattr("grouphead_service.agent.agent._HEARTBEAT_SECONDS", 0.02)
    server.stop()
    with agent_of(server):
        for _ in range(2):
            until((alive := tmp_path / "work/alive").exists)
            alive.unlink()
        assert not (tmp_path / "work/attached").exists()
        server.start()
        until((tmp_path / "work/attached").exists)


def test_an_agent_whose_token_is_revoked_ends_with_its_workers(server):
    with agent_of(server) as running:
        worker = worker_of(server, server.submit())
        server.client.revoke_token("agent")
        assert isinstance(running.exception(SECONDS), DeniedError)
        wait_until_gone([worker.pid])


def test_a_damaged_input_is_never_run(server, tmp_path):
    (weights := tmp_path / "weights").write_bytes(b"right")
    spec = job_spec().model_copy(update={"weights": str(weights)})
    job = server.client.submit(spec, restarts=0, check=False).id
    (stored,) = server.folder.glob("inputs/*/*")
    stored.write_bytes(b"wrong")
    with agent_of(server):
        status = server.client.wait(job, timeout=SECONDS)
    assert (status.state, status.workers[0].pid) == ("failed", None)
    assert f'copy of "{weights}" is damaged' in status.notices[0]


@pytest.mark.slow
def test_results_wait_for_room_and_links_and_odd_names_are_left(server, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").mkdir()
    (secret / "file").write_text("secret")
    with agent_of(server):
        worker_of(server, job := server.submit())
        (output,) = tmp_path.glob("work/*/output")
        with monkeypatch.context() as patches:
            patches.setattr("grouphead_service.files.uploads._RESERVE_BYTES", 1 << 62)
            (output / "to-file").symlink_to(secret / "file")
            (output / "to-folder").symlink_to(secret)
            (output / "odd\nname").touch()
            (output / "result").write_text("mine")
            server.client.cancel(job)
            server.reach(job, lambda job: "disk is full" in "".join(job.notices))
            assert server.client.status(job).state == "running"
        status = server.client.wait(job, timeout=SECONDS)
    assert "'odd\\nname' could not be stored" in "".join(status.notices)
    assert server.client.download(job, tmp_path / "out") == ["result"]


def test_a_failure_to_report_ends_the_agent_with_its_cause(server):
    def broken(*_):
        raise DeniedError("the cards cannot be asked")

    with agent_of(server, [HostDevice("cuda:0", "GPU-0")], busy_with=broken) as running:
        assert "cannot be asked" in str(running.exception(SECONDS))
