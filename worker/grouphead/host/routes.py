"""Which of this host's network interfaces leads to another host."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from grouphead.host.links import LOOPBACK


def interface_towards(hosts: Iterable[str]) -> str:
    """The interface that leads to the first of `hosts` that is elsewhere, or else loopback."""
    interfaces = {
        each.address.partition("%")[0]: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
    }
    for host in hosts:
        with suppress(OSError, KeyError):
            family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                # This only consults the routes. Nothing is sent.
                probe.connect(address)
                own = probe.getsockname()[0]
            if not ipaddress.ip_address(own).is_loopback:
                return interfaces[own]
    return LOOPBACK
