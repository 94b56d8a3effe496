import time

from grouphead_service.web.dashboards import cluster_dashboard
from tests.service.staging import Host
from tests.service.web.visitors import Visitor, served

TABS = ("logs", "net", "settings", "files", "files/logs/rank-0.log")


def test_each_role_sees_and_does_only_what_grpc_allows(server, visit):
    host, job = Host(server), server.submit("ann")
    host.claim(job)
    host.append("logs/rank-0.log", 0, b"a private line\n")
    public = ["/", "/queue", "/hosts", "/users", "/submit", f"/jobs/{job}", f"/compare?id={job}"]
    private = [f"/submit?copy={job}", *(f"/jobs/{job}/{tab}" for tab in TABS)]
    for name, codes in {
        None: (401, 401),
        "agent": (403, 403),
        "bob": (200, 403),
        "ann": (200, 200),
        "admin": (200, 200),
    }.items():
        for paths, code in zip((public, private), codes, strict=True):
            answers = {path: visit(name).get(path) for path in paths}
            assert {path: each.status for path, each in answers.items()} == dict.fromkeys(
                paths, code
            )
            if name not in ("ann", "admin"):
                assert not any("a private line" in each.source for each in answers.values())
    bob = visit("bob")
    assert "Tokens" not in bob.get("/users").text
    for action in "cancel", "resume", "priority", "delete":
        assert bob.post(f"/jobs/{job}/{action}", priority=1).status == 403
    for path in "/users", "/users/limits", "/tokens/revoke", "/hosts/forget":
        assert bob.post(path, name="bob", role="admin", id="ann").status == 403
    assert bob.post("/submit", yaml="a: 1", copy=job).status == 403
    assert server.client.status(job).state == "running"


def test_a_session_is_a_signed_cookie_that_ends_with_its_token(server, visit, monkeypatch):
    ann, token = visit(), server.tokens["ann"]
    assert "wrong or revoked" in ann.log_in("grouphead_wrong").text
    assert "agent role" in ann.log_in(server.tokens["agent"]).text
    assert ann.get("/jobs/a/logs?rank=1").field("then") == "/jobs/a/logs?rank=1"
    for elsewhere in "//example.invalid", "/\\example.invalid", "https://example.invalid", "/\t/x":
        assert ann.log_in(token, then=elsewhere).headers["location"] == "/"
    answer = ann.log_in(f" {token}\n", then="/hosts")
    cookie = answer.headers["set-cookie"]
    assert (answer.headers["location"], ann.get("/").status) == ("/hosts", 200)
    assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
    assert token not in cookie
    ids = {each.name: each.id for each in server.client.tokens()}
    forged = ann.headers["Cookie"].replace(ids["ann"], ids["admin"])
    assert ann.get("/", {"Cookie": forged}).status == 401
    with monkeypatch.context() as patch:
        later = time.time() + 31 * 86_400
        patch.setattr(time, "time", lambda: later)
        assert ann.get("/").status == 401
    server.client.revoke_token("ann")
    assert ann.get("/").status == 401


def test_a_form_counts_only_from_our_own_page_of_this_login(server, visit, url):
    job, ann, bob = server.submit("ann"), visit(), visit()
    ann.log_in(server.tokens["ann"])
    bob.log_in(server.tokens["bob"])
    path, csrf = f"/jobs/{job}/cancel", ann.get("/").field("csrf")
    for headers, given in [
        ({}, ""),
        ({}, "é"),
        ({}, bob.get("/").field("csrf")),
        ({"Origin": "http://127.0.0.1:1"}, csrf),
        ({"Origin": "null"}, csrf),
        ({"Sec-Fetch-Site": "same-site"}, csrf),
    ]:
        assert ann.post(path, headers, csrf=given).status == 403
    assert ann.get(path).status == 404
    assert visit().post("/login", {"Origin": "null"}, token=server.tokens["bob"]).status == 403
    assert server.client.status(job).state == "queued"
    assert ann.post(path, {"Origin": url.rstrip("/")}, csrf=csrf).status == 303
    assert server.client.status(job).state == "cancelled"
    assert "Max-Age=0" in ann.post("/logout", csrf=csrf).headers["set-cookie"]


def test_only_known_names_are_answered_and_every_answer_has_the_policy(visit):
    known = ("localhost:1", "HEAD.:80", "[::1]:80", "192.0.2.1")
    for host in *known, "other.invalid", "head.other.invalid", "127.0.0.1.invalid", "", "a@head":
        answer = visit("ann").get("/", {"Host": host})
        assert answer.status == (200 if host in known else 400)
        assert "default-src 'none'; script-src 'self';" in answer.headers["content-security-policy"]
    assert visit().post("/login", token="x" * 9000).status == 400


def test_pages_and_grpc_calls_count_against_one_rate(staging):
    server = staging.start(calls_per_second=0.001)
    with served(
        server, lambda: cluster_dashboard(server.coordinator, server.guard, b"k", [])
    ) as url:
        server.submit("ann")
        answer = Visitor(url, server.tokens["ann"]).get("/")
        assert (answer.status, int(answer.headers["retry-after"]) > 0) == (429, True)
        assert Visitor(url, server.tokens["bob"]).get("/").status == 200
