"""Layers' modules as people wrote them for Caffe."""

import importlib
import sys

import numpy as np
import pytest

import grouphead
from grouphead import GroupheadError
from grouphead import pycaffe as caffe
from tests.nets import assert_close, random
from tests.pycaffe.scripts import L, dense, net_of, run_script, spec_with_inputs, write


def spec_with_layer(module, name, **options):
    n = spec_with_inputs(data=(2, 3))
    n.out = L.Python(n.data, module=module, layer=name, **options)
    return n


def test_caffe_is_imported_in_every_form_and_no_checkout_hides_it():
    write("caffe/__init__.py", "from ._caffe import Net")
    write("net.prototxt", spec_with_layer("old", "Old").to_proto())
    write(
        "old.py",
        """
        import caffe
        import caffe.io
        import caffe.proto.caffe_pb2 as messages
        from caffe import Layer, layers as L
        from caffe.proto import caffe_pb2

        class Old(caffe.Layer):
            def setup(self, bottom, top):
                from caffe.io import Transformer
                print(Transformer is caffe.io.Transformer, messages is caffe_pb2, caffe.__name__)
        """,
    )
    words = run_script("import grouphead; grouphead.Net('net.prototxt', device='cpu')")
    assert words == ["True", "True", "grouphead.pycaffe"]


def test_one_import_serves_all_of_a_scripts_modules_and_loads_little():
    write("surgery.py", "import caffe")
    script = """
        import sys
        import grouphead.pycaffe
        import surgery
        print(surgery.caffe.TEST, *{"PIL", "h5py", "google.protobuf"} & set(sys.modules))
    """
    assert run_script(script) == ["1"]


def test_a_caffe_that_was_imported_first_is_left_alone():
    write("caffe/__init__.py", "")
    write("caffe/io.py", "WHOSE = 'theirs'")
    assert run_script("import caffe, grouphead.pycaffe, caffe.io; print(caffe.io.WHOSE)") == [
        "theirs"
    ]


def test_a_script_and_its_layer_share_a_module_whichever_imports_it_first(tmp_path, monkeypatch):
    write("shared_settings.py", "factor = 1")
    write(
        "configured.py",
        """
        import caffe
        import shared_settings

        class Scaled(caffe.Layer):
            def reshape(self, bottom, top):
                top[0].reshape(1)

            def forward(self, bottom, top):
                top[0].data[...] = shared_settings.factor
        """,
    )
    monkeypatch.syspath_prepend(tmp_path)
    net = net_of(spec_with_layer("configured", "Scaled"))
    importlib.import_module("shared_settings").factor = 4
    assert net.forward()["out"] == 4
    del sys.modules["shared_settings"], sys.modules["configured"]


def test_a_module_beside_the_script_still_finds_the_nets_other_folders(tmp_path, monkeypatch):
    write("lib/far_helper.py", "import caffe\nclass Base(caffe.Layer): pass")
    write("near.py", "from far_helper import Base")
    monkeypatch.syspath_prepend(tmp_path)
    layers = [{"name": "y", "type": "Python", "module": "near", "layer": "Base", "bottom": []}]
    net = grouphead.Net({"layers": layers, "python_path": [".", "lib"]}, device="cpu")
    assert type(net.layer("y")).__name__ == "Base"


def test_a_proposal_layer_in_a_package_changes_the_rows_of_all_that_follows(mode):
    write("rpn/__init__.py", "")
    write("rpn/ranking.py", "def best(scores, least): return (scores > least).nonzero()[0]")
    write(
        "rpn/proposals.py",
        """
        import caffe
        import yaml
        from rpn.ranking import best

        class Proposals(caffe.Layer):
            def setup(self, bottom, top):
                assert self.phase == caffe.TEST and str(self.phase).upper() == "TEST"
                self._least = yaml.safe_load(self.param_str_)["least"]
                top[0].reshape(1, 3)

            def forward(self, bottom, top):
                rows = bottom[0].data[best(bottom[0].data[:, 0], self._least), :]
                top[0].reshape(*(rows.shape))
                top[0].data[...] = rows

            def backward(self, top, propagate_down, bottom):
                pass

            def reshape(self, bottom, top):
                pass
        """,
    )
    n = spec_with_layer("rpn.proposals", "Proposals", param_str="'least': 0.1")
    n.scores = L.TanH(n.out)
    net = net_of(n)
    for rows in (9, 4, 20):
        x = random(rows, 3)
        net.blobs["data"].reshape(*x.shape)
        assert_close(net.forward(data=x)["scores"], np.tanh(x[x[:, 0] > 0.1]))


def test_a_net_inside_a_layer_follows_the_layers_device_and_seed(device):
    teacher = spec_with_inputs(data=(2, 3))
    teacher.out = dense(teacher.data, 1)
    write("teacher.prototxt", teacher.to_proto())
    write(
        "distil.py",
        """
        import caffe

        class Teacher(caffe.Layer):
            def setup(self, bottom, top):
                caffe.set_device(7)
                self.on_gpu = caffe.get_mode() == caffe.GPU
                self.net = caffe.Net("teacher.prototxt", caffe.TEST)
                top[0].reshape(2, 1)

            def forward(self, bottom, top):
                top[0].data[...] = self.net.forward(data=bottom[0].data)["out"]
        """,
    )
    file, x = write("net.prototxt", spec_with_layer("distil", "Teacher").to_proto()), random(2, 3)
    first, second = (grouphead.Net(file, device=device) for _ in range(2))
    layer = first.layer("out")
    assert (layer.net.device, layer.on_gpu) == (device, device.startswith("cuda"))
    weights, bias = (blob.data for blob in layer.net.params["out"])
    assert_close(second.forward(data=x)["out"], x @ weights.T + bias)
    assert caffe.get_mode() == caffe.CPU


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("print 'shape', top[0].shape", r"write print\(...\)"),
        ("key = lambda (a, b): a", "unpack it in the body"),
        ("import cPickle", 'import "pickle"'),
        ("import anchors", 'write "from . import anchors"'),
        ("import caffe.fast_rcnn", "pycaffe has io, proto"),
        ("list(xrange(3))", 'write "range"'),
        ("dict().iteritems()", r'write "items\(\)"'),
        ("dict().keys()[0]", "wrap it in list"),
        ("bottom[0].data[: 4 / 2]", 'write "//"'),
        ("import yaml; yaml.load('a: 1')", "safe_load"),
    ],
)
def test_python_2_gets_the_file_the_line_and_the_fix(line, fix):
    write("rpn/__init__.py", "")
    write("rpn/anchors.py", "")
    write(
        "rpn/old.py",
        f"import caffe\nclass Old(caffe.Layer):\n  def setup(self, bottom, top):\n    {line}\n",
    )
    with pytest.raises(GroupheadError, match=rf'layer "out": .*rpn/old.py:4: .*{fix}'):
        net_of(spec_with_layer("rpn.old", "Old"))


@pytest.mark.parametrize(
    ("module", "name", "cause"),
    [
        ("pylos", "Loss", 'module "pylos" was not found .* did you mean "pyloss"'),
        ("pyloss", "Los", r'pyloss.py\) has no "Los"; did you mean "Loss"'),
    ],
)
def test_a_missing_module_or_class_is_placed_in_the_prototxt(module, name, cause):
    write("pyloss.py", "import caffe\nclass Loss(caffe.Layer): pass")
    with pytest.raises(grouphead.InputError, match=rf'net.prototxt:\d+: layer "out": .*{cause}'):
        net_of(spec_with_layer(module, name))
