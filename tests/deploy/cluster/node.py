"""The program that runs inside the cluster's namespaces: `node FOLDER MACHINE`.

It starts Kubernetes, prints "ready", and provisions volumes until its standard input closes.
"""

import hashlib
import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

from tests.deploy.cluster import isolation
from tests.deploy.cluster.isolation import ADDRESS, BRIDGE, NODE, POD_NETWORK, SERVICE_NETWORK

FAKE_GPUS = 8
SETTINGS = Path("/run/cluster")
KUBECONFIG = SETTINGS / "kubeconfig"
CNI_PLUGINS = Path("/usr/lib/cni")
PAUSE_IMAGE = "localhost/pause:1"
_START_TIMEOUT = 180

# The aufs snapshotter runs modprobe, and the opt plugin makes /opt/containerd.
_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "{PAUSE_IMAGE}"
cni = {{ bin_dir = "{CNI_PLUGINS}", conf_dir = "{SETTINGS}" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "/var/lib/runc-rootless" }}
"""

_CNI = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": BRIDGE,
    "isDefaultGateway": True,
    "hairpinMode": True,
    "ipam": {"type": "host-local", "subnet": POD_NETWORK},
}

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 1,
    "maxOpenFiles": 20000,
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "volumePluginDir": "/var/lib/volume-plugins",
    # A full disk must neither evict pods nor remove images, which could not be pulled again.
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}

# In every namespace, since a privileged pod could undo the isolation.
_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "PodSecurity",
            "configuration": {
                "apiVersion": "pod-security.admission.config.k8s.io/v1",
                "kind": "PodSecurityConfiguration",
                "defaults": {"enforce": "restricted", "warn": "restricted"},
            },
        }
    ],
}

_COREFILE = f"""
cluster.local in-addr.arpa {{
    bind {ADDRESS}
    errors
    kubernetes {{
        kubeconfig {KUBECONFIG} test
    }}
}}
. {{
    bind {ADDRESS}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""

_STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {
        "name": "folders",
        "annotations": {"storageclass.kubernetes.io/is-default-class": "true"},
    },
    "provisioner": "tests.example/folders",
}

_daemons = {}


def main(folder, machine):
    isolation.isolate(machine, folder)
    isolation.check(machine)
    threading.Thread(target=_exit_with_the_caller, daemon=True).start()
    SETTINGS.mkdir()
    os.chdir(SETTINGS)
    os.environ.update(KUBECONFIG=str(KUBECONFIG), KUBECACHEDIR="/run/kubectl")
    _start_control_plane()
    _start_node()
    _kubectl("create", "--filename=-", input=json.dumps(_STORAGE_CLASS))
    print("ready", flush=True)
    _provision_volumes(folder / "volumes")


def _exit_with_the_caller():
    """The pipe closes however the caller ends, and the namespace ends with this process."""
    os.read(0, 1)
    os._exit(0)


def _start_control_plane():
    token = secrets.token_hex()
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN={NODE}"
        f" -addext subjectAltName=IP:{ADDRESS}".split(),
        check=True,
        capture_output=True,
    )
    server = {"server": f"https://{ADDRESS}:6443", "certificate-authority": "certificate"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    _write(KUBECONFIG, kubeconfig)
    _start("etcd", "--data-dir=/run/etcd")
    _start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={ADDRESS}",
        f"--service-cluster-ip-range={SERVICE_NETWORK}",
        "--tls-cert-file=certificate",
        "--tls-private-key-file=key",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--authorization-mode=RBAC",
        "--token-auth-file=" + _write("tokens", f"{token},admin,admin,system:masters\n"),
        "--admission-control-config-file=" + _write("admission", _ADMISSION),
    )
    _wait_for("kubectl", "get", "--raw=/readyz")
    common = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]
    _start("kube-scheduler", *common)
    _start(
        "kube-controller-manager",
        *common,
        "--root-ca-file=certificate",
        "--flex-volume-plugin-dir=/var/lib/volume-plugins",
    )


def _start_node():
    # Only with this flag does runc go on when it cannot make a cgroup.
    runc = _write("/var/lib/runc-rootless", '#!/bin/sh\nexec runc --rootless=true "$@"\n')
    Path(runc).chmod(0o755)
    _write("pods.conf", _CNI)
    _start("containerd", "--config=" + _write("containerd.toml", _CONTAINERD))
    _wait_for("ctr", "--namespace=k8s.io", "images", "import", _write_pause_image())
    _start(
        "kubelet",
        f"--kubeconfig={KUBECONFIG}",
        f"--node-ip={ADDRESS}",
        "--config=" + _write("kubelet", _KUBELET),
    )
    _wait_for("kubectl", "wait", f"node/{NODE}", "--for=condition=Ready", "--timeout=5s")
    _start(
        "kube-proxy",
        f"--kubeconfig={KUBECONFIG}",
        "--proxy-mode=iptables",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=1",
    )
    _start("coredns", "-conf", _write("Corefile", _COREFILE))
    # Only a number, which the scheduler counts. No pod is given a device.
    gpus = {"nvidia.com/gpu": str(FAKE_GPUS)}
    patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
    _kubectl("patch", f"node/{NODE}", "--subresource=status", "--patch", patch)
    _wait_for("iptables", "--table=nat", "--list=KUBE-SERVICES", "--numeric")
    _wait_for("getent", "hosts", "kubernetes.default.svc.cluster.local")


def _write_pause_image():
    """A docker-archive of the process that holds each pod's namespaces."""
    layer = _tar({"pause": Path(shutil.which("catatonit")).read_bytes()})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "config": {"Entrypoint": ["/pause", "-P"], "User": "65535"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PAUSE_IMAGE], "Layers": ["layer.tar"]}]
    files = {
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    Path("pause.tar").write_bytes(_tar({"layer.tar": layer, **files}))
    return "pause.tar"


def _tar(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def _provision_volumes(volumes):
    """Gives each claim a folder. Like a new disk it is root's, until a pod's fsGroup applies."""
    watch = ["kubectl", "get", "pvc", "--all-namespaces", "--watch", "--output=jsonpath={@}{'\\n'}"]
    # The API server ends a watch after a while.
    while True:
        with subprocess.Popen(watch, stdout=subprocess.PIPE) as claims:
            for claim in map(json.loads, claims.stdout):
                folder = volumes / claim["metadata"]["uid"]
                if claim["spec"].get("storageClassName") == "folders" and not folder.exists():
                    folder.mkdir(parents=True)
                    _kubectl("create", "--filename=-", input=json.dumps(_volume(claim, folder)))
        _kubectl("get", "--raw=/livez")


def _volume(claim, folder):
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": folder.name},
        "spec": {
            "storageClassName": "folders",
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "accessModes": claim["spec"]["accessModes"],
            "capacity": claim["spec"]["resources"]["requests"],
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        },
    }


def _write(path, content):
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(path)


def _start(program, *arguments):
    with Path(f"/var/log/{program}.log").open("w") as log:
        _daemons[program] = subprocess.Popen(
            [program, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def _kubectl(*arguments, input=""):
    subprocess.run(
        ["kubectl", *arguments], input=input, text=True, check=True, stdout=subprocess.DEVNULL
    )


def _wait_for(*command):
    deadline = time.monotonic() + _START_TIMEOUT
    while (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        for program, daemon in _daemons.items():
            if daemon.poll() is not None:
                log = Path(f"/var/log/{program}.log").read_text()
                raise SystemExit(f"{program} ended with code {daemon.returncode}:\n{log[-3000:]}")
        if time.monotonic() > deadline:
            raise SystemExit(f"`{' '.join(command)}` still fails:\n{result.stderr}")
        time.sleep(0.5)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
