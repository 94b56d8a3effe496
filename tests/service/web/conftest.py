import pytest

try:
    from grouphead_service.web.dashboards import cluster_dashboard
    from tests.service.web.visitors import Visitor, served
except ModuleNotFoundError as error:
    # The card check's kit has no web server.
    if error.name not in ("starlette", "uvicorn"):
        raise
    collect_ignore_glob = ["*"]


@pytest.fixture
def url(server):
    parts = server.coordinator, server.guard, b"k" * 32, ["head"]
    with served(server, lambda: cluster_dashboard(*parts)) as url:
        yield url


@pytest.fixture
def visit(server, url):
    """Gives a visitor who sends that user's token."""
    return lambda name=None: Visitor(url, server.tokens.get(name))
