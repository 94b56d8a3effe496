import asyncio
import shutil
import socket
import ssl
from urllib.parse import urlsplit

import pytest

from grouphead.errors import InputError
from grouphead_service import Client
from grouphead_service.addresses import Address, Certificate
from grouphead_service.coordinator.metrics import serve_metrics
from grouphead_service.rpc.server import Server
from grouphead_service.web.dashboards import cluster_dashboard
from grouphead_service.web.server import serving
from tests.service.cluster import make_certificate


def presented(port):
    """The certificate that a new connection gets."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)) as link:
        return ssl.DER_cert_to_PEM_cert(link.getpeercert(binary_form=True))


def test_every_port_takes_a_renewed_pair_and_none_a_broken_one(server, tmp_path, caplog):
    old, new = (make_certificate(tmp_path / name, "IP:127.0.0.1") for name in ("old", "new"))
    chain, key = (shutil.copy(path, tmp_path / path.name) for path in old)
    certificate, anywhere = Certificate(chain, key), Address("127.0.0.1", 0)
    app = cluster_dashboard(server.coordinator, server.guard, b"k" * 32, [])

    def renew(address, *http_ports):
        def all_present(pair):
            return {presented(port) for port in (address.port, *http_ports)} == {
                pair[0].read_text()
            }

        with Client(str(address), server.tokens["ann"], tls_ca=old[0], patience=0) as connected:
            assert connected.devices() == []
            assert all_present(old)
            for spoil in (
                lambda: chain.write_text(new[0].read_text()[:200]),
                lambda: shutil.copy(new[0], chain),
                key.unlink,
                key.touch,
            ):
                caplog.clear()
                spoil()
                assert all_present(old)
                assert caplog.text.count("the old certificate stays in use") == 1
            shutil.copy(new[1], key)
            assert all_present(new)
            assert connected.devices() == []
        with Client(str(address), server.tokens["ann"], tls_ca=new[0]) as client:
            assert client.devices() == []

    async def serve():
        rpcs = Server(server.coordinator)
        address = rpcs.listen(anywhere, certificate.credentials())
        async with (
            serve_metrics(server.coordinator, rpcs.guard, anywhere, certificate) as metrics,
            serving(app, anywhere, certificate) as url,
            rpcs.running(),
        ):
            await asyncio.to_thread(renew, address, metrics.port, urlsplit(url).port)

    server.within(serve())


def test_a_pair_that_does_not_match_is_refused_at_the_start(tmp_path):
    one, other = (make_certificate(tmp_path / name, "IP:127.0.0.1") for name in "ab")
    with pytest.raises(InputError, match="give a matching pair"):
        Certificate(one[0], other[1])
