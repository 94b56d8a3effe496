import argparse
import json
import os
import shutil
import subprocess
import sys

import pytest

from grouphead_service.cli.commands import daemons
from tests import commands
from tests.deploy import files, images
from tests.deploy.containers import Mount, Runtime
from tests.deploy.files import DEPLOY, ROOT
from tests.deploy.programs import require
from tests.service import switch

pytestmark = pytest.mark.deploy

_PRIVATE_RUN = 'mount -t tmpfs private /run && exec "$@"'
_CREATE = """
set -e
podman-compose --project-name deploy up --no-start --no-build >&2
podman inspect $(podman ps --all --quiet)
podman rm --all >&2
"""


def test_only_loopback_is_published():
    ports = [port for each in files.services({}).values() for port in each.get("ports", ())]
    assert [(port["host_ip"], port["published"], port["target"]) for port in ports] == [
        ("127.0.0.1", "7420", 7420),
        ("127.0.0.1", "7421", 7421),
    ]


def test_the_gpu_override_leaves_one_agent_with_all_the_gpus_and_cores():
    services = files.services({}, "compose.gpu.yaml")
    (agent,) = (each for each in services.values() if "agent" in (each.get("command") or ()))
    (reservation,) = agent["deploy"]["resources"]["reservations"]["devices"]
    assert reservation == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert int(agent["shm_size"]) >= 1 << 30
    assert agent["environment"]["GROUPHEAD_CPU_SHARE"] == "1"
    daemons.add_agent_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(agent["command"][1:]).cpu_workers == 0


def test_the_cluster_trains_across_its_agents_and_keeps_all_through_a_restart(unpacked, tmp_path):
    require("docker-compose", ip="iproute2")
    command = switch.isolated(
        [sys.executable, "-m", "tests.deploy.walkthrough", unpacked, tmp_path]
    )
    subprocess.run(command, cwd=ROOT, env=commands.environment(), check=True)


def test_the_default_secrets_are_for_loopback_and_are_made_only_if_missing(unpacked, tmp_path):
    service, runtime = files.services({})["certificate"], Runtime(unpacked, tmp_path)
    mounts = [Mount(tmp_path / each["source"], each["target"]) for each in service["volumes"]]
    for each in mounts:
        each.source.mkdir()
        each.source.chmod(0o777)
    paths = [tmp_path / name for name in ("key/key.pem", "trust/ca.pem", "enrolment/agent.token")]

    def changes():
        before = [path.exists() and path.read_bytes() for path in paths]
        runtime.run(service, mounts)
        return [path.read_bytes() != old for path, old in zip(paths, before, strict=True)]

    assert changes() == [True, True, True]
    assert changes() == [False, False, False]
    paths[0].unlink()
    assert changes() == [True, True, False]
    paths[2].unlink()
    assert changes() == [False, False, True]
    show = "x509", "-in", "/var/lib/grouphead/trust/ca.pem", "-noout", "-ext", "subjectAltName"
    names = runtime.run({"entrypoint": ["openssl"], "command": show}, mounts).splitlines()[1]
    assert names.strip().split(", ") == [
        *("DNS:coordinator", "DNS:localhost"),
        *("IP Address:127.0.0.1", "IP Address:0:0:0:0:0:0:0:1"),
    ]


@pytest.fixture(scope="module")
def podman_host(image, tmp_path_factory):
    """Runs a command where podman has the image, and keeps all its state in a folder."""
    require("podman", "podman-compose", "runc")
    folder = tmp_path_factory.mktemp("podman")
    settings = images.settings_for(folder) | {"PATH": os.environ["PATH"], "TMPDIR": str(folder)}

    def run(*command, **variables):
        isolated = images.confined(*switch.isolated(["sh", "-c", _PRIVATE_RUN, "sh", *command]))
        return subprocess.check_output(isolated, cwd=DEPLOY, env=settings | variables)

    run("podman", "load", f"--input={image.archive}")
    yield run
    shutil.rmtree(folder)


@pytest.mark.parametrize("has_variables", [False, True])
def test_podman_creates_the_containers_that_docker_would(podman_host, has_variables, tmp_path):
    """podman does not start them, which would need cgroups."""
    (data := tmp_path / "data sets").mkdir()
    variables = {
        "GROUPHEAD_DATA": str(data),
        "GROUPHEAD_TLS_NAMES": "DNS:lab.example",
        "GROUPHEAD_WEB_NAME": "lab.example",
        "GROUPHEAD_PUBLISH_WEB": "127.0.0.2:8443",
        "GROUPHEAD_CPU_WORKERS": "3",
    }
    variables = variables if has_variables else {}
    created = json.loads(podman_host("sh", "-c", _CREATE, **variables))
    found = {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in created}
    services = files.services(variables)
    assert found.keys() == services.keys()
    for name, service in services.items():
        container, host = found[name], found[name]["HostConfig"]
        assert container["Config"]["Cmd"] == (service["command"] or ["--help"])
        environment = dict(each.split("=", 1) for each in container["Config"]["Env"])
        assert service.get("environment", {}).items() <= environment.items()
        assert {
            (each.get("Name", each["Source"]), each["Destination"], not each["RW"])
            for each in container["Mounts"]
        } == {
            (
                f"deploy_{each['source']}" if each["type"] == "volume" else each["source"],
                each["target"],
                each.get("read_only", False),
            )
            for each in service["volumes"]
        }
        assert host["PortBindings"] == {
            f"{port['target']}/tcp": [{"HostIp": port["host_ip"], "HostPort": port["published"]}]
            for port in service.get("ports", ())
        }
        assert (host["LogConfig"]["Type"], host["LogConfig"]["Size"]) == ("json-file", "20MB")
        assert host["RestartPolicy"]["Name"] == service.get("restart", "")
        assert container["EffectiveCaps"] in (None, [])
