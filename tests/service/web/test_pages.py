import html
import http.client
import json
import re
from contextlib import closing

import pytest

from grouphead_api.connection import bearer
from grouphead_api.v1.jobs_pb2 import ListHostsRequest
from grouphead_service.status import UserLimits
from tests.service.cluster import until
from tests.service.staging import SECONDS, Host
from tests.service.tiny_jobs import job_spec

MARKUP = "\"'><img/src=x></pre>{{7*7}}&amp;"

JOB = """\
name: {name}
net:
  layers:
    - {{name: {name}, type: InnerProduct, num_output: 2}}
data:
  train: {{format: npz, path: /data/train.npz}}
batch_size: 8
tags: [{name}]
solver: {{base_lr: {rate}, max_iter: 4}}
"""


def submit(visitor, name="job", rate=0.1):
    answer = visitor.post("/submit", yaml=JOB.format(name=json.dumps(name), rate=rate))
    assert answer.status == 303, answer.text
    return answer.headers["location"].removeprefix("/jobs/")


def rows(*values):
    return "".join(f"{json.dumps(each)}\n" for each in values).encode()


def test_a_job_is_followed_from_the_queue_to_its_failure(server, visit):
    ann = visit("ann")
    assert "No jobs yet" in ann.get("/").text
    job = submit(ann)
    assert "No known cluster could hold it" in ann.get("/queue").text
    host = Host(server)
    host.claim(job)
    host.train(step=2, loss=0.25, test=[{"name": "accuracy", "value": 0.75}])
    losses = ({"step": n, "phase": "train", "loss": v} for n, v in [(1, 5), (2, 0), (4, 2.5)])
    host.append("metrics.jsonl", 0, rows(*losses))
    host.append("logs/rank-0.log", 0, b"10%\r\x1b[1m99%\n\xff")
    host.state.use.add(slot=0, percent=63, memory_used=3 << 29, memory_total=16 << 30)
    host.report()
    until(lambda: "cpu job ann 63% 1.5 GiB of 16.0 GiB cpu free" in ann.get("/hosts").text)
    hosts = server.jobs.ListHosts(ListHostsRequest(), SECONDS, bearer(server.tokens["bob"])).hosts
    use = [(each.percent, each.memory_used, each.job_id) for each in hosts[0].devices]
    assert use == [(63, 3 << 29, job), (0, 0, "")]
    assert "Running 1 Queued 0 CPU workers in use 1 of 2 Hosts 1" in ann.get("/").text
    page = ann.get(f"/jobs/{job}")
    assert "Step 2 of 4 Train loss 0.25 Test accuracy 0.75" in page.text
    # The plot is 400 by 200, for steps 0 to 4 and losses 0 to 5.
    assert 'd="M100,0 200,200 400,100"' in page.source
    assert ">99%\n\ufffd</pre>" in ann.get(f"/jobs/{job}/logs").source
    host.finish(failure={"kind": "FAILURE_KIND_ERROR", "message": "oops", "detail": "Traceback"})
    host.exit()
    assert "oops Traceback" in ann.get(f"/jobs/{job}").text
    assert "Traceback" not in visit("bob").get(f"/jobs/{job}").text
    assert "whole number" in ann.post(f"/jobs/{job}/resume", max_iter="1e99").text
    assert ann.post(f"/jobs/{job}/resume", max_iter=9).status == 303
    assert ann.post(f"/jobs/{job}/priority", priority=7).status == 303
    assert ((status := server.client.status(job)).max_iter, status.priority) == (9, 7)
    assert "first cancel it" in ann.post(f"/jobs/{job}/delete").text


def test_users_text_stays_text_and_their_files_cannot_run(server, visit):
    ann, host = visit("ann"), Host(server)
    job = submit(ann, MARKUP)
    host.claim(job)
    host.train(step=1, test=[{"name": MARKUP, "value": 1}], data_summary=MARKUP)
    host.append("metrics.jsonl", 0, rows({"step": 1, "phase": "test", MARKUP[1:]: 1}))
    host.append("logs/rank-0.log", 0, MARKUP.encode())
    for name in "report.html", "a.html", "a.svg", "a.js", f"{MARKUP}.txt":
        host.upload(name, b"<script>1</script>")
    tabs = (f"/jobs/{job}{tab}" for tab in ("", "/logs", "/net", "/settings", "/files"))
    for path in "/", "/queue", "/hosts", f"/compare?id={job}", f"/submit?copy={job}", *tabs:
        page = ann.get(path)
        assert (page.status, "<img/" in page.source) == (200, False)
        assert MARKUP[2:] in page.text
    kinds = {}
    for link in re.findall(r'href="([^"?]*/files/[^"?]*)', ann.get(f"/jobs/{job}/files").source):
        answer = ann.get(html.unescape(link))
        assert answer.headers["content-security-policy"].startswith("sandbox; default-src 'none'")
        assert answer.headers["x-content-type-options"] == "nosniff"
        kinds[link.rpartition("/")[2]] = answer.headers.get_content_type()
    assert {kinds[name] for name in ("a.html", "a.svg", "a.js")} == {"application/octet-stream"}
    assert ann.get(f"/jobs/{job}/files/report.html").body == b"<script>1</script>"
    for path in "../../store.db", "%2e%2e/%2e%2e/store.db", "/etc/hostname", "a%00", "logs":
        assert ann.get(f"/jobs/{job}/files/{path}").status in (400, 404)


@pytest.mark.slow
def test_the_list_is_searched_and_paged(server, visit, monkeypatch):
    monkeypatch.setattr("grouphead_service.web.runs.PAGE_JOBS", 2)
    ann = visit("ann")
    first, second, third = submit(ann, "a"), submit(visit("bob"), "b"), submit(ann, "b")
    server.client.cancel(first)

    def listed(path):
        return re.findall('id="job-(.*?)"', ann.get(path).source)

    assert listed("/") == [third, second]
    assert listed(re.search('rel="next" href="(.*?)"', ann.get("/").source)[1]) == [first]
    assert (listed("/?q=owner:ann+b"), listed("/?state=cancelled")) == ([third], [first])
    assert listed("/?q=accuracy+%3E+0.5") == []
    assert ann.get(f"/?q={first}").headers["location"] == f"/jobs/{first}"
    for query in "q=a%3Eb", "state=x", "after=x":
        assert ann.get(f"/?{query}").status == 400


def test_the_queue_is_in_the_order_of_its_places(server, visit):
    Host(server, devices=[{"name": "cpu", "busy_with": "a test"}])
    low, high = server.submit("ann"), server.submit("bob", priority=5)
    huge = server.client.submit(job_spec(workers=2), priority=9, check=False).id
    server.reach(low, lambda job: job.waiting.place == 2)
    assert re.findall('id="job-(.*?)"', visit("ann").get("/queue").source) == [high, low, huge]


def test_a_comparison_shows_the_settings_that_differ_to_those_who_may_see_them(visit):
    ann = visit("ann")
    jobs = submit(ann, rate=0.1), submit(ann, rate=0.25), submit(visit("bob"), rate=0.75)
    path = "/compare?" + "&".join(f"id={job}" for job in jobs)
    assert "Settings that differ solver.base_lr 0.1 0.25 private No curves" in ann.get(path).text
    assert "solver.base_lr 0.1 0.25 0.75" in visit("admin").get(path).text


def test_a_fault_in_a_submitted_job_is_shown_at_its_line_and_the_text_is_kept(server, visit):
    ann, text = visit("ann"), JOB.format(name="a", rate="fast")
    answer = ann.post("/submit", yaml=text.replace("\n", "\r\n"))
    assert (answer.status, answer.field("yaml")) == (400, text)
    assert "job.yaml:9:" in answer.text
    assert "9 │ solver: {base_lr: fast" in answer.text
    form = ann.get(f"/submit?copy={submit(ann)}")
    fields = {name: form.field(name) for name in ("yaml", "copy", "key")}
    places = {ann.post("/submit", **fields).headers["location"] for _ in range(2)}
    assert (len(places), len(list(server.client.jobs()))) == (1, 2)
    changed = fields | {"yaml": fields["yaml"].replace("base_lr: 0.1", "base_lr: 0.2")}
    assert ann.post("/submit", **changed).headers["location"] not in places


def test_a_resume_takes_new_limits_and_a_search_finds_names(server, visit):
    ann = visit("ann")
    job = ann.post(
        "/submit", yaml=JOB.format(name="a", rate=0.1).replace("name: a", "name: Snäp-1")
    )
    job, _ = job.headers["location"].removeprefix("/jobs/"), submit(ann, "other")
    assert re.findall('id="job-(.*?)"', ann.get("/?q=sn%C3%84p").source) == [job]
    server.client.cancel(job)
    for size in "much", "99999999T":
        assert ann.post(f"/jobs/{job}/resume", host_memory=size).status == 400
    assert ann.post(f"/jobs/{job}/resume", time_limit="2h", host_memory="1G").status == 303
    resources = server.client.settings(job)["resources"]
    assert (resources["time_limit"], resources["host_memory"]) == (7200, 1 << 30)


def test_an_admin_makes_users_and_limits_them(server, visit):
    admin = visit("admin")
    secret = re.search(r"grouphead_\S+", admin.post("/users", name="vision", role="user").text)[0]
    server.tokens["vision"] = secret
    limits = {"max_devices": 4, "max_priority": "", "max_disk": "1.5G", "weight": 2}
    assert admin.post("/users/limits", name="vision", **limits).status == 303
    assert server.coordinator.limits_of("vision") == UserLimits(2, 4, None, 3 << 29)
    assert "0 of 4 0 B of 1.5 GiB" in visit("vision").get("/users").text
    assert 'value="1536M"' in admin.get("/users").source
    for key, value in ("max_disk", "lots"), ("weight", "nan"), ("max_devices", "-1"):
        assert admin.post("/users/limits", name="vision", **{key: value}).status == 400
    assert admin.post("/users", name="vision", role="worker").status == 400
    assert admin.post("/tokens/revoke", id="vision").status == 303
    assert visit("vision").get("/").status == 401


@pytest.mark.slow
def test_a_job_with_many_and_extreme_series_is_drawn(server, visit):
    host, job = Host(server), server.submit("ann")
    host.claim(job)
    extremes = [-1.7e308, 1.7e308], [5e-324, 1e-323], [1e-300, 1e300], [None, None], [0, 0]
    values = [{f"m{i}": extremes[i % 5][n] for i in range(30)} for n in (0, 1)]
    host.append("metrics.jsonl", 0, rows({"step": 0, **values[0]}, {"step": 2**52, **values[1]}))
    few, every = (visit("ann").get(f"/jobs/{job}{query}") for query in ("", "?all=1"))
    assert (few.source.count("<figure"), every.source.count("<figure")) == (22, 30)
    assert "Show 8 more" in few.text
    assert not re.search(r' d="[^"]*(nan|inf)', every.source)


@pytest.mark.slow
def test_revoking_a_token_breaks_off_its_download(server, url):
    job = server.coordinator.jobs.live(server.submit("ann"))
    path = server.coordinator.files.output(job, "large")
    path.parent.mkdir()
    with path.open("wb") as stream:
        stream.truncate(1 << 30)
    with closing(http.client.HTTPConnection(url.split("/")[2], timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {server.tokens['ann']}"}
        connection.request("GET", f"/jobs/{job.id}/files/large", headers=headers)
        response = connection.getresponse()
        assert response.read(4) == bytes(4)
        server.client.revoke_token("ann")
        assert sum(map(len, iter(lambda: response.read(1 << 20), b""))) < 1 << 29
