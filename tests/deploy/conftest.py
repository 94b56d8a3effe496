import pytest

from tests.deploy import images
from tests.deploy.cluster.fixtures import cluster, namespace, pytest_runtest_makereport  # noqa: F401


def pytest_collection_modifyitems(config, items):
    """`deploy` tests run only when asked for. A first build does not count towards their time."""
    marked = [item for item in items if item.get_closest_marker("deploy")]
    for item in marked:
        item.add_marker(pytest.mark.timeout(900, func_only=True))
    if "deploy" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=marked)
        items[:] = [item for item in items if not item.get_closest_marker("deploy")]


@pytest.fixture(scope="session")
def image():
    """The CPU image of this checkout."""
    return images.build()
