import numpy as np
import pytest

from grouphead.data.batches import Epochs, Turn
from grouphead.data.sources.opening import open_source, runs_user_code
from grouphead.errors import TrainingError
from grouphead.spec.data import NpzSource, PythonSource
from tests.data.files import WHERE, take
from tests.spec.refusals import refusal

MODULE = """
import numpy as np
class Samples:
    def __init__(self, count):
        self.count = count
    def __len__(self):
        return self.count
    def sample(self, index, rng):
        return {}
"""


@pytest.fixture
def returning(tmp_path):
    def make(expression, **settings):
        (tmp_path / "mine.py").write_text(MODULE.format(expression))
        settings = {"source": "Samples", "args": {"count": 6}} | settings
        spec = PythonSource(format="python", module="mine", python_path=str(tmp_path), **settings)
        return open_source(spec, WHERE)

    return make


def test_a_pair_feeds_data_and_label(returning):
    source = returning("[index, 1], [index]", args={"count": 2}, transform={"scale": 2})
    assert source.shapes == {"data": (2,), "label": ()}
    assert {blob: values.tolist() for blob, values in take(source).items()} == {
        "data": [[0, 2], [2, 2]],
        "label": [0, 1],
    }


def test_images_of_any_size_are_cut_to_one(returning):
    image = "np.broadcast_to(np.uint8(index), (1, 2 + index, 3))"
    source = returning(f"{image}, index", transform={"crop_size": 2})
    assert take(source)["data"].tolist() == [[[[index] * 2] * 2] for index in range(6)]


def test_it_is_read_ahead_only_if_the_job_asks(returning):
    assert [returning("0, 0").threads, returning("0, 0", threads=2).threads] == [0, 2]


def test_draws_depend_on_seed_step_and_place_but_not_on_sharding(returning):
    source = returning("{'noise': rng.random()}", args={"count": 1})

    def draws(seed, step, shards):
        epochs = Epochs(source, seed, 8 // shards, shuffle=True)
        batches = [epochs(Turn(step, shard, shards)) for shard in range(shards)]
        return np.concatenate([batch["noise"] for batch in batches]).tolist()

    assert draws(0, 0, 1) == draws(0, 0, 4)
    tested = take(source)["noise"].tolist()
    assert len({*draws(0, 0, 2), *draws(0, 1, 2), *draws(1, 0, 2), *tested}) == 25


def test_an_exception_gives_the_index_and_the_users_traceback_alone(returning, tmp_path):
    with pytest.raises(TrainingError) as caught:
        take(returning("1 / (index - 3), 0"))
    message = str(caught.value)
    assert f"index 3: {tmp_path}/mine.py:9: ZeroDivisionError" in message
    assert message.count('File "') == 1


@pytest.mark.parametrize(
    ("expression", "settings", "cause"),
    [
        ("None", {}, "returned NoneType; return a (data, label) pair"),
        ("[0] * (1 + index), 0", {}, "the sample at index 1 has shapes"),
        ("0, 'cat'", {}, '"label" of the sample at index 0 has type <U3'),
        ("[[0], [0, 1]], 0", {}, '"data" of the sample at index 0 is no array'),
        ("1e30 ** index, 0", {}, '"data" of the sample at index 2 holds NaN or infinity'),
        ("0, 0", {"args": {"count": 0}}, "its length is 0"),
        ("0, 0", {"args": {"cuont": 1}}, "unexpected keyword argument 'cuont'"),
        ("0, 0", {"source": "__name__.upper", "args": {}}, "needs the methods __len__() and"),
    ],
)
def test_faults_are_named(returning, expression, settings, cause):
    assert cause in refusal(lambda: take(returning(expression, **settings)))


def test_labels_are_checked_as_they_come(returning):
    source = returning("0, index")
    source.check_labels("label", 4, 4)
    assert "the sample at index 5 has label 5" in refusal(take, source)


def test_only_a_python_source_runs_user_code():
    assert runs_user_code(PythonSource(format="python", module="a", source="b"))
    assert not runs_user_code(NpzSource(format="npz", path="a"))


def test_loaders_cannot_take_a_source_from_the_running_script():
    spec = PythonSource(format="python", module="__main__", source="Mine", loaders=1)
    assert "cannot import the running script" in refusal(open_source, spec, WHERE)
