"""Lets Optuna choose each trial's settings, and a Grouphead cluster train them.

pip install optuna; python optuna_search.py JOB [TRIALS]
"""

import sys

import optuna

import grouphead
from grouphead_service import Client


def search(client: Client, job_file: str, trials: int, at_once: int = 2) -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        trial.suggest_float("solver.base_lr", 1e-4, 1e-1, log=True)
        trial.suggest_float("solver.momentum", 0.5, 0.95)
        changes = [f"{key}={value}" for key, value in trial.params.items()]
        job = client.submit(grouphead.load_job(job_file, [*changes, "tags=optuna"]))
        trial.set_user_attr("job", job.id)
        job = client.wait(job.id)
        # Optuna takes NaN for a failed trial, and goes on.
        return job.progress.test["accuracy"] if job.state == "succeeded" else float("nan")

    study = optuna.create_study(direction="maximize")
    study.optimize(objective, n_trials=trials, n_jobs=at_once)
    return study


if __name__ == "__main__":
    with Client() as client:
        best = search(client, sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 20).best_trial
    print(f"job {best.user_attrs['job']} has accuracy {best.value:.4f}, with {best.params}")
