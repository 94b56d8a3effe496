"""What hosts choose for their links, between two network namespaces."""

import re

import pytest

from benchmarks import slow_link
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.slow


def with_providers(namespaces, *providers):
    pairs = zip(namespaces.items(), providers, strict=True)
    return {name: (*prefix, "env", f"FI_PROVIDER={each}") for (name, prefix), each in pairs}


def test_the_hosts_provider_carries_the_job_and_is_in_its_log(namespaces, tmp_path):
    inside = with_providers(namespaces, "sockets", "sockets")
    said = slow_link.run_across(inside, slow_link.NETWORK_JOB, tmp_path)
    assert "MPI connects the workers through libfabric/sockets\n" in said
    assert "rank 1 of 2 through libfabric/sockets" in (tmp_path / "logs/rank-1.log").read_text()
    assert re.search(r"float32: 16 MiB among 2 workers in .* GB/s\)\n.* in bfloat16: ", said)


def test_hosts_that_choose_differently_are_told(namespaces, tmp_path):
    inside = with_providers(namespaces, "sockets", "")
    with pytest.raises(SystemExit, match="libfabric/tcp on this host, but libfabric/sockets on"):
        slow_link.run_across(inside, slow_link.NETWORK_JOB, tmp_path)


def test_bfloat16_halves_the_bytes_on_the_wire(namespaces, tmp_path):
    steps, parameters = 20, 431_080
    job = WORKLOADS["lenet"].write(tmp_path, 2, solver={"max_iter": steps})
    flags = "--set", "all_reduce_precision=bfloat16"
    slow_link.run_across(namespaces, job, tmp_path / "out", *flags)
    # Of two workers, each sends half of its terms, and then half of the sums.
    sent = slow_link.sent_bytes(namespaces["b"]) / steps
    assert 2 * parameters < sent < 2.2 * parameters
