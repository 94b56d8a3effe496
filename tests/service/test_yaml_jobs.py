import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead_api.connection import Endpoint, bearer
from grouphead_api.v1 import jobs_pb2, jobs_pb2_grpc
from tests.service.staging import refusal

JOB = """\
net:
  - {name: scores, type: InnerProduct, num_output: 2}
  - {name: loss, type: SoftmaxWithLoss, bottom: [scores, label]}
  - {name: accuracy, type: Accuracy, bottom: [scores, label], phase: test}
data:
  train: {format: image_folder, path: train, transform: {scale: 0.01, mean_value: 128}}
  test: {format: image_folder, path: test, transform: {scale: 0.01, mean_value: 128}}
batch_size: 2
solver: {base_lr: 0.1, epochs: 5}
"""


def test_a_copy_gets_the_old_job_s_uploads_only_for_its_owner_or_an_admin(server, tiny):
    old = server.client_of("ann").submit(tiny.folder / "job.yaml", check=False).id
    store, files = server.coordinator.store, server.coordinator.files

    def submit(name, **fields):
        request = jobs_pb2.SubmitJobRequest(working_folder="/home", copy_of=old, **fields)
        return server.jobs.SubmitJob(request, metadata=bearer(server.tokens[name])).job.id

    async def inputs(job_id):
        job = server.coordinator.jobs.job(job_id)
        return {f.path: files.input(job.owner, f.sha256).read_bytes() for f in store.inputs(job)}

    code = tiny.folder / "probe_layer.py"
    for name in "ann", "admin":
        assert server.within(inputs(submit(name, yaml=JOB))) == {str(code)[1:]: code.read_bytes()}
    assert refusal(submit, "bob", yaml=JOB)[0] == "PERMISSION_DENIED"
    for fields, words in [
        ({}, "is empty"),
        ({"yaml": JOB, "spec": "{}"}, "given twice"),
        ({"yaml": JOB + " " * (4 << 20)}, "the limit is 4,194,304"),
        ({"yaml": JOB.replace("epochs", "epoch")}, "job.yaml:9: "),
    ]:
        status, reason = refusal(submit, "ann", **fields)
        assert (status, words in reason) == ("INVALID_ARGUMENT", True), reason


@pytest.mark.slow
def test_the_workers_find_the_data_so_that_the_text_trains_as_its_file_does(cluster, tmp_path):
    # The test data lacks the first class, so its labels are right only if it takes the others'.
    for place, shade in ("train/dark", 20), ("train/light", 230), ("test/light", 220):
        (tmp_path / place).mkdir(parents=True)
        for number in range(2):
            pixels = np.full((2, 2, 3), shade + number, np.uint8)
            Image.fromarray(pixels).save(tmp_path / place / f"{number}.png")
    (tmp_path / "job.yaml").write_text(JOB)
    cluster.serve("--cpu-workers", 2)

    def submit(text):
        request = jobs_pb2.SubmitJobRequest(yaml=text, working_folder=str(tmp_path))
        with Endpoint(cluster.address).channel() as channel:
            stub = jobs_pb2_grpc.JobServiceStub(channel)
            return stub.SubmitJob(request, metadata=bearer(cluster.token)).job.id

    good, lost = submit(JOB), submit(JOB.replace("path: test", "path: tests"))
    from_file = cluster.client.submit(tmp_path / "job.yaml").id
    assert cluster.weights(good) == cluster.weights(from_file)
    status = cluster.client.status(good)
    assert (status.max_iter, status.progress.test["accuracy"]) == (10, 1)
    assert grouphead.load_job(cluster.folder / good / "job.yaml").data.test.classes == (
        "dark",
        "light",
    )
    failure = cluster.client.wait(lost).failure
    assert (failure.kind, failure.message[:12]) == ("input", "job.yaml:7: ")
