"""`python`: a script in which `import caffe` works, on one worker or several."""

import os
import signal
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from typing import TYPE_CHECKING, NoReturn

from grouphead.errors import InputError
from grouphead_service.cli import options, output

if TYPE_CHECKING:
    from grouphead.host.devices import HostDevice


def add_python_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=options.count, metavar="N", help="run the script on N workers")
    add("--device", type=options.device, metavar="D", help="auto, cpu or cuda, for the workers")
    add("--gpus", type=options.gpu_ids, metavar="0,2", help="the GPUs to take, one for each worker")
    add("-u", dest="unbuffered", action="store_true", help="do not buffer what the script prints")
    add("-m", dest="module", nargs=REMAINDER, help="a module to run instead, with its arguments")
    add("-c", dest="code", nargs=REMAINDER, help="code to run instead, with its arguments")
    add("script", nargs=REMAINDER, metavar="SCRIPT", help="the script, with its arguments")


def execute_python(arguments: Namespace) -> int:
    from grouphead.host.scripts import ScriptPlace

    words = _words(arguments)
    if not (arguments.workers or arguments.gpus or arguments.device):
        _become_python(words, os.environ | ScriptPlace().variables())

    from grouphead.host.devices import describe_workers
    from grouphead.host.environment import worker_environment
    from grouphead.host.launchers import check_started_once

    devices = _choose_devices(arguments)
    if len(devices) == 1:
        place = ScriptPlace(gpu=devices[0].uuid or "")
        _become_python(words, worker_environment(os.environ, devices, 0, None) | place.variables())
    if not words or words == ["-u"]:
        raise InputError("several workers need a script to run; name one")
    check_started_once(os.environ, "give it `--workers {}`", output.notice)
    from grouphead_service.agent.script_ranks import run_script

    output.say(f"Running on {describe_workers(devices)}")
    code = run_script(words, devices, output.notice)
    if code < 0:
        # A shell tells a script that a signal ended from one that has dealt with it.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    return code


def _words(arguments: Namespace) -> list[str]:
    """Python's own arguments. argparse hands what follows a `--` to `script`."""
    words = ["-u"] * arguments.unbuffered
    for flag, rest in (("-m", arguments.module), ("-c", arguments.code)):
        words += [] if rest is None else [flag, *rest]
    return words + list(arguments.script)


def _choose_devices(arguments: Namespace) -> list["HostDevice"]:
    from grouphead.host.devices import CPU, usable_gpus, why_no_gpu

    if arguments.gpus and arguments.device == "cpu":
        raise InputError("--gpus and --device cpu contradict each other; give one of them")
    count: int = arguments.workers or len(arguments.gpus or [0])
    gpus = [] if arguments.device == "cpu" else usable_gpus(arguments.gpus, output.notice)
    if not gpus and arguments.device == "cuda":
        raise InputError(f"--device cuda: {why_no_gpu()}")
    if 0 < len(gpus) < count:
        raise InputError(
            f"{count} workers need a GPU each, but there are only {len(gpus)}; use fewer "
            "--workers, or --device cpu"
        )
    return gpus[:count] or [CPU] * count


def _become_python(words: list[str], environment: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *words], environment)
