import pytest

from grouphead.host.links import mpi_settings, nccl_settings
from grouphead.process.rendezvous.binding import RankPlacement, network_settings

_SITE = {
    "FI_PROVIDER": "verbs",
    "FI_TCP_IFACE": "ib0",
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "MPIR_CVAR_CH4_CMA_ENABLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "0",
    "MPIR_CVAR_DEVICE_COLLECTIVES": "all",
}


def test_across_hosts_only_the_order_of_sums_is_forced():
    final = _SITE | mpi_settings(_SITE, 1, 2, "eth0")
    assert {name for name in _SITE if final[name] != _SITE[name]} == {
        "MPIR_CVAR_DEVICE_COLLECTIVES"
    }


def test_one_host_keeps_its_provider_but_listens_on_loopback():
    final = _SITE | mpi_settings(_SITE, 2, 2)
    assert final["FI_PROVIDER"] == "verbs"
    assert {final[f"FI_{name}_IFACE"] for name in ("TCP", "UDP", "SOCKETS")} == {"lo"}
    assert final["UCX_TLS"] == "self,sm"


def test_an_empty_value_is_no_choice():
    ours = mpi_settings({"FI_PROVIDER": "", "FI_TCP_IFACE": ""}, 1, 2, "eth0")
    assert (ours["FI_PROVIDER"], ours["FI_TCP_IFACE"]) == ("tcp", "eth0")


@pytest.mark.parametrize(
    "site", [{"NCCL_NET": "IB"}, {"NCCL_NET_PLUGIN": "ofi"}, {"NCCL_IB_DISABLE": "0"}]
)
def test_nothing_of_ours_rules_out_the_network_that_a_host_chose(site):
    for ours in (nccl_settings(site, None), network_settings(RankPlacement(), site)):
        assert not ours.keys() & {"NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_DISABLE"}
        assert ours["NCCL_SOCKET_IFNAME"] == "=lo"
    assert nccl_settings({}, None)["NCCL_IB_DISABLE"] == "1"


def test_a_choice_in_nccls_own_file_stands(tmp_path):
    path = tmp_path / "nccl.conf"
    variables = {"NCCL_CONF_FILE": str(path)}
    path.write_text("#NCCL_SOCKET_IFNAME=ib0\n")
    assert nccl_settings(variables, "eth0") == {"NCCL_SOCKET_IFNAME": "=eth0"}
    path.write_bytes(b"# caf\xe9\r\nNCCL_SOCKET_IFNAME==ib0\r\n")
    assert nccl_settings(variables, "eth0") == {}
    assert nccl_settings(variables, None)["NCCL_SOCKET_IFNAME"] == "=lo"
