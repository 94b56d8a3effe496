"""The CPU image, as its own user, with a read-only root and no network."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.commands import run_grouphead
from tests.deploy.containers import Mount, Runtime
from tests.deploy.files import ROOT
from tests.formats.hub import models

pytestmark = pytest.mark.deploy

SHORT = "--set", "solver.max_iter=30", "--set", "resources.threads=1"
CACHE = {"GROUPHEAD_CACHE_DIR": "/tmp/cache"}


@pytest.fixture
def work(tmp_path):
    """It has the same path in the container, and is the current folder there."""
    (folder := tmp_path / "work").mkdir()
    folder.chmod(0o777)
    shutil.copytree(ROOT / "configs/digits", folder / "digits")
    return folder


@pytest.fixture
def contained(unpacked, tmp_path, work):
    runtime = Runtime(unpacked, tmp_path)

    def run(program, *words, **variables):
        service = {"entrypoint": [program], "command": words, "environment": variables}
        service |= {"read_only": True, "tmpfs": ["/tmp"], "working_dir": str(work)}
        return runtime.run(service, [Mount(work, str(work))])

    return run


def local(*words):
    result = run_grouphead(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_container_is_as_bare_as_these_tests_say(contained):
    script = "id -u; ls /sys/class/net; touch ~/file 2>&1; grep CapEff /proc/self/status"
    user, interfaces, touched, capabilities = contained("sh", "-c", script).splitlines()
    assert (user, interfaces, int(capabilities.split()[1], 16)) == ("10001", "lo", 0)
    assert touched.endswith("'/home/grouphead/file': Read-only file system")


def test_two_workers_reach_the_weights_of_a_local_run(contained, work):
    contained("grouphead", "init", "starter")
    contained("grouphead", "run", "starter/job.yaml", *SHORT, "--workers=2", "--out=inside")
    local("run", work / "digits/job.yaml", *SHORT, "--workers=2", "--out", work / "outside")
    found, expected = (work / each / "weights.safetensors" for each in ("inside", "outside"))
    assert found.read_bytes() == expected.read_bytes()


def test_a_hub_model_is_tuned_and_exported_and_its_onnx_file_predicts(contained, work):
    models.write_model(work / "model", "timm-resnet18")
    (work / "model/model.safetensors").chmod(0o644)
    for index, label in enumerate(["cat", "dog"] * 2):
        (work / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(models.picture(), index)).save(work / f"photos/{label}/{index}.jpg")
    job = {"net": {"pretrained": "model"}, "batch_size": 4, "resources": {"threads": 1}}
    job |= {"data": {"train": {"format": "image_folder", "path": "photos"}}}
    (work / "job.yaml").write_text(json.dumps(job | {"solver": {"base_lr": 1e-4, "max_iter": 2}}))

    contained("grouphead", "run", "job.yaml", "--out=inside", **CACHE)
    contained("grouphead", "export", "inside", "--to=onnx", "--out=model.onnx")
    contained("grouphead", "predict", "model.onnx", "--input=photos", "--out=found.npz", **CACHE)
    local("run", work / "job.yaml", "--out", work / "outside")
    local("export", work / "outside", "--to=onnx", "--out", work / "local.onnx")
    local("predict", work / "local.onnx", f"--input={work}/photos", f"--out={work}/expected.npz")
    with np.load(work / "found.npz") as found, np.load(work / "expected.npz") as expected:
        np.testing.assert_allclose(found["scores"], expected["scores"], rtol=1e-4, atol=1e-5)


_IMPORT_ALL = """
import importlib, pkgutil, sys
import grouphead, grouphead_service
for package in grouphead, grouphead_service:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not {"__main__", "starter", "templates"} & set(module.name.split(".")):
            importlib.import_module(module.name)
import cv2, h5py, huggingface_hub.file_download, lmdb, numpy.testing, onnx.reference, tokenizers
"""


def test_every_module_loads_and_none_needs_compiling(contained):
    trace = contained("sh", "-c", 'python -v -c "$1" 2>&1', "sh", _IMPORT_ALL).splitlines()
    loaded = [line for line in trace if line.startswith("# code object from")]
    assert len(loaded) > 1000
    assert [line for line in loaded if not line.endswith(".pyc'")] == []


def test_a_job_can_install_a_package(contained, work):
    with zipfile.ZipFile(wheel := work / "greeting-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("greeting.py", "")
        about = "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\nRequires-Dist: numpy\n"
        archive.writestr("greeting-1.0.dist-info/METADATA", about)
        archive.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("greeting-1.0.dist-info/RECORD", "")
    with (work / "digits/swish.py").open("a") as layer:
        layer.write("import greeting\n")
    script = """
        set -e
        mkfifo /tmp/output
        grouphead serve --state /tmp/state --cpu-workers 2 > /tmp/output &
        read listening < /tmp/output
        export GROUPHEAD_ADDRESS=127.0.0.1:7420 GROUPHEAD_TOKEN_FILE=/tmp/state/admin.token
        grouphead wait --json $(grouphead submit "$@") > status.json
    """
    packages = "--set", f"environment.packages=[{wheel}]"
    contained("sh", "-c", script, "sh", "digits/job.yaml", *SHORT, *packages, **CACHE)
    assert json.loads((work / "status.json").read_text())["state"] == "succeeded"


def test_what_was_removed_stays_out(unpacked):
    libraries = unpacked / "rootfs/usr/local/lib"
    assert len({path.resolve() for path in libraries.glob("libdnnl.so*")}) == 1
    for name in "libmpi_abi.so*", "*/site-packages/numpy/*/tests", "../../bin/strip":
        assert not list(libraries.glob(name))
