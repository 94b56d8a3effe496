"""Builds deploy/Dockerfile as it is, with buildah, and with no engine and no registry.

The base image is the host's own release of Debian, from the host's mirror.
"""

import fcntl
import os
import platform
import shutil
import ssl
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.files import DEPLOY, ROOT
from tests.deploy.programs import require

STORE = Path(os.environ.get("GROUPHEAD_TEST_STORE") or ROOT / ".deploy_cache").absolute()
"""Holds the layers. Several checkouts may share it."""

_BASE = "localhost/python-base"
_CHECKOUT = f"{zlib.crc32(bytes(ROOT)):08x}"

# Container tools make cgroups and keep files under /var/lib, whatever they are told.
_CONFINE = """
set -e
for each in $(findmnt --list --noheadings --output TARGET --submounts /sys/fs/cgroup); do
    mount -o remount,bind,ro "$each"
done
mount -t tmpfs private /var/lib
exec "$@"
"""


@dataclass(frozen=True)
class Image:
    """`archive` is a docker-archive, in which the image is called `name`."""

    id: str
    name: str
    archive: Path


def confined(*command):
    """`command` with mounts of its own, among which every cgroup is read-only."""
    return ["unshare", "--mount", "sh", "-c", _CONFINE, "sh", *map(str, command)]


def buildah(*words):
    """Gives what it printed."""
    require("buildah", unshare="util-linux")
    return _call(*confined(*_buildah(), *words))


def settings_for(folder):
    """The variables by which buildah and podman keep all their state in `folder`."""
    texts = {
        "CONTAINERS_CONF": f"""
            [engine]
            tmp_dir = "{folder}/tmp"
            events_logger = "none"
            [network]
            network_backend = "cni"
            network_config_dir = "{folder}/networks"
        """,
        "CONTAINERS_STORAGE_CONF": f"""
            [storage]
            driver = "overlay"
            graphroot = "{folder}/storage"
            runroot = "{folder}/run"
        """,
    }
    (folder / "networks").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        # Another checkout's buildah may be reading it.
        (draft := folder / f"{name}.{os.getpid()}").write_text(text)
        draft.replace(folder / name)
    return {name: str(folder / name) for name in texts}


def _buildah():
    return "env", *map("=".join, settings_for(STORE).items()), "buildah"


def build(target="cpu"):
    name, folder = f"localhost/grouphead:{target}", STORE / "archives" / _CHECKOUT / target
    with _locked():
        if f"{_BASE}:latest" not in buildah("images", "--format={{.Name}}:{{.Tag}}").split():
            _make_base()
        tag = f"{name}-{_CHECKOUT}"
        options = "--isolation=chroot", "--pull-never", "--format=docker", "--layers"
        options += f"--file={DEPLOY}/Dockerfile", f"--ignorefile={DEPLOY}/Dockerfile.dockerignore"
        options += f"--build-arg=BASE={_BASE}", f"--target={target}", f"--tag={tag}"
        buildah("build", "--force-rm", *options, ROOT)
        image_id = buildah("inspect", "--type=image", "--format={{.FromImageID}}", tag).strip()
        archive = folder / f"{image_id}.tar"
        if not archive.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            buildah("push", image_id, f"docker-archive:{folder}/partial:{name}")
            (folder / "partial").rename(archive)
    return Image(image_id, name, archive)


def unpack(image, folder):
    """Writes its files to `rootfs` in `folder`, and its settings to `image.json`."""
    (folder / "image.json").write_text(buildah("inspect", "--type=image", image.id))
    container = buildah("from", "--pull-never", image.id).strip()
    try:
        script = 'to=$1; shift; from=$("$@") && cp --archive "$from" "$to"'
        _call(
            *confined("sh", "-c", script, "sh", folder / "rootfs", *_buildah(), "mount", container)
        )
    finally:
        buildah("rm", container)


def _make_base():
    """Like the official Python image, it has `python` and `pip` in /usr/local, and no bytecode."""
    require("debootstrap", **{"apt-get": "apt"})
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    sources = "apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)"
    mirror = _call(*sources, f"Release: {release}").split()[0]
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        root = Path(folder, "root")
        options = "--variant=minbase", "--include=python3,python3-venv,ca-certificates"
        _call(*confined("debootstrap", *options, release, root, mirror))
        _call("chroot", root, "python3", "-m", "venv", "/usr/local")
        _call("chroot", root, "apt-get", "clean")
        shutil.rmtree(root / "var/lib/apt/lists")
        _call("find", root / "usr", "-name", "*.pyc", "-delete")
        _configure_pip(root)
        container = buildah("from", "scratch").strip()
        buildah("add", container, root, "/")
        path = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        buildah("config", f"--env=PATH={path}", container)
        buildah("commit", "--rm", "--format=docker", container, _BASE)


def _configure_pip(root):
    """It trusts what the host trusts, and asks the index that the host's pip asks."""
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-certificates.crt")
    lines = ["[global]", "cert = /etc/host-certificates.crt"]
    command = sys.executable, "-m", "pip", "config", "get", "global.index-url"
    configured = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if index := os.environ.get("PIP_INDEX_URL") or configured:
        lines.append(f"index-url = {index}")
    (root / "etc/pip.conf").write_text("\n".join([*lines, ""]))


@contextmanager
def _locked():
    STORE.mkdir(parents=True, exist_ok=True)
    with (STORE / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _call(*command):
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout
