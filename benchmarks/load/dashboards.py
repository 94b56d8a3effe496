"""Dashboards that people have left open. Each asks for its page again as the page's script does."""

import http.client
import random
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

# Of every 25 dashboards. The first is an admin's, who starts at the list of users.
PAGES = ("users", *["jobs", "job"] * 7, *["queue", "hosts", "logs", "compare"] * 2, "job", "search")
CHART = "chart of a million rows"

_PATHS = {"users": "/users", "jobs": "/", "queue": "/queue", "hosts": "/hosts"}
_ENDED_SECONDS, _READING_SECONDS = 10, 3


class Browser:
    def __init__(self, url: str, token: str) -> None:
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
        self._connection.request("POST", "/login", urlencode({"token": token}))
        response = self._connection.getresponse()
        response.read()
        self._headers = {"Cookie": response.headers["set-cookie"].partition(";")[0]}

    def get(self, path: str) -> tuple[str, float]:
        """The page, and the seconds until its last byte."""
        begun = time.monotonic()
        self._connection.request("GET", path, headers=self._headers)
        response = self._connection.getresponse()
        body, seconds = response.read(), time.monotonic() - begun
        if response.status != 200:
            raise RuntimeError(f"{path} gave {response.status}")
        return body.decode(), seconds


def _path(browser: Browser, kind: str, owner: str) -> str:
    """The page of a job is that of its user's newest running one, whose charts keep changing."""
    if kind == "search":
        return "/?" + urlencode({"q": "accuracy>0.99"})
    if kind in _PATHS:
        return _PATHS[kind]
    query = {"state": "running", "q": "" if kind == "compare" else f"owner:{owner}"}
    page = browser.get(f"/?{urlencode(query)}")[0]
    if not (ids := [*dict.fromkeys(re.findall(r'href="/jobs/(\w+)"', page))]):
        return "/"
    if kind == "compare":
        return "/compare?" + urlencode({"id": ids[:6]}, doseq=True)
    return f"/jobs/{ids[0]}" + ("/logs" if kind == "logs" else "")


def _keep_open(url: str, owner: str, token: str, kind: str, end: float) -> list[tuple[str, float]]:
    time.sleep(random.uniform(0, 3))
    browser, times = Browser(url, token), []
    path = _path(browser, kind, owner)
    while time.monotonic() < end:
        page, seconds = browser.get(path)
        times.append(("jobs" if path == "/" else kind, seconds))
        found = re.search(r'data-refresh="(\d+)"', page)
        # From a page that does not refresh, or from a job that has ended, its reader moves on.
        kind, pause = (kind, int(found[1])) if found else ("jobs", _ENDED_SECONDS)
        if pause == _ENDED_SECONDS or path == "/":
            path, pause = _path(browser, kind, owner), _READING_SECONDS
        time.sleep(max(min(pause, end - time.monotonic()), 0))
    return times


def open_chart(url: str, token: str, job: str, delay: float = 0) -> list[tuple[str, float]]:
    """Nobody has looked at the job before."""
    time.sleep(delay)
    page, seconds = Browser(url, token).get(f"/jobs/{job}")
    # That is the loss of the last row.
    if "0.1234" not in page:
        raise RuntimeError("the chart lacks the end of its data")
    return [(CHART, seconds)]


def browse(
    url: str, admin: str, users: Sequence[tuple[str, str]], large: str, seconds: float
) -> dict[str, list[float]]:
    """A dashboard for each name and token of `users`. Gives the times by kind of page."""
    end, times = time.monotonic() + seconds, defaultdict(list)
    with ThreadPoolExecutor(len(users) + 1) as threads:
        visits = [threads.submit(open_chart, url, admin, large, seconds / 2)] if users else []
        for index, (name, token) in enumerate(users):
            kind = PAGES[index % len(PAGES)]
            own = admin if kind == "users" else token
            visits.append(threads.submit(_keep_open, url, name, own, kind, end))
        for kind, each in (pair for visit in visits for pair in visit.result()):
            times[kind].append(each)
    return times
