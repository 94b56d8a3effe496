"""What the check does, the greatest risks first. A new item is one more line here."""

from cardcheck.item import Item

_TEST_GROUPS = {
    "backend": "tests/backends/cuda",
    "conformance": "tests/backends/test_conformance.py",
    "layers": "tests/layers",
    "training": "tests/training",
}
_PYTEST = ("pytest", "pytest_timeout", "xdist")
_OTHER_TESTS = ("tests", *(f"--ignore={path}" for path in _TEST_GROUPS.values()))

STAGES = {
    "install": [
        Item("wheels", "cardcheck.machine:install", 90, vital=True, on_card=False),
        Item("versions", "cardcheck.machine:versions", 60, needs=("packaging",), on_card=False),
        Item("libraries", "cardcheck.machine:libraries", 90, on_card=False),
        Item("card", "cardcheck.machine:card", 90, vital=True),
    ],
    "basics": [
        Item("kernel", "cardcheck.basics:kernel", 60),
        Item("product", "cardcheck.basics:product", 60),
        Item("convolution", "cardcheck.basics:convolution", 90),
        Item("capture", "cardcheck.basics:capture", 90),
        Item("rounding", "cardcheck.basics:rounding", 60),
    ],
    "resnet50": [
        Item(precision, "cardcheck.resnet:train", 240, (precision,))
        for precision in ("bfloat16", "tf32")
    ],
    "gpt2": [
        Item(precision, "cardcheck.gpt:gradients", 180, (precision,))
        for precision in ("bfloat16", "tf32")
    ],
    "tests": [
        Item(name, "cardcheck.gpu_tests:run", 300, arguments, _PYTEST)
        for name, arguments in (
            *((name, (path,)) for name, path in _TEST_GROUPS.items()),
            ("others", _OTHER_TESTS),
        )
    ],
    "ranks": [
        Item("nccl", "cardcheck.ranks:all_reduce", 90, needs=("pytest",)),
        Item("bfloat16", "cardcheck.ranks:all_reduce_bfloat16", 90, needs=("pytest",)),
        Item("transport", "cardcheck.ranks:transport", 90),
        Item("digits", "cardcheck.ranks:digits", 150),
        Item("imagenet", "cardcheck.ranks:imagenet", 300),
    ],
    "races": [
        Item("memcheck", "cardcheck.sanitizer:run", 240, ("memcheck",)),
        Item("racecheck", "cardcheck.sanitizer:run", 240, ("racecheck",)),
        Item("sums", "cardcheck.sums:stress", 180),
    ],
    "benchmark": [
        Item("synthetic", "cardcheck.speed:synthetic", 420),
        Item("gpt2", "cardcheck.speed:gpt2", 420),
        Item("jpegs", "cardcheck.speed:jpegs", 440),
        Item("lenet", "cardcheck.speed:small_net", 120, ("lenet",)),
        Item("resnet20", "cardcheck.speed:small_net", 150, ("resnet20",)),
        Item("input", "cardcheck.speed:input_rate", 240, needs=("torch",), on_card=False),
    ],
}
