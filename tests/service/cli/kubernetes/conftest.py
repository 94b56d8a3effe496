import base64
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from grouphead_service.cli import output
from grouphead_service.cli.main import main
from tests.pages import ROOT


@dataclass
class Printed:
    code: int
    text: str
    notes: str

    def __post_init__(self):
        self.objects = list(yaml.load_all(self.text, yaml.CSafeLoader))

    @property
    def job(self):
        assert self.code == 0, self.notes
        return self.objects[-1]

    @property
    def pod(self):
        return self.job["spec"]["template"]["spec"]

    @property
    def container(self):
        return self.pod["containers"][0]

    def flag(self, name):
        words = self.container["args"]
        return words[words.index(name) + 1]

    def mounted(self, kind):
        volumes = {each["name"]: each.get(kind) for each in self.pod["volumes"]}
        return [
            (m, volumes[m["name"]]) for m in self.container["volumeMounts"] if volumes[m["name"]]
        ]

    @property
    def claims(self):
        """By path, less the output's."""
        pairs = self.mounted("persistentVolumeClaim")
        found = {Path(m["mountPath"]): (v["claimName"], m.get("subPath")) for m, v in pairs}
        del found[Path("/output")]
        return found

    @property
    def files(self):
        """What a kubelet would show in the pod."""
        maps = {}
        for each in self.objects[:-2]:
            content = {key: text.encode() for key, text in each.get("data", {}).items()}
            content |= {k: base64.b64decode(v) for k, v in each.get("binaryData", {}).items()}
            maps[each["metadata"]["name"]] = content
        pairs = self.mounted("configMap")
        return {Path(m["mountPath"]): maps[v["name"]][m["subPath"]] for m, v in pairs}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The starter job's folder, which is the current one."""
    folder = shutil.copytree(ROOT / "configs/digits", tmp_path / "digits")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def kubernetes(project, capfd):
    def run(*words, job="job.yaml"):
        output.notice.cache_clear()
        try:
            code = main(["kubernetes", str(job), "--image", "lab/gh:1", *map(str, words)])
        except SystemExit as error:
            code = error.code
        return Printed(code, *capfd.readouterr())

    return run
