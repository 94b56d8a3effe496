"""Times all-reduce in float32 and bfloat16 between two network namespaces, over a limited link.

It needs root, and changes nothing outside the namespaces that it makes.
"""

import argparse
import json
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from tests import commands
from tests.service.namespaces import ADDRESSES, two_namespaces

NETWORK_JOB = Path(__file__).parents[1] / "configs" / "network" / "job.yaml"
_STEPS = 60


def run_across(inside: Mapping[str, Sequence[str]], job: Path, out: Path, *flags: str) -> str:
    """With a worker on each side. It gives what node 0 said."""
    words = ["run", job, "--out", out, "--device", "cpu", "--set", "resources.threads=1", *flags]
    words += ["--nodes", "2", "--head", f"{ADDRESSES['a']}:7421", "--insecure"]
    env = {"GROUPHEAD_TOKEN": secrets.token_hex(16)}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                commands.start_grouphead(*words, "--node-rank", rank, env=env, prefix=prefix)
            )
            for rank, prefix in enumerate(inside.values())
        ]
        first, _ = map(commands.finish, nodes)
    if first.returncode:
        raise SystemExit(first.stderr)
    return str(first.stderr)


def sent_bytes(prefix: Sequence[str]) -> int:
    (link,) = json.loads(
        subprocess.check_output([*prefix, "ip", "-j", "-s", "link", "show", "cable"])
    )
    return int(link["stats64"]["tx"]["bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rate", nargs="?", default="1gbit", help="as tc takes it")
    rate = parser.parse_args().rate
    with tempfile.TemporaryDirectory() as scratch, two_namespaces() as inside:
        folder = Path(scratch)
        for prefix in inside.values():
            limit = f"tc qdisc add dev cable root tbf rate {rate} burst 128kb latency 50ms"
            subprocess.run([*prefix, *limit.split()], check=True)
        said = run_across(inside, NETWORK_JOB, folder / "network")
        print(*(line for line in said.splitlines() if line.startswith("note:")), sep="\n")
        solver = {"max_iter": _STEPS, "display": 1}
        job = WORKLOADS["lenet"].write(folder / "lenet", 128, solver=solver)
        for precision in ("float32", "bfloat16"):
            before = sent_bytes(inside["b"])
            run_across(
                inside, job, folder / precision, "--set", f"all_reduce_precision={precision}"
            )
            sent = (sent_bytes(inside["b"]) - before) / _STEPS
            rows = map(json.loads, (folder / precision / "metrics.jsonl").read_text().splitlines())
            times = [row["time"] for row in rows]
            step = statistics.median(later - earlier for earlier, later in pairwise(times))
            print(f"LeNet in {precision}: {step * 1e3:.1f} ms and {sent / 1e6:.3f} MB sent a step")


if __name__ == "__main__":
    main()
