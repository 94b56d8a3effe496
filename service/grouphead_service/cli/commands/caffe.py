"""`grouphead caffe`: Caffe's own tools, with their flags as gflags takes them."""

import os
import signal
import threading
from argparse import REMAINDER, SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from grouphead.errors import InputError
from grouphead.host.launchers import check_started_once
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode

if TYPE_CHECKING:
    from grouphead.front.caffe import CaffeFlags, CaffeTraining


_LOOK_SECONDS = 0.1

_STORING = (
    *("backend", "gray", "shuffle", "resize_height", "resize_width", "check_size"),
    *("encoded", "encode_type"),
)
_ANNOTATING = ("label_type", "label_map_file", "check_label", "anno_type", "min_dim", "max_dim")
_ACTIONS = {
    "train": (
        ("solver",),
        ("weights", "snapshot", "stage", "level", "sigint_effect", "sighup_effect", "out"),
    ),
    "test": (("model", "weights"), ("iterations", "stage", "level")),
    "time": (("model",), ("weights", "iterations", "phase", "stage", "level")),
    "device_query": ((), ()),
    "convert_imageset": ((), _STORING),
    "convert_annoset": ((), (*_STORING, *_ANNOTATING)),
    "compute_image_mean": ((), ("backend",)),
    "extract_features": ((), ("stage", "level")),
    "upgrade_net_proto_text": ((), ()),
    "upgrade_net_proto_binary": ((), ()),
    "upgrade_solver_proto_text": ((), ()),
}
"""The flags that each needs, and the others that it takes."""

_OPERANDS = {
    "convert_imageset": "ROOTFOLDER/ LISTFILE DB_NAME",
    "convert_annoset": "ROOTFOLDER/ LISTFILE DB_NAME",
    "compute_image_mean": "INPUT_DB [OUTPUT_FILE]",
    "extract_features": "WEIGHTS NET BLOB,... DB_NAME,... BATCHES DB_TYPE [CPU|GPU] [DEVICE_ID]",
    "upgrade_net_proto_text": "IN OUT",
    "upgrade_net_proto_binary": "IN OUT",
    "upgrade_solver_proto_text": "IN OUT",
}
_BACKENDS = ("lmdb", "leveldb")
_TRUTH = dict.fromkeys(("1", "t", "true", "y", "yes"), True)
_TRUTH |= dict.fromkeys(("0", "f", "false", "n", "no"), False)


def _gpus(text: str) -> list[int] | str | None:
    word = text.strip().lower()
    return (word or None) if word in ("", "all") else options.gpu_ids(text)


_EFFECT = {"type": str.lower, "choices": ("stop", "snapshot", "none")}
_SWITCH = {"action": "store_true"}
_FLAGS: Mapping[str, Mapping[str, Any]] = {
    "solver": {"metavar": "FILE", "help": "the solver to train with"},
    "model": {"metavar": "FILE", "help": "the net to test or time"},
    "weights": {
        "type": options.names,
        "metavar": "A,B",
        "help": "the caffemodels to load, in order",
    },
    "snapshot": {"metavar": "FILE", "help": "the solverstate to go on from"},
    "gpu": {"type": _gpus, "metavar": "0,1|all", "help": "each GPU adds a batch of its own"},
    "iterations": {"type": options.count, "metavar": "N", "help": "batches to run (default: 50)"},
    "phase": {"type": str.upper, "choices": ("TRAIN", "TEST"), "help": "default: TRAIN"},
    "stage": {"type": options.names, "metavar": "A,B", "help": "the net's stages"},
    "level": {"type": int, "metavar": "N", "help": "the net's level"},
    "sigint_effect": _EFFECT | {"help": "default: stop"},
    "sighup_effect": _EFFECT | {"help": "default: snapshot"},
    "out": {"type": Path, "metavar": "DIR", "help": "the output folder (default: one in runs/)"},
    "backend": {"type": str.lower, "choices": _BACKENDS, "help": "what to write (default: lmdb)"},
    "gray": _SWITCH | {"help": "store the images in grey"},
    "shuffle": _SWITCH | {"help": "store the images in a random order"},
    "resize_height": {"type": int, "metavar": "N", "help": "the height at which to store them"},
    "resize_width": {"type": int, "metavar": "N", "help": "the width at which to store them"},
    "check_size": _SWITCH | {"help": "stop at an image whose size is not that of the first"},
    "encoded": _SWITCH | {"help": "store image files, and not their pixels"},
    "encode_type": {"metavar": "png|jpg", "help": "store image files of this kind"},
    "label_type": {
        "type": str.lower,
        "choices": ("xml", "json", "txt"),
        "help": "the kind of the annotation files (default: xml)",
    },
    "label_map_file": {"metavar": "FILE", "help": "the number of each class that they name"},
    "check_label": _SWITCH | {"help": "stop if two names have one number"},
    # SSD's scripts always pass these, as a rule with the only values that are supported.
    "anno_type": {"help": SUPPRESS},
    "min_dim": {"type": int, "help": SUPPRESS},
    "max_dim": {"type": int, "help": SUPPRESS},
    "log_dir": {"type": Path, "metavar": "DIR", "help": "also log to DIR/caffe.INFO"},
    # The log always goes to stderr, which is all that these two of glog's ask for.
    "logtostderr": {"nargs": "?", "help": SUPPRESS},
    "alsologtostderr": {"nargs": "?", "help": SUPPRESS},
}
_FOR_ALL = ("gpu", "log_dir", "logtostderr", "alsologtostderr")


def add_caffe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=_ACTIONS, metavar="ACTION", help=", ".join(_ACTIONS))
    usages = "; ".join(f"{tool} {operands}" for tool, operands in _OPERANDS.items())
    rest = parser.add_argument(
        "operands", nargs=REMAINDER, action=_AsGflags, metavar="OPERAND", help=usages
    )
    rest.required = False
    _add_flags(parser)


def _add_flags(parser: ArgumentParser) -> None:
    for name, settings in _FLAGS.items():
        parser.add_argument(f"-{name}", f"--{name}", **settings)


class _AsGflags(Action):
    """Parses what follows the action, where flags and operands may come in any order."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None
    ) -> None:
        end = values.index("--") if "--" in values else len(values)
        if {"-h", "-help", "--help"} & set(values[:end]):
            parser.print_help()
            parser.exit()
        usage = _OPERANDS.get(namespace.action, "")
        inner = ArgumentParser(
            parser.prog, f"%(prog)s {namespace.action} [FLAGS] {usage}", allow_abbrev=False
        )
        _add_flags(inner)
        words = list(_respelt(values[:end], inner, namespace, has_operands=bool(usage)))
        _, operands = inner.parse_known_args(words, namespace)
        if unknown := [word for word in operands if word.startswith("-") or not usage]:
            inner.error(f"unrecognized arguments: {' '.join(unknown)}")
        namespace.operands = operands = [*operands, *values[end + 1 :]]
        names = usage.split()
        if not sum(name[0] != "[" for name in names) <= len(operands) <= len(names):
            inner.error(f"{namespace.action} takes {usage}, but has {len(operands)} operand(s)")


def _respelt(
    words: Sequence[str], parser: ArgumentParser, namespace: Namespace, has_operands: bool
) -> Iterator[str]:
    """The words for argparse. Switches are set here, since it lacks -gray=false and -nogray."""
    switches = [name for name, settings in _FLAGS.items() if settings.get("action")]
    for word in words:
        written, equals, value = word.partition("=")
        name = written.lstrip("-").replace("-", "_") if word.startswith("-") else ""
        if name in switches:
            if equals and value.lower() not in _TRUTH:
                parser.error(f"-{name} cannot be {value!r}; use true or false")
            setattr(namespace, name, _TRUTH[value.lower()] if equals else True)
        elif not equals and name.removeprefix("no") in switches:
            setattr(namespace, name.removeprefix("no"), False)
        elif not (has_operands and name.removeprefix("no") in ("logtostderr", "alsologtostderr")):
            yield f"--{name}{equals}{value}" if name in _FLAGS else word


def execute_caffe(arguments: Namespace) -> ExitCode:
    action = arguments.action
    needs, takes = _ACTIONS[action]
    for name in _FLAGS:
        if name in needs and not getattr(arguments, name):
            raise InputError(f"caffe {action} needs -{name}; add -{name} FILE")
        if getattr(arguments, name) and name not in (*needs, *takes, *_FOR_ALL):
            output.notice(f"-{name} has no effect on caffe {action}")
    if action == "train":
        check_started_once(os.environ, "list its {} GPUs with -gpu", output.notice)
    # Actions that run in this process must number the GPUs as nvidia-smi and training do.
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    from grouphead.front import caffe

    flags = caffe.CaffeFlags(arguments.gpu, arguments.weights, arguments.level, arguments.stage)
    with _open_log(arguments.log_dir) as log:
        if action == "train":
            run = caffe.CaffeTraining(arguments.solver, arguments.snapshot, arguments.out, flags)
            return _train(run, arguments, log)
        if action == "test":
            log.say(caffe.score_net(arguments.model, arguments.iterations, flags))
        elif action == "time":
            log.say(caffe.time_net(arguments.model, arguments.phase, arguments.iterations, flags))
        elif action == "device_query":
            log.say(caffe.query_devices(arguments.gpu))
        else:
            # Closing it removes what is half written, if a signal comes between two lines.
            with closing(_run_tool(arguments, flags)) as lines:
                log.say(lines)
    return ExitCode.SUCCESS


def _run_tool(arguments: Namespace, flags: "CaffeFlags") -> Generator[str, None, None]:
    from grouphead.front import caffe

    action, operands = arguments.action, arguments.operands
    if action in ("convert_imageset", "convert_annoset"):
        given = {name: value for name in _ACTIONS[action][1] if (value := getattr(arguments, name))}
        yield from caffe.convert_images(action, *operands, **given)
    elif action == "compute_image_mean":
        yield from caffe.compute_image_mean(operands[0], next(iter(operands[1:]), None))
    elif action == "extract_features":
        yield from _extract_features(operands, flags)
    else:
        yield from caffe.upgrade(action, *operands)


def _extract_features(operands: Sequence[str], flags: "CaffeFlags") -> Iterator[str]:
    from grouphead.front import caffe

    weights, model, blobs, databases, batches, backend, *device = operands
    mode = device[0].upper() if device else "CPU"
    if backend.lower() not in _BACKENDS:
        raise InputError(f'DB_TYPE cannot be "{backend}"; use lmdb or leveldb')
    if mode not in ("CPU", "GPU"):
        raise InputError(f'the mode cannot be "{device[0]}"; use CPU or GPU')
    try:
        count = options.count(batches)
        # The usage line has "DEVICE_ID=0", and people type it so.
        index = device[1].removeprefix("DEVICE_ID=") if device[1:] else "0"
        gpu = options.gpu_ids(index) if mode == "GPU" else flags.gpu
    except (ArgumentTypeError, ValueError) as error:
        raise InputError(f"check BATCHES and DEVICE_ID: {error}") from None
    flags = replace(flags, gpu=gpu, weights=[weights])
    return caffe.extract_features(
        model, blobs.split(","), databases.split(","), count, backend.lower(), flags
    )


def _train(run: "CaffeTraining", arguments: Namespace, log: "_ToolLog") -> ExitCode:
    """On the same embedded coordinator as `grouphead run`."""
    from grouphead_service.cli import results
    from grouphead_service.cli.local_runs import cancel_on_signal
    from grouphead_service.embedded import embedded_cluster
    from grouphead_service.settings import CoordinatorSettings, Deadlines

    plan = run.plan
    timing = CoordinatorSettings.checkpoint_seconds, CoordinatorSettings.checkpoints_kept
    with plan.open(), embedded_cluster(run.devices, Deadlines(), *timing) as client:
        log.say(run.opening_lines())
        status = client.submit(plan.job, folder=plan.folder, first_step=plan.step)
        with (
            log.copying(run.folder.caffe_log),
            cancel_on_signal(partial(client.cancel, status.id)),
            _signal_effects(arguments, run.folder.checkpoint_request),
        ):
            for status in client.watch(status.id):  # noqa: B020 (the last one is the outcome)
                for notice in status.notices:
                    output.notice(notice)
    if status.failure is not None:
        output.say(f"error: {status.failure}")
        results.tell_logs(plan)
    return results.exit_code(status)


@contextmanager
def _signal_effects(arguments: Namespace, request: Path) -> Iterator[None]:
    """Inside `cancel_on_signal`, whose handler is the one that stops the job."""

    def ask_for_snapshot(*_: object) -> None:
        with suppress(OSError):
            request.touch()

    # Workers would inherit SIG_IGN, but not a handler that does nothing.
    handlers = {
        "stop": signal.getsignal(signal.SIGTERM),
        "snapshot": ask_for_snapshot,
        "none": lambda *_: None,
    }
    effects = {
        signal.SIGINT: arguments.sigint_effect or "stop",
        signal.SIGHUP: arguments.sighup_effect or "snapshot",
    }
    before = {number: signal.signal(number, handlers[name]) for number, name in effects.items()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class _ToolLog:
    """On stderr, and with `-log_dir` in a file too."""

    def __init__(self, file: TextIO | None) -> None:
        self._file = file

    def say(self, messages: Iterable[str]) -> None:
        from grouphead.front.caffe import log_line

        for message in messages:
            self._write(log_line(message))

    @contextmanager
    def copying(self, path: Path) -> Iterator[None]:
        """Passes on the lines that a worker adds to a file, up to the last one before the exit."""
        done = threading.Event()

        def copy() -> None:
            offset = 0
            while not done.wait(_LOOK_SECONDS):
                offset = self._copy_from(path, offset)
            self._copy_from(path, offset)

        thread = threading.Thread(target=copy, name="caffe log")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _copy_from(self, path: Path, offset: int) -> int:
        with suppress(FileNotFoundError), path.open("rb") as stream:
            stream.seek(offset)
            for line in stream:
                if line.endswith(b"\n"):
                    offset += len(line)
                    self._write(line[:-1].decode(errors="replace"))
        return offset

    def _write(self, line: str) -> None:
        output.say(line)
        if self._file is None:
            return
        try:
            self._file.write(f"{line}\n")
        except OSError as error:
            output.notice(f'the log "{self._file.name}" ends here: {error.strerror}')
            self._file = None


@contextmanager
def _open_log(folder: Path | None) -> Iterator[_ToolLog]:
    from grouphead.spec.files import expand_path

    if folder is None:
        yield _ToolLog(None)
        return
    path = expand_path(folder) / "caffe.INFO"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Caffe leaves a link of this name, to the log of an earlier run.
        if path.is_symlink():
            path.unlink()
        file = path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(
            f'cannot write to "{path}": {error.strerror}; choose another -log_dir'
        ) from None
    try:
        yield _ToolLog(file)
    finally:
        with suppress(OSError):
            file.close()
