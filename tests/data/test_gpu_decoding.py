"""`decoder: gpu` gives the samples of the CPU's path, whose filters are Pillow's and OpenCV's.

The emulator's decoder has libjpeg-turbo's pixels, so there the two are within one level.
"""

import gc
import importlib
import importlib.util
import io
import logging
import os
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.backends.cuda.graphs import captures
from grouphead.backends.cuda.input import decoding
from grouphead.backends.selection import open_backend
from grouphead.data import images
from grouphead.data.batches import Epochs, OnePass, Turn
from grouphead.data.sources.base import LabelRule
from grouphead.errors import DeviceError, InputError
from grouphead.runtime.input import prefetcher
from grouphead.runtime.slot import Slot
from grouphead.training.memory_use import memory_use
from grouphead.training.replica import Replica
from tests.data.files import datum, encoded, opened, pixels, write_lmdb
from tests.data.test_reading_ahead import input_threads, loading

SIZES = [(75, 100), (100, 67), (24, 24), (131, 97), (30, 200), (48, 64), (25, 27)]
CROPPED = {"resize": 24, "crop_size": 12, "mirror": True}
TURNS = [Turn(step, 0, 1) for step in range(6)]

NVJPEG_LEVELS = 8
"""How far nvJPEG's inverse DCT and colours may be from libjpeg-turbo's, on smooth images."""


class Card:
    """On the emulator images are noise, so that any slip shows, and the decoder is exact."""

    def __init__(self, device, is_emulated):
        self.device, self.is_emulated, self.backend = device, is_emulated, open_backend(device)

    def picture(self, size, seed=0):
        if self.is_emulated:
            return pixels(*size, 3, seed=seed)
        knots = Image.fromarray(pixels(size[0] // 16 + 2, size[1] // 16 + 2, 3, seed=seed))
        return np.asarray(knots.resize(size[::-1], Image.Resampling.BICUBIC))

    def jpegs(self, sizes=SIZES):
        """With colour at full, half and quarter size, and every fourth one progressive."""
        return [
            encoded(self.picture(size, n), "JPEG", subsampling=n % 3, progressive=n % 4 == 3)
            for n, size in enumerate(sizes)
        ]

    def compare(self, shards, turns=TURNS):
        """Checks the shards against the CPU's, and gives the differences in `data`."""
        differences = []
        for got, turn in zip(loading(shards, self.backend)(turns), turns, strict=True):
            wanted = shards(turn)
            assert got.keys() == wanted.keys()
            assert got["data"].shape == wanted["data"].shape
            np.testing.assert_equal(got.get("label"), wanted.get("label"))
            differences.append(np.abs(got["data"] - wanted["data"]))
        differences = np.concatenate(differences)
        assert differences.max() <= (1 if self.is_emulated else NVJPEG_LEVELS)
        assert differences.mean() < (0.25 if self.is_emulated else 1.5)
        return differences


@pytest.fixture
def nvjpeg(emulator, monkeypatch):
    state = importlib.import_module("nvidia.nvimgcodec")._nvjpeg
    for name, value in {"loads": True, "refuses": (), "batches": []}.items():
        monkeypatch.setattr(state, name, value)
    return state


@pytest.fixture
def emulated(nvjpeg):
    return Card("cuda:1", is_emulated=True)


@pytest.fixture
def card(cuda_device, request):
    if "emulator" in request.fixturenames:
        return request.getfixturevalue("emulated")
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")):
        pytest.skip("needs one of the extras nvimgcodec12 and nvimgcodec13")
    return Card(cuda_device, is_emulated=False)


def listed(folder, files, **settings):
    """An image list, in which each file's label is its index."""
    for index, content in enumerate(files):
        (folder / f"{index}.jpg").write_bytes(content)
    (folder / "list.txt").write_text("".join(f"{n}.jpg {n}\n" for n in range(len(files))))
    return opened("image_list", folder / "list.txt", **{"decoder": "gpu"} | settings)


def with_orientation(picture, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(picture, "JPEG", exif=exif)


def job_file(folder, files):
    for index, content in enumerate(files):
        (folder / "set" / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        (folder / "set" / f"class{index % 2}" / f"{index}.jpg").write_bytes(content)
    source = "{format: image_folder, path: set, decoder: gpu, transform: %s}"
    source %= "{resize: 24, crop_size: 12, mirror: true, mean_value: 128, scale: 0.01}"
    (folder / "job.yaml").write_text(
        "net:\n  layers:\n"
        "    - {name: fc, type: InnerProduct, bottom: data, top: fc, num_output: 2}\n"
        "    - {name: loss, type: SoftmaxWithLoss, bottom: [fc, label], top: loss}\n"
        f"data: {{train: {source}, test: {source}}}\n"
        "batch_size: 4\nsolver: {base_lr: 0.01, max_iter: 6}\n"
    )
    return folder / "job.yaml"


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"transform": CROPPED},
        {"transform": {"resize": [150, 9]}},
        {"transform": {"resize": [11, 13], "pad": 3, "mirror": True}},
        {"transform": {"resize": 5, "pad": 9, "crop_size": 4}},
        {"transform": {"crop_size": 14}, "augment": ["random_resized_crop", "mirror"]},
    ],
)
def test_every_cut_is_the_cpus(tmp_path, card, settings, antialias):
    settings = settings | {"transform": settings["transform"] | {"antialias": antialias}}
    card.compare(Epochs(listed(tmp_path, card.jpegs(), **settings), 3, 5, shuffle=True))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [CROPPED, {"resize": [60, 41], "pad": 3}])
def test_a_bicubic_cut_is_the_cpus(tmp_path, card, transform):
    source = listed(tmp_path, card.jpegs(), transform=transform | {"interpolation": "bicubic"})
    differences = card.compare(Epochs(source, 3, 5, shuffle=True))
    assert not (card.is_emulated and differences.mean() > 1e-3)


def test_augmented_images_are_the_cpus(tmp_path, card):
    """The PNG is read by the CPU, which changes it there."""
    augment = ["vertical_flip", "affine", {"color_jitter": 0.2}]
    files = [*card.jpegs(), encoded(card.picture((30, 40)))]
    source = listed(tmp_path, files, transform={"resize": [20, 24]}, augment=augment)
    card.compare(Epochs(source, 3, 5, shuffle=True))
    card.compare(OnePass(source, 3, 5), TURNS[:1])


def test_with_antialiasing_the_pixels_are_pillows_own(tmp_path, emulated):
    files = emulated.jpegs()
    source = listed(tmp_path, files, channel_order="rgb", transform={"resize": [37, 29]})
    [got] = loading(OnePass(source, 0, len(files)), emulated.backend)(TURNS[:1])
    # Pillow itself chooses which of its two passes comes first.
    wanted = [Image.open(io.BytesIO(content)) for content in files]
    wanted = [each.resize((29, each.height), Image.Resampling.BILINEAR) for each in wanted]
    wanted = [each.resize((29, 37), Image.Resampling.BILINEAR) for each in wanted]
    np.testing.assert_equal(got["data"], np.stack(wanted).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("threads", [0, 1, None])
def test_a_shard_is_one_batch_of_regions_in_any_order_of_turns(tmp_path, emulated, nvjpeg, threads):
    files, transform = emulated.jpegs([(120, 160)] * 5), {"crop_size": 12, "mirror": True}
    shards = Epochs(listed(tmp_path, files, transform=transform, threads=threads), 1, 4, True)
    assert not emulated.compare(shards, [*TURNS, TURNS[1], TURNS[1], *TURNS[3:]]).any()
    _probe, *batches = nvjpeg.batches
    assert {len(batch) for batch in batches} == {4}
    assert max(max(shape) for batch in batches for shape in batch) == 48


@pytest.mark.parametrize("settings", [{"channel_order": "rgb"}, {}, {"is_color": False}])
def test_grey_and_colour_files_have_the_channels_that_were_asked_for(tmp_path, card, settings):
    files = [*card.jpegs(SIZES[:3]), encoded(card.picture((40, 50))[..., 0], "JPEG")]
    card.compare(Epochs(listed(tmp_path, files, transform=CROPPED, **settings), 0, 3, True))


def test_a_mean_image_follows_the_window_and_the_last_shards_are_short(tmp_path, card):
    np.save(tmp_path / "mean.npy", pixels(3, 16, 18).astype(np.float32))
    transform = CROPPED | {"resize": [16, 18], "pad": 2, "mean_file": str(tmp_path / "mean.npy")}
    source = listed(tmp_path, card.jpegs(), transform=transform)
    card.compare(Epochs(source, 0, 3, shuffle=True))
    turns = [Turn(step, shard, 3) for step in (0, 9) for shard in range(3)]
    assert len(card.compare(OnePass(source, 0, 4), turns)) == 14


@pytest.mark.parametrize("is_grey", [False, True])
def test_an_lmdb_keeps_its_channels_and_refuses_a_record_with_others(tmp_path, card, is_grey):
    colour = [card.picture(size) for size in SIZES[:3]]
    same, other = ([p[..., 0] for p in colour], colour)[:: 1 if is_grey else -1]
    records = [datum(encoded(picture, "JPEG"), 5) for picture in same]
    records.append(datum(np.atleast_3d(same[0]).transpose(2, 0, 1).copy(), 6))
    records += [datum(encoded(other[0], "JPEG")), datum(np.ones((3 - 2 * is_grey, 30, 30), "f4"))]
    source = opened("lmdb", write_lmdb(tmp_path, records), decoder="gpu", transform=CROPPED)
    card.compare(Epochs(source, 0, 4, shuffle=False), TURNS[:1])
    load = loading(Epochs(source, 0, 1, shuffle=False), card.backend)
    with pytest.raises(InputError, match=r"index 4 .* channel\(s\), but the first has"):
        load(TURNS[4:5])
    with pytest.raises(InputError, match=r"index 5 .* holds floats .* set decoder: cpu"):
        load(TURNS[5:])


def unusual_files(picture):
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="3"/></x:xmpmeta>'
    return [
        encoded(picture),
        encoded(Image.fromarray(picture).convert("CMYK"), "JPEG"),
        encoded(picture[..., 0].astype(np.uint16) * 257),
        with_orientation(picture, 6),
        encoded(picture, "JPEG", xmp=xmp),
        encoded(picture, "JPEG", keep_rgb=True),
    ]


def test_unusual_files_have_the_cpus_very_pixels(tmp_path, card):
    unusual = unusual_files(card.picture((40, 50)))
    files = [file for pair in zip(card.jpegs(), unusual, strict=False) for file in pair]
    shards = Epochs(listed(tmp_path, files, transform=CROPPED), 0, 4, shuffle=False)
    assert not card.compare(shards)[1::2].any()


def test_only_plain_files_of_a_fit_size_reach_the_gpu(tmp_path, emulated, nvjpeg, monkeypatch):
    monkeypatch.setattr("grouphead.runtime.input.gpu_delivery.MAX_PIXELS", 2000)
    picture = emulated.picture((40, 50))
    plain = [with_orientation(picture, 1), encoded(picture, "JPEG") + bytes(99)]
    files = [*plain, *unusual_files(picture), *emulated.jpegs([(41, 50)])]
    source = listed(tmp_path, files, transform={"resize": [8, 8]}, threads=0)
    emulated.compare(OnePass(source, 0, len(files)), TURNS[:1])
    assert nvjpeg.batches[1:] == [[(40, 50, 3)] * 2]


def test_a_failed_decode_goes_to_the_cpu_and_is_noted_once(tmp_path, emulated, nvjpeg, caplog):
    files = emulated.jpegs()
    nvjpeg.refuses = files[4:6]
    source = listed(tmp_path, files, transform=CROPPED | {"antialias": False}, threads=2)
    differences = emulated.compare(Epochs(source, 0, 7, shuffle=False)).reshape(6, 7, -1)
    assert not differences[:, 4:6].any()
    assert caplog.text.count("job.yaml:9: the GPU could not decode the sample at index 4") == 1
    assert len(caplog.records) == 1


def test_skipped_files_have_the_cpus_stand_ins_even_if_only_decoding_shows_the_damage(
    tmp_path, emulated, nvjpeg, caplog
):
    files = emulated.jpegs([(40, 50)] * 7)
    scan = files[4].index(b"\xff\xda")
    files[1], files[4] = b"", files[4][: scan + 30] + b"\xff\xd8" + files[4][scan + 30 :]
    nvjpeg.refuses = [files[4]]
    source = listed(tmp_path, files, transform=CROPPED, on_damage="skip")
    emulated.compare(Epochs(source, 0, 7, shuffle=False))
    assert "the GPU could not decode the sample at index 4" in caplog.text
    assert caplog.text.count("skipping a damaged image") == 2
    assert len(emulated.compare(OnePass(source, 0, 7), TURNS[:1])) == 5
    assert len(emulated.compare(OnePass(source, 0, 1), [Turn(0, k, 7) for k in range(7)])) == 5


@pytest.mark.parametrize(
    "fault", ["truncated", "padded", "header", "empty", "gone", "pipe", "small", "large", "label"]
)
def test_a_bad_file_has_the_cpus_error_in_its_own_turn(tmp_path, card, monkeypatch, fault):
    files = card.jpegs([(40, 50)] * 8)
    # A comment holds a whole JPEG, as a camera's thumbnail does.
    whole = encoded(card.picture((90, 90)), "JPEG", comment=files[0])
    files[5] = {
        "truncated": whole[:-200],
        "padded": whole[:-200] + bytes(7),
        "header": whole[: whole.index(files[0]) + len(files[0])],
        "empty": b"",
        "small": card.jpegs([(11, 50)])[0],
    }.get(fault, whole)
    source = listed(tmp_path, files, transform={"crop_size": 12})
    if fault in ("gone", "pipe"):
        (tmp_path / "5.jpg").unlink()
    if fault == "pipe":
        os.mkfifo(tmp_path / "5.jpg")
    if fault == "large":
        monkeypatch.setattr(images, "MAX_PIXELS", 8000)
        monkeypatch.setattr("grouphead.runtime.input.gpu_delivery.MAX_PIXELS", 4000)
    if fault == "label":
        source.label_rules = (LabelRule("label", 5, None),)
    shards = Epochs(source, 0, 2, shuffle=False)
    with pytest.raises(InputError, match=r"index 5: .*5\.jpg") as on_the_cpu:
        shards(TURNS[2])
    load = loading(shards, card.backend)
    load(TURNS[:2])
    with pytest.raises(InputError) as on_the_gpu:
        load(TURNS[2:3])
    assert str(on_the_gpu.value) == str(on_the_cpu.value)
    np.testing.assert_equal(load(TURNS[1:2])[0]["label"], [2, 3])


def test_images_that_overflow_the_arena_are_decoded_in_turns(tmp_path, card, monkeypatch):
    monkeypatch.setattr(decoding, "_arena_size", lambda shape: 40_000)
    source = listed(tmp_path, card.jpegs(), transform={"resize": [9, 9]})
    card.compare(Epochs(source, 0, 7, shuffle=True))


@pytest.mark.parametrize("on_the_cpu", [False, True])
def test_memory_is_not_written_before_the_net_has_finished_with_it(card, on_the_cpu):
    """Neither a place, nor what the pool gave the decoder. Flat greys decode alike everywhere."""
    backend, levels = card.backend, [40, 120, 200]
    with backend.activate():
        old = backend.allocate(decoding.MAX_PIXELS, np.uint8)
        old.fill(7)
        backend.device.stream.synchronize()
        kept = [old[:64].copy()]
        del old
        settings = {"antialias": True, "is_bgr": False, "threads": 1}
        decoder = decoding.ShardDecoder(backend._gpu, (1, 1, 8, 8), 1, **settings)
        decoder._stream.synchronize()
        for level in levels:
            picture = np.full((8, 8), level, np.uint8)
            geometry = np.array([[0, 8, 8, 0, 0, 8, 8, 8, 8, 0, 0, 0]])
            files = decoding.Jpegs([encoded(picture, "JPEG")], geometry)
            if on_the_cpu:
                decoder.fill(0, decoding.Jpegs([], geometry[:0]), {0: picture[np.newaxis]}, None)
            else:
                decoder.fill(0, files, {}, None)
            with decoder.received(0, 1) as stored:
                kept.append(stored.copy())
        assert [set(each.get().tolist()) for each in kept] == [{n} for n in (7, *levels)]


def test_memory_is_counted_taken_at_the_start_and_given_back(tmp_path, emulated, emulator, nvjpeg):
    backend, before = emulated.backend, input_threads()
    shards = Epochs(listed(tmp_path, emulated.jpegs(), transform=CROPPED), 0, 4, shuffle=True)
    with backend.activate():
        pool, slot = backend.xp.get_default_memory_pool(), Slot.new(backend)
        empty = pool.used_bytes()
        feeding = prefetcher.Prefetcher(shards, {"data": slot}, backend)
        counted = prefetcher.decoding_bytes(shards, backend)
        # The pool rounds each block up.
        assert 0 <= pool.used_bytes() - empty - counted < 8 * 512
        feeding.load(TURNS[0], None)
        calls = emulator.calls["allocation"]
        for turn in TURNS[1:]:
            feeding.load(turn, None)
        assert emulator.calls["allocation"] == calls
        threads = input_threads() - before
        del feeding
        gc.collect()
        for thread in threads:
            thread.join(60)
        assert pool.used_bytes() - empty < 20 * 512
    assert [each.has_context for each in emulator.cards] == [False, True]


def test_the_net_does_not_wait_for_a_decode_but_a_capture_does(tmp_path, emulated, monkeypatch):
    backend, decoder = emulated.backend, importlib.import_module("nvidia.nvimgcodec").Decoder
    shards = Epochs(listed(tmp_path, emulated.jpegs(), transform=CROPPED, threads=1), 0, 2, True)
    load, decode, events = loading(shards, backend), decoder.decode, []
    has_begun, may_end = threading.Event(), threading.Event()

    def slow_decode(*arguments, **options):
        if events and not may_end.is_set():
            has_begun.set()
            assert may_end.wait(60)
        events.append("decode")
        return decode(*arguments, **options)

    def wait_for(predicate, real=captures._changed.wait_for):
        if not predicate():
            may_end.set()
        return real(predicate)

    monkeypatch.setattr(decoder, "decode", slow_decode)
    monkeypatch.setattr(captures._changed, "wait_for", wait_for)
    load(TURNS[:1])
    assert has_begun.wait(60)
    with backend.activate():
        replay = backend.combine([lambda: events.append("launch"), lambda: None])
        for _ in range(3):
            replay()
    may_end.set()
    assert events[:4] == ["decode", "launch", "launch", "decode"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_job_trains_as_with_the_cpus_decoder(tmp_path, card, caplog, precision):
    path, losses = job_file(tmp_path, card.jpegs()), {}
    for decoder in ("cpu", "gpu"):
        job = grouphead.load_job(path, [f"data.train.decoder={decoder}", f"precision={precision}"])
        solver = grouphead.Solver(job, device=card.device)
        losses[decoder] = [solver.step()["loss"] for _ in range(6)]
    assert np.ptp(losses["cpu"]) > 0.1
    np.testing.assert_allclose(
        losses["gpu"], losses["cpu"], atol=0.01 if card.is_emulated else 0.05
    )
    assert not caplog.records


def test_a_jobs_memory_includes_both_sources_decoders(tmp_path, emulated):
    job = grouphead.load_job(job_file(tmp_path, emulated.jpegs()))
    with emulated.backend.activate():
        use = memory_use(Replica(job, emulated.backend))
    assert use["decoding"] // 2**20 == 2 * 48


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("absent", "cannot be imported"),
        ("old", "0.9.x, not 0.5.0"),
        ("nvjpeg", "nvJPEG is missing"),
    ],
)
def test_a_missing_library_is_named_before_training(
    tmp_path, emulated, nvjpeg, monkeypatch, fault, cause
):
    nvjpeg.loads = fault != "nvjpeg"
    if fault == "old":
        monkeypatch.setattr(sys.modules["nvidia.nvimgcodec"], "__version__", "0.5.0")
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    job = grouphead.load_job(job_file(tmp_path, emulated.jpegs()))
    fix = r'install "grouphead\[nvimgcodec13\]", or set decoder: cpu'
    with pytest.raises(DeviceError, match=f"{cause}.*{fix}"):
        grouphead.Solver(job, device=emulated.device)


def test_on_a_cpu_the_job_needs_no_extra_and_says_so_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    prefetcher._note_cpu_decoding.cache_clear()
    job = grouphead.load_job(job_file(tmp_path, Card("cpu", True).jpegs()))
    with caplog.at_level(logging.WARNING):
        assert np.isfinite(grouphead.Solver(job, device="cpu").step()["loss"])
    assert caplog.messages == [
        'decoder is gpu, but the net runs on device "cpu", so the CPU decodes the images'
    ]


def test_settings_that_cannot_work_are_refused(tmp_path):
    path = job_file(tmp_path, [encoded(pixels(30, 30, 3), "JPEG")])
    with pytest.raises(InputError, match=r"loaders decode on the CPU.*remove one of the two"):
        grouphead.load_job(path, ["data.train.loaders=2"])
    with pytest.raises(InputError, match="nothing for a GPU to decode; remove decoder"):
        opened("lmdb", write_lmdb(tmp_path / "raw", [datum(pixels(1, 2, 2))]), decoder="gpu")


def test_the_advice_suits_the_decoder(tmp_path, emulated):
    def advice(backend=emulated.backend, **settings):
        source = listed(tmp_path, emulated.jpegs(), transform=CROPPED, **settings)
        with backend.activate():
            slots = {"data": Slot.new(backend)}
            return prefetcher.Prefetcher(Epochs(source, 0, 2, True), slots, backend).advice()

    assert advice(threads=0).startswith("set threads: 4, or store the images as upright baseline")
    assert advice().startswith("store the images")
    assert "loaders" not in advice()
    assert "try decoder: gpu" in advice(decoder="cpu")
    assert "decoder" not in advice(open_backend("cpu"), decoder="cpu")
