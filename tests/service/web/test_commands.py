import re
import signal
import socket
import ssl

import pytest

from tests import commands
from tests.service.cluster import kill, make_certificate
from tests.service.web.test_folders import write_run
from tests.service.web.visitors import Visitor

pytestmark = pytest.mark.slow


def test_beyond_loopback_both_commands_refuse_to_start_without_tls(tmp_path):
    serve = "serve", "--no-agent", "--state", tmp_path / "state", "--listen=0", "--web=0.0.0.0:0"
    for words in serve, ("web", tmp_path, "--listen=0.0.0.0:0"):
        with commands.start_grouphead(*words, cwd=tmp_path) as process:
            result = commands.finish(process)
        assert (result.returncode, "needs TLS" in result.stderr) == (2, True)


def test_web_with_tls_asks_for_its_token_and_ends_at_a_signal(tmp_path):
    write_run(tmp_path / "runs/first")
    chain, key = make_certificate(tmp_path, "IP:127.0.0.1")
    words = "web", "runs", "--listen=0", "--login", "--tls-cert", chain, "--tls-key", key
    with commands.start_grouphead(*words, cwd=tmp_path) as process:
        token, url = process.stderr.readline().split()[-1], process.stdout.readline().split()[-1]
        reader = Visitor(url, tls=ssl.create_default_context(cafile=chain))
        assert reader.get("/").status == 401
        assert re.fullmatch("__Host-.*; Secure", reader.log_in(token).headers["set-cookie"])
        assert "first" in reader.get("/").text
        process.terminate()
        result = commands.finish(process)
    assert (result.returncode, result.stderr) == (0, "")


def test_serve_uses_its_certificate_for_the_dashboard_and_stops_with_a_browser_connected(cluster):
    chain, key = make_certificate(cluster.folder, "IP:127.0.0.1")
    cluster.serve("--no-agent", "--web=0", "--tls-cert", chain, "--tls-key", key, tls_ca=chain)
    url, port = re.search(r"https://127.0.0.1:(\d+)/", cluster.log("serve")).group(0, 1)
    with socket.create_connection(("127.0.0.1", int(port))):
        admin = Visitor(url, cluster.token, ssl.create_default_context(cafile=chain))
        assert "No hosts yet" in admin.get("/hosts").text
        assert kill(cluster.coordinator, signal.SIGTERM) == 0
    assert "Traceback" not in cluster.log("serve")
    assert (cluster.state / "session.key").stat().st_mode & 0o077 == 0
