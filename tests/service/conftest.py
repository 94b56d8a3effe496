import functools
from contextlib import closing

import pytest

from tests.service.cluster import Cluster
from tests.service.namespaces import namespaces as namespaces
from tests.service.staging import Staging
from tests.service.tiny_jobs import HeldJob, TinyJob


@pytest.fixture
def tiny(tmp_path):
    with closing(TinyJob(tmp_path)) as job:
        yield job


@pytest.fixture
def held(tmp_path):
    with closing(HeldJob(tmp_path)) as job:
        yield job


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Gives the bytes of the weights at which `run` ends a `HeldJob`, on so many workers."""

    @functools.cache
    def weights(workers):
        with closing(HeldJob(tmp_path_factory.mktemp("unbroken"))) as job:
            job.release()
            result = job.run("--workers", workers)
            assert result.returncode == 0, result.stderr
            return (job.out / "weights.safetensors").read_bytes()

    return weights


@pytest.fixture
def cluster(tmp_path):
    """Not yet serving."""
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        yield cluster


@pytest.fixture
def staging(tmp_path):
    """Not yet started."""
    with closing(Staging(tmp_path / "state")) as staging:
        yield staging


@pytest.fixture
def server(staging):
    return staging.start()
