"""The manual is current, its links lead somewhere, and its examples work."""

import importlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import grouphead
from grouphead.layers.registry import layer_types
from grouphead_service.cli import commands
from grouphead_service.cli.main import build_parser
from tests.commands import environment
from tests.pages import FENCED, ROOT, examples, read

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_commands_in_examples_parse():
    parser = build_parser(commands.SUMMARIES)
    scripts = "".join(text for page in PAGES for text in examples(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|[ (/])grouphead ([a-z](?:'[^'\n]*'|[^\n#>|&)])*)", scripts, re.M)
    lines = [line for line in lines if line.split()[0] in commands.SUMMARIES]
    assert len(lines) > 30
    for line in lines:
        words = shlex.split(line)
        parser.parse_args(words)
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/")), line


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+)\)", read("README.md").partition("## Documentation")[2]))
    assert set(PAGES) - listed == {"README.md"}


@pytest.fixture
def generator():
    return runpy.run_path(str(ROOT / "docs/generate_reference.py"))


def test_the_reference_is_current(generator):
    pages = {path.name: read(path) for path in ROOT.glob("docs/reference/*")}
    is_current = generator["render"]() == pages
    assert is_current, "run `make generated`"


@pytest.mark.parametrize(
    ("path", "key"), [("solver", "momentum"), ("data.train", "path of npz"), ("job", "seed")]
)
def test_a_job_key_cannot_go_undescribed(generator, path, key):
    del generator["WORDS"]["keys"][path][key]
    with pytest.raises(ValueError, match=f'the keys of "{path}": {key.split()[0]};'):
        generator["render"]()


def test_a_key_that_does_not_exist_cannot_be_described(generator):
    generator["WORDS"]["keys"]["solver"]["learning_rate"] = "A key of some other tool"
    with pytest.raises(ValueError, match="learning_rate"):
        generator["render"]()


def test_every_layer_type_is_described():
    assert [name for name, layer_type in layer_types().items() if not layer_type.__doc__] == []


def test_the_reference_has_each_of_our_variables():
    sources = (
        path for name in ("proto", "service", "worker") for path in ROOT.glob(f"{name}/**/*.py")
    )
    names = {name for path in sources for name in re.findall(r'"(GROUPHEAD_\w+)"', read(path))}
    # An agent sets these for its workers.
    names = {name for name in names if not name.startswith("GROUPHEAD_WORKER_")}
    assert names == set(
        re.findall(r"^\| `(GROUPHEAD_\w+)`", read("docs/reference/environment.md"), re.MULTILINE)
    )


@pytest.mark.parametrize("package", ["grouphead", "grouphead_service"])
def test_each_public_name_is_documented(package):
    documented = set(re.findall(r"`(\w+)[`(]", prose("docs/python.md")))
    assert set(importlib.import_module(package).__all__) - documented == set()


def test_the_python_interface_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "configs/digits", tmp_path / "digits"))
    names = {}
    exec("".join(examples("docs/python.md", "python")), names)
    assert names["solver"].iter == 2
    np.testing.assert_allclose(names["prob"], [np.array([1, np.e]) / (1 + np.e)] * 5, rtol=1e-5)


@pytest.mark.parametrize("name", ["Gain", "Dense"])
def test_the_example_layers_have_the_right_gradients(name):
    names = {}
    exec("".join(examples("docs/python-layers.md", "python")), names)
    x = np.random.default_rng(0).normal(size=(2, 3))
    grouphead.check_gradients(names[name], [x], param_str="0.5", device="cpu", samples=4)


@pytest.mark.parametrize(("name", "bottoms"), [("Gate", 1), ("Drop", 1), ("HuberLoss", 2)])
def test_the_example_traced_layers_run(name, bottoms):
    names = {}
    exec("".join(examples("docs/traced-layers.md", "python")), names)
    arrays = np.random.default_rng(0).normal(size=(bottoms, 2, 3, 2, 2))
    grouphead.check_gradients(names[name], list(arrays), samples=4)


def test_the_contributors_examples_run():
    # In a process of its own, since the new layer would join every later test's list of types.
    script = "".join(examples("CONTRIBUTING.md", "python"))
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/compiler.md", "CONTRIBUTING.md"])
def test_the_files_that_contributors_are_sent_to_exist(page):
    starts = [ROOT, ROOT / "worker/grouphead", ROOT / "service/grouphead_service"]
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", prose(page))
    assert paths
    assert [path for path in paths if not any((start / path).exists() for start in starts)] == []
