"""`grouphead kubernetes` on a real control plane and kubelet."""

import json
import shutil
import sys

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.commands import environment, run_grouphead
from tests.formats.hub import models
from tests.pages import ROOT, examples, missing_lines, save_files, sessions
from tests.service.agent.isolation.boxes import write_wheel
from tests.service.cli.kubernetes.test_files import CAFFE_NET, CAFFE_SOLVER, photos, write

pytestmark = pytest.mark.deploy

PAGE = "docs/kubernetes.md"
INDEX = "batch.kubernetes.io/job-completion-index"
STEPS = 1500

_LAYER = """
import json, os, pathlib, time
import grouphead
from ours.größe import START

class Gain(grouphead.Layer):
    def setup(self, bottom, top):
        table = json.loads(pathlib.Path(__file__).with_name("a b$(HOME):.json").read_text())
        assert os.environ["TEXT"] == os.environ["OWN"] == self.param_str == "$(HOME) $$ on é"
        self.blobs.add_blob(1).data[...] = START * table["factor"]

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        assert not os.path.exists("data/fail"), "the layer gives up"
        if os.path.exists("data/slow"):
            time.sleep(0.1)
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] = (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data
"""
_TIMES = """
import grouphead
from gh_sample import VALUE

class Times(grouphead.TracedLayer):
    def forward(self, x):
        return x / VALUE
"""
_TEXT = "$(HOME) $$ on é"
_JOB = {
    "net": [
        {"name": "hidden", "type": "InnerProduct", "num_output": 16},
        {"name": "gain", "type": "Python", "module": "gain", "layer": "Gain", "param_str": _TEXT},
        {"name": "scores", "type": "InnerProduct", "num_output": 10},
        {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]},
    ],
    "data": {
        "train": {
            "format": "npz",
            "path": "data/train.npz",
            "transform": {"scale": 0.0625, "mean_file": "mean.npy"},
        }
    },
    "batch_size": 32,
    "solver": {"base_lr": 0.01, "momentum": 0.9, "max_iter": STEPS, "display": 5},
    "resources": {"workers": 2, "device": "cpu", "threads": 1},
    "environment": {"variables": {"OWN": _TEXT}},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A job whose data is only on the cluster, with the output of a local run in `local`."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "ours").mkdir()
    files = {"gain.py": _LAYER, "ours/__init__.py": "", "ours/größe.py": "START = 0.25\r\n"}
    files |= {"a b$(HOME):.json": '{"factor": 2}', "job.yaml": yaml.safe_dump(_JOB)}
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    np.save(folder / "mean.npy", np.full((1, 8, 8), 4, np.float32))
    shutil.copytree(ROOT / "configs/digits/data", folder / "data")
    done = run_grouphead("run", "job.yaml", "--out", "local", cwd=folder, env={"TEXT": _TEXT})
    assert done.returncode == 0, done.stderr
    assert abs(load_file(folder / "local/weights.safetensors")["gain/0"] - 0.5) > 0.1
    shutil.rmtree(folder / "data")
    return folder


class Lab:
    """A namespace that has been set up as the manual says."""

    def __init__(self, namespace, image, project, folder):
        self.namespace, self.image, self.project, self.folder = namespace, image, project, folder
        namespace.cluster.load(image.archive)
        self.shell(next(each for each in examples(PAGE, "sh") if "create secret" in each))
        self.output, self.claim = namespace.claim("grouphead-output"), namespace.claim("sets")
        self.data = shutil.copytree(ROOT / "configs/digits/data", self.claim / "digits")

    def shell(self, script):
        ours = f"""
            grouphead() {{ "{sys.executable}" -P -m grouphead_service "$@"; }}
            kubectl() {{ command kubectl --namespace {self.namespace.name} "$@"; }}
        """
        script = script.replace("namespace=lab", f"namespace={self.namespace.name}")
        script = script.replace("registry.example/grouphead:cpu", self.image.name)
        words = [
            "bash",
            "-eo",
            "pipefail",
            "-c",
            f"exec 2>&1\ncd '{self.folder}'\n{ours}\n{script}",
        ]
        done = self.namespace.cluster.run(words, env=environment(), input="")
        assert done.returncode == 0, done.stdout
        return done.stdout

    def manifests(self, *words, data="sets/digits:data"):
        done = run_grouphead(
            *("kubernetes", "job.yaml", "--image", self.image.name, "--nodes", 2, "--data", data),
            *("--include", "a b$(HOME):.json", "--env", f"TEXT={_TEXT}", *words),
            cwd=self.project,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *words, **options):
        self.apply(self.manifests(*words, **options))

    def apply(self, text):
        self.namespace.apply(text)
        self.name = [*yaml.safe_load_all(text)][-1]["metadata"]["name"]

    def wait(self, condition):
        return self.namespace.wait(f"job/{self.name}", condition, timeout=300)

    def pods(self, selector=""):
        return self.namespace.list("pods", "-l", f"job-name={self.name}{selector}")

    def running(self, index):
        (pod,) = (p for p in self.pods(f",{INDEX}={index}") if p["status"]["phase"] == "Running")
        return pod["metadata"]["name"]

    def logs(self):
        return self.namespace.logs("--tail=-1", "-l", f"job-name={self.name}")

    def step(self):
        path = self.output / self.name / "metrics.jsonl"
        rows = path.read_text().split("\n")[:-1] if path.exists() else []
        return json.loads(rows[-1])["step"] if rows else 0

    def checkpoints(self):
        paths = (self.output / self.name).glob("checkpoints/step-*.safetensors")
        return {int(path.stem.removeprefix("step-")) for path in paths}

    def until(self, condition, what):
        return self.namespace.until(condition, what, timeout=300)

    def assert_matches(self, local):
        self.wait("Complete")
        ours = load_file(self.output / self.name / "weights.safetensors")
        local = load_file(local / "weights.safetensors")
        assert ours.keys() == local.keys()
        for name, expected in local.items():
            np.testing.assert_array_equal(ours[name], expected, name)

    def assert_matches_local_run(self):
        self.assert_matches(self.project / "local")

    def assert_stops_at_once(self, code, message):
        job = self.wait("Failed")
        assert job["status"]["conditions"][-1]["reason"] == "PodFailurePolicy"
        assert f"exit code {code} " in job["status"]["conditions"][-1]["message"]
        assert job["status"]["failed"] <= 2
        assert message in self.logs()


@pytest.fixture
def lab(namespace, image, project, tmp_path):
    return Lab(namespace, image, project, tmp_path)


def test_two_pods_train_to_the_weights_of_a_local_run(lab):
    lab.start()
    lab.assert_matches_local_run()
    assert lab.namespace.get(f"job/{lab.name}")["status"].get("failed", 0) == 0
    assert "loss " in lab.logs()


def test_deleted_pods_checkpoint_and_go_on(lab):
    (lab.data / "slow").touch()
    lab.start()
    saved = 0
    for index in (1, 0):
        lab.until(lambda saved=saved: lab.step() > saved + 10, "progress")
        seen = lab.step()
        lab.namespace.kubectl("delete", "pod", lab.running(index))
        # No timed checkpoint is due for ten minutes.
        saved = max(lab.checkpoints())
        assert seen <= saved < STEPS
    (lab.data / "slow").unlink()
    lab.assert_matches_local_run()
    assert f"from step {saved}:" in lab.logs()


def test_a_queue_s_preemption_checkpoints_and_uses_no_restart(lab):
    def suspend(value):
        patch = json.dumps({"spec": {"suspend": value}})
        lab.namespace.kubectl("patch", f"job/{lab.name}", "--patch", patch)

    (lab.data / "slow").touch()
    lab.start("--queue", "lab", "--restarts", 0)
    # As Kueue would. All the pods then get SIGTERM at once.
    suspend(False)
    seen = lab.until(lab.step, "progress")
    suspend(True)
    lab.until(lambda: not lab.pods(), "the pods' end")
    assert seen <= (saved := max(lab.checkpoints())) < STEPS
    (lab.data / "slow").unlink()
    suspend(False)
    lab.assert_matches_local_run()
    assert f"from step {saved}:" in lab.logs()


def test_an_eviction_checkpoints_and_restarts_have_a_limit(lab):
    (lab.data / "slow").touch()
    lab.start("--restarts", 0)
    lab.until(lab.step, "progress")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": lab.running(0)}}
    address = f"/api/v1/namespaces/{lab.namespace.name}/pods/{lab.running(0)}/eviction"
    lab.namespace.kubectl("create", "--raw", address, "--filename=-", input=json.dumps(eviction))
    # The eviction is not counted, but the other pod's exit is.
    assert lab.wait("Failed")["status"]["failedIndexes"] == "1"
    assert lab.checkpoints()


@pytest.mark.parametrize("index", [0, 1])
def test_a_killed_pod_goes_on_from_a_timed_checkpoint(lab, index):
    (lab.data / "slow").touch()
    lab.start("--checkpoint-every", 2, "--insecure", "--user", "4321:5")
    lab.until(lab.checkpoints, "a checkpoint")
    # A deletion with no grace period still sends SIGTERM first.
    pod = lab.running(index)

    def container():
        return lab.namespace.get(f"pod/{pod}")["status"]["containerStatuses"][0]

    kill = ["ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL"]
    lab.namespace.cluster.run([*kill, container()["containerID"].partition("//")[2]], check=True)
    ended = lab.until(lambda: container()["state"].get("terminated"), "the pod's end")
    assert ended["exitCode"] == 137
    (lab.data / "slow").unlink()
    lab.assert_matches_local_run()
    assert "Resuming" in lab.logs()


def test_code_that_lies_on_the_data_s_volume_travels(lab):
    shutil.copytree(lab.data, lab.claim / "data")
    shutil.copy(lab.project / "mean.npy", lab.claim)
    lab.start(data=f"sets:{lab.project}")
    lab.assert_matches_local_run()


@pytest.mark.parametrize("job", ["solver.prototxt", "tuning.yaml"])
def test_a_caffe_solver_and_a_pretrained_model_with_a_package(lab, job):
    folder = lab.folder
    photos(folder / "sets/photos")
    models.write_model(folder / "sets/model", "timm-resnet18")
    (folder / "sets/model/model.safetensors").chmod(0o644)
    listing = "sets/photos/blue/0.png 0\nsets/photos/red/0.png 1\n"
    wheel = write_wheel(folder, 3)
    added = {"name": "times", "type": "Python", "module": "times", "layer": "Times"}
    tuning = {
        "net": {
            "pretrained": "sets/model",
            "layers": [added, _JOB["net"][-1] | {"bottom": ["times", "label"]}],
        },
        "data": {
            "train": {
                "format": "image_folder",
                "path": "sets/photos",
                "transform": {"crop_size": 64},
            }
        },
        "batch_size": 4,
        "solver": {"base_lr": 0.001, "max_iter": 3},
        "environment": {"packages": [wheel.name], "variables": {"PIP_NO_INDEX": "1"}},
    }
    files = {"net.prototxt": CAFFE_NET, "solver.prototxt": CAFFE_SOLVER, "lists/train.txt": listing}
    write(folder, files | {"times.py": _TIMES, "tuning.yaml": yaml.safe_dump(tuning)})
    flags = [job, "--device", "cpu", "--workers", 2, "--set", "resources.threads=1"]
    local = run_grouphead("run", *flags, "--out", "local", cwd=folder)
    assert local.returncode == 0, local.stderr
    shutil.copytree(folder / "sets", lab.claim, dirs_exist_ok=True)
    # Only root may enter the image's /root, from under which root's own jobs come.
    flags += ["--data", "sets:sets", "--data", "sets:/root/sets"]
    if job == "tuning.yaml":
        flags += ["--set", "net.pretrained=/root/sets/model"]
    done = run_grouphead("kubernetes", *flags, "--image", lab.image.name, "--nodes", 2, cwd=folder)
    assert done.returncode == 0, done.stderr
    lab.apply(done.stdout)
    lab.assert_matches(folder / "local")


def test_bad_input_is_not_retried(lab):
    (lab.data / "train.npz").rename(lab.data / "trian.npz")
    lab.start()
    lab.assert_stops_at_once(2, 'train.npz" does not exist; did you mean "trian.npz"?')


def test_a_failing_layer_is_not_retried(lab):
    (lab.data / "fail").touch()
    lab.start()
    lab.assert_stops_at_once(1, "the layer gives up")


def test_another_namespace_s_certificate_is_not_retried(lab):
    script = next(each for each in examples(PAGE, "sh") if "create secret" in each)
    lab.shell(
        script.replace("*.$namespace", "*.other").replace("generic grouphead", "generic other")
    )
    lab.start("--secret", "other")
    lab.assert_stops_at_once(2, "node 0's certificate must have the name")


def test_the_time_limit_is_not_retried(lab):
    (lab.data / "slow").touch()
    lab.start("--set", "resources.time_limit=20s")
    lab.assert_stops_at_once(7, "time limit")
    assert lab.checkpoints()


def test_a_changed_job_cannot_change_one_of_its_name(lab):
    lab.start("--name", "mine", "--queue", "held")
    before = lab.namespace.get("job/mine")["spec"]
    with pytest.raises(AssertionError, match="field is immutable"):
        lab.start("--name", "mine", "--queue", "held", "--set", "seed=5")
    assert lab.namespace.get("job/mine")["spec"] == before


def test_pods_with_gpus_and_a_queue_are_admitted(lab, tmp_path):
    texts = ["on", "y", "1e3", "010", "0o7", "1_0", "", "a\n---\n b\n", "é\x1b"]
    (tmp_path / "large").mkdir()
    for number in range(3):
        (tmp_path / f"large/{number}").write_text("<\n" * 15_000)
    odd = ["\ufeffmarked\r\n", "  first\n\tsecond\n---\n...\n", "\n\nblank lines\n\n\n"]
    for number, text in enumerate(odd):
        (tmp_path / f"large/odd-{number}").write_bytes(text.encode())
    lab.start(
        *("--device", "cuda", "--workers", 8, "--queue", "010", "--include", tmp_path / "large"),
        *("--resource", "rdma/hca=1", "--node-selector", "pool=1e3", "--pull-secret", "no"),
        *("--toleration", "a.b/c=on:NoSchedule", "--toleration", "spot", "--env-secret", "hub"),
        *(word for i, text in enumerate(texts) for word in ("--annotation", f"text-{i}={text}")),
    )
    job = lab.wait("Suspended")
    stored = {text for each in lab.namespace.list("configmaps") for text in each["data"].values()}
    assert stored >= {*odd, "<\n" * 15_000}
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "010"
    assert not lab.pods()
    # As Kueue would. Pod Security is enforced only when the pods are made.
    lab.namespace.kubectl("patch", f"job/{lab.name}", "--patch", '{"spec": {"suspend": false}}')
    lab.until(lambda: len(lab.pods()) == 2, "the pods")
    for pod in lab.pods():
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "4"
        assert [pod["metadata"]["annotations"][f"text-{i}"] for i in range(len(texts))] == texts
    # Its pods would keep the namespace from being deleted.
    lab.namespace.kubectl("delete", f"job/{lab.name}")


def test_the_manual(lab):
    save_files(PAGE, lab.folder)
    pod = lab.folder / "results.yaml"
    pod.write_text(pod.read_text().replace("registry.example/grouphead:cpu", lab.image.name))
    lab.shell("grouphead init digits; kubectl apply --dry-run=client --filename output.yaml")
    name = "digits-722e1964b0"
    for script, shown in sessions(PAGE):
        if shown or "--resume $job" in script:
            printed = lab.shell(f"job={name}\n" + script.replace("digits-722e1964b0", name))
            if "run.yaml" in script:
                name = lab.namespace.list("jobs")[0]["metadata"]["name"]
            shown = (shown or "").replace("digits-722e1964b0", name)
            assert not missing_lines(shown, printed), printed
    (lab.name,) = {job["metadata"]["name"] for job in lab.namespace.list("jobs")} - {name}
    lab.wait("Complete")
    assert "Resuming digits from step 400" in lab.logs()
    assert [path.name for path in lab.output.iterdir()] == [name]
