"""Runs the image with runc, alone or as the Compose file's services. It stands in for an engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.deploy.images import confined
from tests.service.cluster import until
from tests.service.switch import Switch

_PATIENCE = 300
_MOUNT_ROOT = 'mount -t overlay -o "$1" root rootfs && shift && exec "$@"'


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool = False


class Runtime:
    """A container has the image's user, no capabilities and no cgroup, and an init process."""

    def __init__(self, unpacked, folder):
        self.rootfs, self._folder, self._count = unpacked / "rootfs", folder, 0
        self._image = json.loads((unpacked / "image.json").read_text())["OCIv1"]["config"]
        # Only with that flag does runc do without a cgroup.
        self._runc = "runc", f"--root={folder}/runc", "--rootless=true"

    def create(self, service, mounts, network=None):
        """Gives its name and the words that run it.

        `service` has Compose's keys. `network` is as from `Switch`; by default it has none.
        """
        self._count += 1
        bundle = self._folder / (name := f"container-{self._count}")
        for part in "rootfs", "changes", "work":
            (bundle / part).mkdir(parents=True)
        (bundle / "config.json").write_text(json.dumps(self._spec(service, mounts, network)))
        layers = f"lowerdir={self.rootfs},upperdir=changes,workdir=work"
        run = confined("sh", "-c", _MOUNT_ROOT, "sh", layers, *self._runc, "run", name)
        return name, [*(network or ()), "env", f"--chdir={bundle}", *run]

    def run(self, service, mounts, network=None):
        """Gives what it printed."""
        _, command = self.create(service, mounts, network)
        result = _capture(command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def execute(self, name, script):
        return _capture(confined(*self._runc, "exec", name, "sh", "-c", script))

    def _spec(self, service, mounts, network):
        """In the format of the OCI's runtime specification."""
        image = self._image
        user, group = map(int, image["User"].split(":"))
        variables = dict(each.split("=", 1) for each in image["Env"])
        variables |= service.get("environment", {})
        program = service.get("entrypoint") or image["Entrypoint"]
        init = Mount(shutil.which("catatonit"), "/sbin/init", True)
        mounted = [
            ("/proc", "proc", "proc", []),
            ("/sys", "sysfs", "sysfs", ["ro"]),
            ("/dev", "tmpfs", "tmpfs", ["mode=755"]),
            ("/dev/shm", "tmpfs", "shm", ["mode=1777", f"size={service.get('shm_size', '64m')}"]),
            *((target, "tmpfs", "tmpfs", ["mode=1777"]) for target in service.get("tmpfs", ())),
            *(
                (each.target, "bind", str(each.source), ["bind", "ro" if each.read_only else "rw"])
                for each in (init, *mounts)
            ),
        ]
        spaces = "pid", "ipc", "uts", "mount", *([] if network else ["network"])
        keys = "destination", "type", "source", "options"
        return {
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs", "readonly": service.get("read_only", False)},
            "hostname": service.get("hostname", "container"),
            "process": {
                "args": [init.target, "--", *program, *map(str, service["command"])],
                "env": [f"{name}={value}" for name, value in variables.items()],
                "cwd": service.get("working_dir", image["WorkingDir"]),
                "user": {"uid": user, "gid": group},
                "capabilities": {},
                "noNewPrivileges": True,
            },
            "mounts": [dict(zip(keys, each, strict=True)) for each in mounted],
            "linux": {"namespaces": [{"type": kind} for kind in spaces]},
        }


class Project:
    """Compose's services, each a host on a switch. Make it within `switch.isolated`."""

    def __init__(self, unpacked, folder, services):
        self.services, self._runtime = services, Runtime(unpacked, folder)
        self._folder, self._switch, self._running, self._names = folder, Switch(), {}, {}
        self._networks = {name: self._switch.add_host(name) for name in services}
        self.addresses = self._switch.addresses
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def up(self):
        """As `docker compose up --wait`, but nothing may need a second start."""
        started = set()

        def start(name):
            for other, need in self.services[name].get("depends_on", {}).items():
                start(other)
                if need["condition"] == "service_healthy":
                    self.await_health(other)
                else:
                    assert self.wait(other) == 0, self.log(other)
            if name not in started:
                started.add(name)
                self.start(name)

        wanted = [name for name, service in self.services.items() if "profiles" not in service]
        for name in wanted:
            start(name)
        for name in wanted:
            if "healthcheck" in self.services[name]:
                self.await_health(name)

    def start(self, name):
        self._names[name], command = self._runtime.create(*self._parts(name))
        with (self._folder / f"{name}.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._running[name] = subprocess.Popen(command, **streams)

    def wait(self, name):
        return self._running[name].wait(_PATIENCE)

    def stop(self, name):
        """Sends SIGTERM, as `docker compose stop` does, and gives the exit status."""
        self._running[name].terminate()
        return self.wait(name)

    def run(self, name, *words):
        """As `docker compose run`. Gives what it printed."""
        service, *rest = self._parts(name)
        return self._runtime.run(service | {"command": words}, *rest)

    def execute(self, name, script):
        """As `docker compose exec`."""
        return self._runtime.execute(self._names[name], script)

    def is_healthy(self, name):
        assert self._running[name].poll() is None, self.log(name)
        kind, script = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        return self.execute(name, script).returncode == 0

    def await_health(self, name):
        until(lambda: self.is_healthy(name))

    def volume(self, name):
        return self._folder / "volumes" / name

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _parts(self, name):
        service = self.services[name]
        mounts = [
            Mount(self._source(each), each["target"], each.get("read_only", False))
            for each in service["volumes"]
        ]
        hosts = Mount(self._folder / "hosts", "/etc/hosts", True)
        return service, [*mounts, hosts], self._networks[name]

    def _source(self, entry):
        """A new volume takes the owner and mode of the image's folder."""
        if entry["type"] == "bind":
            return entry["source"]
        if not (path := self.volume(entry["source"])).exists():
            covered = Path(f"{self._runtime.rootfs}{entry['target']}").stat()
            path.mkdir(covered.st_mode & 0o777, parents=True)
            os.chown(path, covered.st_uid, covered.st_gid)
        return path


def _capture(command):
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PATIENCE
    )
