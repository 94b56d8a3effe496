"""A pod gets the job that was meant, and finds its files."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import grouphead
from grouphead.formats.job_files import resolved_job
from tests.formats.hub import models

JOB = Path("/grouphead/job.yaml")

CAFFE_NET = """
layer { name: "data" type: "ImageData" top: "data" top: "label"
        image_data_param { source: "lists/train.txt" batch_size: 2 } }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
        inner_product_param { num_output: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
"""
CAFFE_SOLVER = (
    'net: "net.prototxt" base_lr: 0.1 max_iter: 2 iter_size: 3 snapshot_prefix: "/srv/net"'
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def change(project, **keys):
    job = yaml.safe_load((project / "job.yaml").read_text()) | keys
    (project / "job.yaml").write_text(yaml.safe_dump(job))


def photos(folder):
    for colour in ("blue", "red"):
        (folder / colour).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / colour / "0.png")


def in_a_pod(printed, project):
    """Leaves of the project what a pod would have, and reads the job as it would."""
    old = project.rename(project.with_name("old"))
    project.mkdir()
    os.chdir(project)
    for path in printed.claims:
        shutil.copytree(old / path.relative_to(project), path, dirs_exist_ok=True)
    files = printed.files
    write(project.parent, {"pod/job.yaml": files.pop(JOB)} | files)
    words = printed.container["args"]
    changes = [words[i + 1] for i, word in enumerate(words) if word == "--set"]
    return grouphead.load_job(project.parent / "pod/job.yaml", changes, live_code=True)


def test_the_starter_job_needs_no_volume_for_its_data(kubernetes, project):
    changes = [
        "solver.epochs=2",
        "resources.time_limit=1h",
        "environment.variables={A: 010, B: no}",
    ]
    expected = grouphead.load_job("job.yaml", changes)
    printed = kubernetes(*(word for each in changes for word in ("--set", each)))
    names = "swish.py", "data/train.npz", "data/test.npz"
    assert {p: c for p, c in printed.files.items() if p != JOB} == {
        project / name: (project / name).read_bytes() for name in names
    }
    assert printed.claims == {}
    assert "your code may read" not in printed.notes
    assert "adds a batch" not in printed.notes
    assert in_a_pod(printed, project) == expected


def test_a_builder_runs_here_and_layers_bring_their_helpers(kubernetes, project):
    net = yaml.safe_load((project / "job.yaml").read_text())["net"]["layers"]
    net[3]["module"] = "ours.acts"
    code = {
        "lib/ours/__init__.py": "",
        "lib/ours/acts.py": "from swish import Swish\r\nfrom . import tåble\r\n",
        "lib/ours/tåble.py": "def f():\n\timport late  \n",
        "late.py": b"# coding: latin-1\n# caf\xe9\n",
    }
    write(project, code | {"unused.py": "", "a b$(x):.json": "1"})
    write(project, {"nets.py": f"def build():\n    print('noise')\n    return {net}"})
    change(project, net={"builder": "nets:build", "python_path": ["lib"]})
    printed = kubernetes("--include", "a b$(x):.json", "--data", "sets:data")
    names = [*code, "swish.py", "nets.py", "a b$(x):.json"]
    assert {p: c for p, c in printed.files.items() if p != JOB} == {
        project / name: (project / name).read_bytes() for name in names
    }
    assert printed.claims == {project / "data": ("sets", None)}
    expected = grouphead.load_job("job.yaml")
    assert in_a_pod(printed, project) == expected


def test_what_code_may_read_and_pods_would_lack_is_named(kubernetes, project, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    monkeypatch.setenv("HOME", str(project))
    reads = """
        import os
        def gain():
            open("/dev/null"), open("data/test.npz"), open("~/own.txt"), open("tables/a.txt")
            return os.listdir("data"), os.listdir("tables"), os.getenv("GAIN")
    """
    code = (project / "swish.py").read_text() + textwrap.dedent(reads)
    write(project, {"swish.py": code, "tables/a.txt": "", "own.txt": ""})
    notes = kubernetes().notes
    assert f'may read "{project}/tables", which the pods will not have' in notes
    assert 'may read "~/own.txt", but "~" is /tmp' in notes
    assert "may read GAIN, which the pods do not inherit" in notes
    assert "which the pods" not in kubernetes("--include", "tables", "--env", "GAIN=2").notes


def test_code_on_a_volume_still_comes_from_the_manifests(kubernetes, project):
    printed = kubernetes("--data", f"home/me:{project}")
    moved = Path(f"/grouphead/code{project}")
    assert set(printed.files) == {JOB, moved / "swish.py"}
    assert yaml.safe_load(printed.files[JOB])["net"]["python_path"] == [str(moved)]
    assert printed.claims == {project: ("home", "me")}


def test_code_that_is_moved_off_a_volume_must_bring_its_side_files(kubernetes, project):
    code = (project / "swish.py").read_text() + "TABLE = __file__ + '/../' + 'table.json'\n"
    write(project, {"swish.py": code, "table.json": "1"})
    refused = kubernetes("--data", "home:.")
    assert (refused.code, refused.text) == (2, "")
    assert f'would not find "{project}/table.json" beside itself' in refused.notes
    files = kubernetes("--data", "home:.", "--include", "table.json").files
    assert files[Path(f"/grouphead/code{project}/table.json")] == b"1"


def test_included_links_are_followed_and_secrets_are_named(kubernetes, project):
    write(project, {"parts/a/1": "1", "more/2": "2", "more/token": "t", "real/3": "3"})
    for link, target in {"parts/b": "more", "more/back": "parts", "third": "real"}.items():
        (project / link).symlink_to(project / target)
    variables = "environment.variables={HF_TOKEN: x, TOKENS: y}"
    printed = kubernetes("--include", "parts", "--include", "third", "--set", variables)
    found = {str(p.relative_to(project)) for p in printed.files if p.name.isdigit()}
    assert found == {"parts/a/1", "parts/b/2", "third/3", "real/3"}
    assert f'ConfigMaps can read "HF_TOKEN", "{project}/parts/b/token";' in printed.notes


def test_a_link_that_leads_off_the_data_s_volume_is_named(kubernetes, project):
    photos(project / "sets/photos")
    (project / "sets/photos/red").rename(project / "red")
    (project / "sets/photos/red").symlink_to(project / "red")
    (project / "sets/photos/blue/1.png").symlink_to("0.png")
    train = {"format": "image_folder", "path": "sets/photos"}
    change(project, data={"train": train, "test": train}, weights="/output/a/weights.safetensors")
    printed = kubernetes("--data", "sets:sets")
    assert f'lead off its volume: "{project}/sets/photos/red";' in printed.notes
    assert printed.claims == {project / "sets": ("sets", None)}


def test_a_caffe_solver_s_list_leads_to_a_volume_for_its_images(kubernetes, project):
    photos(project / "images")
    listing = "images/blue/0.png 0\nimages/red/0.png 1\n"
    write(
        project,
        {"net.prototxt": CAFFE_NET, "solver.prototxt": CAFFE_SOLVER, "lists/train.txt": listing},
    )
    expected = grouphead.load_job("solver.prototxt", ["resources.workers=2"])
    refused = kubernetes("--data", "sets:/sets", job="solver.prototxt")
    assert f'net.prototxt:3: "{project}/images" cannot travel' in refused.notes
    printed = kubernetes("--nodes", 2, "--data", "sets:images", job="solver.prototxt")
    assert set(printed.files) == {JOB, project / "lists/train.txt"}
    assert "each of the 2 workers adds a batch of its own, so batch_size is 12" in printed.notes
    job = in_a_pod(printed, project)
    assert (job.batch_size, job.shard_size) == (12, 2)
    assert resolved_job(job) == resolved_job(expected)


def test_a_long_list_s_images_do_not_travel_in_part(kubernetes, project):
    (project / "set").mkdir()
    Image.new("RGB", (8, 8)).save(project / "set/0.png")
    for number in range(1, 130):
        os.link(project / "set/0.png", project / f"set/{number}.png")
    write(project, {"set/list.txt": "".join(f"{number}.png 0\n" for number in range(130))})
    source = {"format": "image_list", "path": "set/list.txt"}
    change(project, data={"train": source, "test": source})
    printed = kubernetes()
    assert printed.claims == {project / "set": ("digits-data", None)}
    assert set(printed.files) == {JOB, project / "swish.py"}


def test_patterns_are_found_as_under_run(kubernetes, project, monkeypatch):
    write(project.parent, {"shards/0.tar": ""})
    monkeypatch.chdir(project.parent)

    def given(path):
        data = f"data={{train: {{format: tar, path: '{path}'}}, test: {{format: tar, path: /s/a}}}}"
        mounts = "--data", "a:shards", "--data", "b:/s"
        return kubernetes("--set", data, *mounts, job=project / "job.yaml")

    job = yaml.safe_load(given("shards/*.tar").files[JOB])
    assert job["data"]["train"]["path"] == [f"{project.parent}/shards/*.tar"]
    assert '"s3://sets/0.tar" is not a path' in given("s3://sets/0.tar").notes


def test_a_caffe_solver_s_files_may_be_only_on_the_volume(kubernetes, project):
    solver = CAFFE_SOLVER + ' weights: "lists/a.caffemodel,/sets/b.caffemodel"'
    write(project, {"m/net.prototxt": CAFFE_NET, "m/solver.prototxt": solver})
    printed = kubernetes("--data", "a:lists", "--data", "b:/sets", job="m/solver.prototxt")
    job = yaml.safe_load(printed.files[JOB])
    assert job["weights"] == [f"{project}/lists/a.caffemodel", "/sets/b.caffemodel"]
    assert job["net"]["layers"][0]["source"] == f"{project}/lists/train.txt"


@pytest.mark.slow
def test_a_pretrained_model_is_read_in_the_pod(kubernetes, project):
    models.write_model(project / "sets/model", "timm-resnet18")
    photos(project / "sets/photos")
    loss = {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]}
    # These are the defaults, but not the model's.
    train = {"path": "sets/photos", "channel_order": "bgr", "transform": {"scale": 1}}
    data = {"train": {"format": "image_folder"} | train}
    net = {"pretrained": "sets/model", "layers": [{"name": "scaled", "type": "Power"}, loss]}
    change(project, net=net, data=data, solver={"base_lr": 0.1, "epochs": 1})
    changes = "net.layers.scaled.scale=2"
    expected = grouphead.load_job("job.yaml", [changes])
    (project / "sets").rename(project / "away")
    printed = kubernetes("--data", "sets", "--set", changes)
    assert printed.claims == {project / "sets": ("sets", None)}
    (project / "away").rename(project / "sets")
    assert resolved_job(in_a_pod(printed, project)) == resolved_job(expected)


@pytest.mark.parametrize(
    ("train", "folder", "held"),
    [
        ({"format": "image_folder", "path": "/sets/net/train"}, "/sets/net", "train"),
        ({"format": "image_folder", "path": "/sets"}, "/sets", "."),
        ({"format": "tar", "path": "/sets/{a,b}/*.tar"}, "/sets", "{a,b}/*.tar"),
    ],
)
def test_data_that_cannot_travel_has_a_claim_by_default(kubernetes, project, train, folder, held):
    change(project, data={"train": train})
    printed = kubernetes()
    assert printed.claims == {Path(folder): ("digits-data", None)}
    assert f'digits-data stands for "{folder}", so it must hold "{held}"' in printed.notes


def test_a_link_to_the_data_leads_to_it_in_the_pod_too(kubernetes, project, tmp_path):
    (project / "data").rename(tmp_path / "disk")
    (project / "data").symlink_to(tmp_path / "disk")
    printed = kubernetes("--data", "sets:data")
    assert set(printed.claims) == {project / "data", tmp_path / "disk"}
    assert set(printed.files) == {JOB, project / "swish.py"}


def test_a_mean_and_weights_travel_beside_data_on_a_volume(kubernetes, project):
    np.save("mean.npy", np.zeros((1, 8, 8), np.float32))
    write(project, {"start.safetensors": b"\0\1", "w-1-py3-none-any.whl": b"PK"})
    train = {"format": "npz", "path": "t.npz", "transform": {"mean_file": f"{project}/mean.npy"}}
    packages = {"packages": ["scipy", "./w-1-py3-none-any.whl[x]"]}
    data = {"folder": "/sets", "train": train}
    change(project, data=data, weights="start.safetensors", environment=packages)
    printed = kubernetes("--in-image", "/sets")
    names = {"job.yaml", "swish.py", "mean.npy", "start.safetensors", "w-1-py3-none-any.whl"}
    assert {path.name for path in printed.files} == names
    assert yaml.safe_load(printed.files[JOB])["data"]["train"]["path"] == "/sets/t.npz"
    assert printed.claims == {}


@pytest.mark.slow
def test_files_are_spread_over_maps_that_apply_takes(kubernetes, project):
    write(project, {f"more/{i}.txt": "<" * 30_000 for i in range(3)})
    printed = kubernetes("--include", "more")
    assert "too large" not in printed.notes
    sizes = [len(json.dumps(each).replace("<", r"\u003c")) for each in printed.objects]
    assert max(sizes) < 256 << 10 < sum(sizes)
    assert printed.files[project / "more/2.txt"] == b"<" * 30_000
    write(project, {"large": bytes(200_000), "huge": bytes(2**20 + 1)})
    assert "add --server-side" in kubernetes("--include", "large").notes
    assert "is over the 1 MiB that a ConfigMap holds" in kubernetes("--include", "huge").notes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pad: 1}", "padd: 1}", 'job.yaml:12: layer "conv1": unknown option "padd"'),
        ("batch_size: 64", "batch_size: 65", "job.yaml:29: shard_size 32 does not divide"),
        ("data/test", "/other/test", 'job.yaml:27: "/other/test.npz" is not on this machine'),
        ("  power: 1", "  power: 1\n  snapshot_prefix: /srv/a", "job.yaml:34: a pod cannot write"),
    ],
)
def test_a_job_is_checked_without_its_data(kubernetes, project, old, new, message):
    shutil.rmtree(project / "data")
    (project / "job.yaml").write_text((project / "job.yaml").read_text().replace(old, new))
    printed = kubernetes("--data", "sets:data")
    assert (printed.code, printed.text) == (2, "")
    assert message in printed.notes


def test_a_misspelt_path_is_not_taken_for_one_on_a_claim(kubernetes, project):
    printed = kubernetes("--set", "data.test.path=data/tset.npz")
    assert (printed.code, printed.text) == (2, "")
    assert f'"{project}/data/tset.npz" is not on this machine' in printed.notes


def test_data_that_is_here_is_checked_too(kubernetes, project):
    write(project, {"data/test.npz": "damaged"})
    printed = kubernetes("--data", "sets")
    assert (printed.code, printed.text) == (2, "")
    assert "job.yaml:27: " in printed.notes


def test_a_module_that_is_not_here_is_named(kubernetes):
    assert 'no module "swash" here' in kubernetes("--set", "net.layers.swish.module=swash").notes
