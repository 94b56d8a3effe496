"""The meeting alone, with each rank on a thread of this process."""

import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from grouphead.errors import InputError, LostRankError, TokenError
from grouphead.process.rendezvous.torchrun.hub import seat_of
from grouphead.process.rendezvous.torchrun.link import HubLink
from grouphead.process.rendezvous.torchrun.messages import Admission, Applicant, Greeting
from grouphead.process.rendezvous.torchrun.variables import Torchrun
from grouphead_api.v1 import jobs_pb2
from tests.process.rendezvous.torchrun.by_hand import free_port
from tests.service.cluster import until


def applicant(rank, host="a", cores="all", out="out"):
    return Applicant(
        rank=rank, job={"--out": out}, host_name=host, host=host, cores=cores, agent="", restarts=0
    )


class Ranks:
    def __init__(self, pool):
        self.port, self.stop, self.links, self._pool = free_port(), threading.Event(), [], pool

    def join(self, rank, size=2, token="secret", seconds=60, store=None, **facts):
        port = store.server_address[1] if store else self.port
        given = Torchrun(rank, size, address="localhost", port=port, agent_holds_port=bool(store))
        self.links.append(link := HubLink(given, applicant(rank, **facts), token))
        return self._pool.submit(link.join, seconds, self.stop)

    def listeners(self):
        found = psutil.Process().net_connections("tcp")
        return [c.laddr.ip for c in found if c.status == "LISTEN" and c.laddr.port == self.port]


class Store(socketserver.StreamRequestHandler):
    """Stands in for the TCPStore of torchrun's agent, which tests/deploy/ has."""

    def handle(self):
        assert (self.number(1), self.number(4)) == (0, 0x3C85F7CE)
        values = self.server.values
        while command := self.number(1):
            keys = [self.text() for _ in range(self.number(8) if command == 5 else 1)]
            if command == 1:
                values[keys[0]] = self.text()
            elif command == 3:
                self.server.reads += 1
                self.wfile.write(len(values[keys[0]]).to_bytes(8, sys.byteorder) + values[keys[0]])
            else:
                self.wfile.write(bytes([not values.keys() >= set(keys)]))

    def number(self, size):
        return int.from_bytes(self.rfile.read(size), sys.byteorder)

    def text(self):
        return self.rfile.read(self.number(8))


@pytest.fixture
def store():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Store) as server:
        server.values, server.reads = {}, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def ranks():
    with ThreadPoolExecutor(8) as pool:
        yield (group := Ranks(pool))
        group.stop.set()
    for link in group.links:
        link.close()


def test_strangers_are_turned_away_and_the_group_still_forms(ranks):
    first = ranks.join(0)
    assert until(ranks.listeners) == ["127.0.0.1"]
    for junk in b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "ending", "failure": ""}\n', b"\xff\n":
        with socket.create_connection(("127.0.0.1", ranks.port)) as stranger:
            stranger.sendall(junk)
            [greeting] = stranger.makefile("rb").readlines()
            assert b"secret" not in greeting
    for token in "another", "":
        with pytest.raises(TokenError, match="the same GROUPHEAD_TOKEN"):
            ranks.join(1, token=token).result()
    with pytest.raises(InputError, match="its --out is 'other', but rank 0's is 'out'"):
        ranks.join(1, out="other").result()
    with pytest.raises(InputError, match="already in use; give each job a MASTER_PORT"):
        ranks.join(0).result()
    assert ranks.join(1).result().group == first.result().group
    assert ranks.listeners() == []


def test_a_restarted_rank_passes_by_whatever_has_the_last_rounds_port(store, ranks):
    first_round = [ranks.join(rank, store=store) for rank in (1, 0)]
    old = first_round[0].result().group
    # A job with the very same command now waits for its rank 1 at the port that the store names.
    bystander = ranks.join(0)
    until(ranks.listeners)
    [key] = store.values
    store.values[key], store.reads = f"127.0.0.1 {ranks.port} {old}".encode(), 0
    early = ranks.join(1, store=store)
    until(lambda: store.reads > 1)
    assert ranks.join(0, store=store).result().group == early.result().group != old
    assert not bystander.done()


def test_a_hub_without_the_token_is_not_joined(ranks):
    with socket.create_server(("127.0.0.1", ranks.port)) as listener:
        joining = ranks.join(1)
        with listener.accept()[0] as line:
            for message in Greeting(group="0" * 16, challenge="c"), Admission(proof="0" * 64):
                line.sendall(message.model_dump_json().encode() + b"\n")
            with pytest.raises(TokenError, match="does not have this rank's token"):
                joining.result()


def test_of_two_with_one_rank_one_is_refused_and_the_missing_rank_is_named(ranks):
    waiting = [ranks.join(0, size=3), ranks.join(1, size=3), ranks.join(1, size=3)]
    [refused] = until(lambda: [each for each in waiting if each.done()])
    assert "is rank 1 already" in str(refused.exception())
    waiting.remove(refused)
    ranks.links[0]._give_up()
    for each in waiting:
        with pytest.raises(LostRankError, match=r"rank\(s\) 2 of 3 did not come"):
            each.result()


def test_no_rank_waits_past_its_timeout_or_a_stop(ranks):
    with pytest.raises(LostRankError, match=r"rank 1 could not join .* within 0\.1 s"):
        ranks.join(1, seconds=0.1).result()
    ranks.stop.set()
    assert isinstance(ranks.join(0).exception(), KeyboardInterrupt)


def test_all_hear_the_first_failure(ranks):
    for each in [ranks.join(1), ranks.join(0)]:
        each.result()
    for link, message in zip(ranks.links, ("first", "second"), strict=True):
        assert link.report(jobs_pb2.Failure(message=message)).message == "first"


@pytest.mark.parametrize("gone", [0, 1])
def test_a_rank_that_goes_without_a_word_is_named_to_the_other(ranks, gone):
    for each in [ranks.join(0), ranks.join(1)]:
        each.result()
    ranks.links.pop(gone).close()
    failure = ranks.links[0].verdict.result(60)
    assert (failure.kind, failure.rank) == (jobs_pb2.FAILURE_KIND_LOST, gone)


def test_hosts_may_hold_ranks_in_any_order():
    places = [("a", "0"), ("a", "1"), ("b", "0"), ("a", "0")]
    members = [applicant(rank, *place) for rank, place in enumerate(places)]
    seat = seat_of(3, members, ["::1", "::1", "192.0.2.2", "::1"], "0" * 16)
    assert (seat.host_sizes, seat.host, seat.peers) == ([2, 1, 1], 2, ["192.0.2.2"])
    assert (seat.local_rank, seat.local_size, seat.core_sharers) == (2, 3, 2)
