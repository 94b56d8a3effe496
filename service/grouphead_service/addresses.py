"""Addresses, tokens and certificates as users give them. Only loopback may go without TLS."""

import ipaddress
import logging
import os
import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc

from grouphead.errors import InputError
from grouphead.spec.files import StrPath, expand_path, read_text, require_file
from grouphead_api.connection import ADDRESS_VARIABLE, Endpoint
from grouphead_service.errors import DeniedError

_LOG = logging.getLogger("grouphead_service")

_ADDRESS = re.compile(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]{1,253}))?:)?([0-9]{1,5})")
_TOKEN = re.compile(r"[!-~]{1,256}")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """A port alone is one of loopback."""
        found = _ADDRESS.fullmatch(text.strip())
        if found is None or int(found[3]) > 65_535:
            raise InputError(
                f"{text[:300]!r} is not an address; write HOST:PORT, as in 127.0.0.1:7420 or "
                "[::1]:7420"
            )
        return cls(found[1] or found[2] or "127.0.0.1", int(found[3]))

    @property
    def is_loopback(self) -> bool:
        """Of names, only "localhost" is trusted to stay so."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def find_endpoint(address: str | None, tls_ca: StrPath | None, insecure: bool) -> Endpoint:
    """Where the coordinator is. The environment supplies what is not given."""
    if not (address := address or os.environ.get(ADDRESS_VARIABLE)):
        raise InputError(f"which coordinator? Set {ADDRESS_VARIABLE} or --address to its HOST:PORT")
    place = Address.parse(address)
    if insecure and tls_ca:
        raise InputError("--insecure and --tls-ca contradict each other; give one of them")
    if not insecure and (ca_file := tls_ca or os.environ.get("GROUPHEAD_TLS_CA")):
        return Endpoint(str(place), _checked_authority(expand_path(ca_file).absolute()))
    if insecure or is_tls_waived() or place.is_loopback:
        return Endpoint(str(place))
    if (system := ssl.get_default_verify_paths().cafile) is None:
        raise InputError(f"{place} is dialled by TLS; name its certificate's issuer with --tls-ca")
    return Endpoint(str(place), Path(system))


def is_tls_waived() -> bool:
    return os.environ.get("GROUPHEAD_INSECURE", "").strip().lower() in ("1", "true", "yes")


def find_token(token: str | None, token_file: StrPath | None = None) -> str:
    if found := given_token(token, token_file):
        return found
    raise DeniedError(
        "there is no token; set GROUPHEAD_TOKEN, or use --token-file. The first is admin.token "
        "in the coordinator's state folder, and `grouphead token create` makes others"
    )


def given_token(token: str | None, token_file: StrPath | None) -> str | None:
    if token is None and token_file is None:
        token = os.environ.get("GROUPHEAD_TOKEN") or None
        token_file = os.environ.get("GROUPHEAD_TOKEN_FILE") or None
    if token is None and token_file is not None:
        token = read_text(token_file)
    if not token or not token.strip():
        return None
    if not _TOKEN.fullmatch(token.strip()):
        raise DeniedError("the token is not valid: it must be one word of ASCII; copy it again")
    return token.strip()


def _checked_authority(path: Path) -> Path:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f'"{path}" holds no certificate; give one in PEM form') from None
    except OSError as error:
        raise InputError(f'cannot read the certificate "{path}": {error.strerror}') from None
    return path


class _KeyPair:
    def __init__(self, key: bytes, chain: bytes) -> None:
        self.for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)])
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _as_file(chain) as chain_file, _as_file(key) as key_file:
            self.context.load_cert_chain(chain_file, key_file, password="")


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` takes only paths, and the user's files may have changed since they were read."""
    with os.fdopen(os.memfd_create("pem"), "wb", buffering=0) as stream:
        stream.write(content)
        yield f"/proc/self/fd/{stream.fileno()}"


class Certificate:
    """Two PEM files. Each new connection has them read again, so a renewal needs no restart."""

    def __init__(self, chain: Path, key: Path) -> None:
        self.chain, self.key = chain, key
        require_file(chain)
        require_file(key)
        self._lock = threading.Lock()
        self._seen = self._read()
        self._pair = self._checked(self._seen)

    def credentials(self) -> grpc.ServerCredentials:
        served = self._pair

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self._current()
            return None if served is before else served.for_grpc

        # None means no change, which gRPC documents and its type stubs lack.
        return grpc.dynamic_ssl_server_credentials(served.for_grpc, renewed)  # type: ignore[arg-type]

    def context(self) -> ssl.SSLContext:
        """For a server of HTTP. OpenSSL calls back even for a client that sends no name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = lambda link, *_: setattr(link, "context", self._current().context)
        return context

    def _current(self) -> _KeyPair:
        with self._lock:
            if (seen := self._read()) != self._seen:
                self._seen = seen
                try:
                    self._pair = self._checked(seen)
                    _LOG.info('new connections get the renewed certificate "%s"', self.chain)
                except InputError as error:
                    _LOG.warning("the old certificate stays in use: %s", error)
            return self._pair

    def _read(self) -> tuple[bytes, bytes] | str:
        """The key and the chain, or why they cannot be read."""
        try:
            return self.key.read_bytes(), self.chain.read_bytes()
        except OSError as error:
            return f"{error.filename}: {error.strerror}"

    def _checked(self, seen: tuple[bytes, bytes] | str) -> _KeyPair:
        """gRPC would say of a bad pair only that it cannot listen."""
        reason: object = seen
        if not isinstance(seen, str):
            try:
                return _KeyPair(*seen)
            except OSError as error:
                reason = error.strerror
        raise InputError(
            f'cannot use the certificate "{self.chain}" with the key "{self.key}" '
            f"({reason}); give a matching pair in PEM form, with no passphrase"
        )


def require_privacy(address: Address, certificate: Certificate | None, insecure: bool) -> None:
    if not (address.is_loopback or certificate or insecure):
        raise InputError(
            f"{address} is not loopback, so it needs TLS: give --tls-cert and --tls-key. Or give "
            "--insecure, by which anyone on the network can read tokens and then run code"
        )
