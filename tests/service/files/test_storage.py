"""The files that a coordinator takes and gives."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest

from grouphead.errors import InputError
from grouphead_api.connection import bearer
from grouphead_api.v1 import cluster_pb2, jobs_pb2
from grouphead_service import NotFoundError, ServiceError, limits
from tests.service.staging import Host, chunk, refusal
from tests.service.tiny_jobs import job_spec

OUTSIDE = ["../x", "/x", "a/../../x", "a//b", ".", "", "a\0b", "a/" * 40 + "b", "x" * 256]


@pytest.fixture
def host(server):
    """With a job of one worker."""
    host = Host(server, devices=["cpu"])
    host.job = server.submit("ann")
    host.claim(host.job)
    return host


def stored(server):
    files = (path for path in server.folder.parent.rglob("*") if path.is_file())
    names = {str(path.relative_to(server.folder.parent)) for path in files}
    return {name for name in names if not name.startswith(("state/store.db", "state/lock"))}


def checkpoint(step):
    return f"checkpoints/step-{step:06d}.safetensors"


def test_no_path_leads_out_of_its_folder(server, host):
    ann = bearer(server.tokens["ann"])
    for path in OUTSIDE:
        inputs = [{"path": path, "sha256": "0" * 64}]
        submit = jobs_pb2.SubmitJobRequest(spec=job_spec().to_wire(), inputs=inputs)
        read = jobs_pb2.ReadFileRequest(job_id=host.job, path=path)
        fetch = cluster_pb2.FetchFileRequest(attempt=host.attempt, host="a", output_path=path)
        upload = jobs_pb2.UploadInputRequest(chunk=chunk(b"x", sha256=path))
        outcomes = [
            refusal(server.jobs.SubmitJob, submit, metadata=ann),
            refusal(server.jobs.UploadInput, upload, metadata=ann),
            refusal(list, server.jobs.ReadFile(read, metadata=ann)),
            refusal(list, host.agent.FetchFile(fetch, metadata=host.metadata)),
            refusal(host.upload, path, b"x"),
            refusal(host.append, f"logs/{path}", 0, b"x"),
        ]
        assert {code for code, _ in outcomes} == {"INVALID_ARGUMENT"}, path
    assert stored(server) == set()


def test_an_upload_goes_on_where_it_stopped_and_counts_only_when_whole(server, host):
    content, target = b"0123456789", server.folder / "jobs" / host.job / "weights.safetensors"
    host.upload(target.name, b"earlier")
    assert host.upload(target.name, content, end=4) == 4
    assert host.upload(target.name, content, start=6) == 4
    server.stop()
    server.start()
    host.attach()
    assert host.upload(target.name, content, end=2) == 4
    assert (
        "lacks the digest" in refusal(host.upload, target.name, content, start=4, data=b"x" * 6)[1]
    )
    assert "outside its file" in refusal(host.upload, target.name, content, offset=1)[1]
    assert target.read_bytes() == b"earlier"
    assert host.upload(target.name, content) == 10
    assert target.read_bytes() == content
    assert refusal(host.upload, f"{target.name}/below", b"x")[0] == "INVALID_ARGUMENT"


def test_old_checkpoints_are_pruned_and_the_next_attempt_is_offered_the_rest(server, host):
    for step in 1, 2, 5, 4, 3:
        host.upload(checkpoint(step), bytes([step]))
    host.append("metrics.jsonl", 0, b"{}\n")
    host.append("logs/rank-0.log", 0, b"said\n")
    host.exit()
    assert refusal(host.upload, checkpoint(6), b"late")[0] == "ABORTED"
    kept = [checkpoint(step) for step in (5, 4, 3)]
    claim = host.claim(host.job, 2)
    assert [file.path for file in claim.checkpoints] == kept
    assert (claim.continued, claim.workers[0].log_offset) == (["metrics.jsonl"], 5)
    expected = {*kept, "metrics.jsonl", "logs/rank-0.log"}
    assert stored(server) == {f"state/jobs/{host.job}/{path}" for path in expected}


def test_a_full_disk_leaves_the_checkpoint_before(server, host, monkeypatch):
    host.upload(checkpoint(1), b"1")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    assert refusal(host.upload, checkpoint(2), b"2")[0] == "RESOURCE_EXHAUSTED"
    assert server.client.status(host.job).checkpoint_step == 1
    assert stored(server) == {f"state/jobs/{host.job}/{checkpoint(1)}"}


def test_a_store_that_cannot_be_written_acknowledges_nothing_and_catches_up(server, host):
    async def set_read_only(value):
        server.coordinator.store._database.execute(f"PRAGMA query_only = {value}")

    server.within(set_read_only(1))
    host.exit(done=False)
    with pytest.raises(ServiceError, match="cannot write to its store"):
        server.submit()
    assert [job.attempt for job in server.client.jobs()] == [1]
    server.within(set_read_only(0))
    host.exit()
    host.claim(host.job, 2)


def test_a_host_writes_only_its_own_share(server):
    first, second, stranger = (Host(server, name, ["cpu"]) for name in "abc")
    job = server.submit(workers=2)
    first.claim(job), second.claim(job)
    stranger.attempt = first.attempt
    assert second.append("logs/rank-1.log", 0, b"x") == 1
    assert refusal(first.append, "logs/rank-1.log", 0, b"y")[0] == "PERMISSION_DENIED"
    assert refusal(second.upload, "weights.safetensors", b"y")[0] == "PERMISSION_DENIED"
    assert refusal(stranger.upload, "weights.safetensors", b"y")[0] == "ABORTED"


def test_outputs_have_limits_which_spare_the_usual_files(host, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_FILES", 1)
    host.upload("extra", b"1")
    assert "the limit is 1" in refusal(host.upload, "more", b"2")[1]
    assert host.upload("weights.safetensors", b"3") == host.upload(checkpoint(1), b"4") == 1
    assert "the limit is" in refusal(host.upload, "extra", b"", size=2**40)[1]
    assert "the limit is" in refusal(host.append, "logs/rank-0.log", limits.LOG_BYTES, b"x")[1]


def test_a_log_is_followed_across_a_restart_with_nothing_lost_or_repeated(server, host):
    assert list(server.client.logs(host.job)) == []
    following = server.client.logs(host.job, follow=True, offset=1)
    host.append("logs/rank-0.log", 0, b"one ")
    assert next(following) == b"ne "
    server.stop()
    server.start()
    host.attach()
    assert host.append("logs/rank-0.log", 9, b"gap") == 4
    for _ in range(2):
        assert host.append("logs/rank-0.log", 4, b"two") == 7
    server.client.cancel(host.job)
    host.exit()
    assert b"".join(following) == b"two"
    with pytest.raises(NotFoundError, match="no rank 1"):
        list(server.client.logs(host.job, rank=1))


def test_inputs_are_each_users_own_and_go_when_no_job_names_them(server, tmp_path):
    (weights := tmp_path / "start.safetensors").write_bytes(b"w")
    spec, digest = job_spec().model_copy(update={"weights": str(weights)}), chunk(b"w").sha256
    ann = server.client_of("ann")
    jobs = [ann.submit(spec, check=False).id for _ in range(2)]
    inputs = [{"path": "theirs", "size": 1, "sha256": digest}]
    request = jobs_pb2.SubmitJobRequest(spec=spec.to_wire(), inputs=inputs)
    code, _ = refusal(server.jobs.SubmitJob, request, metadata=bearer(server.tokens["bob"]))
    assert code == "FAILED_PRECONDITION"
    for job in jobs:
        server.within(server.coordinator.files.tidy(server.coordinator.store, time.time() + 1))
        assert stored(server) == {weights.name, f"state/inputs/ann/{digest}"}
        ann.cancel(job), ann.delete(job)
    server.within(server.coordinator.files.tidy(server.coordinator.store, time.time() - 600))
    assert len(stored(server)) == 2
    server.within(server.coordinator.files.tidy(server.coordinator.store, time.time() + 1))
    assert stored(server) == {weights.name}


def test_a_download_replaces_only_a_run_and_only_when_asked(server, host, tmp_path):
    with pytest.raises(InputError, match="has no files"):
        server.client.download(host.job, tmp_path / "out")
    host.upload("job.yaml", b"format_version: 1\n")
    host.upload(checkpoint(1), b"1")
    out = tmp_path / "out"
    assert server.client.download(host.job, out) == [checkpoint(1), "job.yaml"]
    (out / "notes.txt").write_text("mine")
    (out / checkpoint(9)).write_text("another run's")
    (out / "report.html").write_text("another run's")
    (out / "tensorboard").mkdir()
    with pytest.raises(InputError, match="--overwrite"):
        server.client.download(host.job, out)
    server.client.download(host.job, out, overwrite=True)
    names = {str(path.relative_to(out)) for path in out.rglob("*")}
    assert names == {"checkpoints", checkpoint(1), "job.yaml", "notes.txt"}
    (out / "job.yaml").write_text("net: mine.yaml")
    with pytest.raises(InputError, match="not from a run"):
        server.client.download(host.job, out, overwrite=True)
    assert (out / "job.yaml").read_text() == "net: mine.yaml"


@pytest.mark.parametrize(("rows", "width"), [(3, 1), (399, 1), (19_200, 64)])
def test_the_loss_curve_has_each_row_or_else_the_means_of_neighbours(server, host, rows, width):
    assert server.client.losses(host.job) == {}
    lines = [json.dumps({"step": 2 * i, "phase": "train", "loss": i**2}) for i in range(rows)]
    junk = [
        '{"step": 1, "phase": "test", "loss": 9}',
        '{"step": 1, "phase": "train", "loss": null}',
    ]
    host.upload("metrics.jsonl", "\n".join([*lines, *junk, "[", "7"]).encode())
    stretches = [range(start, start + width) for start in range(0, rows, width)]
    expected = {each[0] + each[-1]: sum(i**2 for i in each) / width for each in stretches}
    assert server.client_of("bob").losses(host.job) == expected


def test_the_client_gets_every_series_and_others_than_the_owner_the_public_ones(server, host):
    assert server.client.metrics(host.job) == {}
    rows = [
        {"step": 1, "phase": "train", "loss": 4, "lr": 0.5, "time": 1, "aux": 7},
        {"step": 3, "phase": "train", "loss": None, "lr": 0.25, "time": 5},
        {"step": 3, "phase": "test", "loss": 2, "confusion/f1": 0.75},
    ]
    host.upload("metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())
    found = server.client.metrics(host.job[:6])
    assert {key: each.curve.high[0] for key, each in found.items()} == {
        "train/loss": 4,
        "train/lr": 0.5,
        "train/aux": 7,
        "train/images_per_second": 2 * 8 / 4,
        "test/loss": 2,
        "test/confusion/f1": 0.75,
    }
    loss, rate = found["train/loss"], found["train/lr"]
    assert (loss.rows, loss.not_finite, loss.last_step, [*loss.curve.steps]) == (2, 1, 3, [1, 3])
    assert (rate.last_value, [*rate.curve.mean], rate.curve.low[1]) == (0.25, [0.5, 0.25], 0.25)
    assert {*server.client.metrics(host.job, names="loss")} == {"train/loss", "test/loss"}
    hidden = found.keys() - server.client_of("bob").metrics(host.job).keys()
    assert hidden == {"train/lr", "train/aux"}


def test_long_metrics_are_read_as_they_arrive_and_not_again_for_a_chart(server, host):
    row = b'{"step": 1, "phase": "train", "loss": 2}'.ljust(1023) + b"\n"
    for offset in 0, 2 << 20:
        host.append("metrics.jsonl", offset, row * 2048)
    with (server.folder / "jobs" / host.job / "metrics.jsonl").open("r+b") as stream:
        stream.write(row.replace(b"2", b"9"))
    loss = server.client.metrics(host.job)["train/loss"]
    assert (loss.rows, max(loss.curve.high)) == (4096, 2)
