import re
import ssl

import pytest

from tests import commands
from tests.service.cluster import make_certificate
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
