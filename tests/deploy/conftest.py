import shutil

import pytest

from tests.deploy import images
from tests.deploy.cluster.fixtures import cluster, namespace, pytest_runtest_makereport  # noqa: F401
from tests.deploy.programs import require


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


@pytest.fixture(scope="session")
def unpacked(image, tmp_path_factory):
    """The folder from which `containers.Runtime` runs that image."""
    require("runc", "catatonit")
    images.unpack(image, folder := tmp_path_factory.mktemp("image"))
    yield folder
    shutil.rmtree(folder)
