"""The released client's messages, with the job as it wrote it, still do what they did."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import safetensors.numpy

from tests.released.record import PLACE
from tests.released.test_stored_files import HERE, RECORD, assert_released_weights, rows
from tests.service.cluster import Cluster
from tests.service.rpc.proto_client import ProtoClient


@pytest.mark.slow
def test_every_released_call_of_a_user_works(tmp_path):
    with closing(sqlite3.connect(shutil.copy(RECORD / "state/store.db", tmp_path))) as store:
        (spec,) = store.execute("SELECT spec FROM submissions ORDER BY job DESC").fetchone()
    # Data sets are read where the client had them, so that one path has to be moved.
    spec = spec.replace(str(PLACE / "job/samples.npz"), str(HERE / "job/samples.npz"))
    descriptors, code = (RECORD / "api.binpb").read_bytes(), "job/warming_gain.py"
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        cluster.serve("--no-agent")
        with closing(ProtoClient(descriptors, cluster.address, cluster.token)) as client:
            inputs = [client.upload(PLACE / code, (HERE / code).read_bytes())]
            request = {"spec": spec, "inputs": inputs, "working_folder": str(PLACE), "key": "k"}
            job = client.call("SubmitJob", **request).job.id
            assert client.call("SubmitJob", **request).job.id == job
            assert client.call("GetJob", job_id=job[:5]).job.waiting.is_too_large
            client.call("CancelJob", job_id=job)
            assert client.wait(job)[0] == "JOB_STATE_CANCELLED"
            cluster.add_agent("new", "--cpu-workers", "1")
            assert [host.name for host in client.call("ListHosts").hosts] == ["new"]
            client.call("ResumeJob", job_id=job)
            assert client.wait(job)[0] == "JOB_STATE_SUCCEEDED"
            weights = client.download(job)["weights.safetensors"]
            assert_released_weights(safetensors.numpy.load(weights))
            curve = client.call("GetLossCurve", job_id=job)
            was = {r["step"]: r["loss"] for r in rows(RECORD / "output") if r["phase"] == "train"}
            assert dict(zip(curve.steps, curve.losses, strict=True)) == pytest.approx(was, rel=1e-4)
            listed = client.call("ListJobs", states=["JOB_STATE_SUCCEEDED"]).jobs
            assert [(each.id, each.progress.step) for each in listed] == [(job, 6)]
            client.call("DeleteJob", job_id=job)
            assert not client.call("ListJobs").jobs
            assert client.called == {method.name for method in client.service.methods}
