"""A real `grouphead serve` and its agents, as processes on loopback, for tests to use and break."""

import os
import re
import select
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from grouphead_service import Client
from tests import commands
from tests.service.tiny_jobs import wait_until_gone

PATIENCE = 120


class Cluster:
    """All that it starts is killed when it is closed. Each program's stderr is in NAME.log."""

    def __init__(self, folder, env=None):
        self.folder = folder
        self.state = folder / "state"
        self.address = "127.0.0.1:0"
        self.env = dict(env or {})
        self.agents = {}
        self._mark = uuid.uuid4().hex
        self._stack = ExitStack()
        folder.mkdir(exist_ok=True)

    def close(self):
        self._stack.close()
        left = self.processes()
        for process in left:
            # A keeper ends by itself, and tidies up as it does, unless a test has frozen it.
            with suppress(psutil.NoSuchProcess):
                process.resume()
        wait_until_gone(process.pid for process in left)

    def serve(self, *flags, tls_ca=None, prefix=()):
        """Starts the coordinator, at the same address if it has run before."""
        words = ("serve", "--listen", self.address, "--state", self.state, *flags)
        self.coordinator = self._start("serve", words, prefix=prefix)
        assert select.select([self.coordinator.stdout], [], [], PATIENCE)[0]
        line = self.coordinator.stdout.readline()
        assert line.startswith("listening on "), self.log("serve")
        self.address = line.split()[-1]
        self.token = (self.state / "admin.token").read_text().strip()
        if not prefix:
            self.client = self._stack.enter_context(Client(self.address, self.token, tls_ca=tls_ca))
        return self

    def add_agent(self, name, *flags, address=None):
        """Returns once the coordinator has its devices."""
        token = self.client.create_token(f"agent-{name}", "agent")[1]
        self.start_agent(name, token, *flags, address=address)
        until(lambda: {d.state for d in self.client.devices() if d.host == name} - {"offline"})
        return self.agents[name]

    def start_agent(self, name, token, *flags, address=None, prefix=()):
        words = ("agent", "--name", name, "--work", self.folder / name, *flags)
        env = {"GROUPHEAD_ADDRESS": address or self.address, "GROUPHEAD_TOKEN": token}
        self.agents[name] = self._start(name, words, env, prefix)
        return self.agents[name]

    def start(self, *words, token=None, cwd=None, env=None, **options):
        """A client's command."""
        env = {"GROUPHEAD_ADDRESS": self.address, "GROUPHEAD_TOKEN": token or self.token} | (
            env or {}
        )
        return commands.start_grouphead(*words, cwd=cwd or self.folder, env=env, **options)

    def run(self, *words, **options):
        with self.start(*words, **options) as process:
            return commands.finish(process)

    def reach(self, job_id, condition):
        """The first status of the job that meets the condition."""
        for status in self.client.watch(job_id, timeout=PATIENCE):
            if condition(status):
                return status
        raise AssertionError(f"the job ended first: {status}")

    def weights(self, job_id):
        """The bytes of the final weights, once the job has succeeded."""
        status = self.client.wait(job_id, timeout=PATIENCE)
        assert status.state == "succeeded", status
        self.client.download(job_id, self.folder / job_id, overwrite=True)
        return (self.folder / job_id / "weights.safetensors").read_bytes()

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_CLUSTER") == self._mark
        ]

    def workers(self):
        """Workers, their keepers and all that they started."""
        return [
            each for each in self.processes() if "GROUPHEAD_WORKER_OUTPUT" in each.info["environ"]
        ]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _start(self, name, words, env=None, prefix=()):
        env = self.env | {"TEST_CLUSTER": self._mark} | (env or {})
        with (self.folder / f"{name}.log").open("a") as log:
            starting = commands.start_grouphead(*words, cwd="/", env=env, stderr=log, prefix=prefix)
            return self._stack.enter_context(starting)


def until(condition):
    """Polls for what no stream announces, and gives the condition's value."""
    for _ in range(PATIENCE * 20):
        if value := condition():
            return value
        select.select([], [], [], 0.05)
    raise AssertionError("the condition was never met")


def own_pid(pid):
    """The id by which a process knows itself, which in a sandbox is not the host's."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"^NSpid:.*\t(\d+)$", status, re.MULTILINE)[1])


def kill(process, number=signal.SIGKILL):
    os.kill(process.pid, number)
    with suppress(subprocess.TimeoutExpired):
        return process.wait(PATIENCE)
    raise AssertionError(f"{process.args} is still there")


def make_certificate(folder, names):
    """A self-signed one and its key, by the command that docs/security.md gives."""
    if shutil.which("openssl") is None:
        pytest.skip("needs the openssl command")
    folder.mkdir(exist_ok=True)
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 825 "
        f"-subj /CN=grouphead -addext subjectAltName={names} -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"
