import psutil
import pytest

import grouphead
from grouphead.host.devices import CPU
from grouphead.runs.plan import plan_run
from grouphead_service.embedded import embedded_cluster
from grouphead_service.settings import Deadlines
from grouphead_service.status import State
from tests import commands
from tests.service.tiny_jobs import ENDLESS


@pytest.mark.slow
def test_jobs_take_turns_and_leaving_kills_the_one_that_runs(tiny, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", commands.environment()["PYTHONPATH"])
    tiny.write_layer(at_step_3="tell()")
    short, endless = (
        plan_run(
            grouphead.load_job(tiny.folder / "job.yaml", changes), tiny.folder / name, False, False
        )
        for name, changes in [("short", []), ("endless", [ENDLESS])]
    )
    with short.open(), endless.open(), embedded_cluster([CPU, CPU], Deadlines()) as client:
        first = client.submit(short.job, folder=short.folder)
        second = client.submit(endless.job, folder=endless.folder)
        assert (second.state, second.attempt) == (State.QUEUED, 0)
        *_, ended = client.watch(first.id)
        assert (ended.state, ended.progress.step) == (State.SUCCEEDED, 30)
        pids = {event["pid"] for event in tiny.events(4)}
    assert len(pids) == 4
    assert not any(map(psutil.pid_exists, pids))
    assert [record.getMessage() for record in caplog.records] == []
