"""What a job's own Python seems to read, going by its text."""

import pytest

from grouphead.spec.job import JobSpec
from grouphead.user_code.mentions import find_mentions

FILES = "code/table-1.json", "code/sub/a.txt", "above.csv", "here/data/b.npy", "here/list.txt"


@pytest.fixture
def mentions(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "here")

    def find(code="", args=None, param_str="", variables=None):
        (tmp_path / "code/ours.py").write_text(code)
        found = {"python_path": [str(tmp_path / "code")]}
        layer = {"name": "a", "type": "Python"}
        layer["options"] = {"module": "ours", "layer": "data", "param_str": param_str}
        source = {"format": "python", "module": "ours", "source": "data", "args": args or {}}
        job = JobSpec(
            net={"layers": [layer]} | found,
            data={"train": source | found},
            solver={"base_lr": 0.1, "max_iter": 1},
            environment={"variables": variables or {}},
        )
        return find_mentions(job)

    return find


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"code": "Path(__file__).with_name('table-1.json')"}, ["code/table-1.json"]),
        ({"code": "open(f'{HERE}/table-{n}.json')"}, ["code/table-1.json"]),
        ({"code": "open(HERE + '/table-%d.json' % n)"}, ["code/table-1.json"]),
        ({"code": "os.path.join(HERE, 'sub', 'a.txt')"}, ["code/sub", "code/sub/a.txt"]),
        ({"code": "Path(__file__).parent.parent / 'above.csv'"}, ["above.csv"]),
        ({"code": "(HERE / 'data').glob('*.npy')"}, ["here/data", "here/data/b.npy"]),
        ({"args": {"data": [{"more": "list.txt"}]}}, ["here/list.txt"]),
        ({"param_str": "{'data': 1, 'names': 'list.txt'}"}, ["here/list.txt"]),
        ({"variables": {"NAMES": "../above.csv"}}, ["above.csv"]),
        ({"code": "x = {'data': y.get('sub')}; '/'.join(['.', '..', '\\0.', 'ours.py'])"}, []),
        ({"code": "not Python 'list.txt'"}, []),
    ],
)
def test_paths(mentions, tmp_path, given, expected):
    assert mentions(**given).paths == tuple(tmp_path / name for name in expected)


def test_variables_that_only_this_shell_has(mentions, monkeypatch):
    for name in ("GAIN", "GIVEN", "HOME"):
        monkeypatch.setenv(name, "1")
    code = "[os.environ.get(name) for name in ('GAIN', 'GIVEN', 'HOME', 'NOT_SET_HERE')]"
    assert mentions(code, variables={"GIVEN": "2"}).variables == ("GAIN",)
    assert mentions("kind = 'GAIN'").variables == ()
