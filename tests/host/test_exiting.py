"""Each process here would never exit by itself, or would leave a child that holds its pipes."""

import subprocess
import sys

import pytest

from tests import commands

HOLD_HDF5 = """
import h5py
dataset = h5py.File("held.h5", "w").create_dataset("x", data=[0])
held = threading.Event()
def hold(seconds=None):
    with h5py._objects.phil:
        held.set(), threading.Event().wait(seconds)
"""

LEFT_BEHIND = {
    "a thread": "threading.Thread(target=hang).start()",
    "a process": "multiprocessing.get_context('fork').Process(target=hang).start()",
    "a fork": "os.fork() or (signal.signal(signal.SIGTERM, signal.SIG_IGN), hang())",
    "an orphan": "os.system('sleep 600 &')",
    "a lock": f"{HOLD_HDF5}threading.Thread(target=hold, daemon=True).start(); held.wait()",
}


def run(folder, source):
    start = "import multiprocessing, os, signal, sys, threading\nhang = threading.Event().wait\n"
    return subprocess.run(
        [sys.executable, "-c", start + source],
        cwd=folder,
        env=commands.environment(),
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
    )


@pytest.mark.parametrize("left", LEFT_BEHIND.values(), ids=LEFT_BEHIND)
@pytest.mark.slow
def test_the_exit_code_and_the_output_stand_whatever_is_left(tmp_path, left):
    source = f"""
from grouphead.host import exiting
exiting._CLEAN_UP_SECONDS = exiting._TERMINATE_SECONDS = 0.3
exiting.end_children_at_exit()
{left}
print("result")
exiting.bound_exit(6)
sys.exit(6)
"""
    done = run(tmp_path, source)
    assert (done.returncode, done.stdout) == (6, "result\n"), done.stderr


def test_a_fork_dies_with_a_process_that_is_killed(tmp_path):
    source = """
from grouphead.host import exiting
exiting.end_children_at_exit()
reader, writer = os.pipe()
os.fork() or (os.write(writer, b"."), hang())
os.read(reader, 1)
os.kill(os.getpid(), 9)
"""
    assert run(tmp_path, source).returncode == -9


def test_clean_up_still_runs_and_an_inherited_child_is_spared(tmp_path):
    source = """
import atexit, subprocess
from grouphead.host import exiting
tee = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
os.dup2(tee.stdin.fileno(), 1)
atexit.register(print, "last words")
exiting.end_children_at_exit()
unclosed = open("notes", "w")
unclosed.write("kept")
exiting.bound_exit(0)
"""
    done = run(tmp_path, source)
    assert (done.returncode, done.stdout, done.stderr) == (0, "last words\n", "")
    assert (tmp_path / "notes").read_text() == "kept"


@pytest.mark.parametrize(("read_seconds", "patience", "code"), [(1, 100, 0), (None, 0, 1)])
def test_a_script_exits_though_a_reader_is_in_h5py(tmp_path, read_seconds, patience, code):
    source = f"""{HOLD_HDF5}
from grouphead.data import threads
threads._SECONDS_AT_EXIT, threads._SECONDS_FOR_HDF5 = 0, {patience}
readers = threads.DaemonThreads(1)
readers.submit(lambda: hold({read_seconds}))
held.wait()
"""
    done = run(tmp_path, source)
    assert (done.returncode, "HDF5 file never ended" in done.stderr) == (code, bool(code))
