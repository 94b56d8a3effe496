"""Two hosts on one machine."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}


@pytest.fixture
def namespaces():
    with two_namespaces() as inside:
        yield inside


@contextmanager
def two_namespaces():
    """By name, the prefix that runs a command in each of two, which share only a cable."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs the commands unshare, nsenter and ip")
    with ExitStack() as stack:
        pids = {}
        for name in ADDRESSES:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes)
            stack.enter_context(holder)
            if not holder.stdout.readline():
                pytest.skip(f"cannot make a network namespace: {holder.stderr.read().decode()}")
            pids[name] = holder.pid
        inside = {name: ("nsenter", f"--net=/proc/{pid}/ns/net") for name, pid in pids.items()}
        try:
            ip(inside["a"], f"link add cable type veth peer name cable netns {pids['b']}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot join two network namespaces: {error.stderr}")
        for name, prefix in inside.items():
            ip(prefix, f"address add {ADDRESSES[name]}/24 dev cable")
            ip(prefix, "link set cable up")
            ip(prefix, "link set lo up")
        yield inside


def ip(prefix, words):
    subprocess.run([*prefix, "ip", *words.split()], check=True, capture_output=True, text=True)
