import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest

from grouphead.data.sources import lmdb as datums
from grouphead.data.sources import lmdb_pages
from grouphead.errors import InputError
from tests.data.files import datum, encoded, opened, pixels, take, write_lmdb
from tests.emulator.installation import child_environment
from tests.spec.refusals import refusal

IMAGES = pixels(300, 2, 3, 4)
GOOD = datum(IMAGES[0])


@pytest.fixture
def database(tmp_path):
    return write_lmdb(tmp_path / "train_lmdb", map(datum, IMAGES, range(-1, 299)))


def test_records_are_found_by_their_place(database):
    indices = np.r_[5, 6, 7, 299, 0, 0, np.random.default_rng(0).permutation(300)]
    got = take(opened("lmdb", database), indices)
    np.testing.assert_equal(got, {"data": IMAGES[indices], "label": indices - 1})


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("commits", [3, 4])
def test_a_deep_and_edited_tree_reads_as_lmdbs_own_cursor_does(tmp_path, version, commits):
    generator = random.Random(commits)
    with lmdb.open(str(tmp_path), map_size=2**28, sync=False, lib_version=version) as written:
        for _ in range(commits):
            with written.begin(write=True) as transaction:
                for _ in range(300):
                    key = generator.randbytes(generator.randint(1, 500))
                    transaction.put(key, generator.randbytes(generator.choice([0, 300, 5000])))
                for key in list(transaction.cursor().iternext(values=False))[::5]:
                    transaction.delete(key)
        assert written.stat()["depth"] > 2
        with written.begin() as transaction:
            want = list(transaction.cursor())
    database = lmdb_pages.open_lmdb(str(tmp_path), None)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(database.record, range(database.length))) == want


def test_a_database_opens_twice_by_either_path_and_is_left_unchanged(database):
    (database / "lock.mdb").unlink()
    first, second = opened("lmdb", database), opened("lmdb", database / "data.mdb")
    np.testing.assert_equal(take(first), take(second))
    assert [each.name for each in database.iterdir()] == ["data.mdb"]


def test_a_database_that_this_process_still_has_open_is_read(database):
    with lmdb.open(str(database)):
        np.testing.assert_array_equal(take(opened("lmdb", database))["data"], IMAGES)


def test_floats_and_encoded_images(tmp_path):
    floats, rgb = IMAGES[:2].astype(np.float32) / 7, pixels(3, 4, 3)
    got = take(opened("lmdb", write_lmdb(tmp_path / "floats", map(datum, floats))))
    np.testing.assert_array_equal(got["data"], floats)
    path = write_lmdb(tmp_path / "files", [datum(encoded(rgb)), datum(encoded(rgb[..., 0]))])
    got = take(opened("lmdb", path, is_color=True))["data"].transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(got, [rgb[..., ::-1], rgb[..., [0, 0, 0]]])
    assert "has 1 channel(s), but the first has 3" in refusal(take, opened("lmdb", path))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (GOOD[:-9], "is damaged, or is not a Caffe Datum"),
        (b"", "declares 0 x 0 x 0 values but holds 0"),
        (GOOD.replace(b"\x10\x03", b"\x10\x04", 1), "declares 2 x 4 x 4 values but holds 24"),
        (datum(np.full((2, 3, 4), np.nan, np.float32)), "holds NaN"),
        (datum(pixels(2, 4, 3)), "is 2 x 4 x 3, but the first is 2 x 3 x 4"),
        (datum(b"GIF"), "is not a JPEG"),
    ],
    ids=range(6),
)
def test_a_bad_record_names_its_file_index_and_key(tmp_path, record, message):
    source = opened("lmdb", write_lmdb(tmp_path, [GOOD, GOOD, record]))
    assert refusal(take, source).startswith(
        f"job.yaml:9: \"{tmp_path}\": the sample at index 2 (key '00000002') {message}"
    )


def test_the_first_labels_are_checked_at_once_and_the_rest_as_they_come(database, monkeypatch):
    monkeypatch.setattr(datums, "_RECORDS_CHECKED", 100)
    source = opened("lmdb", database)
    assert "index 51 (key '00000051') has label 50" in refusal(source.check_labels, "label", 50, -1)
    source.check_labels("label", 200, -1)
    assert take(source, [0, 200])["label"].tolist() == [-1, 199]
    assert "index 201 (key '00000201') has label 200" in refusal(take, source, [7, 201])


def test_a_file_may_end_before_pages_that_were_never_written(tmp_path):
    short = 0
    for seed in range(20):
        path, rng, kept = tmp_path / str(seed), random.Random(seed), set()
        with lmdb.open(str(path), sync=False) as database:
            for _ in range(4):
                with database.begin(write=True) as writer:
                    added = rng.sample(range(300), rng.randint(20, 300))
                    for index in added:
                        writer.put(b"%08d" % index, datum(IMAGES[index].repeat(40, 2)))
                    for index in added[3:]:
                        writer.delete(b"%08d" % index)
                    kept = (kept | set(added)) - set(added[3:])
            pages = (path / "data.mdb").stat().st_size // database.stat()["psize"]
            short += pages <= database.info()["last_pgno"]
        got = take(opened("lmdb", path), range(len(kept)))["data"]
        np.testing.assert_equal(got[..., ::40], IMAGES[sorted(kept)])
    assert short


def test_what_is_no_whole_lmdb_is_named(database, tmp_path):
    file = database / "data.mdb"
    for content in (file.read_bytes()[:-4096], b"text" * 4096, b""):
        file.write_bytes(content)
        assert "is truncated or damaged, or is not an LMDB" in refusal(opened, "lmdb", database)
    assert "holds no records" in refusal(opened, "lmdb", write_lmdb(tmp_path / "empty", []))
    assert 'did you mean "train_lmdb"?' in refusal(opened, "lmdb", tmp_path / "train_db")


@pytest.mark.slow
def test_damaged_pages_are_read_or_refused(tmp_path):
    path = write_lmdb(tmp_path, [datum(pixels(1, 40, 60))] * 2 + [datum(pixels(1, 4, 6))] * 100)
    whole, generator, refused = (path / "data.mdb").read_bytes(), random.Random(0), 0
    for _ in range(300):
        content = bytearray(whole)
        for _ in range(3):
            page = generator.randrange(len(content) // 4096) * 4096
            offset = generator.randrange(generator.choice([24, 160, 4096]))
            content[page + offset] = generator.randrange(256)
        (path / "data.mdb").write_bytes(content)
        try:
            take(opened("lmdb", path, transform={"crop_size": 4}))
        except InputError:
            refused += 1
    assert refused > 30


STREAM = """
import re, sys
from grouphead.data.batches import Epochs, Turn
from tests.data.files import opened

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

source = opened("lmdb", sys.argv[1])
epochs = Epochs(source, 0, 8, shuffle=True)
before = peak()
for step in range(len(source) // 8):
    epochs(Turn(step, 0, 1))
print(peak() - before)
"""


@pytest.mark.slow
def test_an_epoch_of_a_large_database_takes_little_memory(tmp_path):
    path = write_lmdb(tmp_path, [datum(pixels(3, 256, 256))] * 2000)
    grown = subprocess.check_output([sys.executable, "-c", STREAM, path], env=child_environment())
    assert int(grown) < 30, "MiB, of 375"
    (path / "data.mdb").unlink()


@pytest.mark.parametrize("is_encoded", [False, True])
def test_channel_order_turns_caffes_bgr_into_rgb(is_encoded, tmp_path):
    rgb = pixels(4, 5, 3)
    record = datum(encoded(rgb) if is_encoded else rgb.transpose(2, 0, 1)[::-1])
    source = opened("lmdb", write_lmdb(tmp_path / "set", [record]), channel_order="rgb")
    assert np.array_equal(take(source)["data"], [rgb.transpose(2, 0, 1)])
