from types import SimpleNamespace

import pytest

from grouphead import DeviceError
from grouphead.comm import nccl
from grouphead.errors import InputError, LayerError
from grouphead.process.reports import ProgressMeter, describe
from grouphead_api.v1 import jobs_pb2


def test_our_own_errors_show_none_of_our_frames():
    failure = describe(LayerError("raised", layer="gain", user_traceback="theirs"))
    assert (failure.layer, failure.detail) == ("gain", "theirs")
    assert describe(InputError("bad")) == jobs_pb2.Failure(kind="FAILURE_KIND_INPUT", message="bad")


def test_any_text_can_be_sent():
    failure = describe(OSError("\udcff" + "x" * 10**6 + "the end"))
    assert failure.message.startswith("OSError: \\udcff")
    assert failure.message.endswith("the end")
    assert failure.ByteSize() < 50_000


def test_only_a_collectives_error_counts_as_a_loss_that_a_restart_may_mend():
    library = type("Library", (), {"NcclError": ConnectionError})
    with pytest.raises(DeviceError) as caught, nccl._errors(library, "failed"):
        raise ConnectionError("remote process exited")
    assert describe(caught.value).kind == jobs_pb2.FAILURE_KIND_LOST
    with pytest.raises(DeviceError) as caught:
        raise DeviceError("out of memory")
    assert describe(caught.value).kind == jobs_pb2.FAILURE_KIND_ERROR


def test_speed_counts_recent_steps_of_this_launch():
    trainer = SimpleNamespace(step=500, loss=None, test_results={}, data_summary="", now=0.0)
    trainer.solver, trainer.best = SimpleNamespace(epochs=None), None
    meter = ProgressMeter(trainer, batch_size=10, clock=lambda: trainer.now)

    def speed(now, step):
        trainer.now, trainer.step = now, step
        return meter.read().images_per_second

    assert not meter.read().HasField("images_per_second")
    assert speed(2, 501) == 5
    assert speed(3, 501) == 5
    assert speed(4, 508) == 20
    assert speed(24, 510) == 1
