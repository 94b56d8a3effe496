"""`grouphead caffe convert_annoset`, as AnnotatedData reads what it writes."""

import json
from pathlib import Path

import pytest
from PIL import Image

import grouphead
from grouphead_service.cli.main import main
from tests.data.files import pixels
from tests.nets import assert_close

_OBJECTS = [("dog", 2, 1, 10, 5, 0), ("cat", 0, 0, 20, 10, 1), ("dog", 5.5, 2, 8, 4, 0)]
_BOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
_FILES = {
    "xml": "<annotation><size><width>20</width><height>10</height></size>"
    + "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult>{_BOX.format(*box)}</object>"
        for name, *box, hard in _OBJECTS
    )
    + "</annotation>",
    "json": json.dumps(
        {
            "annotation": [
                {"category_id": name, "bbox": [x, y, right - x, bottom - y], "iscrowd": hard}
                for name, x, y, right, bottom, hard in _OBJECTS
            ]
        }
    ),
    "txt": "2 2 1 10 5\n1 0 0 20 10\n\n2 5.5 2 8 4\n",
}


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(pixels(10, 20, 3)).save("a.png")
    Path("list.txt").write_text("a.png absent\na.png boxes\n")
    Path("map.prototxt").write_text('item { name: "cat" label: 1 } item { name: "dog" label: 2 }')

    def run(kind, text, *flags):
        Path("boxes").write_text(text)
        flags = (f"--label_type={kind}", "--label_map_file=map.prototxt", *flags)
        return main(["caffe", "convert_annoset", *flags, "./", "list.txt", "db"])

    return run


@pytest.mark.parametrize("kind", _FILES)
def test_boxes_are_shares_of_the_original_image(convert, kind, caplog):
    flags = "--anno_type=detection --check_label=True --min_dim=0 --max_dim=0 --encoded=True"
    assert not convert(kind, _FILES[kind], *flags.split(), "-resize_height=6", "-resize_width=7")
    assert "1 annotation file(s) do not exist" in caplog.text
    layer = {"name": "in", "type": "AnnotatedData", "top": ["data", "label"], "source": "db"}
    batch = grouphead.Net([layer | {"batch_size": 2}], device="reference").forward()
    assert batch["data"].shape == (2, 3, 6, 7)
    want = [
        [1, 2, 0, 0.1, 0.1, 0.5, 0.5, 0],
        [1, 2, 1, 0.275, 0.2, 0.4, 0.4, 0],
        [1, 1, 0, 0, 0, 1, 1, kind != "txt"],
    ]
    assert_close(batch["label"][0, 0], want)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("xml", _FILES["xml"].replace("cat", "cats"), 'no class "cats"; did you mean "cat"?'),
        ("xml", _FILES["xml"].replace("5.5", "5,5"), '"5,5" is not a number'),
        ("xml", _FILES["xml"].replace("ymax", "y2"), "'bndbox/ymax' is missing"),
        ("xml", _FILES["txt"], "it is not XML"),
        ("json", "[1]", 'must have a list "annotation"'),
        ("txt", "1 0 0 5 5\ndog 0 0 5 5", "boxes:2: write a class's number"),
        ("txt", "1 0.5 0.5 0.2 0.2", "is inside out"),
    ],
    ids=range(7),
)
def test_a_bad_file_leaves_no_database(convert, kind, text, message, capsys):
    assert convert(kind, text)
    assert message in capsys.readouterr().err
    assert not Path("db").exists()
