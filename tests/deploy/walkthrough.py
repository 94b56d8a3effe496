"""The steps of docs/deploy.md, for `switch.isolated`. It takes the image and an empty folder."""

import json
import socket
import ssl
import sys
from http.client import HTTPConnection
from pathlib import Path

import psutil

from grouphead_service import Client
from tests import commands
from tests.deploy import files
from tests.deploy.containers import Project
from tests.deploy.files import ROOT
from tests.service.cluster import until

AGENTS = "agent-1", "agent-2"
SHORT = "--set", "solver.max_iter=30", "--set", "resources.threads=1"

# The switch gives the coordinator that address, by which this process stands for a laptop.
VARIABLES = {
    "GROUPHEAD_TLS_NAMES": "IP:192.0.2.6,DNS:lab.example,DNS:other.example",
    "GROUPHEAD_WEB_NAME": "lab.example",
}


def main(unpacked, folder):
    project = Project(unpacked, folder, dict(sorted(files.services(VARIABLES).items())))
    # podman-compose 1.0 waits for nothing. What starts too early must exit, to be started again.
    for name in "coordinator", "agent-1":
        project.start(name)
        assert project.wait(name) != 0
        assert project.services[name]["restart"] == "unless-stopped"
    project.up()

    def ask(*words):
        return json.loads(project.run("client", *words, "--json"))

    assert [(each["host"], each["state"]) for each in ask("devices")] == [
        (name, "free") for name in AGENTS
    ]
    assert "/dev/shm" not in project.log("agent-1")
    assert project.execute("agent-1", "id -u").stdout == "10001\n"
    search = "find /var/lib/grouphead -name '*.token' -o -name '*.pem' | sort | xargs -n 1 basename"
    assert project.execute("agent-1", search).stdout.split() == ["agent.token", "ca.pem"]
    _check_cores(project)
    job = ask("submit", "digits/job.yaml", *SHORT)["id"]
    assert [worker["host"] for worker in ask("wait", job)["workers"]] == list(AGENTS)

    secrets = _secrets(project)
    _check_dashboard(project, secrets["state/admin.token"].strip(), job)
    assert project.stop("agent-2") == project.stop("coordinator") == 0
    until(lambda: not project.is_healthy("agent-1"))
    assert project.stop("agent-1") == 0
    del project.services["agent-2"]["shm_size"]
    project.up()
    assert _secrets(project) == secrets
    assert "64 MiB free in /dev/shm" in project.log("agent-2")

    address, ca_file = f"{project.addresses['coordinator']}:7420", project.volume("trust/ca.pem")
    with Client(address, secrets["state/admin.token"], tls_ca=ca_file) as client:
        assert sorted(token.name for token in client.tokens()) == ["admin", "agent-token-file"]
        client.download(job, folder / "cluster")
    words = "run", ROOT / "configs/digits/job.yaml", *SHORT, "--out", folder / "local"
    assert commands.run_grouphead(*words).returncode == 0
    found, expected = (folder / each / "weights.safetensors" for each in ("cluster", "local"))
    assert found.read_bytes() == expected.read_bytes()


def _check_cores(project):
    script = "python -c 'from grouphead.host.limits import cores; print(cores(logical=True))'"
    half = max(len(psutil.Process().cpu_affinity()) // 2, 1)
    assert [int(project.execute(name, script).stdout) for name in AGENTS] == [half, half]


def _check_dashboard(project, token, job):
    trust = ssl.create_default_context(cafile=project.volume("trust/ca.pem"))

    def get(name, **headers):
        """As a browser that reaches the published port by that name."""
        link = HTTPConnection(name, 7421)
        plain = socket.create_connection((project.addresses["coordinator"], 7421))
        with trust.wrap_socket(plain, server_hostname=name) as link.sock:
            link.request("GET", "/", headers=headers)
            response = link.getresponse()
            return response.status, job in response.read().decode()

    for name in "localhost", "127.0.0.1", "lab.example":
        assert get(name, Authorization=f"Bearer {token}") == (200, True)
    assert get("other.example", Authorization=f"Bearer {token}") == (400, False)
    assert get("localhost") == (401, False)


def _secrets(project):
    paths = "state/admin.token", "enrolment/agent.token", "key/key.pem"
    assert [project.volume(path).stat().st_mode & 0o777 for path in paths] == [0o600] * 3
    return {path: project.volume(path).read_text() for path in paths}


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
