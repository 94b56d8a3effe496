"""A small program between the agent and each worker, which sees to it that nothing is left.

    python -m grouphead_service.agent.keeper LEFTOVERS ACCOUNT COMMAND...

It runs COMMAND, as ACCOUNT if that is not empty, with its own stderr as output, and prints the
process's id. When its stdin closes, whether by the agent's will or by its death, it kills that
process. Once that has ended for any reason, it ends all its descendants, removes the files that
match LEFTOVERS (if not empty), and prints the return code. No code within the agent could do this
after the agent's SIGKILL.

A job's own variables come packed into one, since a keeper may have more rights than its worker.
"""

import ctypes
import glob
import json
import os
import pwd
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLES = "GROUPHEAD_WORKER_VARIABLES"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_GRACE_SECONDS = 1.0


def remove_leftovers(pattern: str) -> None:
    for path in glob.glob(pattern):  # noqa: PTH207 (Path.glob refuses an absolute pattern)
        with suppress(OSError):
            Path(path).unlink()


def as_account(name: str) -> dict[str, Any]:
    """What `subprocess` needs to leave none of our user's rights to a child."""
    if not name:
        return {}
    entry = pwd.getpwnam(name)
    groups = os.getgrouplist(name, entry.pw_gid)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}


def _keep(leftovers: str, account: str, command: Sequence[str]) -> None:
    # A SIGTERM to every process of the job is for the worker to act on.
    signal.signal(signal.SIGTERM, lambda *_: None)
    adopt_orphans()
    worker = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        close_fds=False,
        env=unpacked(os.environ),
        preexec_fn=die_with_parent,
        **as_account(account),
    )
    worker.returncode = watch(worker.pid, leftovers)


def unpacked(environment: Mapping[str, str]) -> dict[str, str]:
    rest = dict(environment)
    own: dict[str, str] = json.loads(rest.pop(VARIABLES, "{}"))
    return rest | own


def adopt_orphans() -> None:
    """So that not even a daemon in a session of its own is lost from sight."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def watch(worker_pid: int, leftovers: str) -> int:
    """All of a keeper's work once its worker has started. It gives the return code."""
    tell(worker_pid)
    ended = threading.Event()
    threading.Thread(target=_kill_at_hang_up, args=(worker_pid, ended), daemon=True).start()
    code = _reap_until(worker_pid)
    ended.set()
    end_descendants()
    remove_leftovers(leftovers)
    tell(code)
    return code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def tell(number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"%d\n" % number)


def _kill_at_hang_up(worker_pid: int, ended: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    if not ended.is_set():
        with suppress(ProcessLookupError):
            os.kill(worker_pid, signal.SIGKILL)


def _reap_until(worker_pid: int) -> int:
    while True:
        pid, status = os.wait()
        if pid == worker_pid:
            return os.waitstatus_to_exitcode(status)


def end_descendants() -> None:
    """SIGTERM first: multiprocessing's tracker outlives it, and frees the others' shared memory."""
    import psutil  # Here, to keep it off the path to the first step.

    number = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, _GRACE_SECONDS)
        number = signal.SIGKILL


if __name__ == "__main__":
    _keep(sys.argv[1], sys.argv[2], sys.argv[3:])
