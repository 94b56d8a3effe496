"""The fixtures, which the folder above imports."""

import os

import pytest

from tests.deploy.cluster.client import Cluster, Namespace
from tests.deploy.cluster.launch import running


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A new cluster, or the one that is held up in the folder GROUPHEAD_TEST_CLUSTER."""
    if folder := os.environ.get("GROUPHEAD_TEST_CLUSTER"):
        yield Cluster(folder)
    else:
        with running(tmp_path_factory.mktemp("kubernetes") / "cluster") as started:
            yield started


@pytest.fixture
def namespace(cluster):
    with cluster.namespace() as made:
        yield made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows what happened in the test's namespace."""
    report = yield
    if report.failed and call.when != "teardown":
        for value in item.funcargs.values():
            if isinstance(value, Namespace):
                title = f"Kubernetes, whose own logs are in {value.cluster.folder}/log"
                report.sections.append((title, value.report()))
    return report
