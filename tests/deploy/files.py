"""The files under deploy/, and Docker Compose's own reading of them, which needs no engine."""

import json
import os
import subprocess
from pathlib import Path

from tests.deploy.programs import require

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def services(variables, *overrides):
    require("docker-compose")
    words = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *overrides)]
    words += "--profile=client", f"--env-file={os.devnull}", "config", "--format=json"
    env = {name: value for name, value in os.environ.items() if "GROUPHEAD" not in name}
    output = subprocess.check_output(["docker-compose", *words], env=env | variables)
    return json.loads(output)["services"]
