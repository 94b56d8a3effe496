"""Fetching through huggingface_hub, from a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from grouphead.errors import InputError
from grouphead.formats.hub.reading import read_hub
from tests.formats.hub import models

pytestmark = pytest.mark.slow

COMMIT = "a" * 40
REFUSED = {"gated": (403, "GatedRepo"), "absent": (401, "RepoNotFound")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")
        name, action, revision, file = [*parts[2:], "", "", ""][:4]
        folder = self.server.root / name
        self.server.asked.append(file)
        if name in REFUSED:
            self.answer(*REFUSED[name])
        elif revision not in ("", "main", COMMIT):
            self.answer(404, "RevisionNotFound")
        elif action == "resolve" and not (folder / file).exists():
            self.answer(404, "EntryNotFound")
        elif action == "resolve":
            self.answer(200, body=(folder / file).read_bytes())
        else:
            files = [
                {"type": "file", "path": path.name, "rfilename": path.name, "oid": tag(content)}
                | {"size": len(content)}
                for path in folder.iterdir()
                for content in [path.read_bytes()]
            ]
            listing = files if action == "tree" else {"id": name, "sha": COMMIT, "siblings": files}
            self.answer(200, body=json.dumps(listing).encode())

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, error="", body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": tag(body)}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.asked = tmp_path / "hub", []
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_fetched_model_is_read_again_with_no_network(hub, capfd):
    (models.write_model(hub.root / "tiny", "vit") / "pytorch_model.bin").write_bytes(b"pickle")
    first = read_hub("hf://owner/tiny")
    assert "pytorch_model.bin" not in hub.asked
    hub.shutdown()
    hub.server_close()
    capfd.readouterr()
    for source in ("hf://owner/tiny", f"hf://owner/tiny@{COMMIT}"):
        again = read_hub(source)
        assert (again.net, again.files) == (first.net, first.files)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match="not in the cache, and the hub cannot be reached"):
        read_hub("hf://owner/other")


def test_an_unknown_architecture_costs_no_download(hub):
    models.write_model(hub.root / "swin", "vit", model_type="swin")
    with pytest.raises(InputError, match="export it to ONNX"):
        read_hub("hf://owner/swin")
    assert "config.json" in hub.asked
    assert "model.safetensors" not in hub.asked


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/gated", "it is gated; accept its terms"),
        ("owner/absent", "the hub has no such model"),
        ("owner/pickled@v9", "no such model or revision"),
        ("owner/pickled", "it has no model.safetensors; pickled weights"),
        ("owner/pickled/tree/main", "write it as hf://OWNER/NAME"),
        ("owner/a..b", "not a model's name"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, name, cause):
    (models.write_model(hub.root / "pickled", "vit") / "model.safetensors").unlink()
    with pytest.raises(InputError, match=cause):
        read_hub(f"hf://{name}")
