"""The compose file and the Dockerfile, read as far as this project's use of them goes."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

_INNERMOST_VARIABLE = re.compile(r"\$\{(\w+)(?::([-+])([^${}]*))?\}")


@dataclass(frozen=True)
class Mount:
    """`source` is a volume's name, or an absolute path."""

    source: str
    target: str
    read_only: bool


@dataclass
class Image:
    """`folders` are those that belong to its user."""

    user: str = "0:0"
    entrypoint: list = field(default_factory=list)
    working_dir: str = "/"
    folders: list = field(default_factory=list)
    copies: list = field(default_factory=list)


def services(variables):
    text = (DEPLOY / "compose.yaml").read_text()
    while found := _INNERMOST_VARIABLE.search(text):
        value = variables.get(found[1], "")
        value = {None: value, "-": value or found[3], "+": value and found[3]}[found[2]]
        text = text.replace(found[0], value)
    return yaml.safe_load(text)["services"]


def mounts(service):
    def mount(entry):
        if isinstance(entry, str):
            source, target, *mode = entry.split(":")
            return Mount(source, target, mode == ["ro"])
        is_bind = entry["type"] == "bind"
        source = str((DEPLOY / entry["source"]).resolve()) if is_bind else entry["source"]
        return Mount(source, entry["target"], entry.get("read_only", False))

    return [mount(entry) for entry in service.get("volumes", ())]


def image(target):
    stages = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["FROM", base, "AS", name]:
                stage = stages[name] = Image(**vars(stages.get(base, Image())))
            case ["USER", user]:
                stage.user = user
            case ["WORKDIR", folder]:
                stage.working_dir = folder
            case ["ENTRYPOINT", *_]:
                stage.entrypoint = yaml.safe_load(line.removeprefix("ENTRYPOINT"))
            case ["RUN", "useradd", *words]:
                stage.folders = [word for word in words if word.startswith("/")]
            case ["COPY", *words, destination] if "--from" not in line:
                sources = [word for word in words if not word.startswith("--")]
                stage.copies = [*stage.copies, *((source, destination) for source in sources)]
    return stages[target]
