"""Records a release: its surface, and the files that it stores. README.md says how to run it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
# Stored jobs hold absolute paths, so they are made at one that says nothing of any machine.
PLACE = Path("/mnt/released")


def grouphead(*words):
    command = [sys.executable, "-P", "-m", "grouphead_service", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def serving(*flags):
    words = ["serve", "--listen", "127.0.0.1:0", "--state", "state", *flags]
    command = [sys.executable, "-P", "-m", "grouphead_service", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["GROUPHEAD_ADDRESS"] = server.stdout.readline().split()[-1]
            os.environ["GROUPHEAD_TOKEN_FILE"] = str(PLACE / "state/admin.token")
            yield
        finally:
            server.terminate()


def api_descriptors():
    """What `protoc --descriptor_set_out` makes of jobs.proto, which its stub holds."""
    from google.protobuf.descriptor_pb2 import FileDescriptorSet

    from grouphead_api.v1 import jobs_pb2

    files = FileDescriptorSet()
    files.file.add().ParseFromString(jobs_pb2.DESCRIPTOR.serialized_pb)
    return files.SerializeToString()


def record_surface(release, target):
    from surface import describe

    pages = "".join(path.read_text() for path in release.glob("docs/*.md"))
    code = re.findall(r"```python.*?```|```.*?```|`[^`]+`", pages, re.DOTALL)
    named = set(re.findall(r"\w+", " ".join(code)))

    def is_public(owner, member):
        """As docs/python.md has it: the members that a page names, and all of a few classes'."""
        is_whole = owner.endswith((".Client", ".Timer", ".Transformer"))
        return member in named or (is_whole and member[0] != "_")

    for part, things in describe(is_public).items():
        lines = (f"{json.dumps(name)}: {json.dumps(things[name])}" for name in sorted(things))
        (target / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_files(target):
    printed = {"run": json.loads(grouphead("run", "job/job.yaml", "--out", "output", "--json"))}
    grouphead("predict", "output", "--input", "job/samples.npz", "--out", "predicted.npz")
    submit = ["submit", "job/job.yaml", "--include", "job/samples.npz"]
    with serving("--cpu-workers", "1"):
        finished = grouphead(*submit, "--set", "solver.max_iter=3").strip()
        grouphead("wait", finished)
    with serving("--no-agent"):
        queued = grouphead(*submit).strip()
        for name, job_id in ("finished", finished), ("queued", queued):
            printed[name] = json.loads(grouphead("status", job_id, "--json"))
    # A secret is not for a repository, and `serve` makes a new one.
    Path("state/admin.token").unlink()
    for name in ("output", "state"):
        shutil.copytree(name, target / name)
    shutil.copy("predicted.npz", target)
    (target / "printed.json").write_text(json.dumps(printed, indent=1) + "\n")


def main():
    source, target = Path(sys.argv[1]).resolve(), HERE / sys.argv[2]
    target.mkdir()
    socket.sethostname("host")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", PLACE.parent], check=True)
    release = shutil.copytree(source, PLACE / "grouphead", symlinks=True)
    packages = [str(release / name) for name in ("proto", "service", "worker")]
    sys.path[:0] = packages
    os.environ |= {"PYTHONPATH": os.pathsep.join(packages), "CUDA_VISIBLE_DEVICES": ""}
    if not (samples := HERE / "job/samples.npz").exists():
        pixels = np.random.default_rng(0).integers(0, 256, (10, 1, 5, 5), np.uint8)
        np.savez(samples, data=pixels, label=np.arange(10) % 3)
    shutil.copytree(HERE / "job", PLACE / "job", ignore=shutil.ignore_patterns("__pycache__"))
    os.chdir(PLACE)
    record_surface(release, target)
    record_files(target)
    (target / "api.binpb").write_bytes(api_descriptors())


if __name__ == "__main__":
    if os.environ.get("IN_NAMESPACES") != "1":
        os.environ["IN_NAMESPACES"] = "1"
        os.execvp("unshare", ["unshare", "-rmnu", sys.executable, *sys.argv])
    main()
