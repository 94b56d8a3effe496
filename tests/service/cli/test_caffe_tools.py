"""Caffe's tools for data and old files. What is `RECORDED` is what BVLC Caffe 1.0's own wrote."""

import hashlib
import os
import tracemalloc
from pathlib import Path

import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import grouphead
from grouphead.data.sources.databases import create_database
from grouphead.formats.caffe import messages
from grouphead.formats.mean_files import read_mean
from grouphead.tools.features import extract_features
from grouphead_service.cli.main import main
from tests.data.files import datum, write_lmdb

IMAGES = (np.arange(3 * 4 * 5 * 3).reshape(3, 4, 5, 3) ** 2 % 251).astype(np.uint8)
CONVERT = "convert_imageset", "images/", "list.txt", "db"
OLD_NET = """
layers { name: "in" type: DATA top: "data" top: "label"
         data_param { source: "db" backend: LMDB batch_size: 2 scale: 0.5 } }
layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" blobs_lr: 1 blobs_lr: 2
         inner_product_param { num_output: 2 } }
layers { name: "relu" type: RELU bottom: "fc" top: "fc" }
"""
RECORDED = {
    "convert_imageset images/ list.txt out": "9fbc37c28191319d",
    "convert_imageset --gray images/ list.txt out": "aac9b15f530e78a5",
    "convert_imageset images/ -resize_height 3 list.txt out --resize-width=7": "184da43a6001dca1",
    "convert_imageset -gray -nogray --check_size=true -logtostderr images/ list.txt out": (
        "9fbc37c28191319d"
    ),
    "convert_imageset -encoded -shuffle=0 images/ list.txt out": "45c52e68cda0b25f",
    "convert_imageset -encode_type=bmp images/ list.txt out": "c3089bdd565c42e1",
    "convert_imageset --backend=leveldb -- images/ list.txt out": "9fbc37c28191319d",
    "compute_image_mean db out": "88229b34c0dac4c3",
    "extract_features old.caffemodel old.prototxt fc out 2 lmdb": "2eff00350662ef1f",
    "extract_features old.caffemodel old.prototxt label,data x,out 2 leveldb CPU": (
        "241781c52d39b29c"
    ),
    "upgrade_net_proto_binary old.caffemodel out": "7f044fba7e4b660c",
}


def write_files():
    Path("images").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"images/a {index}.ppm")
    Path("list.txt").write_text("a 0.ppm 7\na 1.ppm 0\na 2.ppm -1\n")
    Path("old.prototxt").write_text(OLD_NET)
    old = messages.NetParameter(input=["data"])
    blobs = old.layers.add(name="fc", type="INNER_PRODUCT").blobs
    blobs.add(num=1, channels=1, height=2, width=60, data=[1] * 60 + [-1] * 60)
    blobs.add(num=1, channels=1, height=1, width=2, data=[0.25, 0])
    Path("old.caffemodel").write_bytes(old.SerializeToString())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


@pytest.fixture
def caffe(capsys):
    def run(*words, code=0):
        try:
            ended = main(["caffe", *words])
        except SystemExit as error:
            ended = error.code
        said = capsys.readouterr().err
        assert ended == code, said
        return said

    return run


def records(path):
    if Path(path, "CURRENT").exists():
        return list(pytest.importorskip("plyvel").DB(path))
    with lmdb.open(path, readonly=True, lock=False) as database, database.begin() as reader:
        return list(reader.cursor())


def digest(path):
    content = Path(path).read_bytes() if Path(path).is_file() else repr(records(path)).encode()
    return hashlib.sha256(content).hexdigest()[:16]


@pytest.mark.parametrize("command", RECORDED)
def test_it_writes_the_bytes_that_caffe_writes(command, caffe):
    if "leveldb" in command:
        pytest.importorskip("plyvel")
    caffe(*CONVERT)
    caffe(*command.split())
    assert digest("out") == RECORDED[command]


def test_an_lmdb_has_the_format_that_caffe_reads(caffe, monkeypatch):
    monkeypatch.setenv("LMDB_DEFAULT_LIB_VERSION", "1")
    caffe(*CONVERT)
    assert Path("db/data.mdb").read_bytes()[16:24] == bytes.fromhex("dec0efbe01000000")


def test_shuffling_keeps_each_image_with_its_name_and_label(caffe):
    Path("list.txt").write_text("".join(f"a {n % 3}.ppm {n}\r\n" for n in range(30)))
    caffe("convert_imageset", "images", "list.txt", "db", "--shuffle")
    stored = [(key, messages.Datum.FromString(value)) for key, value in records("db")]
    labels = [each.label for _, each in stored]
    assert labels != sorted(labels) == list(range(30))
    for place, (key, each) in enumerate(stored):
        assert key == b"%08d_a %d.ppm" % (place, each.label % 3)
        assert each.data == IMAGES[each.label % 3, ..., ::-1].transpose(2, 0, 1).tobytes()


def test_a_bad_image_is_named_and_left_out(caffe):
    Path("images/a 1.ppm").write_text("text")
    said = caffe(*CONVERT)
    assert "list.txt:2: left out" in said
    assert '"db" lacks 1 of the 3 listed images' in said
    assert [key for key, _ in records("db")] == [b"00000000_a 0.ppm", b"00000002_a 2.ppm"]


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ("a 0.ppm 1\na 1.ppm\n", "", "list.txt:2: this line does not end in a label"),
        ("a 0.ppm 1\na 1.ppm 0.5\n", "", "list.txt:2: the label is 0.5"),
        ("a 0.ppm cat\n", "", 'the labels are names, such as "cat"'),
        ("", "", "lists no images"),
        ("b.ppm 1\nc.ppm 1\n", "", 'check the root folder "images/"'),
        ("a 0.ppm 1\nsmall.png 1\n", "-check_size", '2: "small.png" is 3 x 2 x 5, but the first'),
        ("a 0.ppm 1\n", "-encode_type=jgp", 'cannot be encoded as "jgp"'),
        ("a 0.ppm 1\n", "-gray=maybe", "use true or false"),
        ("a 0.ppm 1\n", "-grey", "unrecognized arguments: -grey"),
        ("a 0.ppm 1\n", "more", "takes ROOTFOLDER/ LISTFILE DB_NAME, but has 4"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(lines, flags, cause, caffe):
    Image.fromarray(IMAGES[0, :2]).save("images/small.png")
    Path("list.txt").write_text(lines)
    before = set(Path().iterdir())
    assert cause in caffe(*CONVERT, *flags.split(), code=2)
    assert set(Path().iterdir()) == before


def test_nothing_that_exists_is_lost(caffe):
    caffe(*CONVERT)
    before = digest("db")
    assert '"db" exists' in caffe(*CONVERT, "-gray", code=2)
    features = "extract_features", "old.caffemodel", "old.prototxt", "fc,data"
    assert '"db" exists' in caffe(*features, "new,db", "1", "lmdb", code=2)
    assert "a different database for each" in caffe(*features, "new,./new", "1", "lmdb", code=2)
    assert "part of the database" in caffe("compute_image_mean", "db", "db/data.mdb", code=2)
    assert digest("db") == before
    assert not [*Path().glob("new"), *Path().glob(".*")]
    in_place = "upgrade_net_proto_text", "old.prototxt", "old.prototxt"
    assert "old.1.prototxt" in caffe(*in_place)
    assert Path("old.1.prototxt").read_text() == OLD_NET
    assert "already in latest proto format" in caffe(*in_place)
    assert not Path("old.2.prototxt").exists()


def test_a_database_outgrows_its_first_size_in_little_memory():
    value = os.urandom(2**18)
    tracemalloc.start()
    with create_database(Path("deep/db"), "lmdb") as put:
        for index in range(128):
            put(b"%03d" % index, value + b"%d" % index)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    assert records("deep/db") == [(b"%03d" % n, value + b"%d" % n) for n in range(128)]


def test_the_mean_of_floats_does_not_drift_and_an_odd_sample_is_named(caffe):
    values = np.float32([2**24, 1, 1, 1, 1, -(2**24)]).reshape(6, 1, 1, 1)
    write_lmdb(Path("floats"), map(datum, values))
    assert "mean_value channel [0]: 0.666667" in caffe("compute_image_mean", "floats", "mean")
    np.testing.assert_equal(read_mean("mean"), np.full((1, 1, 1, 1), 4 / 6, np.float32))
    write_lmdb(Path("mixed"), [datum(IMAGES[0]), datum(IMAGES[0].reshape(3, 5, 4))])
    said = caffe("compute_image_mean", "mixed", "other", code=2)
    assert "index 1 (key '00000001') is 3 x 5 x 4, but the first is 4 x 5 x 3" in said
    assert not Path("other").exists()


def test_extract_features_names_its_mistakes(caffe):
    caffe(*CONVERT)
    start = "extract_features", "old.caffemodel", "old.prototxt"
    assert 'did you mean "fc"?' in caffe(*start, "fcc", "out", "1", "lmdb", code=2)
    assert "BATCHES" in caffe(*start, "fc", "out", "lmdb", "lmdb", code=2)
    assert "use lmdb or leveldb" in caffe(*start, "fc", "out", "1", "GPU", code=2)
    assert not Path("out").exists()


def test_the_text_upgrades_say_what_caffes_say(caffe):
    caffe("upgrade_net_proto_text", "old.prototxt", "new")
    want = """
    layer { name: "in" type: "Data" top: "data" top: "label" transform_param { scale: 0.5 }
            data_param { source: "db" batch_size: 2 backend: LMDB } }
    layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
            param { lr_mult: 1 } param { lr_mult: 2 } inner_product_param { num_output: 2 } }
    layer { name: "relu" type: "ReLU" bottom: "fc" top: "fc" }
    """
    got = text_format.Parse(Path("new").read_text(), messages.NetParameter())
    assert got == text_format.Parse(want, messages.NetParameter())
    Path("solver").write_text('net: "n" solver_type: ADAM base_lr: 0.001')
    caffe("upgrade_solver_proto_text", "solver", "out")
    assert Path("out").read_text() == 'base_lr: 0.001\nnet: "n"\ntype: "Adam"\n'
    said = caffe("upgrade_net_proto_binary", "old.prototxt", "x", code=2)
    assert "use upgrade_net_proto_text" in said


@pytest.mark.slow
def test_features_are_the_same_on_a_gpu(caffe, cuda_device):
    caffe(*CONVERT)
    net = grouphead.Net("old.prototxt", "old.caffemodel", device=cuda_device, phase="test")
    list(extract_features(net, ["fc"], ["out"], 2, "lmdb"))
    assert digest("out") == RECORDED["extract_features old.caffemodel old.prototxt fc out 2 lmdb"]
