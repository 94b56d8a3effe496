import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from grouphead_service.cli.commands import daemons
from tests import commands
from tests.deploy import files
from tests.deploy.files import DEPLOY, ROOT
from tests.service import switch

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
VARIABLES = {
    "GROUPHEAD_DATA": "/srv/data sets",
    "GROUPHEAD_TLS_NAMES": "DNS:lab.example",
    "GROUPHEAD_CPU_WORKERS": "3",
}


def resolved(*names, variables):
    """The services as Compose itself reads them. It needs no engine for that."""
    for words in ["docker-compose"], ["docker", "compose"]:
        if shutil.which(words[0]):
            version = subprocess.run([*words, "version", "--short"], capture_output=True, text=True)
            if version.returncode == 0 and not version.stdout.startswith("1."):
                break
    else:
        pytest.skip("needs Docker Compose 2 or later")
    words += [f"--file={DEPLOY / name}" for name in names]
    words += "--profile=client", f"--env-file={os.devnull}", "config", "--format=json"
    env = {name: value for name, value in os.environ.items() if "GROUPHEAD" not in name}
    output = subprocess.run(words, env=env | variables, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output)["services"]


@pytest.mark.parametrize("variables", [{}, VARIABLES])
def test_compose_reads_the_file_as_these_tests_do(variables):
    theirs, ours = resolved("compose.yaml", variables=variables), files.services(variables)
    assert theirs.keys() == ours.keys()
    for name, service in ours.items():
        for key in "entrypoint", "command", "environment", "working_dir", "hostname":
            assert theirs[name].get(key) == service.get(key)
        assert files.mounts(theirs[name]) == files.mounts(service)
    ports = [port for service in theirs.values() for port in service.get("ports", ())]
    assert [(port["host_ip"], port["target"]) for port in ports] == [("127.0.0.1", 7420)]


def test_the_gpu_override_leaves_one_agent_with_all_the_gpus():
    services = resolved("compose.yaml", "compose.gpu.yaml", variables={})
    (agent,) = (each for each in services.values() if "agent" in (each.get("command") or ()))
    (reservation,) = agent["deploy"]["resources"]["reservations"]["devices"]
    assert reservation == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert int(agent["shm_size"]) >= 1 << 30
    assert agent["build"]["args"]["CUDA_EXTRA"] in PROJECT["project"]["optional-dependencies"]
    assert files.image(agent["build"]["target"]).user == files.image("cpu").user != "0:0"
    daemons.add_agent_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(agent["command"][1:]).cpu_workers == 0


@pytest.mark.slow
def test_the_cluster_trains_across_its_agents_and_keeps_all_through_a_restart(tmp_path):
    if obstacle := "not root" if os.getuid() else switch.obstacle():
        pytest.skip(f"needs namespaces in which to change user: {obstacle}")
    command = switch.isolated([sys.executable, "-m", "tests.deploy.walkthrough", tmp_path])
    subprocess.run(command, cwd=ROOT, env=commands.environment(), check=True)
