import numpy as np
import pytest

import grouphead
from grouphead.ir.ops import Map
from grouphead.layers import registry
from grouphead.layers.activations import ReLU
from grouphead.layers.base import LayerType
from grouphead.layers.classification import Accuracy, SoftmaxWithLoss
from grouphead.layers.external import Python
from grouphead.layers.mixed_labels import MixedAccuracy, MixedSoftmaxWithLoss
from grouphead.layers.registry import layer_types, register


@pytest.fixture(autouse=True)
def forget_new_types():
    before = dict(registry._registered())
    yield
    registry._REGISTERED.clear()
    registry._REGISTERED.update(before)


def output_of(layer_type):
    layers = [{"name": "x", "type": "Input", "shape": [[2]]}, {"name": "y", "type": layer_type}]
    return grouphead.Net(layers, device="cpu").forward(x=np.array([-1, 3]))["y"].tolist()


def test_a_subclass_leaves_its_parent_and_is_a_type_only_once_it_is_registered():
    class Doubled(ReLU):
        def forward(self, io):
            yield Map(io.top[0], 2 * io.bottom[0])

    with pytest.raises(grouphead.InputError, match="Doubled"):
        output_of("Doubled")
    register(Doubled)
    assert (output_of("ReLU"), output_of("doubled")) == ([0, 3], [-2, 6])


def test_a_name_that_is_taken_in_any_letter_case_is_refused():
    class Relu(LayerType):
        pass

    with pytest.raises(TypeError, match=r"grouphead\.layers\.activations\.ReLU has that name"):
        register(Relu)
    assert output_of("Relu") == [0, 3]


def test_no_built_in_layer_lacks_its_decorator():
    def built_in_subclasses(base):
        return [c for c in base.__subclasses__() if c.__module__.startswith("grouphead.layers.")]

    def leaves(base):
        return {leaf for c in built_in_subclasses(base) for leaf in leaves(c)} or {base}

    registered = set(layer_types().values())
    # What runs for a type such as MultiBoxLoss is a Python layer that takes its name.
    stand_ins = {each for each in Python.__subclasses__() if each.__name__ in layer_types()}
    # The compiler puts these in for mixup, and no job may name them.
    mixed = {MixedAccuracy, MixedSoftmaxWithLoss}
    assert leaves(LayerType) - registered - stand_ins == mixed
    assert {Accuracy, SoftmaxWithLoss} <= registered
