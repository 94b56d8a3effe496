"""One job on two agents: in network namespaces over TLS, and on GPUs."""

import json

import pytest

from tests import commands
from tests.service.cluster import make_certificate, own_pid, until
from tests.service.namespaces import ADDRESSES, ip
from tests.service.tiny_jobs import assert_same_to_rounding

pytestmark = pytest.mark.slow


def test_a_job_spans_namespaces_over_tls_and_outlasts_a_cut_link(
    namespaces, cluster, held, unbroken
):
    certificate, key = make_certificate(cluster.folder, f"IP:{ADDRESSES['a']}")
    cluster.address, cluster.env["GROUPHEAD_TLS_CA"] = f"{ADDRESSES['a']}:0", str(certificate)
    flags = "--no-agent", "--tls-cert", certificate, "--tls-key", key, "--host-timeout", "4"
    for flag in "--listen", "--metrics":
        words = "serve", "--listen", "127.0.0.1:0", flag, cluster.address, "--state", cluster.state
        refused = commands.run_grouphead(*words, prefix=namespaces["a"])
        assert (refused.returncode, "needs TLS" in refused.stderr) == (2, True)
    cluster.serve(*flags, prefix=namespaces["a"])

    def ask(*words):
        result = cluster.run(*words, "--json", env=cluster.env, prefix=namespaces["b"])
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    token = ask("token", "create", "hosts", "--role", "agent")["token"]
    for name, prefix in namespaces.items():
        cluster.start_agent(name, token, "--cpu-workers", "1", prefix=prefix)
        until(lambda: f"{name} attached" in cluster.log("serve"))  # noqa: B023
    job = ask("submit", held.folder / "job.yaml")["id"]
    first, second = (set(event["shared_memory"]) for event in held.events(2))
    assert first.isdisjoint(second)
    until(lambda: any(cluster.state.glob("jobs/*/checkpoints/*")))
    ip(namespaces["b"], "link set cable down")
    held.release()
    until(lambda: "queued again" in cluster.log("serve"))
    ip(namespaces["b"], "link set cable up")
    status = ask("wait", job)
    assert (status["attempt"], [worker["host"] for worker in status["workers"]]) == (2, ["a", "b"])
    ask("download", job, held.out)
    assert (held.out / "weights.safetensors").read_bytes() == unbroken(2)
    assert_same_to_rounding(unbroken(2), unbroken(1))
    assert cluster.workers() == []


def test_nccl_spans_two_agents_with_its_id_relayed(cluster, held, emulated_gpus):
    machine = emulated_gpus(2)
    cluster.env = machine.env
    cluster.serve("--gpus", "1", "--name", "a").add_agent("b", "--gpus", "0")
    held.write_layer(at_step_3="pass")
    assert held.run(env=machine.env).returncode == 0
    for entry in machine.log.iterdir():
        entry.unlink()
    held.write_layer(at_step_3="tell(interface=os.environ['NCCL_SOCKET_IFNAME']); hold()")
    job = held.submit(cluster)
    told = held.events(2)
    workers = cluster.reach(job, lambda job: all(each.pid for each in job.workers)).workers
    # Each sandbox counts its processes from 1, so two may have one id.
    expected = {(own_pid(each.pid), card) for each, card in zip(workers, (1, 0), strict=True)}
    assert {(pid, card) for pid, cards in machine.touched().items() for card in cards} == expected
    held.release()
    weights = cluster.weights(job)
    assert [(worker.host, worker.device) for worker in workers] == [
        ("a", "cuda:1"),
        ("b", "cuda:0"),
    ]
    assert [event["interface"] for event in told] == ["=lo", "=lo"]
    assert weights == (held.out / "weights.safetensors").read_bytes()
