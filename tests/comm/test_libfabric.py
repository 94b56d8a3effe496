"""Settings on which the real MPICH would abort, crash or hang."""

import subprocess
import sys

import pytest

from grouphead.comm import libfabric
from grouphead.errors import InputError
from tests import commands

_PROGRAM = """
import sys
from grouphead.comm import mpi
from grouphead.errors import InputError
try:
    mpi.MpiCommunicator()
except InputError as error:
    sys.exit(str(error))
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("MPIR_CVAR_CH4_NETMOD", "ofi")
    monkeypatch.setenv("FI_PROVIDER", "tcp")
    libfabric.network.cache_clear()
    yield
    libfabric.network.cache_clear()


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [("MPIR_CVAR_CH4_NETMOD", "tcp", "use ofi or ucx"), ("FI_TCP_IFACE", "absent0", "one of lo")],
)
def test_a_bad_value_is_named(name, value, fix, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f'{name} is "{value}".*{fix}'):
        libfabric.network()


def test_hosts_must_have_a_provider_in_common():
    # A released worker says nothing of its own.
    for first in ("", "libfabric/tcp", "libfabric/tcp or libfabric/verbs"):
        libfabric.require_same_network(first)
    with pytest.raises(InputError, match="libfabric/tcp on this host, but libfabric/verbs on"):
        libfabric.require_same_network("libfabric/verbs")


@pytest.mark.parametrize(
    ("local", "expected"),
    [(1, ["libfabric/tcp"]), (2, ["shared memory", "libfabric/tcp"]), (4, ["shared memory"])],
)
def test_transports_follow_from_where_the_ranks_are(local, expected, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_WORKER_LOCAL_SIZE", str(local))
    assert libfabric.transports(4) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "cause"), [("vrebs", "no such provider"), ("shm", "cannot reach other hosts")]
)
def test_mpi_is_not_started_with_a_provider_that_cannot_serve(provider, cause):
    env = commands.environment({"FI_PROVIDER": provider, "PMI_SIZE": "2"})
    done = subprocess.run([sys.executable, "-c", _PROGRAM], env=env, capture_output=True, text=True)
    assert done.stderr.startswith(f'FI_PROVIDER is "{provider}"')
    assert cause in done.stderr
