from types import SimpleNamespace

import psutil
import pytest

from grouphead.errors import InputError
from grouphead_service.addresses import find_token
from grouphead_service.coordinator.state_folder import accept_agent_token, open_coordinator
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import Role

FIRST, SECOND = "0123456789abcdef" * 2, "fedcba9876543210" * 2


@pytest.fixture
def coordinator(tmp_path):
    with open_coordinator(tmp_path / "state", CoordinatorSettings()) as opened:
        yield opened


@pytest.fixture
def give(coordinator, tmp_path):
    def give(text, encoding="utf-8"):
        (path := tmp_path / "token").write_text(text, encoding)
        accept_agent_token(coordinator, path)
        return path

    return give


@pytest.mark.parametrize(
    ("name", "kind"),
    [("home/state", "nfs4"), ("link/state", "nfs4"), ("home/local/state", None), ("homes", None)],
)
def test_only_a_folder_on_the_network_is_warned_of(tmp_path, monkeypatch, caplog, name, kind):
    (tmp_path / "home").mkdir()
    (tmp_path / "link").symlink_to("home")
    home = tmp_path.resolve() / "home"
    mounts = [("/", "ext4"), (home, "autofs"), (home, "nfs4"), (home / "local", "xfs")]
    listed = [SimpleNamespace(mountpoint=str(point), fstype=each) for point, each in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    with open_coordinator(tmp_path / name, CoordinatorSettings()):
        warning = f'"{tmp_path / name}" is on a network file system ({kind})'
        assert [warning in each for each in caplog.messages] == ([True] if kind else [])


def test_a_given_token_is_one_agents_token_however_its_file_was_saved(coordinator, give, caplog):
    for text, encoding in (FIRST, "utf-8"), (f"{FIRST}\r\n", "utf-8-sig"), (f" {FIRST}", "utf-16"):
        assert (
            coordinator.tokens.identify(find_token(None, give(text, encoding))).role is Role.AGENT
        )
    assert [token.name for token in coordinator.tokens.valid()] == ["agent-token-file"]
    assert caplog.messages == []


def test_a_replaced_token_works_until_it_is_revoked_and_never_again(coordinator, give, caplog):
    tokens = coordinator.tokens
    give(FIRST), give(SECOND)
    first = tokens.identify(FIRST).token_id
    (warning,) = caplog.messages
    assert f"grouphead token revoke {first}" in warning
    tokens.revoke(first)
    give(FIRST)
    assert "has been revoked" in caplog.messages[1]
    assert (tokens.identify(FIRST), tokens.identify(SECOND).role) == (None, Role.AGENT)


@pytest.mark.parametrize("text", ["", FIRST[:31], f"{FIRST} {SECOND}", f"{FIRST}é"])
def test_a_weak_or_garbled_token_is_refused(coordinator, give, text):
    with pytest.raises(InputError, match=r"at least 32 random ASCII .*openssl rand"):
        give(text)
    assert coordinator.tokens.valid() == []


def test_agents_are_not_given_an_admins_token(coordinator, give):
    with pytest.raises(InputError, match='holds the admin token of "ann"'):
        give(coordinator.tokens.create("ann", Role.ADMIN)[1])
