"""An output folder suffices: it has its users' code, and knows what its data was."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.formats import kept_code
from grouphead.formats.weights import read_weights, write_weights
from tests.commands import run_grouphead
from tests.data.files import datum, write_lmdb
from tests.deployment.models import pixels, run_onnx
from tests.nets import assert_close, layer
from tests.spec.refusals import assert_survives_mutation, refusal
from tests.training.jobs import CLASSIFIER, samples, write_job
from tests.training.runs import run

LAYER = """import grouphead
class Gain(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        from tools.factor import FACTOR
        top[0].data[...] = FACTOR * bottom[0].data
"""
SOURCE = """import numpy as np
class Rows:
    def __init__(self, value=1, count=8):
        self.value, self.count = value, count
    def __len__(self):
        return self.count
    def sample(self, index, rng):
        return np.full(4, self.value) + rng.random(4), index % 3
"""
FEED = """import grouphead
class Feed(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(2, 1, 3, 5)
        top[1].reshape(2)
    def forward(self, bottom, top):
        pass
"""
GAIN = [layer("gain", "Python", module="mine", layer="Gain"), *CLASSIFIER]
ROWS = {"train": {"format": "python", "module": "rows", "source": "Rows"}}
ONES = np.ones((1, 4), np.float32)


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "tools").mkdir()
    for name, text in {"mine": LAYER, "rows": SOURCE, "feed": FEED, "unused": ""}.items():
        (folder / f"{name}.py").write_text(text)
    set_factor(folder, 2)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def set_factor(project, factor):
    (project / "tools/factor.py").write_text(f"FACTOR = {factor}\n")


def job_of(project, layers=CLASSIFIER, steps=2, **fields):
    fields = {"net": layers, "batch_size": 2, "solver": {"max_iter": steps}} | fields
    return write_job(project, **fields)


def gain(model, **options):
    return grouphead.predict(model, ONES, blobs=["gain"], device="cpu", **options)["gain"][0, 0]


def kept(path):
    with zipfile.ZipFile(path) as archive:
        return sorted(archive.namelist())


def test_a_run_keeps_its_layers_sources_and_builder_and_nothing_else(project, out):
    (project / "nets.py").write_text(f"def build():\n    return {GAIN}\n")
    run(job_of(project, {"builder": "nets:build"}, data=ROWS), out)
    modules = ["0/mine.py", "0/nets.py", "0/rows.py", "0/tools/factor.py"]
    assert kept(out / "kept-code.zip") == [*modules, "index.json"]
    # The resolved job names no builder.
    shutil.copy(out / "job.yaml", project / "resolved.yaml")
    run(project / "resolved.yaml", out, resume=True)
    assert [kept(each) for each in out.glob("*.zip")] == [[*modules, "index.json"]]


def test_a_run_with_no_code_keeps_none(project, out):
    run(job_of(project, GAIN), out)
    run(job_of(project), out, overwrite=True)
    assert not list(out.glob("*.zip"))


def test_predict_uses_the_copy_and_says_when_that_matters(project, out, caplog):
    run(job_of(project, GAIN, data=ROWS), out)
    for name in "unused.py", "rows.py":
        (project / name).write_text("edited = True")
    (project / "mine.py").write_bytes(LAYER.replace("\n", "\r\n").encode())
    assert (gain(out), caplog.text) == (2, "")
    set_factor(project, -10)
    assert gain(out) == 2
    assert "tools/factor.py changed after the run, so its own copy is used" in caplog.text


@pytest.mark.slow
def test_the_advice_to_move_the_copy_away_gives_the_live_code(project, out):
    run(job_of(project, GAIN), out)
    (project / "mine.py").write_text(LAYER.replace("FACTOR *", "-7 *"))
    shutil.move(out / "kept-code.zip", project)
    flags = ("--input", "train.npz", "--blobs", "gain", "--out", "p.npz")
    done = run_grouphead("predict", out, *flags, cwd=project)
    assert done.returncode == 0, done.stderr
    assert_close(np.load(project / "p.npz")["gain"], -7 * np.load(project / "train.npz")["data"])


def test_a_moved_folder_needs_no_code_data_or_mean(project, out, caplog):
    np.save(project / "mean.npy", np.float32([1, 2, 3, 4]))
    data = {"train": ROWS["train"] | {"transform": {"mean_file": "mean.npy"}}}
    run(job_of(project, GAIN, data=data), out)
    shutil.rmtree(project)
    moved = shutil.move(out, out.with_name("moved"))
    got = grouphead.predict(moved, ONES, blobs=["gain"], device="cpu")["gain"]
    assert got.tolist() == [[0, -2, -4, -6]]
    solver = grouphead.Solver(moved / "job.yaml", device="cpu")
    solver.step()
    assert_close(solver.net.blobs["gain"].data, 2 * solver.net.blobs["data"].data)
    assert "gain" in grouphead.draw_net(moved)
    assert "changed" not in caplog.text


def test_a_data_layers_mean_is_kept(project, out, caplog):
    write_lmdb(project / "db", [datum(image) for image in pixels(2, 1, 2, 2)])
    np.save(project / "mean.npy", np.full((1, 2, 2), 5))
    feed = layer("feed", "Data", top=["data", "label"], source="db", batch_size=2, backend="LMDB")
    run(job_of(project, [feed | {"mean_file": "mean.npy"}, *CLASSIFIER], data={}), out)
    shutil.rmtree(project / "db")
    np.save(project / "mean.npy", np.zeros((1, 2, 2)))
    (path,) = grouphead.export(out, out, to="onnx", blobs=["hidden"]).files
    want = grouphead.predict(
        out, np.zeros((1, 1, 2, 2)), transform={}, device="cpu", blobs="hidden"
    )
    assert_close(run_onnx(path, {"data": np.full((1, 1, 2, 2), 5)})["hidden"], want["hidden"])
    assert "mean.npy changed after the run" in caplog.text


def test_a_job_that_is_to_train_gets_the_live_code(project, out):
    run(job_of(project, GAIN), out)
    live = (str(project),)
    assert grouphead.load_job(out / "job.yaml").net.python_path != live
    assert grouphead.load_job(out / "job.yaml", live_code=True).net.python_path == live
    change = f"net.python_path={project}"
    assert grouphead.load_job(out / "job.yaml", [change]).net.python_path == live


def test_the_copy_still_reads_a_file_beside_the_original(project, out):
    (project / "factor.txt").write_text("3")
    text = (
        "import os\nwith open(os.path.dirname(__file__) + '/../factor.txt') as f: FACTOR = int(*f)"
    )
    (project / "tools/factor.py").write_text(text)
    run(job_of(project, GAIN), out)
    assert gain(out) == 3


def test_a_file_that_the_copy_misses_is_named_at_its_own_place(project, out):
    (project / "tools/3.txt").touch()
    (project / "tools/factor.py").write_text("open(__file__[:-9] + '3.txt').close(); FACTOR = 3")
    run(job_of(project, GAIN), out)
    (project / "tools/3.txt").unlink()
    with pytest.raises(grouphead.LayerError, match=f"directory: '{project}/tools/3.txt'"):
        gain(out)


def test_a_resume_names_the_changed_code_and_each_step_keeps_its_own(project, out, caplog):
    for factor, steps in (2, 2), (30, 4), (30, 5), (400, 6):
        caplog.clear()
        set_factor(project, factor)
        run(job_of(project, GAIN, steps), out, resume=steps > 2)
        said = f"inexact, since tools/factor.py changed after step {({4: 2, 6: 5}).get(steps)}"
        assert (said in caplog.text) == ("inexact" in caplog.text) == (steps in (4, 6))
    checkpoints = sorted((out / "checkpoints").iterdir())
    assert [gain(out, weights=each) for each in checkpoints] == [2, 30, 30, 400]
    assert gain(out) == 400
    assert gain(out, weights=shutil.copy(checkpoints[0], project / "best.safetensors")) == 2

    for path in *checkpoints[2:], out / "weights.safetensors":
        path.unlink()
    set_factor(project, 5000)
    run(job_of(project, GAIN, 5), out, resume=True)
    assert [gain(out, weights=each) for each in checkpoints[:3]] == [2, 30, 5000]


def test_weights_keep_their_code_when_the_run_goes_back_before_them(project, out, caplog):
    for factor, steps in (2, 2), (3, 4):
        set_factor(project, factor)
        run(job_of(project, GAIN, steps), out, resume=steps > 2)
    (out / "checkpoints/step-000004.safetensors").unlink()
    # This process has imported the first folder's modules, and would train with those again.
    set_factor(moved := shutil.copytree(project, project.with_name("moved")), 40)
    run(job_of(moved, GAIN, 4), out, resume=True)
    names = "checkpoints/step-000002", "weights.1", "weights"
    assert [gain(out, weights=out / f"{name}.safetensors") for name in names] == [2, 3, 40]
    assert "may give other results" not in caplog.text
    write_weights(nameless := out / "old.caffemodel", read_weights(out / "weights.1.safetensors"))
    assert gain(out, weights=nameless) == 40
    assert "not known which version trained" in caplog.text


def test_the_bytes_of_the_weights_do_not_depend_on_the_codes_text(project, out):
    run(job_of(project, GAIN), out)
    (project / "mine.py").write_text(f"{LAYER}# A remark.")
    run(job_of(project, GAIN), other := out.with_name("other"))
    assert len({(each / "weights.safetensors").read_bytes() for each in (out, other)}) == 1


def test_missing_code_is_noticed(project, out, caplog):
    run(job_of(project, GAIN), out)
    (out / "kept-code.zip").unlink()
    assert gain(out) == 2
    grouphead.load_job(out / "job.yaml")
    assert caplog.text.count("has no kept-code.zip with the code that trained") == 2
    run(job_of(project, GAIN, 3), out, resume=True)
    assert "inexact" not in caplog.text
    (out / "kept-code.zip").unlink()
    set_factor(project, 30)
    run(job_of(project, GAIN, 4), out, resume=True)
    assert "inexact, since the code or a mean file changed after step 3" in caplog.text
    assert gain(out, weights=out / "checkpoints/step-000003.safetensors") == 30
    assert f'so this uses the code in "{out / "kept-code.zip"}"' in caplog.text


def test_a_module_of_a_computed_name_counts_once_it_is_imported(project, out, caplog):
    line = "import importlib; FACTOR = importlib.import_module('z' * 2).Z"
    (project / "mine.py").write_text(LAYER.replace("from tools.factor import FACTOR", line))
    (project / "zz.py").write_text("Z = 2")
    run(job_of(project, GAIN), out)
    (project / "unused.py").write_text("edited = True")
    run(job_of(project, GAIN, 3), out, resume=True)
    assert (gain(out), caplog.text) == (2, "")
    # In this process, only a folder of another name has imported nothing yet.
    moved = shutil.copytree(project, project.with_name("moved"))
    for folder in project, moved:
        (folder / "zz.py").write_text("Z = 30")
    assert gain(out, weights=out / "checkpoints/step-000002.safetensors") == 2
    assert "zz.py changed after the run" in caplog.text
    run(job_of(moved, GAIN, 4), out, resume=True)
    assert caplog.text.count("inexact, since zz.py changed after step 3") == 1
    assert gain(out) == 30


def test_a_resume_says_where_a_deleted_module_is_kept(project, out):
    run(job_of(project, GAIN), out)
    moved = shutil.move(project, project.with_name("moved"))
    (moved / "mine.py").unlink()
    message = refusal(run, job_of(moved, GAIN, 3), out, resume=True)
    assert message.endswith(f'which is 0/mine.py in "{out / "kept-code.zip"}"')


@pytest.mark.parametrize("phase", ["train", "test"])
def test_a_folder_is_drawn_without_its_data(project, out, phase):
    arrays = {"data": np.ones((4, 1, 6, 6), "f"), "label": np.zeros(4)}
    source = {"format": "npz", "path": "train.npz", "transform": {"crop_size": 5}}
    job = job_of(project, GAIN, arrays=arrays, data={"train": source, "test": source})
    run(job, out)
    picture = grouphead.draw_net(job, phase=phase)
    assert "2 x 1 x 5 x 5" in picture
    shutil.rmtree(project)
    assert grouphead.draw_net(out, phase=phase) == picture


def test_a_resume_that_takes_no_step_leaves_the_weights_their_code(project, out):
    run(job_of(project, GAIN), out)
    set_factor(project, 30)
    run(job_of(project, GAIN), out, resume=True)
    assert gain(out) == 2


def test_a_resume_says_nothing_if_code_and_data_have_only_moved(project, out, caplog):
    run(job_of(project, GAIN, test=samples(5)), out)
    moved = shutil.move(project, project.with_name("moved"))
    run(job_of(moved, GAIN, 4, test=samples(5)), out, resume=True)
    assert caplog.text == ""
    assert [path.name for path in out.glob("*.zip")] == ["kept-code.zip"]
    data = {"train": write_npz(moved, samples()), "test": {"format": "npz", "path": "test.npz"}}
    run(job_of(moved, GAIN, 5, data=data), out, resume=True)
    assert caplog.messages == ["the resume is inexact, since the job has changed in data"]


def write_images(folder, arrays, classes=("ant", "bee", "cow")):
    shutil.rmtree(folder / "images", ignore_errors=True)
    for index, (image, label) in enumerate(zip(arrays["data"], arrays["label"], strict=True)):
        (home := folder / "images" / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(home / f"{index}.png")
    return {"format": "image_folder", "path": "images"}


def write_npz(folder, arrays):
    np.savez(folder / "set.npz", **arrays)
    return {"format": "npz", "path": "set.npz"}


def write_hdf5(folder, arrays):
    (folder / "set.h5").unlink(missing_ok=True)
    with pytest.importorskip("h5py").File(folder / "set.h5", "w") as file:
        file.update(arrays)
    return {"format": "hdf5", "path": "set.h5"}


def write_datums(folder, arrays):
    shutil.rmtree(folder / "db", ignore_errors=True)
    write_lmdb(folder / "db", list(map(datum, arrays["data"], arrays["label"].tolist())))
    return {"format": "lmdb", "path": "db"}


@pytest.mark.parametrize("write", [write_npz, write_hdf5, write_datums, write_images])
@pytest.mark.slow
def test_a_resume_says_how_the_data_differs(project, out, caplog, write):
    data, label = pixels(6, 1, 2, 2), np.arange(6) % 3
    versions = [
        (data, label, None),
        (data, label, None),
        (255 - data, label, "its values or their order differ"),
        (255 - data, label[::-1], "its values or their order differ"),
        (data[:5], label[:5], "it had 6 samples, and has 5"),
        (data[:5].reshape(5, 1, 1, 4), label[:5], "x 2 x 2, and is "),
    ]
    for step, (values, labels, change) in enumerate(versions):
        caplog.clear()
        source = write(project, {"data": values, "label": labels})
        run(job_of(project, steps=step + 1, data={"train": source}), out, resume=step > 0)
        said = [each for each in caplog.messages if "inexact" in each]
        assert len(said) == bool(change)
        assert not change or ("since data.train has changed" in said[0] and change in said[0])
        assert ("unless you only repaired" in caplog.text) == (step in (2, 3))


def test_a_resume_notices_other_test_data_classes_and_python_samples(project, out, caplog):
    arrays = {"data": pixels(6, 1, 2, 2), "label": np.arange(6) % 3}
    train = {"train": ROWS["train"] | {"args": {"value": 1}}}
    run(job_of(project, data=train | {"test": write_npz(project, samples(5))}), out)
    train["train"]["args"]["value"] = 2
    data = train | {"test": write_npz(project, samples(4))}
    run(job_of(project, steps=3, data=data), out, resume=True)
    assert "inexact, since data.train has changed: its values" in caplog.text
    assert "not comparable, since data.test has changed: it had 5 samples" in caplog.text

    run(job_of(project, data={"train": write_images(project, arrays)}), out, overwrite=True)
    data = {"train": write_images(project, arrays, ("ant", "cow", "dog"))}
    run(job_of(project, steps=3, data=data), out, resume=True)
    assert 'class 1 was "bee", and is "cow"' in caplog.text


def test_shapes_and_classes_outlast_the_data(project, out):
    write_images(project, {"data": pixels(3, 1, 6, 8), "label": [0, 1, 2]})
    (project / "list.csv").write_text(
        "file,label\nimages/cow/2.png,cow\nimages/ant/0.png,ant\nimages/bee/1.png,bee\n"
    )
    source = {"format": "image_list", "path": "list.csv", "transform": {"crop_size": 4}}
    run(job_of(project, data={"train": source}), out)
    photo = shutil.move(project / "images/ant/0.png", out.parent)
    shutil.rmtree(project)
    assert grouphead.predict(out, photo, device="cpu")["classes"].tolist() == ["ant", "bee", "cow"]
    exported = grouphead.export(out, out, to="onnx")
    assert exported.inputs == {"data": (2, 3, 4, 4)}
    assert b"resize it to 6 x 8" in exported.files[0].read_bytes()
    assert json.dumps(["ant", "bee", "cow"]).encode() in exported.files[0].read_bytes()


def test_export_runs_no_python_source_or_data_layer(project, out):
    run(job_of(project, data=ROWS), out)
    (project / "rows.py").write_text("raise SystemExit")
    assert grouphead.export(out, out.parent, to="caffe").inputs == {"data": (2, 4)}
    feed = layer("feed", "Python", module="feed", layer="Feed", bottom=[], top=["data", "label"])
    run(job_of(project, [feed, *CLASSIFIER], data={}), out, overwrite=True)
    shutil.rmtree(project)
    assert grouphead.export(out, out.parent, to="caffe").inputs == {"data": (1, 1, 3, 5)}


def test_predict_follows_the_data_that_replaced_a_data_layer(project, out):
    feed = layer("feed", "Data", top=["data", "label"], source="gone", batch_size=2, scale=100)
    source = write_npz(project, samples()) | {"transform": {"scale": 3}}
    run(job_of(project, [feed, *GAIN], data={"train": source}), out)
    assert gain(out) == 3 * 2
    (out / "record.json").unlink()
    assert gain(out) == 3 * 2


@pytest.mark.parametrize("name", ["record.json", "kept-code.zip"])
def test_a_damaged_file_stops_predict_but_no_resume(project, out, caplog, name):
    run(job_of(project, GAIN), out)
    whole = (out / name).read_bytes()
    read = kept_code.find_kept_code if name.endswith("zip") else grouphead.runs.record.Record.read
    assert_survives_mutation(lambda _: read(out), out / name, whole, 200)
    (out / name).write_bytes(whole[:-30])
    assert f'{name}" is truncated or damaged' in refusal(gain, out)
    run(job_of(project, GAIN, 3), out, resume=True)
    assert f'cannot be compared with the run so far: "{out / name}" is truncated' in caplog.text
    assert gain(out) == 2


def test_a_later_format_is_refused(project, out):
    run(job_of(project), out)
    (out / "record.json").write_text('{"format_version": 2}')
    assert "has format 2, but this Grouphead reads 1" in refusal(grouphead.predict, out, ONES)


@pytest.mark.parametrize("member", ["0/../../x.py", "/x.py", "0//x.py", "7/x.py"])
def test_no_member_is_unpacked_outside(project, out, member):
    run(job_of(project, GAIN), out)
    with zipfile.ZipFile(out / "kept-code.zip", "a") as archive:
        archive.writestr(member, "")
    assert "is truncated or damaged" in refusal(gain, out)


def test_what_is_too_large_to_keep_is_named(project, out, caplog, monkeypatch):
    monkeypatch.setattr(kept_code, "MAX_BYTES", len(LAYER))
    run(job_of(project, GAIN), out)
    assert "keeps no copy of factor.py" in caplog.text
    monkeypatch.undo()
    assert gain(out) == 2
