"""What `serve` and `agent` refuse, and how they keep others out."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from grouphead_service import Client, UnreachableError
from grouphead_service.cli import output
from grouphead_service.cli.commands import daemons
from grouphead_service.cli.main import main
from tests.service.cluster import PATIENCE, Cluster, make_certificate
from tests.service.tiny_jobs import HeldJob


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--listen 127.0.0.1:70000", "not an address"),
        ("--tls-cert cert.pem", "go together"),
        ("--tls-cert text --tls-key text", "matching pair in PEM"),
        ("--no-agent --cpu-workers 0", "--no-agent starts none"),
        ("--gpus 0", "none is visible"),
        ("--gpus none --cpu-workers 0", "no device"),
        ("--name a/b", "cannot be a host's name"),
        ("--interface nothing0", 'no "nothing0"'),
        ("--run-as no-such-account", "no account"),
        ("--host-timeout 1", "2 or more"),
        ("--state text", 'cannot use "'),
        ("--agent-token-file text", "at least 32"),
        ("--agent-token-file missing", "missing"),
    ],
)
def test_bad_input_exits_2(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("grouphead_service.cli.output.show_engine_notices", lambda: None)
    monkeypatch.setattr("grouphead_service.cli.commands.daemons._show_service_log", lambda: None)
    Path("text").write_text("text")
    assert main(["serve", "--listen", "127.0.0.1:0", "--state", "state", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_agent_warns_of_dockers_small_shared_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    flags = dict.fromkeys(daemons.HOST_FLAGS) | {"cpu_workers": 2, "gpus": [], "sandbox": "off"}
    output.notice.cache_clear()
    with daemons.open_host(SimpleNamespace(**flags), tmp_path, "--work", 1) as host:
        assert len(host.devices) == 2
    assert "shm_size" in capsys.readouterr().err


def test_tls_a_locked_state_folder_and_no_other_port(cluster, tmp_path):
    certificate, key = make_certificate(cluster.folder, "IP:127.0.0.1")
    another, _ = make_certificate(tmp_path / "another", "IP:127.0.0.1")
    cluster.serve("--no-agent", "--tls-cert", certificate, "--tls-key", key, tls_ca=certificate)
    assert cluster.client.devices() == []
    for tls_ca in None, another:
        stranger = Client(cluster.address, cluster.token, tls_ca=tls_ca, patience=0)
        with stranger, pytest.raises(UnreachableError):
            stranger.devices()
    sockets = psutil.Process(cluster.coordinator.pid).net_connections()
    assert [each.status for each in sockets].count("LISTEN") == 1
    second = cluster.run("serve", "--listen", "127.0.0.1:0", "--state", cluster.state)
    assert (second.returncode, "another coordinator is using" in second.stderr) == (2, True)
    agent = cluster.start_agent("a", cluster.token, "--tls-ca", certificate, "--cpu-workers", "1")
    assert agent.wait(PATIENCE) == 4
    assert "--role agent" in cluster.log("a")


@pytest.mark.slow
def test_workers_run_as_another_account_and_cannot_reach_the_agents_files(unbroken):
    if os.geteuid() != 0:
        pytest.skip("only root can start workers as another account")
    # Pytest's own folders are closed to other accounts.
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(HeldJob(Path(folder))) as held,
        closing(Cluster(Path(folder, "cluster"))) as cluster,
    ):
        held.folder.chmod(0o755)
        (held.folder / "events").chmod(0o666)
        try:
            cluster.serve("--cpu-workers", "2", "--run-as", "nobody")
        except AssertionError as error:
            if "must be able to run this Python" not in str(error):
                raise
            pytest.skip('"nobody" cannot read this checkout or its Python')
        held.write_layer(
            at_step_3=f"""
            secret = {str(cluster.state / "admin.token")!r}
            output = os.path.dirname(__file__).partition("/inputs/")[0] + "/output"
            os.symlink(secret, f"{{output}}/link-{{self.shard}}")
            open(f"{{output}}/mine-{{self.shard}}", "w").close()
            store, keeper = secret.replace("admin.token", "store.db"), f"/proc/{{os.getppid()}}"
            others = secret, store, keeper + "/environ"
            tell(ids=[os.getuid(), *os.getgroups()], reads=[os.access(x, os.R_OK) for x in others])
            """
        )
        job = held.submit(cluster)
        assert cluster.weights(job) == unbroken(2)
        for event in held.events(2):
            assert event["ids"] == list(pwd.getpwnam("nobody")[2:4])
            assert event["reads"] == [False] * 3
        assert sorted(path.name for path in (cluster.folder / job).glob("*-?")) == [
            "mine-0",
            "mine-1",
        ]


@pytest.mark.slow
def test_grpcurl_finds_and_calls_the_api(cluster):
    if shutil.which("grpcurl") is None:
        pytest.skip("needs the grpcurl command")
    cluster.serve("--cpu-workers", "1", "--name", "box")

    def grpcurl(*flags, method):
        command = ["grpcurl", "-plaintext", *flags, cluster.address, method]
        environment = {"PATH": os.environ["PATH"]}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    assert "grouphead_api.v1.JobService" in grpcurl(method="list").stdout
    assert json.loads(grpcurl(method="grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    method = "grouphead_api.v1.JobService/ListHosts"
    assert "Unauthenticated" in grpcurl(method=method).stderr
    answer = grpcurl("-H", f"authorization: Bearer {cluster.token}", method=method)
    assert json.loads(answer.stdout)["hosts"][0]["name"] == "box"
