"""Each rank is a thread, and has a folder of its own for a host."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from grouphead import InputError, load_job
from grouphead.backends.selection import open_backend
from grouphead.formats.kept_code import KeptCode
from grouphead.training.same_start import check_same_code
from tests.training.test_passes import ThreadRank

_JOB = """\
net: {layers: [{name: own, type: Python, module: own, layer: Own, loss_weight: 1}]}
data: {train: {format: npz, path: samples.npz, transform: {mean_file: mean.npy}}}
batch_size: 6
solver: {base_lr: 0.1, max_iter: 1}
"""


def job_on(host, helper=b"K = 1\n", mean=0.0):
    """The path of its mean file is the host's own, and so is not one that another rank has."""
    host.mkdir(exist_ok=True)
    (host / "job.yaml").write_text(_JOB)
    (host / "own.py").write_text("import helper\n")
    (host / "helper.py").write_bytes(helper)
    np.savez(host / "samples.npz", data=np.zeros((6, 1, 2, 2)))
    np.save(host / "mean.npy", np.full((1, 2, 2), mean))
    return load_job(host / "job.yaml")


def errors(jobs, may_differ=False):
    offers, barrier = [None] * len(jobs), threading.Barrier(len(jobs), timeout=60)
    backend = open_backend("reference")
    with ThreadPoolExecutor(len(jobs)) as threads:
        checks = [
            threads.submit(
                check_same_code, job, ThreadRank(rank, offers, barrier), backend, may_differ
            )
            for rank, job in enumerate(jobs)
        ]
    return [check.exception() for check in checks]


def test_every_rank_names_a_stale_module_but_not_one_with_other_line_ends(tmp_path):
    alike = [job_on(tmp_path / "a"), job_on(tmp_path / "longer", b"K = 1\r\n")]
    assert errors(alike) == [None, None]
    for error in errors([*alike, job_on(tmp_path / "c", b"K = 3\n")]):
        assert isinstance(error, InputError)
        assert '"helper.py" differs between rank 0 and rank 2' in str(error)


def test_on_a_cluster_a_host_s_own_module_gets_a_notice(tmp_path, caplog):
    jobs = [job_on(tmp_path / "a"), job_on(tmp_path / "b", b"K = 3\n")]
    assert errors(jobs, may_differ=True) == [None, None]
    assert '"helper.py" differs between rank 0 and rank 1' in caplog.text


def test_a_mean_file_counts_too(tmp_path):
    first, second = (KeptCode.gather(job_on(tmp_path, mean=m)).digests() for m in (0.0, 1.0))
    assert [name for name in first if first[name] != second[name]] == [f"mean:{tmp_path}/mean.npy"]
