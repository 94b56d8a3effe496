"""Building the kit, and rehearsing a copy of it."""

import itertools
import json
import os
import pkgutil
import shutil
import subprocess
import sys

import pytest

from cardcheck import build
from cardcheck.stages import STAGES
from tests.emulator.installation import obstacle
from tests.pages import ROOT


@pytest.fixture
def small_kit(monkeypatch):
    """Builds with little source, and with a file for each wheel that pip would be asked for."""

    def download(wanted, wheels):
        wheels.mkdir()
        for requirement in wanted:
            (wheels / build.name_of(requirement)).touch()

    monkeypatch.setattr(build, "_download", download)
    monkeypatch.setattr(build, "_SOURCE", ("cardcheck", "pyproject.toml"))


def test_the_wheels_follow_pyproject(small_kit, tmp_path):
    root = tmp_path / "root"
    shutil.copytree(ROOT / "cardcheck", root / "cardcheck")
    (root / "pyproject.toml").write_text(
        '[project]\ndependencies = ["New_Thing>=1", "NumPy<3", "mpich; os_name == \'posix\'"]\n'
        'optional-dependencies = {cuda12 = ["a"], cuda13 = ["b[c]==1"], test = ["d"], lint = ["e"]}'
    )
    build.build(root, tmp_path / "kit")
    assert {path.name for path in (tmp_path / "kit/wheels").iterdir()} == {"new-thing", "b", "d"}


def test_pip_is_never_asked_for_grouphead_itself():
    assert not [each for each in build.requirements(ROOT) if each.startswith("grouphead")]


def test_a_kit_that_is_too_large_is_refused_and_the_last_one_stays(
    small_kit, tmp_path, monkeypatch
):
    size = build.build(ROOT, tmp_path / "kit")
    monkeypatch.setattr(build, "MOST_BYTES", size // 2)
    with pytest.raises(build.BuildError, match="its largest file is source/"):
        build.build(ROOT, tmp_path / "kit")
    assert [path.parent.name for path in tmp_path.glob("*/check.py")] == ["kit"]


def test_the_kit_holds_every_module(tmp_path):
    build._copy_source(ROOT, tmp_path / "source")
    for folder in ("proto", "service", "worker", "tests", "benchmarks"):
        for module in (ROOT / folder).rglob("*.py"):
            assert (tmp_path / "source" / module.relative_to(ROOT)).exists()


def test_each_item_names_a_function_and_tests_that_exist():
    for item in itertools.chain(*STAGES.values()):
        assert callable(pkgutil.resolve_name(item.function))
    assert all((ROOT / item.arguments[0]).exists() for item in STAGES["tests"])


def test_another_folder_is_not_overwritten(small_kit, tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(build.BuildError, match="something other than a kit"):
        build.build(ROOT, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(obstacle() is not None, reason="needs the emulator")
def test_a_moved_kit_rehearses_every_stage(tmp_path):
    subprocess.run([sys.executable, "-m", "cardcheck.build", tmp_path / "a"], cwd=ROOT, check=True)
    kit = (tmp_path / "a").rename(tmp_path / "the kit")
    wheels = {path.name.partition("-")[0]: path.name for path in (kit / "wheels").iterdir()}
    assert {"nvidia_cudnn_frontend", "pydantic_core", "grpcio", "simplejpeg"} <= wheels.keys()
    assert "numpy" not in wheels
    assert "cp312-cp312-manylinux" in wheels["pydantic_core"]

    # The items that are left out share most of their code with those beside them.
    in_part = ("resnet50", "gpt2", "tests", "ranks", "benchmark")
    stages = [stage for stage in STAGES if stage not in in_part]
    stages += [
        "resnet50/bfloat16",
        "gpt2/bfloat16",
        "tests/layers",
        "ranks/nccl",
        "ranks/imagenet",
        "benchmark/jpegs",
    ]
    files, out = sorted(kit.rglob("*")), tmp_path / "out"
    command = [sys.executable, kit / "check.py", "--out", "out", "--emulate", "--seconds", "850"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*command, "--stages", ",".join(stages)], cwd=tmp_path, env=environment)
    assert done.returncode == 0, (out / "check.log").read_text()
    rows = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert all(row["emulated"] for row in rows)
    assert {row["stage"] for row in rows if row["outcome"] == "passed"} == STAGES.keys()
    skipped = {row["item"] for row in rows if row["outcome"] == "skipped" and "part" not in row}
    assert skipped <= {"wheels", "libraries", "memcheck", "racecheck"}
    assert sorted(kit.rglob("*")) == files
