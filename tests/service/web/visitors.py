"""Dashboards on loopback, and a plain HTTP client that keeps its cookie as a browser does."""

import asyncio
import html
import http.client
import re
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from grouphead_service.addresses import Address
from grouphead_service.web.server import serving


@contextmanager
def served(staging, make_app):
    """On the staged coordinator's loop. Gives the URL."""

    async def start():
        context = serving(make_app(), Address("127.0.0.1", 0), None)
        return context, await context.__aenter__()

    context, url = staging.within(start())
    try:
        yield url
    finally:
        staging.within(asyncio.wait_for(context.__aexit__(None, None, None), 30))


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def source(self):
        return self.body.decode()

    @property
    def text(self):
        """What a reader sees, with single spaces."""
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.source)).split())

    def field(self, name):
        found = re.search(f'name="{name}" value="([^"]*)"', self.source)
        area = re.search(f'<textarea name="{name}"[^>]*>\n(.*?)</textarea>', self.source, re.DOTALL)
        return html.unescape((found or area)[1])


class Visitor:
    def __init__(self, url, token=None, tls=None):
        self._place, self._tls = urlsplit(url), tls
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def log_in(self, token, **fields):
        answer = self.post("/login", token=token, **fields)
        if cookie := answer.headers["set-cookie"]:
            self.headers["Cookie"] = cookie.partition(";")[0]
        return answer

    def get(self, path, headers=None):
        return self._ask("GET", path, None, headers)

    def post(self, path, headers=None, **fields):
        return self._ask("POST", path, urlencode(fields), headers)

    def _ask(self, method, path, body, headers):
        if self._tls:
            connection = http.client.HTTPSConnection(self._place.netloc, context=self._tls)
        else:
            connection = http.client.HTTPConnection(self._place.netloc, timeout=60)
        try:
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()
