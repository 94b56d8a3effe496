import importlib
import pickle
import random
import sys

import pytest

from grouphead.errors import InputError, Location
from grouphead.spec.files import read_text
from grouphead.user_code.loading import _searched, import_user_object, user_traceback
from tests.spec.refusals import refusal


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def find(folder, module, name):
    return import_user_object(module, name, [str(folder)], Location("job.yaml", 4), "gain")


@pytest.mark.parametrize(
    "late_import",
    [
        "import late",
        "late = __import__('late')",
        "import importlib.util; importlib.util.find_spec; late = importlib.import_module('late')",
        "from importlib import import_module, util; late = import_module('.late', __package__)",
    ],
)
def test_two_jobs_each_get_their_own_modules_and_siblings(tmp_path, late_import):
    layers = f"import early\ndef who():\n    {late_import}\n    return early.WHO + late.WHO"
    path_before, found = list(sys.path), []
    for job in "ab":
        sibling = f"WHO = '{job}'"
        write(tmp_path / job, {"my_layers.py": layers, "early.py": sibling, "late.py": sibling})
        found.append(find(tmp_path / job, "my_layers", "who"))
    assert [who() for who in found] == ["aa", "bb"]
    assert sys.path == path_before
    assert not {"my_layers", "early", "late"} & set(sys.modules)


def test_a_standard_module_is_neither_mistaken_for_the_users_nor_replaced(tmp_path):
    write(tmp_path, {"random.py": "MINE = 1"})
    assert find(tmp_path, "random", "MINE") == 1
    assert sys.modules["random"] is random


def test_packages_are_imported_in_every_form(tmp_path):
    text = "import pkg.low\nimport pkg.low as a\nfrom pkg import low as b\nfrom . import low as c\n"
    files = {"pkg/__init__.py": "", "pkg/low.py": "", "pkg/top.py": f"{text}ALL = pkg.low, a, b, c"}
    assert len(set(find(write(tmp_path, files), "pkg.top", "ALL"))) == 1


def test_a_plain_folder_hides_no_module_but_offers_its_own(tmp_path):
    write(tmp_path, {"json/notes.txt": "", "code/mine.py": "import json\nTEXT = json.dumps(1)"})
    assert find(tmp_path, "code.mine", "TEXT") == "1"


def test_an_installed_module_is_found_too(tmp_path):
    assert find(tmp_path, "random", "Random") is random.Random


def test_a_module_that_the_program_imported_itself_is_shared(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"already_here.py": "class Gain: ..."}))
    own = importlib.import_module("already_here")
    try:
        assert find(tmp_path, "already_here", "Gain") is own.Gain
    finally:
        del sys.modules["already_here"]


def test_the_users_own_objects_can_be_pickled_by_name(tmp_path):
    write(tmp_path, {"mine.py": "import dataclasses\n@dataclasses.dataclass\nclass A:\n    x: int"})
    made = find(tmp_path, "mine", "A")(1)
    assert pickle.loads(pickle.dumps(made)) == made


@pytest.mark.parametrize(
    ("module", "name", "cause"),
    [
        ("my_layer", "Gain", 'module "my_layer" was not found in {}; did you mean "my_layers"?'),
        ("a.b", "Gain", 'module "a.b" was not found in {}; put a/b.py there'),
        ("my_layers", "Gian", 'module "my_layers" ({}/my_layers.py) has no "Gian"; did you mean'),
        ("lib/my_layers.py", "Gain", 'write it as an import does: "lib.my_layers"'),
        ("types", "Gain", "if you meant a module of your own, put types.py in {}"),
    ],
)
def test_what_is_not_found_is_named(tmp_path, module, name, cause):
    message = refusal(find, write(tmp_path, {"my_layers.py": "class Gain: ..."}), module, name)
    assert message.startswith('job.yaml:4: layer "gain": ')
    assert cause.format(tmp_path) in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("print 'hello'", "Python 2 syntax, and Grouphead runs Python 3: write print(...)"),
        ("raise ValueError, 'x'", 'write "raise Error(message)"'),
        ("x = 10L", 'drop the "L"'),
        ("x = = 1", "correct that line"),
        ("import numpy; numpy.zeros(4 / 2)", 'write "//"'),
        ("import numpy; numpy.zeros(4)[4 / 2]", 'write "//"'),
        ("range(2) + [1]", "wrap it in list(...)"),
        ("import numpy; numpy.random.shuffle(range(3))", "wrap it in list(...)"),
        ("import cPickle", 'its name in Python 2, so import "pickle"'),
        ("import absent_package", "No module named 'absent_package'; install it"),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_failed_import_gives_the_users_file_and_line(tmp_path, line, cause):
    write(tmp_path, {"mine.py": "import sibling", "sibling.py": f"\n{line}\n"})
    message = refusal(find, tmp_path, "mine", "Gain")
    assert f'cannot import "mine": {tmp_path}/sibling.py:2: ' in message
    assert cause in message
    assert "user_modules" not in message
    assert "importlib" not in message


def test_a_traceback_and_its_causes_hold_none_of_our_frames():
    def users_function():
        try:
            read_text("no such file")
        except InputError as error:
            raise RuntimeError("mine") from error

    with pytest.raises(RuntimeError) as caught:
        users_function()
    text = user_traceback(caught.value)
    assert text.count("in users_function") == 2
    assert "spec/files.py" not in text
    assert text.endswith("RuntimeError: mine\n")


def test_a_module_that_was_not_uploaded_is_not_asked_for_in_a_temporary_folder():
    said = _searched("lay", ["/work/attempt-697a/inputs/home/ann"])
    assert ("--include" in said, "attempt-" in said) == (True, False)
