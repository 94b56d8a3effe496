"""The chart, installed with two CPU agents, and the `grouphead` command of a user outside it."""

import json
import shutil
from contextlib import suppress

import yaml

from tests import commands
from tests.deploy.files import DEPLOY, ROOT

CHART = DEPLOY / "helm"
COORDINATOR = "lab-coordinator-0"

# While the file exists the job takes a step a second, so that a test can strike it as it trains.
_PACE = """\
import os, time
import grouphead

class Pace(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        if self.phase == "train" and os.path.exists({path!r}):
            time.sleep(1)
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff
"""


def write_job(folder):
    """The digits, on exactly two workers. It writes no checkpoint unless it is asked to."""
    shutil.copytree(ROOT / "configs/digits", folder, dirs_exist_ok=True)
    (folder / "pace.py").write_text(_PACE.format(path=str(folder / "slow")))
    job = yaml.safe_load((folder / "job.yaml").read_text())
    pace = {"name": "pace", "type": "Python", "module": "pace", "layer": "Pace"}
    job["net"]["layers"].insert(-3, pace)
    job["resources"] = {"workers": 2, "threads": 1}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


class Release:
    def __init__(self, namespace, image, folder):
        self.namespace, self.folder = namespace, folder
        self.host = f"lab-coordinator.{namespace.name}.svc.cluster.local"
        self.ca_file = folder / "ca.crt"
        self.data = namespace.claim("data")
        self.job = write_job(self.data / "digits")
        small = {"requests": {"cpu": "100m", "memory": "100Mi"}}
        claim = {"persistentVolumeClaim": {"claimName": "data"}}
        again = {"path": "/the same claim", "volume": claim, "subPath": "digits"}
        # The node is the only one, so it takes two groups to have two agents.
        agents = {"gpus": 0, "groups": [{"name": "a"}, {"name": "b"}], "resources": small}
        self.values = {
            "image": image.name,
            "imagePullPolicy": "Never",
            "names": [self.host],
            "coordinator": {"resources": small, "args": ["--restarts=0"]},
            "agents": agents | {"data": [{"path": str(self.data), "volume": claim}, again]},
        }

    def apply(self, *flags):
        """Installs or upgrades, and gives what Helm printed."""
        words = "upgrade", "--install", "lab", CHART, "--values=-", *flags
        return self.namespace.helm(*words, input=json.dumps(self.values))

    def install(self, *flags):
        notes = self.apply("--wait", "--timeout=3m", *flags)
        self.ca_file.write_text(self.inside(COORDINATOR, "cat", "/etc/grouphead/tls/ca.crt"))
        self.token = self.inside(COORDINATOR, "cat", "/var/lib/grouphead/state/admin.token").strip()
        self.await_service()
        return notes

    def await_service(self):
        """A new command does not wait for a coordinator that it has never reached."""

        def is_open():
            with suppress(ConnectionError), self.namespace.cluster.connect(self.host, 7420):
                return True

        self.namespace.until(is_open, "the Service to lead to the coordinator")

    def inside(self, pod, *words):
        return self.namespace.kubectl("exec", pod, "--", *words)

    def pods(self, component=None):
        selector = f"app.kubernetes.io/component{f'={component}' if component else ''}"
        return self.namespace.list("pods", f"--selector={selector}")

    def grouphead(self, *words, address=None):
        """The JSON that the command prints."""
        env = {
            "GROUPHEAD_ADDRESS": address or f"{self.host}:7420",
            "GROUPHEAD_TLS_CA": str(self.ca_file),
            "GROUPHEAD_TOKEN": self.token,
        }
        prefix = self.namespace.cluster.command([])
        done = commands.run_grouphead(*words, "--json", cwd=self.data, env=env, prefix=prefix)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def submit(self):
        return self.grouphead("submit", self.job)["id"]

    def start_slowly(self):
        """Gives the status of a new job once it has taken some steps."""
        (self.job.parent / "slow").touch()
        return self.reach(self.submit(), lambda job: job["step"] >= 3)

    def reach(self, job_id, condition):
        def reached():
            job = self.grouphead("status", job_id)
            assert job["state"] in ("queued", "running"), job
            return condition(job) and job

        return self.namespace.until(reached, f"job {job_id} to get on", 240)

    def finish(self, job_id):
        """Gives the job's last status, and the bytes of its weights."""
        (self.job.parent / "slow").unlink(missing_ok=True)
        job = self.grouphead("wait", job_id)
        self.grouphead("download", job_id, self.folder / job_id)
        return job, (self.folder / job_id / "weights.safetensors").read_bytes()
