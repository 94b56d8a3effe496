"""Writes the kit: `python -m cardcheck.build [FOLDER]`. It needs only Python and pip."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_BYTES = 48 << 20
PYTHON = "3.12"

ASSUMED = frozenset(
    {
        *("cuda-toolkit", "cupy-cuda13x", "nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-ml-py"),
        *("nvidia-cuda-runtime", "nvidia-cudnn-cu13", "nvidia-nccl-cu13", "nvidia-nvjitlink"),
        *("h5py", "jinja2", "llvmlite", "mpi4py", "numpy", "opencv-python-headless", "pillow"),
        *("prometheus-client", "psutil", "pyyaml", "rich", "safetensors", "threadpoolctl"),
        *("hypothesis", "onnx", "onnxruntime", "pytest", "pytest-timeout", "pytest-xdist", "torch"),
    }
)
"""What the machine has. Its grpcio and protobuf may be of any age, so the kit brings its own."""

UNNEEDED = frozenset(
    {
        *("mpich", "onednn-cpu-gomp", "onednn-devel-cpu-gomp"),
        *("optuna", "pip", "selenium", "starlette", "uvicorn"),
        *("grouphead", "hatchling", "hdf5plugin", "pillow-heif", "plyvel", "tensorboard"),
    }
)
"""What only the CPU's back end and communicator use, or only tests that need no GPU. Those ask for
some of Grouphead's own extras, which no registry has."""

_EXTRAS = ("cuda13", "test")
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29)))
_FOLDERS = ("benchmarks", "cardcheck", "configs", "deploy", "docs", "proto", "service", "tests")
_SOURCE = (*_FOLDERS, "worker", "CONTRIBUTING.md", "README.md", "pyproject.toml")


class BuildError(Exception):
    pass


def name_of(requirement: str) -> str:
    return re.sub(r"[_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def requirements(root: Path, extras: Sequence[str] = _EXTRAS) -> list[str]:
    """All that pyproject.toml asks for and that the check uses."""
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    optional = (each for extra in extras for each in project["optional-dependencies"][extra])
    return [each for each in (*project["dependencies"], *optional) if name_of(each) not in UNNEEDED]


def build(root: Path, kit: Path) -> int:
    """Gives the kit's size. An earlier kit stays until the new one is whole."""
    if kit.exists() and any(kit.iterdir()) and not (kit / "kit.json").exists():
        raise BuildError(f"{kit} holds something other than a kit; name a new folder")
    kit.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kit.parent) as scratch:
        draft = Path(scratch, "kit")
        _copy_source(root, draft / "source")
        shutil.copy(root / "cardcheck" / "check.py", draft)
        lacking = [each for each in requirements(root) if name_of(each) not in ASSUMED]
        _download(lacking, draft / "wheels")
        (draft / "kit.json").write_text(json.dumps({"commit": _commit(root), "python": PYTHON}))
        sizes = {path: path.stat().st_size for path in draft.rglob("*") if path.is_file()}
        if (size := sum(sizes.values())) > MOST_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise BuildError(
                f"the kit would take {size / 2**20:.1f} MiB, and may take {MOST_BYTES >> 20}; its "
                f"largest file is {largest.relative_to(draft)}. Remove that, or name its package "
                "in ASSUMED or UNNEEDED in cardcheck/build.py"
            )
        if kit.exists():
            shutil.rmtree(kit)
        draft.rename(kit)
    return size


def _copy_source(root: Path, source: Path) -> None:
    """Links are followed, since not every way of carrying a folder keeps them."""
    source.mkdir(parents=True)
    for name in _SOURCE:
        if (root / name).is_dir():
            outputs = ["runs"] if name == "configs" else []
            ignore = shutil.ignore_patterns(".*", "__pycache__", *outputs)
            shutil.copytree(root / name, source / name, ignore=ignore)
        else:
            shutil.copy(root / name, source)


def _download(wanted: Sequence[str], wheels: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={PYTHON}"]
    command += [f"--platform={each}" for each in _PLATFORMS]
    done = subprocess.run([*command, f"--dest={wheels}", *wanted], capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"pip could not download the wheels:\n{done.stderr[-2000:]}")
    for wheel in list(wheels.iterdir()):
        if name_of(wheel.name.partition("-")[0]) in ASSUMED:
            wheel.unlink()


def _commit(root: Path) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist" / "card-kit")
    kit = parser.parse_args().folder.absolute()
    try:
        size = build(ROOT, kit)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {kit} ({size / 2**20:.1f} MiB). In it, run: python3 check.py --out DIR")


if __name__ == "__main__":
    main()
