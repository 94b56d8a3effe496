"""A coordinator under load: `python -m benchmarks.load [--seconds 60] [--rate 2]`.

A real `grouphead serve` keeps its state on disk, in a temporary folder. All the stored jobs begin
in the queue. Simulated hosts, in a second process, keep the devices full and finish a few jobs a
second. Clients, in a third, each make `--rate` calls a second, of which a fifth are submits.
Dashboards, in a fourth, refresh their pages, and a job of a million rows is opened.
The times of scheduling passes come from its metrics. It exits 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load import dashboards, hosts
from benchmarks.load.clients import User, Users
from grouphead_api.connection import Endpoint
from grouphead_service import Client

MAX_CALL_SECONDS, MAX_PASS_SECONDS = 0.05, 0.1
MAX_PAGE_SECONDS, MAX_CHART_SECONDS = 0.2, 1.0
_LARGE_ROWS = 1_000_000
_SUBMIT_SHARE = 0.2
_SETTLING_SECONDS = 3.0


class Coordinator:
    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        assert process.stdout is not None
        line, log = process.stdout.readline(), (folder / "log").read_text()
        if not line:
            sys.exit(log)
        self.address, self._state = line.split()[-1], folder / "state"
        self._metrics, self.web = re.findall(r"http://\S+", log)
        self.token = (self._state / "admin.token").read_text().strip()
        self.admin = Client(self.address, self.token)

    def write_many_rows(self) -> Path:
        with (rows := self._state.parent / "rows").open("wb") as stream:
            for start in range(1, _LARGE_ROWS, 10_000):
                stream.write(hosts.metric_rows(range(start, min(start + 10_000, _LARGE_ROWS))))
            stream.write(b'{"step": %d, "phase": "train", "loss": 0.1234}\n' % _LARGE_ROWS)
        return rows

    def metrics_of(self, job_id: str) -> Path:
        return self._state / "jobs" / job_id / "metrics.jsonl"

    def has_all(self, histories: dict[str, Path]) -> bool:
        files = ((self.metrics_of(job), rows) for job, rows in histories.items())
        return all(
            own.exists() and own.stat().st_size == rows.stat().st_size for own, rows in files
        )

    def figures(self) -> Counter[str]:
        """Its metrics by name, summed over all labels but a bucket's bound or a job's state."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self._metrics) as response:
            families = text_string_to_metric_families(response.read().decode())
        figures = Counter[str]()
        figures["time"] = time.monotonic()
        for sample in (sample for family in families for sample in family.samples):
            label = sample.labels.get("le") or sample.labels.get("state", "")
            figures[f"{sample.name.removeprefix('grouphead_')} {label}".strip()] += sample.value
        return figures


@contextmanager
def _serving() -> Iterator[Coordinator]:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        ports = "--listen=0", "--metrics=0", "--web=0"
        words = ["serve", "--no-agent", *ports, f"--state={name}/state"]
        command = [sys.executable, "-m", "grouphead_service", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield Coordinator(process, Path(name))
            finally:
                process.kill()


@contextmanager
def _hosts_attached(
    coordinator: Coordinator, arguments: argparse.Namespace, histories: dict[str, Path]
) -> Iterator[None]:
    token = coordinator.admin.create_token("hosts", "agent")[1]
    shape = arguments.agents, arguments.devices, arguments.job_seconds, histories
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=hosts.simulate, args=(coordinator.address, token, *shape))
    process.start()
    try:
        while process.is_alive() and coordinator.figures()["host_attached"] < arguments.agents:
            time.sleep(0.5)
        while process.is_alive() and not coordinator.has_all(histories):
            time.sleep(0.5)
        # Otherwise the coordinator's syncs would wait for those large files.
        os.sync()
        time.sleep(_SETTLING_SECONDS)
        yield
        if not process.is_alive():
            sys.exit("the simulated hosts failed")
    finally:
        process.kill()


async def _measure(coordinator: Coordinator, arguments: argparse.Namespace) -> bool:
    shared, users, count = Users(), [], arguments.clients
    logins, loop = [], asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        browsers = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        browsers.submit(os.getpid)
        for number in range(count):
            channel = await stack.enter_async_context(Endpoint(coordinator.address).aio_channel())
            token = coordinator.admin.create_token(f"user-{number}")[1]
            users.append(User(shared, channel, token, number))
            logins.append((f"user-{number}", token))
        shares = (len(range(number, arguments.jobs, count)) for number in range(count))
        await asyncio.gather(*map(User.fill, users, shares))
        sent, found, histories = shared.ids[0], shared.ids[-1], {}
        if arguments.dashboards:
            # The first job sends its rows as a real one does. The last has them as if from before.
            histories[sent] = rows = coordinator.write_many_rows()
            coordinator.admin.set_priority(sent, 1)
            coordinator.admin.cancel(found)
            coordinator.metrics_of(found).parent.mkdir(parents=True)
            coordinator.metrics_of(found).hardlink_to(rows)
        logins = [logins[index % count] for index in range(arguments.dashboards)]
        with _hosts_attached(coordinator, arguments, histories):
            before = coordinator.figures()
            # A pause of this process would pass for the coordinator's.
            gc.disable()
            calling = arguments.seconds, arguments.rate, _SUBMIT_SHARE
            browsing = coordinator.web, coordinator.token, logins, sent, arguments.seconds
            pages, *_ = await asyncio.gather(
                loop.run_in_executor(browsers, dashboards.browse, *browsing),
                *(user.keep_calling(*calling) for user in users),
            )
            after = coordinator.figures()
            cold = logins and dashboards.open_chart(coordinator.web, coordinator.token, found)
    _describe(arguments, after, after - before)
    met = [_report(*each, MAX_CALL_SECONDS) for each in sorted(shared.seconds.items())]
    if charts := pages.pop(dashboards.CHART, None):
        for kind, seconds in sorted(pages.items()):
            _report(f"  page of {kind}", seconds)
        met.append(_report("all pages", [*chain(*pages.values())], MAX_PAGE_SECONDS))
        met.append(_report(dashboards.CHART, charts, MAX_CHART_SECONDS))
        print(f"the same as after a restart, with only the hosts at work: {cold[0][1]:.1f} s")
    return all([*met, _report_passes(after)])


def _describe(arguments: argparse.Namespace, state: Counter[str], change: Counter[str]) -> None:
    seconds = change["time"]
    print(
        f"{arguments.jobs:,} jobs stored, {arguments.agents} agents of {arguments.devices} devices,"
        f" {arguments.clients} clients at {arguments.rate:g} calls/s each, "
        f"{arguments.dashboards} dashboards, for {seconds:.0f} s\n"
        f"at the end: {state['jobs queued']:,.0f} queued, {state['jobs running']:,.0f} running, "
        f"{state['jobs succeeded']:,.0f} succeeded, {state['attempt_failures_total']:.0f} failed\n"
        f"coordinator: {change['calls_total'] / seconds:,.0f} calls/s besides heartbeats, "
        f"{change['process_cpu_seconds_total'] / seconds:.0%} of a core, "
        f"{state['process_resident_memory_bytes'] / 2**20:,.0f} MiB"
    )


def _report(name: str, seconds: list[float], target: float | None = None) -> bool:
    aim = f" (target {target * 1000:g})" if target else ""
    median, tail, longest = np.percentile(seconds, [50, 99, 100]) * 1000
    print(
        f"{name}: {len(seconds):,} calls, median {median:.1f} ms, 99th percentile {tail:.1f} ms"
        f"{aim}, longest {longest:.1f} ms"
    )
    return not target or bool(tail <= target * 1000)


def _report_passes(figures: Counter[str]) -> bool:
    """All passes count, also those that filled the empty cluster."""
    count, bucket = figures["scheduling_seconds_count"], "scheduling_seconds_bucket "
    full = (name for name in figures if name.startswith(bucket) and figures[name] == count)
    bound = min(float(name.removeprefix(bucket)) for name in full)
    mean = figures["scheduling_seconds_sum"] / count
    print(
        f"scheduling: {count:,.0f} passes, mean {mean * 1000:.1f} ms, "
        f"all within {bound * 1000:g} ms (target {MAX_PASS_SECONDS * 1000:g})"
    )
    return bound <= MAX_PASS_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.load", description=__doc__)
    add = parser.add_argument
    add("--jobs", type=int, default=10_000)
    add("--agents", type=int, default=100)
    add("--devices", type=int, default=8, help="of each agent")
    add("--clients", type=int, default=50)
    add("--dashboards", type=int, default=50, help="open in browsers")
    add("--rate", type=float, default=2, help="each client's calls a second")
    add("--seconds", type=float, default=60)
    add("--job-seconds", type=float, default=60, help="the mean length of a job")
    arguments = parser.parse_args()
    with _serving() as coordinator:
        return 0 if asyncio.run(_measure(coordinator, arguments)) else 1


if __name__ == "__main__":
    sys.exit(main())
