"""Sweeps for a staged coordinator, whose trials the test plays."""

import json

from grouphead_api.connection import bearer
from grouphead_api.v1 import sweeps_pb2, sweeps_pb2_grpc
from tests.service.staging import SECONDS
from tests.service.tiny_jobs import job_spec

STEPS = 90


def sweep_request(*parameters, **fields):
    """A trial for each dict of parameters, or else for each rate."""
    spec = job_spec()
    spec = spec.model_copy(update={"solver": spec.solver.model_copy(update={"max_iter": STEPS})})
    trials = [
        {
            "job": {"spec": spec.model_copy(update={"name": f"tiny-{number}"}).to_wire()},
            "parameters": json.dumps(each if isinstance(each, dict) else {"solver.base_lr": each}),
        }
        for number, each in enumerate(parameters, 1)
    ]
    return sweeps_pb2.SubmitSweepRequest(
        **{"name": "rates", "metric": "accuracy", "trials": trials} | fields
    )


def submit_sweep(server, request, by="ann"):
    """Gives its id, and those of its trials in their order."""
    stub = sweeps_pb2_grpc.SweepServiceStub(server.channel)
    sweep = stub.SubmitSweep(request, SECONDS, bearer(server.tokens[by])).sweep
    return sweep.id, [trial.job.id for trial in sweep.trials]


def metrics(*evaluations):
    rows = ({"step": step, "phase": "test", "accuracy": value} for step, value in evaluations)
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def evaluate(host, job, *evaluations, attempt=1):
    """Starts a trial, which then has these pairs of step and accuracy."""
    host.claim(job, attempt)
    host.train()
    host.upload("metrics.jsonl", metrics(*evaluations))
    step, value = evaluations[-1]
    host.progress(step=step, test=[{"name": "accuracy", "value": value}])


def complete(host, job, *evaluations, attempt=1):
    evaluate(host, job, *evaluations, attempt=attempt)
    host.finish(completed=True)
    host.exit()


def stop_when_told(server, host, job, step):
    server.reach(job, lambda job: any("its sweep asked" in each.text for each in job.events))
    host.finish(completed=False)
    host.upload(f"checkpoints/step-{step:06}.safetensors", b"state")
    host.exit()
