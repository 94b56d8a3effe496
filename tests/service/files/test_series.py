import asyncio
import json
import math

import numpy as np
import pytest

from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.files import series
from grouphead_service.files.series import SeriesReader
from grouphead_service.status import Role


def lines(*rows):
    return b"".join(json.dumps(row).encode() + b"\n" for row in rows)


def train(step, loss, **more):
    return {"step": step, "phase": "train", "loss": loss, **more}


def read(reader, path, batch_size=1):
    return {(s.name, s.phase): s for s in asyncio.run(reader.read(path, batch_size))}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def test_a_short_file_gives_every_value_of_every_series(path):
    test = {"step": 20, "phase": "test", "time": 9.0, '"top-5/é"': 0.5}
    path.write_bytes(lines(train(10, 2.0, time=1.0), train(20, None, time=3.0), test))
    found = read(SeriesReader(), path, batch_size=8)
    assert found.keys() == {
        ("loss", "train"),
        ("images_per_second", "train"),
        ('"top-5/é"', "test"),
    }
    loss = found["loss", "train"]
    assert (loss.curve.steps.tolist(), loss.curve.mean[0], loss.not_finite) == ([10, 20], 2, 1)
    assert math.isnan(loss.curve.mean[1])
    assert found["images_per_second", "train"].curve.mean.tolist() == [10 * 8 / 2]
    assert found['"top-5/é"', "test"].last_value == 0.5


def test_thinning_keeps_spikes_however_the_file_grew(path, monkeypatch):
    monkeypatch.setattr(series, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(series, "_SLICE_BYTES", 7_000)
    values = np.random.default_rng(0).random(3200)
    values[[777, 2001]] = 1e308, -5
    content, reader = lines(*map(train, range(3200), values.tolist())), SeriesReader()
    for end in 0, 1, 50, 777, 30_001, 30_100, 99_999, len(content):
        with path.open("ab") as stream:
            stream.write(content[stream.tell() : end])
        found = read(reader, path)
    curve, stretches = found["loss", "train"].curve, values.reshape(400, 8)
    assert curve.steps.tolist() == [3.5 + 8 * each for each in range(400)]
    assert curve.low.tolist() == stretches.min(1).tolist()
    assert curve.high.tolist() == stretches.max(1).tolist()
    np.testing.assert_allclose(curve.mean, stretches.mean(1), rtol=1e-12)


@pytest.mark.parametrize("steps", [[], [1], [1, 5], [1, 5, 6]])
def test_a_file_that_a_resume_rewrote_is_read_afresh(path, steps):
    reader = SeriesReader()
    assert read(reader, path) == {}
    path.write_bytes(lines(train(1, 1.0), train(2, 1.0)))
    read(reader, path)
    path.write_bytes(lines(*(train(step, 1.0) for step in steps)))
    assert [s for each in read(reader, path).values() for s in each.curve.steps] == steps


def test_what_is_no_row_is_passed_over(path):
    odd = [[], {"step": "x"}, train(-1, 1.0), train(2**70, 1.0), train(3, 10**400), ["step"]]
    junk = b'\xff\0\n{"step": ' + b"[" * 5000 + b"\n" + b"x" * (2 << 20) + b"\n" + lines(*odd)
    last = train(2, math.inf, note="text", **{"a\nb": 1, "\ud800": 2})
    path.write_bytes(lines(train(1, 1.0)) + junk + lines(last) + b'{"step": 9, "ph')
    (loss,) = read(SeriesReader(), path).values()
    assert (loss.rows, loss.not_finite, loss.last_step) == (2, 1, 2)


def test_others_see_only_the_series_that_watching_the_job_would_show(server):
    job = server.coordinator.jobs.live(server.submit("ann"))
    path = server.coordinator.files.output(job, "metrics.jsonl")
    path.parent.mkdir()
    test = {"step": 1, "phase": "test", "lr": 0.1, "accuracy": 0.5}
    path.write_bytes(lines(train(1, 1.0, lr=0.1, penalty=2), test))

    def names(user):
        asking = UserActions(server.coordinator).series(Caller(Role.USER, user), job.id)
        return {f"{each.phase} {each.name}" for each in server.within(asking)}

    assert names("bob") == {"train loss", "test accuracy"}
    assert names("ann") == names("bob") | {"train lr", "train penalty", "test lr"}
