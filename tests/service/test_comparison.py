import grouphead
from grouphead.formats.job_files import resolved_job
from grouphead_service.comparison import differing_settings
from tests.pages import ROOT


def test_the_keys_that_differ_are_those_that_were_set_and_as_they_were_spelt():
    path = ROOT / "configs/digits/job.yaml"
    changes = {"solver.base_lr": 0.5, "net.layers.conv1.pad": 0, "net.layers.conv2.stride": 2}
    changed = grouphead.load_job(path, ["name=other", *(f"{k}={v}" for k, v in changes.items())])
    jobs = [resolved_job(grouphead.load_job(path)), resolved_job(changed)]
    before = {"solver.base_lr": 0.05, "net.layers.conv1.pad": 1, "net.layers.conv2.stride": None}
    assert differing_settings(jobs) == [before, changes]


def test_layers_that_share_a_name_go_by_their_index():
    jobs = [{"net": {"layers": [{"name": "a", "n": 1}, {"name": "a", "n": n}]}} for n in (1, 2)]
    assert differing_settings(jobs) == [{"net.layers.1.n": 1}, {"net.layers.1.n": 2}]
    assert differing_settings([]) == []
