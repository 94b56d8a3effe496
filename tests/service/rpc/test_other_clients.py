"""The API is enough for a client that has none of our code."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.commands import environment, run_grouphead
from tests.pages import ROOT, follow, sessions
from tests.released.record import api_descriptors
from tests.service.rpc.proto_client import ProtoClient

JOB = """\
weights: start/weights.safetensors
net:
  python_path: code
  freeze: hidden
  layers:
    - {name: hidden, type: InnerProduct, num_output: 3}
    - {name: swish, type: Python, module: swish, layer: Swish, param_str: "1.0"}
    - {name: scores, type: InnerProduct, num_output: 3}
    - {name: loss, type: SoftmaxWithLoss, bottom: [scores, label]}
    - {name: accuracy, type: Accuracy, bottom: [scores, label], phase: test}
data:
  train: {format: image_folder, path: photos, transform: {scale: 0.01, mean_value: 128}}
  test: {split: 0.25}
batch_size: 4
shard_size: 2
solver: {base_lr: 0.1, momentum: 0.9, epochs: 3, display: 1, keep_best: loss}
resources: {workers: 2, threads: 1}
"""


@pytest.mark.slow
def test_a_client_made_from_the_proto_file_trains_to_the_weights_of_run(cluster, tmp_path):
    home, rng = tmp_path / "home", np.random.default_rng(0)
    for index, name in enumerate(["cat", "ant", "bee"] * 4):
        (home / "photos" / name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (2, 2, 3), np.uint8)
        Image.fromarray(pixels).save(home / "photos" / name / f"{index}.png")
    (home / "job.yaml").write_text(JOB)
    first = rng.normal(size=(3, 12)).astype("float32")
    uploads = {
        home / "code/swish.py": (ROOT / "configs/digits/swish.py").read_bytes(),
        home / "start/weights.safetensors": safetensors.numpy.save(
            {"hidden/0": first, "hidden/1": np.zeros(3, "float32")}
        ),
    }
    for path, content in uploads.items():
        path.parent.mkdir()
        path.write_bytes(content)
    ran = run_grouphead("run", home / "job.yaml", "--out", out := tmp_path / "out")
    assert ran.returncode == 0, ran.stderr
    for path in uploads:
        shutil.rmtree(path.parent)

    cluster.serve("--cpu-workers", 2)
    token = cluster.client.create_token("ann")[1]
    with closing(ProtoClient(api_descriptors(), cluster.address, token)) as client:
        inputs = [client.upload(*each, chunk_bytes=200) for each in uploads.items()]

        def submit(text):
            return client.call("SubmitJob", yaml=text, inputs=inputs, working_folder=str(home)).job

        job, misspelt = submit(JOB), submit(JOB.replace("freeze: hidden", "freeze: hiden"))
        state, job = client.wait(job.id)
        assert state == "JOB_STATE_SUCCEEDED", job
        files, series = client.download(job.id), client.call("GetMetrics", job_id=job.id).series
        failure = client.wait(misspelt.id)[1].failure
    assert failure.message.startswith('job.yaml:4: freeze: no layer matches "hiden"')
    for name in "weights.safetensors", "best.safetensors":
        np.testing.assert_equal(
            *map(safetensors.numpy.load, (files[name], (out / name).read_bytes()))
        )
    np.testing.assert_equal(safetensors.numpy.load(files["weights.safetensors"])["hidden/0"], first)
    assert "classes: [ant, bee, cat]" in files["job.yaml"].decode()
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    curves = {
        (each.phase, each.name): dict(zip(each.steps, each.mean, strict=True)) for each in series
    }
    for phase, name in ("train", "loss"), ("train", "lr"), ("test", "loss"), ("test", "accuracy"):
        assert curves[phase, name] == {r["step"]: r[name] for r in rows if r["phase"] == phase}


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("grpcurl", "jq"))), reason="needs grpcurl and jq")
def test_the_manual_s_grpcurl_commands(cluster, tmp_path):
    cluster.serve("--cpu-workers", 2)
    folder = shutil.copytree(ROOT / "configs/digits", tmp_path / "digits")
    env = {
        "GROUPHEAD_ADDRESS": cluster.address,
        "GROUPHEAD_TOKEN": cluster.client.create_token("ann")[1],
    }
    follow(list(sessions("docs/api.md")), folder, environment(env))
    (job,) = cluster.client.jobs()
    assert (folder / "weights.safetensors").read_bytes() == cluster.weights(job.id)
