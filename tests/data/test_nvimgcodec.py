"""Our calls and the emulator's stand-in, against the real nvImageCodec, which needs no driver."""

import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from grouphead.backends.selection import open_backend
from grouphead.data.batches import Epochs
from grouphead.errors import DeviceError, InputError
from tests.backends.cuda.test_nvrtc import compile_and_check, recorded_launches
from tests.data.files import encoded
from tests.data.test_gpu_decoding import CROPPED, TURNS, Card, listed
from tests.data.test_reading_ahead import loading
from tests.emulator import installation, queues
from tests.emulator.test_signatures import disagreement, members

pytestmark = pytest.mark.nvidia

NAME = "nvidia.nvimgcodec"


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip(NAME, reason="needs one of the extras nvimgcodec12 and nvimgcodec13")


@pytest.fixture
def on_the_host(real, emulator, monkeypatch):
    """The real library on its CPU back end, writing to the emulated card's memory."""
    requests = []

    def decoder(device_id, backends, **options):
        requests.append((device_id, {each.backend_kind.name for each in backends}))
        cpu = [real.Backend(real.BackendKind.CPU_ONLY)]
        return real.Decoder(device_id=real.NVIMGCODEC_DEVICE_CPU_ONLY, backends=cpu, **options)

    def as_images(sources, cuda_stream):
        queues.find(cuda_stream).synchronize()
        hosts = [SimpleNamespace(__array_interface__=s.__cuda_array_interface__) for s in sources]
        return real.as_images(hosts, cuda_stream=cuda_stream)

    library = SimpleNamespace(**vars(real) | {"Decoder": decoder, "as_images": as_images})
    monkeypatch.setitem(sys.modules, NAME, library)
    return requests


def overloads(function):
    """Each of pybind11's signatures, as the texts of its parameters."""
    holder = function.__init__ if inspect.isclass(function) else function
    for line in re.findall(r"^(?:\d+\. )?\w+\((?!\*args)(.*)\) ->", holder.__doc__, re.M):
        yield re.sub(r"<[^>]*>|\[[^]]*\]", "", line).split(",")


def test_the_stand_ins_names_and_signatures_are_real(real, monkeypatch):
    monkeypatch.setattr("tests.emulator.test_signatures.declarations", lambda texts: texts)
    with installation.installed():
        stand_in = importlib.import_module(NAME)
    assert stand_in is not real
    assert stand_in.__version__.split(".")[:2] == real.__version__.split(".")[:2]
    found = {
        path: [disagreement(own, each) for each in overloads(theirs)]
        for path, own, theirs in members(NAME, stand_in, real)
        if inspect.isfunction(own) and own.__module__ != enum.__name__
    }
    assert {f"{NAME}.{name}" for name in ("as_images", "Decoder.decode")} <= set(found)
    assert {path: whys for path, whys in found.items() if None not in whys} == {}
    assert all(disagreement(lambda stream: None, each) for each in overloads(real.as_images))


def test_the_options_are_those_that_the_nvjpeg_extension_knows(real):
    [extension] = Path(real.__file__).parent.glob("extensions/libnvjpeg_ext.so*")
    assert b"set enable_roi_fancy_upsampling=1" in extension.read_bytes()
    assert ":fancy_upsampling=1" in real.Decoder.__init__.__doc__


@pytest.mark.parametrize("is_color", [True, False])
def test_the_real_library_decodes_our_regions_into_our_memory(
    tmp_path, on_the_host, caplog, is_color
):
    card = Card("cuda:1", is_emulated=True)
    files = [*card.jpegs(), encoded(card.picture((40, 50))[..., 0], "JPEG")]
    settings = {"transform": {"crop_size": 14}, "augment": ["random_resized_crop", "mirror"]}
    source = listed(tmp_path, files, is_color=is_color, **settings)
    card.compare(Epochs(source, 0, 5, shuffle=True))
    whole_pixels = listed(tmp_path, files, is_color=is_color, transform={"crop_size": 14})
    assert not card.compare(Epochs(whole_pixels, 0, 5, shuffle=True)).any()
    assert on_the_host == [(1, {"HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU"})] * 2
    assert not caplog.records


def test_a_file_that_the_real_library_fails_on_has_the_cpus_error(tmp_path, on_the_host):
    card = Card("cuda:1", is_emulated=True)
    files = card.jpegs(((40, 50),) * 2)
    # The header is sound, but the scan names a Huffman table that there is not.
    scan = files[1].index(b"\xff\xda")
    files[1] = files[1][: scan + 6] + b"\x33" + files[1][scan + 7 :]
    load = loading(Epochs(listed(tmp_path, files, transform=CROPPED), 0, 1, False), card.backend)
    load(TURNS[:1])
    with pytest.raises(InputError, match=r'1\.jpg" is truncated or damaged'):
        load(TURNS[1:2])


def test_a_decoder_that_cannot_start_is_a_clear_error(tmp_path, real, emulator, monkeypatch):
    """No machine has the device that it is asked for here."""

    def decoder(device_id, **options):
        return real.Decoder(device_id=9999, **options)

    monkeypatch.setitem(sys.modules, NAME, SimpleNamespace(**vars(real) | {"Decoder": decoder}))
    card = Card("cuda:1", is_emulated=True)
    with pytest.raises(DeviceError, match=r'cannot decode JPEGs on device "cuda:1".*decoder: cpu'):
        loading(Epochs(listed(tmp_path, card.jpegs(), transform=CROPPED), 0, 1, True), card.backend)


def test_the_import_gives_no_advice_about_other_formats(real):
    program = (
        "import sys; from grouphead.backends.cuda.input.jpeg_decoder import _quietly\n"
        f"with _quietly(): import {NAME}\n"
        "print('heard', file=sys.stderr)"
    )
    environment = installation.child_environment()
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"heard\n")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_each_form_of_the_kernel_compiles_cleanly(tmp_path, architecture):
    with recorded_launches() as seen:
        backend, files = open_backend("cuda"), Card("cuda", is_emulated=True).jpegs()
        for method in ({}, {"antialias": False}, {"interpolation": "bicubic"}):
            for settings in ({}, {"channel_order": "rgb"}, {"is_color": False}):
                transform = CROPPED | method
                source = listed(tmp_path, files, transform=transform, threads=0, **settings)
                loading(Epochs(source, 0, 2, shuffle=False), backend)(TURNS[:1])
    cuts = {key: passed for key, passed in seen.items() if key[1] == "cut"}
    assert len(compile_and_check(cuts, architecture)) == 9
