"""One job under `grouphead run`, which is resumed after each fault as its user would resume it."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests import commands
from tests.faults.job import differences
from tests.faults.plan import LOCAL_SURVIVED, START_UP
from tests.service.cluster import PATIENCE, until

_BAD_INPUT = 2
_USERS_FILES = ("notes.txt", "logs/mine.log", "checkpoints/best.safetensors", "tensorboard/a.txt")
_TIMED_CHECKPOINTS = ("--checkpoint-every", 0.3, "--keep-checkpoints", 2)


class LocalOrdeal:
    """It lives within `isolated`. The output folder and the command's stderr share a small disk."""

    def __init__(self, disk, job, workers, faults):
        self._disk, self._job, self._workers, self._faults = disk, job, workers, faults
        self._out, self._log = disk / "out", disk / "stderr"
        self._arguments = "run", job.path, "--workers", workers, "--out", self._out
        self._stack = ExitStack()
        self._process, self._has_saved, self._problems = None, False, []

    def run(self):
        """Gives what went wrong. The disk is emptied only if nothing did."""
        self._disk.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "disk", self._disk], check=True)
        try:
            with self._stack:
                for turn, fault in enumerate(self._faults):
                    self._inflict(fault, turn)
                self._finish()
        except AssertionError as error:
            self._problems.append(str(error))
        if self._problems:
            subprocess.run(["cp", "-a", self._disk, self._disk.with_name("failed")], check=True)
        subprocess.run(["umount", "--lazy", self._disk], check=True)
        return self._problems

    def _inflict(self, fault, turn):
        moment = fault.moment
        if moment == "launch" or (moment == "join" and self._workers == 1):
            moment = "build"
        self._job.lay(moment, fault.held % self._workers, turn)
        if fault.moment == "launch":
            self._start()
            time.sleep(fault.outage)
        else:
            self._run_until(self._job.caught)
        if not self._has_saved and self._checkpoints():
            self._has_saved = True
            for name in _USERS_FILES:
                (self._out / name).write_text(name)
        self._caught = self._job.caught()
        if fault.delay is not None and fault.action not in LOCAL_SURVIVED:
            self._job.lay("dawdle")
            time.sleep(fault.delay)
        getattr(self, "_" + fault.action.replace("-", "_"))(fault)
        if fault.action not in LOCAL_SURVIVED:
            self._await_exit()
        print(f"  {fault}: exit code {self._process.poll()}")

    def _finish(self):
        self._job.lay()
        self._run_until(lambda: self._process.poll() == 0)
        unbroken = self._job.unbroken(self._workers)
        self._problems += differences(self._out, unbroken) + self._harm(unbroken) + _leftovers()

    def _start(self):
        """Its user passes --resume, once there is a run in the folder."""
        resume = ["--resume"] if (self._out / "job.yaml").exists() else []
        assert resume or not self._has_saved, "the run's job.yaml has gone"
        with self._log.open("a") as stderr:
            command = commands.start_grouphead(
                *self._arguments,
                *_TIMED_CHECKPOINTS,
                *resume,
                env={"TRAP_FOLDER": str(self._job.traps)},
                stderr=stderr,
            )
            self._process = self._stack.enter_context(command)

    def _run_until(self, condition):
        if self._process is None or self._process.poll() is not None:
            if self._process and condition():
                return
            self._start()
        until(lambda: condition() or self._process.poll() is not None)
        assert condition(), f"the run ended by itself:\n{self._log.read_text()[-2000:]}"

    def _await_exit(self):
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(PATIENCE)
        raise AssertionError(f"the run does not end:\n{self._log.read_text()[-2000:]}")

    def _checkpoints(self):
        return sorted(self._out.glob("checkpoints/step-*.safetensors"))

    def _worker(self, fault):
        """In start-up, only the rank that is held is sure to have made itself known."""
        if fault.moment in START_UP:
            return min(int(name.partition(".")[0]) for name in self._caught)
        return self._job.pid(fault.victim % self._workers)

    def _kill_run(self, fault):
        self._process.kill()

    def _kill_everything(self, fault):
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.kill()
        self._await_exit()
        if fault.moment in ("launch", "join"):
            # MPI may have been starting, and then nobody is left to remove its file.
            for path in Path("/dev/shm").glob("mpich_*"):
                path.unlink(missing_ok=True)

    def _kill_rank(self, fault):
        with suppress(ProcessLookupError):
            os.kill(self._worker(fault), signal.SIGKILL)
        self._job.lay("dawdle")

    def _interrupt_run(self, fault):
        os.killpg(self._process.pid, signal.SIGINT)
        self._job.lay("dawdle")

    def _terminate_twice(self, fault):
        self._process.terminate()
        time.sleep(fault.outage / 4)
        self._process.terminate()
        self._job.lay("dawdle")

    def _fill_disk(self, fault):
        ballast = self._disk / "ballast"
        with ballast.open("wb", buffering=0) as stream, suppress(OSError):
            while True:
                stream.write(bytes(1 << 20))
        self._job.lay("dawdle")
        self._await_exit()
        ballast.unlink()

    def _damage_checkpoint(self, fault):
        """A page of zeros, as a crash of the machine may leave, keeps the file's length."""
        self._kill_everything(fault)
        if len(checkpoints := self._checkpoints()) > 1:
            with checkpoints[-1].open("r+b") as stream:
                stream.seek(int(checkpoints[-1].stat().st_size * fault.outage / 2))
                stream.write(bytes(4096))

    def _tear_metrics(self, fault):
        self._kill_everything(fault)
        if (metrics := self._out / "metrics.jsonl").exists():
            with metrics.open("a") as stream:
                stream.write('{"step": 1, "phase": "tr')

    def _resume_wrongly(self, fault):
        self._kill_everything(fault)
        if self._checkpoints():
            self._require_refusal("--resume", "--set", "net.layers.hidden.num_output=9")

    def _overwrite_wrongly(self, fault):
        self._kill_everything(fault)
        if self._checkpoints():
            self._require_refusal("--overwrite", "--set", "net.layers.trap.param_str=refuse")

    def _freeze_rank(self, fault):
        _freeze(self._worker(fault), fault.outage)

    def _freeze_run(self, fault):
        _freeze(self._process.pid, fault.outage)

    def _start_another(self, fault):
        flag = "--resume" if fault.victim % 2 else "--overwrite"
        other = commands.run_grouphead(*self._arguments, flag)
        assert other.returncode == _BAD_INPUT, f"a second run was let in:\n{other.stderr}"

    def _require_refusal(self, *flags):
        before = _visible_files(self._out)
        result = commands.run_grouphead(*self._arguments, *flags)
        assert result.returncode != 0, f"{flags} was not refused"
        after = _visible_files(self._out)
        changed = [name for name in before if after.get(name) != before[name]]
        assert not changed, f"{flags} was refused, but changed {changed}"

    def _harm(self, unbroken):
        """What the folder lacks of the unbroken run's and the user's files, or has beyond them."""
        found, expected = _visible_files(self._out), _visible_files(unbroken)
        wanted = {name: expected[name] for name in expected if name.startswith("checkpoints/")}
        if self._has_saved:
            wanted |= {name: name.encode() for name in _USERS_FILES}
        hidden = [
            {path.relative_to(top) for path in top.rglob(".*")} for top in (self._out, unbroken)
        ]
        return [
            *(
                f"{name} is missing or differs"
                for name in wanted
                if found.get(name) != wanted[name]
            ),
            *(["there is no report"] if "report.html" not in found else []),
            *(f"{name} is left in the folder" for name in hidden[0] - hidden[1]),
        ]


def _visible_files(folder):
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if "/." not in f"/{name}"}


def _freeze(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def _leftovers():
    """It sees every process of the namespace."""
    others = [p for p in psutil.process_iter(["cmdline"]) if p.pid not in (1, os.getpid())]
    return [
        *(f"process {each.pid} is left: {each.info['cmdline']}" for each in others),
        *(f"{path} is left" for path in Path("/dev/shm").iterdir()),
    ]
