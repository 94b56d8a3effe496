from pathlib import Path

import pytest

from grouphead.formats.job_files import dump_job, load_job
from grouphead.spec.job import JobSpec
from tests.formats.caffe.test_nets import CURRENT
from tests.formats.reference import reference_files
from tests.spec.refusals import assert_survives_mutation, refusal
from tests.training.caffe_files import write_project

NET = """net:
  layers:
    - &fc {name: fc, type: InnerProduct, num_output: 10, param: [{lr_mult: 1}, {lr_mult: 2}]}
    - {name: gain, type: Python, module: mine, layer: Gain, param_str: 1e3, phase: train}
    - {<<: *fc, name: out}
"""
REST = """data:
  train: {format: idx, data: images.gz, label: ../labels é.gz, transform: {scale: 0.5}}
  test: {format: python, module: mine, source: Samples, args: {size: "1e3", none: null}}
batch_size: 64
solver: {base_lr: 1e-2, max_iter: 1e3}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist/nets").mkdir(parents=True)
    (tmp_path / "mnist/images.gz").touch()
    (tmp_path / "labels é.gz").touch()
    (tmp_path / "mnist/nets/net.prototxt").write_text(CURRENT)
    (tmp_path / "mnist/build.py").write_text("def net(n): return [dict(name='a', type='T', n=n)]")
    return tmp_path / "mnist"


@pytest.fixture
def read(folder):
    def read(text=NET + REST, *overrides, name="job.yaml"):
        (folder / name).write_text(text)
        return load_job(f"mnist/{name}", overrides)

    return read


def assert_round_trip(job):
    Path("resolved.yaml").write_text(dump_job(job))
    assert load_job("resolved.yaml") == job
    assert JobSpec.from_wire(job.to_wire()) == job


def test_paths_and_modules_are_found_from_the_job_file(read, folder):
    job = read()
    assert job.data.train.data == str(folder / "images.gz")
    assert job.data.train.label == str(folder.parent / "labels é.gz")
    assert job.net.python_path == job.data.test.python_path == (str(folder),)
    assert (job.solver.base_lr, job.solver.max_iter) == (0.01, 1000)


def test_a_nets_own_folder_is_searched_before_the_jobs(read, folder):
    job = read("net: nets/net.prototxt\n" + REST)
    assert job.net.python_path == (str(folder / "nets"), str(folder))


def test_a_tilde_is_the_home_folder(read, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    assert read(NET + REST + "weights: ~/images.gz").weights == str(folder / "images.gz")


IN_FOLDER = NET + REST.replace("data:\n", "data:\n  folder: ~/sets\n").replace("../labels é", "l")


def test_data_paths_start_at_the_data_folder(read, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "sets").mkdir()
    for name in ("images.gz", "l.gz"):
        (folder / "sets" / name).touch()
    job = read(IN_FOLDER)
    assert job.data.train.data == str(folder / "sets/images.gz")
    assert job == read(IN_FOLDER.replace("~/sets", "sets"))
    assert job.data.test.python_path == (str(folder),)
    assert_round_trip(job)


def test_a_data_folder_after_set_starts_at_the_current_folder(read, folder):
    for name in ("images.gz", "l.gz"):
        (folder.parent / name).touch()
    assert read(IN_FOLDER, "data.folder=.").data.train.data == str(folder.parent / "images.gz")


def test_missing_data_names_the_flag_that_moves_its_folder(read):
    message = refusal(read, IN_FOLDER.replace("~/sets", "sets"))
    assert message.startswith('mnist/job.yaml:7: the data folder "mnist/sets" does not exist')
    assert message.endswith("--set data.folder=DIR")
    message = refusal(read, IN_FOLDER.replace("~/sets", "nets"))
    assert 'file "mnist/nets/images.gz" does not exist' in message
    assert "--set data.folder=DIR" in message


@pytest.mark.parametrize(("written", "present"), [("x.gz", "x"), ("x", "x.gz")])
def test_an_idx_file_is_found_zipped_or_not(read, folder, written, present):
    (folder / present).touch()
    assert read(NET + REST.replace("images.gz", written)).data.train.data == str(folder / present)


def test_every_kind_of_data_path_is_made_absolute(read, folder):
    data = """data:
  train: {format: CIFAR, path: [images.gz, build.py], transform: {mean_file: images.gz}}
  test: {format: image_list, path: images.gz, root_folder: nets/}
"""
    job, file = read(NET + data + REST[REST.index("batch_size") :]), str(folder / "images.gz")
    assert job.data.train.path == (file, str(folder / "build.py"))
    assert job.data.train.transform.mean_file == job.data.test.path == file
    assert job.data.test.root_folder == str(folder / "nets")
    assert_round_trip(job)


def test_a_test_folder_gets_the_training_folders_classes(read, folder):
    for name in ("train/cat", "train/007", "train/.git", "val/cat"):
        (folder / name).mkdir(parents=True)
    sources = [
        f"data.{role}={{format: image_folder, path: {path}}}"
        for role, path in (("train", "train"), ("test", "val"))
    ]
    job = read(NET + REST, *sources)
    assert job.data.train.classes == job.data.test.classes == ("007", "cat")
    assert_round_trip(job)


def test_the_name_defaults_to_the_files_or_its_folders(read):
    assert [read().name, read(name="lenet.yaml").name] == ["mnist", "lenet"]
    assert read(NET + REST + "name: 1.10").name == "1.10"


def test_an_empty_section_means_its_defaults(read):
    assert read(NET + REST + "resources:\n  # workers: 2\n") == read()


@pytest.mark.parametrize(
    "net", [NET, "net: nets/net.prototxt\n", "net: {builder: 'build:net', args: {n: 1}}\n"]
)
def test_a_resolved_job_reads_back_equal_from_another_folder(read, net):
    job = read(net + REST)
    assert_round_trip(job)
    assert dump_job(job).startswith("format_version: 2\n")
    assert "origin" not in dump_job(job)
    assert job != read(net + REST, "seed=1")


@reference_files("nets/v[01]_*.prototxt")
def test_a_job_with_a_real_prototxt_reads_back_equal(read, path):
    assert_round_trip(read(f"net: {path}\n" + REST))


def test_overrides_change_one_value_each(read):
    job = read(NET + REST, "resources.workers=2", "net.layers.fc.num_output=3", "data.test=")
    assert (job.resources.workers, job.data.test) == (2, None)
    assert [each.options.get("num_output") for each in job.net.layers] == [3, None, 10, 10]


def test_overrides_reach_into_a_prototxt_and_a_built_net(read):
    job = read("net: nets/net.prototxt\n" + REST, "net.layers.conv.num_output=9")
    assert (job.net.layers[1].options["num_output"], job.net.default_filler) == (9, "constant")
    assert str(job.net.layers[1].origin.locate("kernel_size")) == "mnist/nets/net.prototxt:8"
    job = read("net: {builder: 'build:net'}\n" + REST, "net.layers.a.m=2", "net.args.n=1")
    assert job.net.layers[0].options == {"n": 1, "m": 2}


@pytest.mark.parametrize("path", ["images.gz", "mnist/images.gz"])
def test_a_path_after_set_may_also_start_at_the_current_folder(read, folder, path):
    assert read(NET + REST, f"weights={path}").weights == str(folder / "images.gz")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("solver.baselr=1", 'unknown key "baselr" in solver; did you mean "base_lr"?'),
        ("slover.base_lr=1", 'unknown key "slover"; did you mean "solver"?'),
        ("batch_size=true", "batch_size must be a number, not true"),
    ],
)
def test_an_overrides_fault_is_placed_at_the_flag(read, override, message):
    assert refusal(read, NET + REST, override) == f"--set {override.split('=')[0]}: {message}"


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("batch_size", "batchsize", '9: unknown key "batchsize"; did you mean "batch_size"?'),
        ("64", "64\nbatch_size: 32", '10: key "batch_size" is given twice'),
        ("images.gz", "image.gz", '7: file "mnist/image.gz" does not exist; did you mean'),
        ("images.gz", "nets", '7: "mnist/nets" is a folder'),
        (NET, "net: absent.yaml\n", '1: file "mnist/absent.yaml" does not exist'),
        (NET, "net: job.yaml\n", "1: this is a job, where a net was expected"),
        (NET, "net: 3\n", '1: a net must be a mapping with "layers" or "builder", not 3'),
        (NET, "", '1: key "net" is missing'),
        ("  layers:", "  layer:", '2: unknown key "layer"; did you mean "layers"?'),
        ("  layers:", "layers:", '2: "layers" belongs under "net"'),
        ("net:", "origin: {}\nnet:", '1: unknown key "origin"'),
        (
            "net:",
            "format_version: 3\nnet:",
            "1: format_version is 3, but this Grouphead reads 1 to 2; up",
        ),
        (NET + REST, "", " a job must be a mapping"),
    ],
)
def test_faults_have_their_line_and_fix(read, clean, typed, message):
    text = (NET + REST).replace(clean, typed)
    assert refusal(read, text).startswith(f"mnist/job.yaml:{message}")


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ([], (12, 4)),
        (["resources.workers=2"], (24, 4)),
        (["resources.workers=2", "batch_size=8"], (8, 4)),
        (["net.layers.data.batch_size=5"], (15, 5)),
    ],
)
def test_a_solver_file_is_a_job_whose_batch_is_for_each_worker(tmp_path, overrides, sizes):
    path = write_project(tmp_path, iter_size=3, snapshot_prefix=f'"{tmp_path}/caffes"')
    job = load_job(path, [*overrides, "solver.base_lr=0.5"])
    assert (job.batch_size, job.shard_size) == sizes
    assert (job.solver.base_lr, job.solver.momentum) == (0.5, 0.9)
    assert job.solver.snapshot_prefix == "checkpoints/caffes"
    assert job.net.layers[2].origin.locate().line == 7


def test_a_net_prototxt_is_not_a_job(read):
    assert 'with "net: net.prototxt"' in refusal(load_job, "mnist/nets/net.prototxt")


@pytest.mark.slow
def test_mutated_jobs_are_refused_or_else_read_and_written_back(folder):
    def read_and_write(path):
        job = load_job(path)
        Path("resolved.yaml").write_text(dump_job(job))
        assert dump_job(load_job("resolved.yaml")) == dump_job(job)

    assert_survives_mutation(read_and_write, folder / "job.yaml", (NET + REST).encode(), 1000)
