"""What users' layers may count on in a worker's process, through the real command."""

import os
import subprocess
import sys

from tests import commands


def test_a_layer_may_fork_and_use_multiprocessing(tiny):
    tiny.write_layer(
        at_step_3="""
        results = []
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                results.append(pool.apply(abs, (-7,)))
        ready = multiprocessing.Event()
        stuck = multiprocessing.get_context("fork").Process(target=lambda: (ready.set(), hang()))
        stuck.start(); ready.wait(); stuck.terminate(); stuck.join()
        if (child := os.fork()) == 0:
            sys.exit(5)
        tell(results=[*results, stuck.exitcode, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])
        """
    )
    result = tiny.run()
    assert result.returncode == 0, result.stderr
    assert [event["results"] for event in tiny.events(2)] == [[7, 7, -15, 5]] * 2
    assert tiny.processes() == []


def test_a_worker_is_shielded_from_its_folder_and_keeps_no_token(tiny):
    (tiny.folder / "faulthandler.py").write_text("raise SystemExit('shadowed')")
    (tiny.folder / "grpc.py").write_text("raise SystemExit('shadowed')")
    tiny.write_layer(
        at_step_3="""
        import gc, psutil
        me = psutil.Process()
        family = [me, *me.parents()[:3]]  # Its keeper, the fork server and the command.
        (client,) = (each for each in gc.get_objects() if type(each).__name__ == "WorkerClient")
        token = client._metadata[0][1].split()[-1]
        tell(
            variables=[name for name in os.environ if name.startswith("GROUPHEAD")],
            on_command_line=any(token in " ".join(each.cmdline()) for each in family),
            inherited="GROUPHEAD_TOKEN" in me.environ(),
            threads=os.environ["OMP_NUM_THREADS"],
            listening=[
                each.laddr.ip
                for process in family
                for each in process.net_connections()
                if each.status == "LISTEN"
            ],
        )
        """
    )
    result = tiny.run("--set=resources.threads=2", env={"GROUPHEAD_TOKEN": "mine"})
    assert result.returncode == 0, result.stderr
    for event in tiny.events(2):
        # The folder of caches is the one that the test run sets.
        expected = [
            "GROUPHEAD_ADDRESS",
            "GROUPHEAD_CACHE_DIR",
            "GROUPHEAD_WORKER_CORES",
            "GROUPHEAD_WORKER_LOCAL_SIZE",
        ]
        assert sorted(event["variables"]) == expected
        assert not event["on_command_line"]
        assert not event["inherited"]
        assert event["threads"] == "2"
        assert {address.removeprefix("::ffff:") for address in event["listening"]} == {"127.0.0.1"}


def test_an_error_that_follows_a_peers_death_is_not_the_cause(tiny):
    tiny.write_layer(
        at_step_3="""
        from grouphead.comm.mpi import MpiCommunicator
        if self.shard == 0:
            def wait(self):
                open("go", "w").close()
                raise ConnectionError("the peer has gone")
            MpiCommunicator.wait = wait
        else:
            open("go").close()
            os._exit(9)
        """
    )
    os.mkfifo(tiny.folder / "go")
    result = tiny.run()
    assert "error: rank 1 on cpu" in result.stderr
    assert "exited with status 9" in result.stderr
    assert "the peer has gone" not in result.stderr


def test_a_worker_started_by_hand_says_what_to_do():
    command = [sys.executable, "-m", "grouphead.process"]
    result = subprocess.run(command, env=commands.environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert "use `grouphead run JOB`" in result.stderr
