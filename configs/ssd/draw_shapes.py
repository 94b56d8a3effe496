"""Draws discs, rectangles and triangles, and writes them with their boxes as SSD's databases.

python draw_shapes.py [FOLDER]
"""

import sys
from pathlib import Path

import cv2
import lmdb
import numpy as np

from grouphead.pycaffe.proto import caffe_pb2

SIDE = 96
DISC, RECTANGLE, TRIANGLE = 1, 2, 3  # Class 0 is the background.


def draw(rng):
    """A dark, noisy image with up to three shapes, and each one's class and corners in pixels."""
    image = (rng.integers(0, 70, 3) + rng.integers(0, 40, (SIDE, SIDE, 3))).astype(np.uint8)
    taken, shapes = np.zeros((SIDE, SIDE), bool), []
    for _ in range(3):
        width = int(rng.integers(18, 48))
        height = int(width * rng.uniform(0.75, 1.33))
        left, top = (int(rng.integers(SIDE - length)) for length in (width, height))
        right, bottom = left + width, top + height
        if taken[top:bottom, left:right].any():
            continue
        taken[top:bottom, left:right] = True
        kind, colour = int(rng.integers(1, 4)), rng.integers(110, 256, 3).tolist()
        if kind == DISC:
            centre = ((left + right) / 2, (top + bottom) / 2)
            cv2.ellipse(image, (centre, (width, height), 0), colour, cv2.FILLED)
        elif kind == RECTANGLE:
            cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
        else:
            corners = [(left, bottom), (right, bottom), ((left + right) // 2, top)]
            cv2.fillPoly(image, [np.array(corners)], colour)
        shapes.append((kind, left, top, right, bottom))
    return image, shapes


def record(image, shapes):
    message = caffe_pb2.AnnotatedDatum(type="BBOX")
    message.datum.encoded, message.datum.data = True, cv2.imencode(".jpg", image)[1].tobytes()
    for kind, *corners in shapes:
        box = message.annotation_group.add(group_label=kind).annotation.add().bbox
        box.xmin, box.ymin, box.xmax, box.ymax = (each / SIDE for each in corners)
    return message.SerializeToString()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, count in (("train", 4000), ("test", 320)):
        database = lmdb.open(str(folder / name), map_size=2**30)
        with database, database.begin(write=True) as transaction:
            for index in range(count):
                transaction.put(b"%08d" % index, record(*draw(rng)))
    cv2.imwrite(str(folder / "sample.png"), draw(rng)[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "data")
