import gc
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import grouphead
from grouphead.data.batches import Epochs, Turn
from tests.commands import run_grouphead
from tests.data.files import datum, opened, pixels, take
from tests.data.test_reading_ahead import loading
from tests.emulator.installation import child_environment
from tests.spec.refusals import refusal

plyvel = pytest.importorskip("plyvel")

IMAGES = pixels(300, 2, 16, 16)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def database(tmp_path):
    """In several tables and a log, written out of order, with records replaced and deleted."""
    written = plyvel.DB(str(tmp_path / "db"), create_if_missing=True, write_buffer_size=2**16)
    for index in range(100, 320):
        written.put(b"%08d" % index, datum(IMAGES[0]))
    for index in np.random.default_rng(0).permutation(320).tolist():
        if index < 300:
            written.put(b"%08d" % index, datum(IMAGES[index], index))
        else:
            written.delete(b"%08d" % index)
    written.close()
    return tmp_path / "db"


def contents(folder):
    return {each.name: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.iterdir()}


def test_readers_share_a_database_and_leave_no_trace(database, scratch):
    # What a writer that was killed leaves, under the names that LevelDB would use next.
    last = max(int(each.stem) for each in database.glob("[0-9]*"))
    for number in range(last + 1, last + 6):
        (database / f"{number:06}.ldb").write_bytes(b"unfinished")
    before, changed = contents(database), database.stat().st_mtime_ns
    sources = [opened("leveldb", database), opened("lmdb", database)]
    indices = np.random.default_rng(1).permutation(300)
    for source in sources:
        assert len(source) == 300
        np.testing.assert_equal(take(source, indices), {"data": IMAGES[indices], "label": indices})
    del source, sources
    gc.collect()
    assert (contents(database), database.stat().st_mtime_ns) == (before, changed)
    assert not list(scratch.iterdir())


def test_a_data_layer_reads_one_that_another_program_has_locked(database):
    holder = plyvel.DB(str(database))
    layer = {"name": "in", "type": "Data", "top": ["data", "label"], "source": str(database)}
    net = grouphead.Net([layer | {"batch_size": 7}], device="reference")
    np.testing.assert_equal(net.forward(), {"data": IMAGES[:7], "label": np.arange(7)})
    holder.close()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_loaders_read_it_together(database, backend):
    shards = Epochs(opened("leveldb", database, loaders=2), 3, 5, shuffle=True)
    for got in loading(shards, backend)([Turn(step, 0, 1) for step in range(6)]):
        np.testing.assert_equal(got["data"], IMAGES[got["label"].astype(int)])


def test_a_write_meanwhile_is_named(database):
    source = opened("leveldb", database)
    plyvel.DB(str(database)).close()
    assert "has been changed, moved or removed" in refusal(take, source, [0])


def test_damage_anywhere_in_a_table_is_named(tmp_path):
    written = plyvel.DB(str(tmp_path), create_if_missing=True)
    for index in range(40):
        written.put(b"%08d" % index, datum(IMAGES[index]))
    written.compact_range(start=b"0", stop=b"1")
    written.close()
    (file,) = tmp_path.glob("*.ldb")
    whole = file.read_bytes()
    for place in range(10, len(whole) - 500, 4000):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "is truncated or damaged" in refusal(opened, "leveldb", tmp_path)
    file.unlink()
    assert "missing files" in refusal(opened, "leveldb", tmp_path)


@pytest.mark.parametrize("pattern", ["*.log", "MANIFEST-*", "CURRENT"])
def test_damage_is_named(database, pattern):
    file = max(database.glob(pattern), key=lambda each: each.stat().st_size)
    content = bytearray(file.read_bytes())
    content[10] ^= 0x55
    file.write_bytes(content)
    assert str(database) in refusal(opened, "leveldb", database)


def test_an_empty_one_and_a_missing_library_are_named(tmp_path, monkeypatch):
    plyvel.DB(str(tmp_path), create_if_missing=True).close()
    assert "holds no records" in refusal(opened, "leveldb", tmp_path)
    monkeypatch.setitem(sys.modules, "plyvel", None)
    assert "pip install '.[leveldb]'" in refusal(opened, "leveldb", tmp_path)


@pytest.mark.slow
def test_what_a_killed_reader_leaves_is_removed_by_the_next(database, scratch):
    program = (
        "import os, sys; from grouphead.data.sources.databases import open_database;"
        "held = open_database(sys.argv[1], None); os._exit(0)"
    )
    environment = child_environment() | {"TMPDIR": str(scratch)}
    subprocess.run([sys.executable, "-c", program, database], env=environment, check=True)
    left = set(scratch.iterdir())
    assert left
    assert len(opened("leveldb", database)) == 300
    assert not any(map(os.path.exists, left))


@pytest.mark.slow
def test_two_workers_train_on_it_as_one_does(database, tmp_path):
    (tmp_path / "job.yaml").write_text(
        """
        net:
          - {name: fc, type: InnerProduct, bottom: data, num_output: 300}
          - {name: loss, type: SoftmaxWithLoss, bottom: [fc, label]}
        data: {train: {format: leveldb, path: db, loaders: 1, transform: {scale: 0.004}}}
        batch_size: 8
        solver: {base_lr: 0.1, max_iter: 5}
        resources: {device: cpu}
        """
    )
    weights = []
    for workers in "12":
        done = run_grouphead(
            "run", "job.yaml", "--workers", workers, "--out", workers, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        weights.append(load_file(tmp_path / workers / "weights.safetensors")["fc/0"])
    np.testing.assert_allclose(*weights, atol=1e-5)
