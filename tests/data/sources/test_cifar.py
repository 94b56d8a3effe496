import numpy as np
import pytest

from tests.data.files import opened, pixels, take
from tests.spec.refusals import refusal

IMAGES = pixels(3, 3, 32, 32)


def write(path, images, *labels):
    path.write_bytes(
        b"".join(
            bytes(each) + image.tobytes() for image, *each in zip(images, *labels, strict=True)
        )
    )
    return path


def test_cifar10s_files_read_as_one(tmp_path):
    paths = [write(tmp_path / "1", IMAGES[:1], [4]), write(tmp_path / "2", IMAGES[1:], [0, 9])]
    source = opened("cifar", paths)
    np.testing.assert_equal(take(source), {"data": IMAGES, "label": np.array([4, 0, 9])})
    message = refusal(source.check_labels, "label", 5, None)
    assert f'"{paths[1]}": the sample at index 1 has label 9' in message
    assert "CIFAR-10 has no coarse labels" in refusal(opened, "cifar", paths, coarse=True)


def test_cifar100_has_fine_and_coarse_labels(tmp_path):
    path = write(tmp_path / "train.bin", IMAGES, [1, 2, 19], [10, 20, 99])
    np.testing.assert_array_equal(take(opened("cifar", path))["data"], IMAGES)
    assert take(opened("cifar", path))["label"].tolist() == [10, 20, 99]
    assert take(opened("cifar", path, coarse=True))["label"].tolist() == [1, 2, 19]
    assert "mix CIFAR-10" in refusal(
        opened, "cifar", [path, write(tmp_path / "1", IMAGES[:1], [4])]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(4000), "truncated"),
        (b"", "truncated"),
        (b"\x80\x02}", "pickle"),
        (b"\x1f\x8b\x08", "archive"),
    ],
    ids=range(4),
)
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "batch").write_bytes(content)
    assert message in refusal(opened, "cifar", tmp_path / "batch")
