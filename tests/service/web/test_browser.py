import re

import pytest

from tests.service.cluster import kill, until
from tests.service.staging import Host
from tests.service.web.browser import LEFT, Tab, chromium, emulate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield Tab(browser)


def test_a_job_is_watched_copied_and_compared_through_a_restart(tab, cluster, held):
    def serve(web):
        cluster.serve("--web", web, "--no-agent")
        return re.findall(r"dashboard is at (\S+)/", cluster.log("serve"))[-1]

    url = serve("0")
    cluster.add_agent("one", "--cpu-workers", 2)
    emulate(tab.browser, 1280, 900)
    tab.log_in(url, cluster.client.create_token("vision")[1])
    assert tab.run("return document.cookie") == ""
    tab.await_text("No jobs yet")
    tab.press("Log out")
    tab.await_text("Log in")
    tab.log_in(url, cluster.token)
    first = held.submit(cluster, "resources.workers=1", "shard_size=8")
    tab.press("tiny")
    tab.await_text("Step 3 of 9")
    tab.find("figure").send_keys(LEFT)
    assert re.match(r"step \d\ntrain \d\.\d+", tab.find(".readout").text)

    # The page says that it has lost the server, and goes on by itself, still logged in.
    kill(cluster.coordinator)
    tab.await_text("No answer from the server")
    serve(url.removeprefix("http://"))
    held.release()
    tab.await_text("Step 9 of 9")
    until(lambda: tab.browser.title == "Succeeded · tiny · Grouphead")
    assert not tab.find("#offline").is_displayed()
    assert tab.browser.switch_to.active_element == tab.find("figure")

    # The copy has only the uploaded code to go by.
    (held.folder / "probe_layer.py").unlink()
    tab.press("Copy and change")
    change = "const t = arguments[0]; t.value = t.value.replace(arguments[1], arguments[2])"
    tab.run(change, tab.find("textarea"), "base_lr: 0.1", "base_lr: fast")
    tab.find("main button").click()
    tab.await_text("must be a number")
    selected = (
        "const t = document.activeElement; return t.value.slice(t.selectionStart, t.selectionEnd)"
    )
    assert tab.run(selected).strip() == "base_lr: fast"
    tab.run(change, tab.find("textarea"), "fast", "0.25")
    tab.find("main button").click()
    tab.await_text("Step 9 of 9")
    tab.press("Jobs")
    tab.find(f"#job-{first}")
    for box in tab.browser.find_elements("css selector", "[type=checkbox]"):
        box.send_keys(" ")
    tab.press("Compare 2")
    tab.await_text("solver.base_lr 0.25 0.1")
    assert len(tab.find("figure").find_elements("css selector", ".line")) == 2

    # Nothing is wider than a phone, and the dark theme follows the system's.
    emulate(tab.browser, 360, 740, "dark")
    tabs = (f"/jobs/{first}{each}" for each in ("", "/logs", "/net", "/settings", "/files"))
    for path in "/", "/queue", "/hosts", "/users", "/submit", f"/compare?id={first}", *tabs:
        tab.browser.get(url + path)
        assert tab.run("return document.documentElement.scrollWidth") == 360, path
    assert tab.find("body").value_of_css_property("background-color") == "rgba(18, 20, 22, 1)"
    assert tab.errors() == []


def test_a_list_keeps_its_ticks_and_a_job_s_page_cannot_run_a_script(tab, server, url):
    emulate(tab.browser, 1280, 900)
    host, job = Host(server), server.submit("ann")
    host.claim(job)
    host.upload("report.html", b"<title>inert</title><script>document.title = 'ran'</script>")
    host.finish(failure={"message": "oops"})
    host.exit()
    tab.log_in(url, server.tokens["ann"])
    tab.find("[type=checkbox]").send_keys(" ")
    newer = [server.submit("bob", workers=8) for _ in range(2)]
    tab.find(f"#job-{newer[1]}")
    listed = "return [...document.querySelectorAll('tbody input')].map(e => [e.value, e.checked])"
    assert tab.run(listed) == [[newer[1], False], [newer[0], False], [job, True]]
    assert tab.browser.switch_to.active_element.get_attribute("value") == job
    assert tab.errors() == []

    tab.browser.get(f"{url}jobs/{job}/files/report.html")
    assert (tab.browser.title, tab.run("return window.origin")) == ("inert", "null")
    tab.browser.get(f"{url}jobs/{job}")
    tab.press("Delete…")
    tab.press("Delete the job")
    tab.await_text("Compare")
    assert [each.id for each in server.client.jobs()] == newer[::-1]
    server.client.revoke_token("ann")
    tab.await_text("Log in")
