"""What a test does with a cluster."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

# A socket stays in the network namespace in which it was made, whoever holds it.
_CONNECT = """
import socket, sys
connection = socket.create_connection((sys.argv[1], sys.argv[2]), timeout=10)
socket.send_fds(socket.socket(fileno=0), [b"."], [connection.fileno()])
"""


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()

    def command(self, words):
        """A command line that runs one of this machine's programs in the cluster's network.

        If the process is sent any signal that ends it, the program gets SIGTERM.
        """
        return [str(word) for word in (self.folder / "enter", *words)]

    def run(self, words, **options):
        """Like `subprocess.run`, but captures the output as text unless told otherwise."""
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        if options.pop("capture_output", True) is False:
            defaults = {}
        return subprocess.run(self.command(words), **defaults | options)

    def kubectl(self, *words, input=None, check=True):
        return self._output(["kubectl", *words], input, check)

    def helm(self, *words, input=None, check=True):
        return self._output(["helm", *words], input, check)

    def load(self, archive):
        """Imports a docker-archive, whose image pods can then use by the name in it."""
        archive, latest = Path(archive).resolve(), self.folder / "latest-image"
        # An import is slow. Only the latest can be skipped, since it may have taken another's name.
        version = f"{archive} {archive.stat().st_mtime_ns}"
        if not latest.exists() or latest.read_text() != version:
            self._output(["ctr", "--namespace=k8s.io", "images", "import", archive])
            latest.write_text(version)

    def connect(self, host, port):
        """A TCP connection to a pod or a Service, by its address or its name in the cluster."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            result = self.run([sys.executable, "-c", _CONNECT, host, port], stdin=theirs)
            if result.returncode:
                raise ConnectionError(f"{host}:{port}: {result.stderr.splitlines()[-1]}")
            connection = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        connection.setblocking(True)
        return connection

    @contextlib.contextmanager
    def namespace(self):
        namespace = Namespace(self, f"test-{secrets.token_hex(4)}")
        self.kubectl("create", "namespace", namespace.name)
        try:
            # Pods are refused until the controller has made this account.
            namespace.until(lambda: namespace.list("serviceaccounts"), "the service account")
            yield namespace
        finally:
            # In a namespace that is ending, an unfinished indexed Job keeps its pods' finalizers.
            namespace.kubectl("delete", "jobs", "--all", check=False)
            self.kubectl("delete", "namespace", namespace.name, "--wait=false")
            # The next test needs the cores and GPUs sooner than the pods' grace periods allow.
            namespace.kubectl("delete", "pods", "--all", "--now", "--timeout=60s", check=False)

    def _output(self, words, input=None, check=True):
        result = self.run(words, input=input or "")
        if check and result.returncode:
            raise AssertionError(f"{' '.join(map(str, words))}\n{result.stdout}{result.stderr}")
        return result.stdout


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def kubectl(self, *words, **options):
        return self.cluster.kubectl(f"--namespace={self.name}", *words, **options)

    def helm(self, *words, **options):
        return self.cluster.helm(f"--namespace={self.name}", *words, **options)

    def apply(self, manifests):
        """Takes YAML, one object as a dict, or a list of them."""
        if isinstance(manifests, list):
            manifests = {"apiVersion": "v1", "kind": "List", "items": manifests}
        text = manifests if isinstance(manifests, str) else json.dumps(manifests)
        return self.kubectl("apply", "--filename=-", input=text)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def list(self, *words):
        return self.get(*words)["items"]

    def logs(self, *words):
        """Empty for a pod that has not started."""
        return self.kubectl("logs", *words, check=False)

    def until(self, condition, what, timeout=120):
        """The first true value that `condition` returns."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"Waited {timeout} s in vain for {what}"
            time.sleep(0.5)
        return value

    def wait(self, name, condition, timeout=120):
        """The object, such as "job/train", once it exists and has this condition in its status."""

        def reached():
            text = self.kubectl("get", name, "--ignore-not-found", "--output=json")
            found = json.loads(text or "{}")
            conditions = found.get("status", {}).get("conditions", [])
            true = {entry["type"] for entry in conditions if entry["status"] == "True"}
            ended = true & {"Complete", "Failed"}
            assert condition in true or not ended, f"{name} is {ended.pop()}, not {condition}"
            return condition in true and found

        return self.until(reached, f"{name} to be {condition}", timeout)

    def claim(self, name):
        """Makes a PersistentVolumeClaim, and returns its folder, in which any user may write."""
        spec = {
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "resources": {"requests": {"storage": "1Gi"}},
        }
        kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        self.apply({**kind, "metadata": {"name": name}, "spec": spec})
        folder = self.volume(name)
        folder.chmod(0o777)
        return folder

    def volume(self, claim):
        """The folder of a claim, once it is bound."""
        query = [
            "get",
            f"pvc/{claim}",
            "--ignore-not-found",
            "--output=jsonpath={.spec.volumeName}",
        ]
        name = self.until(lambda: self.kubectl(*query), f"the claim {claim} to be bound")
        return self.cluster.folder / "volumes" / name

    def report(self):
        """The pods, the events and the end of each log."""
        commands = [["get", "all,pvc", "--output=wide"], ["events"]]
        for pod in self.kubectl("get", "pods", "--output=name", check=False).split():
            logs = ["logs", pod, "--all-containers", "--tail=60"]
            commands += [[*logs, "--previous"], logs]
        outputs = [(" ".join(words), self.kubectl(*words, check=False)) for words in commands]
        return "\n".join(f"$ kubectl {command}\n{text}" for command, text in outputs if text)
