"""What keeps a kubelet, containerd and kube-proxy from changing the machine that they run on."""

import json
import os
import socket
import subprocess
from pathlib import Path

NAMESPACES = {"net": "--net", "mnt": "--mount", "pid": "--pid", "ipc": "--ipc", "uts": "--uts"}
# When the first process of a PID namespace ends, the kernel kills all the others. It is catatonit,
# since containerd's shims leave their parents and must be reaped.
UNSHARE = [
    *("unshare", *NAMESPACES.values(), "--fork", "--kill-child", "--mount-proc"),
    *("setpriv", "--bounding-set=-sys_module", "--inh-caps=-sys_module", "catatonit", "--"),
]
# The kubelet's `setupKernelTunables` writes these, and exits if it cannot.
KERNEL_SETTINGS = [
    Path("/proc/sys", name)
    for name in (
        "vm/overcommit_memory",
        "vm/panic_on_oom",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/keys/root_maxkeys",
        "kernel/keys/root_maxbytes",
    )
]
PRIVATE_FOLDERS = ["/run", "/var/lib", "/var/log"]
NODE, BRIDGE, ADDRESS = "node", "pods", "10.244.0.1"
POD_NETWORK, SERVICE_NETWORK = "10.244.0.0/16", "10.96.0.0/16"
_CAP_SYS_MODULE = 16


def describe():
    """The namespaces and folders of this process, as one word for `isolate` and `check`."""
    namespaces = {kind: str(Path("/proc/self/ns", kind).readlink()) for kind in NAMESPACES}
    folders = {
        name: [Path(name).stat().st_dev, Path(name).stat().st_ino] for name in PRIVATE_FOLDERS
    }
    return json.dumps(namespaces | folders)


def isolate(machine, folder):
    """Call this under `UNSHARE`. `machine` is what `describe` gave outside."""
    # Anywhere else, the mounts below would themselves change the machine.
    _refuse(_shared_with(machine, NAMESPACES))
    _refuse(
        f"mounts under {mount['target']} propagate" for mount in _mounts() if _propagates(mount)
    )

    _run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    for name in ("lib", "log"):
        (folder / name).mkdir()
        _run("mount", "--bind", folder / name, f"/var/{name}")

    # /proc/sys/net belongs to the network namespace, and the CNI plugins write to it.
    _run("mount", "--bind", "/proc/sys", "/proc/sys")
    _run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")
    for target in ["/proc/sys", *_kernel_mounts()]:
        # Without `bind`, a remount would make the file system read-only for the whole machine.
        _run("mount", "-o", "remount,bind,ro", target)
    for setting in KERNEL_SETTINGS:
        _cover(setting, setting.read_text())

    socket.sethostname(NODE)
    _cover(Path("/etc/hosts"), f"127.0.0.1 localhost\n{ADDRESS} {NODE}\n")
    _cover(Path("/etc/resolv.conf"), f"nameserver {ADDRESS}\nsearch svc.cluster.local\n")
    _run("ip", "link", "set", "lo", "up")
    # Left to itself a bridge takes the address of a port, and so changes it as pods come and go.
    _run("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
    _run("ip", "address", "add", f"{ADDRESS}/16", "dev", BRIDGE)
    _run("ip", "route", "add", SERVICE_NETWORK, "dev", BRIDGE)


def check(machine):
    """Exits, naming each gap, unless this process is isolated. It only reads."""
    _refuse(_gaps(machine))


def _gaps(machine):
    yield from _shared_with(machine, [*NAMESPACES, *PRIVATE_FOLDERS])
    for target in ["/proc/sys", *_kernel_mounts()]:
        if not os.statvfs(target).f_flag & os.ST_RDONLY:
            yield f"{target} is writable"
    for setting in KERNEL_SETTINGS:
        if setting.stat().st_dev == Path("/proc/sys").stat().st_dev:
            yield f"{setting} is the kernel's own"
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if (int(status["CapBnd"], 16) | int(status["CapInh"], 16)) >> _CAP_SYS_MODULE & 1:
        yield "kernel modules can be loaded"
    for link in json.loads(_run("ip", "-json", "link", "show", "up")):
        if link.get("ifname", "lo") not in ("lo", BRIDGE):
            yield f"the interface {link['ifname']} may lead out"
    for route in json.loads(_run("ip", "-json", "route")):
        if route["dst"] not in (POD_NETWORK, SERVICE_NETWORK):
            yield f"there is a route to {route['dst']}"


def _shared_with(machine, names):
    outside, inside = json.loads(machine), json.loads(describe())
    return [f"{name} is the machine's own" for name in names if inside[name] == outside[name]]


def _refuse(gaps):
    if gaps := list(gaps):
        raise SystemExit("Refusing to start Kubernetes, as it is not isolated:\n" + "\n".join(gaps))


def _mounts():
    listing = _run("findmnt", "--json", "--list", "--output", "TARGET,FSTYPE,PROPAGATION")
    return json.loads(listing)["filesystems"]


def _propagates(mount):
    return "shared" in mount["propagation"]


def _kernel_mounts():
    """/sys, which has the modules' parameters, all that is under it, and cgroups anywhere."""
    return [
        mount["target"]
        for mount in _mounts()
        if Path(mount["target"]).is_relative_to("/sys") or mount["fstype"].startswith("cgroup")
    ]


def _cover(path, text):
    """Mounts a plain file over `path`."""
    path, cover = path.resolve(), Path("/run/covers", path.name)
    # systemd makes resolv.conf a link into /run, which is empty here.
    if path.is_relative_to("/run"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    cover.parent.mkdir(exist_ok=True)
    cover.write_text(text)
    _run("mount", "--bind", cover, path)


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
