import pytest

import grouphead
from grouphead.formats.job_files import dump_job
from grouphead.formats.job_text import parse_job
from grouphead.spec.job import JobSpec

_JOB = """\
net: [{name: data, type: DummyData, shape: [[2, 3]]}]
batch_size: 2
solver: {base_lr: 0.1, max_iter: 1}
"""


def load(folder, text):
    (folder / "job.yaml").write_text(_JOB + text)
    return grouphead.load_job(folder / "job.yaml")


def test_values_stay_as_typed_and_paths_start_at_the_job_file(tmp_path):
    text = """\
resources: {host_memory: 1.5G}
environment:
  variables: {A: 007, B: true, C: 1.10, D: }
  packages: [scipy>=1.1, own.whl, "./lib[fast]", "x @ file:///x.whl"]
"""
    job = load(tmp_path, text)
    assert job.resources.host_memory == 3 << 29
    assert job.environment.variables == {"A": "007", "B": "true", "C": "1.10", "D": ""}
    paths = f"{tmp_path}/own.whl", f"{tmp_path}/lib[fast]"
    assert job.environment.packages == ("scipy>=1.1", *paths, "x @ file:///x.whl")
    (tmp_path / "resolved.yaml").write_text(dump_job(job))
    sent, parsed = JobSpec.from_wire(job.to_wire()), parse_job(_JOB + text, str(tmp_path), ())
    for other in grouphead.load_job(tmp_path / "resolved.yaml"), sent, parsed:
        assert (other.environment, other.resources) == (job.environment, job.resources)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resources: {host_memory: 16}", "give it a unit"),
        ("environment: {variables: {CUDA_VISIBLE_DEVICES: 0}}", "under resources"),
        ("environment: {variables: {GROUPHEAD_ADDRESS: x}}", "Grouphead's to set"),
        ("environment: {variables: {A=B: x}}", "not a variable's name"),
        ("environment: {packages: [-r requirements.txt]}", "is not a package"),
    ],
)
def test_mistakes_are_named_with_their_line(tmp_path, text, message):
    with pytest.raises(grouphead.InputError, match=f"job.yaml:4: .*{message}"):
        load(tmp_path, text)
