import hashlib
from pathlib import Path

import pytest

import grouphead
from grouphead.errors import InputError
from grouphead_service import limits
from grouphead_service.files.bundle import gather
from tests.service.tiny_jobs import job_spec

CODE = {
    "probe_layer.py": "import lib.deep.thing\r\nfrom beside import x\n",
    "beside.py": "\ufeffimport more.one",
    "fast.so": "",
    "lib/deep/thing.py": "",
    "more/one.py": "",
    "package/__init__.py": "",
    "package/inner/__init__.py": "",
}
OTHERS = ".hidden.py", ".venv/a.py", "env/b.py", "images/c.py", "package/notes.txt", "lib/d.pyc"


@pytest.fixture
def job(tiny):
    for name, text in (CODE | dict.fromkeys(OTHERS, "")).items():
        (tiny.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (tiny.folder / name).write_text(text, encoding="utf-8")
    (tiny.folder / "package" / "lib").symlink_to(tiny.folder)
    return grouphead.load_job(tiny.folder / "job.yaml")


def names(files, folder):
    return {str(Path("/", file.path).relative_to(folder.resolve())) for file in files}


def test_code_goes_and_data_environments_and_hidden_files_stay(job, tmp_path):
    files = gather(job)
    assert names(files, tmp_path) == set(CODE)
    for file in files:
        assert file.sha256 == hashlib.sha256(Path("/", file.path).read_bytes()).hexdigest()


def test_a_job_with_no_python_sends_only_its_weights_and_what_is_asked(job, tmp_path, caplog):
    (tmp_path / "package/far").symlink_to(tmp_path / "more")
    plain = job_spec().model_copy(update={"weights": (str(tmp_path.resolve() / "fast.so"),)})
    files = gather(plain, [tmp_path / "package", tmp_path / "lib" / ".." / ".hidden.py"])
    included = {"package/__init__.py", "package/inner/__init__.py", "package/notes.txt"}
    assert names(files, tmp_path) == {"fast.so", ".hidden.py", *included}
    (notice,) = caplog.messages
    assert 'package/far", which is a link to a folder' in notice


def test_what_cannot_be_sent_is_refused_before_any_is(job, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        gather(job, [tmp_path / "absent"])
    with pytest.raises(InputError, match="pipe or device"):
        gather(job, [tmp_path / "events"])
    monkeypatch.setattr(limits, "INPUT_BYTES", 9)
    with pytest.raises(InputError, match="bytes to upload"):
        gather(job)
    monkeypatch.setattr(limits, "INPUT_FILES", 2)
    with pytest.raises(InputError, match="a folder of their own"):
        gather(job)
