import pytest


@pytest.fixture
def url(server):
    from grouphead_service.web.dashboards import cluster_dashboard
    from tests.service.web.visitors import served

    parts = server.coordinator, server.guard, b"k" * 32, ["head"]
    with served(server, lambda: cluster_dashboard(*parts)) as url:
        yield url


@pytest.fixture
def visit(server, url):
    """Gives a visitor who sends that user's token."""
    from tests.service.web.visitors import Visitor

    return lambda name=None: Visitor(url, server.tokens.get(name))
