"""`predict` builds a model's net once, and gives what a new net would give."""

import gc
import json
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import grouphead
from grouphead.deployment import net_cache
from grouphead.deployment.models import Model
from grouphead.formats.weights import read_weights, write_weights
from tests.deployment.models import declared, npz_source, pixels, write_net, write_run
from tests.nets import assert_close, layer, random
from tests.spec.refusals import refusal

X = random(3, 2)
PRODUCT = declared([layer("y", "InnerProduct", num_output=2, bias_term=False)], data=(1, 2))


def settle(folder):
    """Files that were written only just now are not trusted to show their next change."""
    newest = max(path.stat().st_ctime_ns for path in folder.rglob("*"))
    while not net_cache._is_older(newest, time.time_ns()):
        time.sleep(0.005)


@pytest.fixture
def built(monkeypatch):
    """A weak reference to each net that has been built."""
    nets, build = [], Model.build

    def noting(*arguments):
        nets.append(weakref.ref(net := build(*arguments)))
        return net

    monkeypatch.setattr(Model, "build", noting)
    return nets


def model(folder, layers=PRODUCT):
    folder.mkdir(exist_ok=True)
    files, _ = write_net(folder, layers)
    settle(folder)
    return files


def predict(files, inputs=X, **options):
    return grouphead.predict(**files, inputs=inputs, **{"device": "cpu"} | options)["y"]


def matrix(files):
    return read_weights(files["weights"])["y"][0]


def test_one_net_serves_any_number_of_samples(tmp_path, device, built):
    files = model(tmp_path)
    for count in (3, 1, 7):
        x = random(count, 2)
        assert_close(predict(files, x, device=device), x @ matrix(files).T)
    assert len(built) == 1


def test_weights_that_are_overwritten_in_place_with_their_times_kept(tmp_path, built):
    files = model(tmp_path)
    predict(files)
    path = files["weights"]
    before = path.stat()
    write_weights(tmp_path / "new.safetensors", {"y": [np.eye(2)]})
    path.write_bytes((tmp_path / "new.safetensors").read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert_close(predict(files), X)
    gc.collect()
    assert built[0]() is None


def test_a_net_file_that_is_edited_or_removed(tmp_path):
    files = model(tmp_path)
    predict(files)
    halved = [*PRODUCT, layer("half", "Power", bottom="y", top="y", scale=0.5)]
    files["model"].write_text(json.dumps({"layers": halved}))
    settle(tmp_path)
    assert_close(predict(files), X @ matrix(files).T / 2)
    files["model"].unlink()
    assert "does not exist" in refusal(predict, files)


def test_a_link_that_is_pointed_at_other_weights(tmp_path):
    files, link = model(tmp_path), tmp_path / "best.safetensors"
    write_weights(tmp_path / "other.safetensors", {"y": [np.eye(2)]})
    link.symlink_to(files["weights"])
    settle(tmp_path)
    predict(files | {"weights": link})
    link.unlink()
    link.symlink_to("other.safetensors")
    assert_close(predict(files | {"weights": link}), X)


def test_a_file_that_may_still_change_unseen_is_read_again(tmp_path, built, monkeypatch):
    files = model(tmp_path)
    monkeypatch.setattr(time, "time_ns", lambda: files["weights"].stat().st_ctime_ns)
    predict(files)
    predict(files)
    assert len(built) == 2


def test_a_runs_new_weights_and_a_changed_mean(tmp_path, built):
    np.save(tmp_path / "mean.npy", np.zeros((3, 8, 8)))
    run, net = write_run(tmp_path, {"train": npz_source(tmp_path, mean_file="mean.npy")})
    images = pixels(2, 3, 8, 8)

    def check(mean):
        settle(tmp_path)
        for _ in range(2):
            got = grouphead.predict(run, images, device="cpu", out=run / "predictions.npz")
            assert_close(got["fc"], net.forward(data=images - mean)["fc"])

    check(0.0)
    net.params["fc"][1].data[...] += 100
    net.save(run / "weights.safetensors")
    check(0.0)
    np.save(tmp_path / "mean.npy", np.full((3, 8, 8), 50.0))
    check(50.0)
    assert len(built) == 3


def test_other_settings_get_another_net(tmp_path):
    files = model(tmp_path)
    for scale in (2, 3):
        assert_close(predict(files, transform={"scale": scale}), scale * X @ matrix(files).T)


def test_every_call_gives_the_same_notices_and_errors(tmp_path, caplog, built):
    files = model(tmp_path)
    untrained = {"model": files["model"]}
    predict(untrained)
    predict(untrained)
    first, second = caplog.messages
    assert first == second
    assert len(built) == 1
    assert predict(untrained, random(3, 5)).shape == (3, 2)
    error = refusal(predict, files, random(3, 5))
    predict(files)
    assert refusal(predict, files, random(3, 5)) == error


def test_no_state_is_carried_from_one_call_to_the_next(tmp_path, built):
    layers = [
        layer("noise", "DummyData", shape=[[2, 1, 3]], data_filler=[{"type": "gaussian"}]),
        layer("h", "LSTM", bottom=["data", "cont"], num_output=3),
        layer("y", "Eltwise", bottom=["h", "noise"]),
    ]
    files = model(tmp_path, declared(layers, data=(2, 1, 2), cont=(2, 1)))
    inputs = {"data": random(2, 1, 2), "cont": np.ones((2, 1))}
    np.testing.assert_array_equal(predict(files, inputs), predict(files, inputs))
    assert len(built) == 1


def test_a_python_layer_starts_afresh_in_each_call(tmp_path):
    (tmp_path / "counting.py").write_text(
        "import grouphead\n"
        "class Count(grouphead.Layer):\n"
        "    passes = 0\n"
        "    def reshape(self, bottom, top):\n"
        "        top[0].reshape(*bottom[0].shape)\n"
        "    def forward(self, bottom, top):\n"
        "        self.passes += 1\n"
        "        top[0].data[...] = self.passes\n"
    )
    layers = declared([layer("y", "Python", module="counting", layer="Count")], data=(1, 2))
    (tmp_path / "net.yaml").write_text(json.dumps({"layers": layers}))
    settle(tmp_path)
    assert [predict({"model": tmp_path / "net.yaml"}).max() for _ in range(2)] == [1, 1]


def test_calls_that_overlap_have_a_net_each(tmp_path, built):
    files, all_inside = model(tmp_path), threading.Barrier(3, timeout=30)

    def call(seed):
        x = random(4, 2, seed=seed)
        got = predict(files, x, batch_size=2, progress=lambda *_: all_inside.wait())
        assert_close(got, x @ matrix(files).T)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, range(6)))
    assert len(built) == 3


def test_memory_is_bounded_and_can_be_freed(tmp_path, built, monkeypatch):
    def alive():
        gc.collect()
        return [each() is not None for each in built]

    models = [model(tmp_path / name) for name in "abc"]
    predict(models[0])
    monkeypatch.setattr(net_cache, "_MOST_BYTES", net_cache._idle[0].bytes_held())
    for files in models[1:]:
        predict(files)
    assert alive() == [False, True, True]
    grouphead.clear_predict_cache()
    assert alive() == [False] * 3
