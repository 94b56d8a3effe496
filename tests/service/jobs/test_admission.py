"""The changes that a resume may ask for."""

from dataclasses import replace

import pytest

from grouphead.spec.job import JobSpec
from grouphead_api.v1 import jobs_pb2
from grouphead_service.errors import StateError
from grouphead_service.jobs import admission, lifecycle
from grouphead_service.status import Progress, State
from grouphead_service.store.records import CheckpointRecord
from grouphead_service.transfer import File
from tests.service.tiny_jobs import job_spec


def test_a_resume_drops_old_notices_and_says_that_a_cosine_rate_jumps():
    spec = job_spec()
    solver = spec.solver.model_copy(update={"lr_policy": "cosine", "max_iter": 4})
    wire = spec.model_copy(update={"solver": solver}).to_wire()
    job, submission = admission.admit(jobs_pb2.SubmitJobRequest(spec=wire), "ann", 0)
    saved = CheckpointRecord(4, 1, File("checkpoints/step-000004.safetensors", 1, "0" * 64))
    job = replace(job, state=State.CANCELLED, checkpoints=(saved,), notices=("old",))

    def notices(**changes):
        again, _ = admission.readmit(job, submission.spec, jobs_pb2.ResumeJobRequest(**changes))
        return lifecycle.resumed(again, "ann").notices

    assert notices() == ()
    (jump,) = notices(max_iter=8)
    assert "will jump from 0.0146 to 0.05 after step 4" in jump


def test_a_resume_of_a_job_in_epochs_must_leave_it_something_to_do():
    spec = job_spec()
    solver = spec.solver.model_copy(update={"epochs": 4, "max_iter": 0, "patience": 2})
    wire = spec.model_copy(update={"solver": solver}).to_wire()
    job, submission = admission.admit(jobs_pb2.SubmitJobRequest(spec=wire), "ann", 0)

    def resumed(step, **changes):
        saved = CheckpointRecord(step, 1, File("checkpoints/step-1.safetensors", 1, "0" * 64))
        ended = replace(
            job, state=State.SUCCEEDED, max_iter=40, checkpoints=(saved,), progress=Progress(step)
        )
        request = jobs_pb2.ResumeJobRequest(**changes)
        solver = JobSpec.from_wire(admission.readmit(ended, submission.spec, request)[1]).solver
        return solver.epochs, solver.max_iter, solver.patience

    assert resumed(40, epochs=6) == (6, 60, 2)
    assert resumed(40, max_iter=45) == (None, 45, 2)
    assert resumed(30, patience=5) == (4, 40, 5)
    with pytest.raises(StateError, match="more --epochs than 4"):
        resumed(40, epochs=4)
    with pytest.raises(
        StateError, match="stopped early at step 30; give a --solver-patience above 2"
    ):
        resumed(30, epochs=9)
