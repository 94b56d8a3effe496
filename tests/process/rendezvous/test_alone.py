"""`grouphead worker` with no launcher."""

import pytest

from tests import commands
from tests.process.rendezvous import ranks


def run(tiny, *flags, env=None):
    words = ("worker", "job.yaml", "--out", tiny.out, *flags)
    return commands.run_grouphead(*words, cwd=tiny.folder, env=env)


def test_it_trains_with_the_threads_that_the_job_asks_for(tiny):
    tiny.write_layer(
        setup="""
        import threadpoolctl
        tell(threads=[pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
        child = multiprocessing.get_context("fork").Process(target=hang)
        child.start(), child.terminate(), child.join()
        """
    )
    done = run(tiny, env={"OMP_NUM_THREADS": "2"})
    assert done.stdout.endswith("accuracy 1.0000\n"), done.stderr
    assert set(tiny.events(1)[0]["threads"]) == {1}
    assert "step 30, test" in (tiny.out / "logs/rank-0.log").read_text()


@pytest.mark.slow
def test_a_requeued_job_does_not_take_over_the_run_of_another(tiny):
    assert run(tiny, env={"SLURM_JOB_ID": "7"}).returncode == 0
    refused = run(tiny, env={"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"})
    assert refused.returncode == 2
    assert "holds another run" in ranks.causes(refused.stderr)[0]
    again = run(tiny, "--overwrite", env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    assert "Resuming tiny from step 30" in again.stderr
