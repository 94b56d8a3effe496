"""WindowData's draws and refusals. Its pixels are compared with Caffe's in `test_odd_files.py`."""

import cv2
import numpy as np
import pytest

import grouphead
from tests.data.files import binaryproto, encoded, pixels
from tests.spec.refusals import refusal

RGB = pixels(9, 12, 3)
BGR = RGB[..., ::-1].transpose(2, 0, 1)
FILE = """# 0
a.png
3 9 12
5
1 0.9 0 0 3 3
2 0.5 4 0 7 3
3 0.3 0 4 3 7
4 0.1 4 4 7 7
0 0.0 8 4 11 7
"""


def net_of(folder, text=FILE, device="reference", **options):
    (folder / "a.png").write_bytes(encoded(RGB))
    (folder / "w.txt").write_bytes(text.encode())
    layer = {"name": "d", "type": "WindowData", "top": ["x", "y"], "source": str(folder / "w.txt")}
    layer |= {"batch_size": 4, "crop_size": 4, "bg_threshold": 0.2}
    return grouphead.Net([layer | options], device=device)


def test_background_comes_first_and_each_window_is_drawn_both_ways(tmp_path, device):
    got = net_of(tmp_path, device=device, batch_size=128, fg_fraction=0.5, mirror=True).forward()
    assert not got["y"][:64].any()
    assert got["y"][64:].all()
    windows = [(label, BGR[:, y : y + 4, x : x + 4]) for label, x, y in _CORNERS]
    wanted = {(n, w[..., ::side].astype("f").tobytes()) for n, w in windows for side in (1, -1)}
    assert {(label, x.tobytes()) for label, x in zip(got["y"], got["x"], strict=True)} == wanted


_CORNERS = [(1, 0, 0), (2, 4, 0), (0, 4, 4), (0, 8, 4)]


def test_what_lies_outside_the_image_is_zero_and_changes_sides_in_a_mirror(tmp_path):
    mean = pixels(3, 8, 8, seed=1).astype(np.float32)
    (tmp_path / "mean").write_bytes(binaryproto(mean))
    options = {"crop_size": 6, "context_pad": 1, "mean_file": str(tmp_path / "mean")}
    text = "# 0 a.png 3 9 12 1 1 1 0 2 3 5"
    net = net_of(tmp_path, text, batch_size=16, fg_fraction=1, mirror=True, **options)
    # The 7 columns from -1 become 6, and so the 6 that exist become 5.
    warped = cv2.resize(RGB[1:8, :6, ::-1], (5, 6)).transpose(2, 0, 1)
    plain, turned = np.zeros((2, 3, 6, 6), np.float32)
    plain[..., 1:] = warped - mean[:, 1:7, 2:7]
    turned[..., :5] = warped[..., ::-1] - mean[:, 1:7, 1:6]
    assert {x.tobytes() for x in net.forward()["x"]} == {plain.tobytes(), turned.tobytes()}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "lists no images"),
        (FILE[:-4], {}, "image 0 is cut short"),
        (FILE + FILE, {}, 'w.txt:10: expected "# 1"'),
        (FILE.replace("a.png", "b.png"), {}, "w.txt:2"),
        (FILE.replace("1 0.9", "0 0.9"), {}, "its class must be above 0"),
        (FILE, {"fg_threshold": 1}, "reaches fg_threshold"),
        (FILE, {"context_pad": 2}, "leaves nothing"),
        (FILE, {"mean_value": [1, 2]}, "give 3 channels"),
        (FILE.replace("7 7", "7 9").replace("11 7", "12 7"), {}, "not within its 9 x 12"),
    ],
)
def test_a_fault_is_named(text, options, cause, tmp_path):
    assert cause in refusal(lambda: net_of(tmp_path, text, **options).forward())
