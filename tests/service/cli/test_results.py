import math

from grouphead_service.cli import results
from grouphead_service.status import JobStatus, Progress, State


def status(**fields):
    return JobStatus("id", "name", State.SUCCEEDED, 1, (), Progress(**fields), (), None, False)


def test_the_evaluation_has_the_loss_first_and_one_line_for_each_value():
    test = {"top\n5": 1.0, "loss": 2.5e-6, "accuracy": 0.98333}
    lines = ["loss 2.500e-06", "top 5 1.0000", "accuracy 0.9833"]
    assert results.evaluation_lines(status(loss=9.0, test=test)) == lines
    assert results.evaluation_lines(status(loss=9.0)) == ["loss 9.0000"]


def test_json_has_null_for_what_is_not_finite():
    value = results.as_json(status(loss=math.nan, test={"loss": math.inf}))
    assert (value["loss"], value["test"]) == (None, {"loss": None})


def test_progress_gives_the_time_left():
    text = results.describe_progress(Progress(100, 0.25, 640.0), last_step=1000, batch_size=64)
    assert text == "step 100/1000  loss 0.2500  640 samples/s  0:01:30 left"
    assert results.describe_progress(Progress(), 1000, 64) == "step 0/1000"


def test_progress_shows_the_epoch_once_the_workers_have_counted_the_data():
    lines = [
        results.describe_progress(Progress(step, epochs=3, max_iter=300), 0, 64)
        for step in (299, 300)
    ]
    assert lines == ["step 299/300  epoch 2.9/3", "step 300/300  epoch 3/3"]
