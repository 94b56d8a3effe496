"""Picks the command, runs it, and turns our errors into a message and an exit code."""

import argparse
import gc
import importlib
import signal
import sys
from collections.abc import Container, Sequence

from grouphead.errors import GroupheadError
from grouphead.host.exiting import bound_exit, end_children_at_exit
from grouphead.host.shortage import describe_shortage
from grouphead.host.streams import drop_failed_writes, open_closed_streams
from grouphead_service.cli import commands, exit_codes, options, output
from grouphead_service.cli.exit_codes import ExitCode


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv` the command is this process's own, which is to exit when it returns."""
    if argv is not None:
        return _execute(list(argv), is_whole_process=False)
    open_closed_streams()
    drop_failed_writes("stderr")
    if sys.argv[1:2] == ["run"]:
        # It trains nothing itself, and a tenth of its start would go on collecting during imports.
        gc.set_threshold(100_000)
    code = _execute(sys.argv[1:], is_whole_process=True)
    bound_exit(code)
    return code


def _execute(words: list[str], is_whole_process: bool) -> int:
    arguments = None
    try:
        # Were pydantic or NumPy the first to import it, a Ctrl-C meanwhile would be their crash.
        importlib.import_module("datetime")
        arguments = build_parser(chosen=words[:1]).parse_args(words)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        output.show_engine_notices()
        if is_whole_process and words[0] == "worker":
            end_children_at_exit()
        return int(arguments.execute(arguments))
    except GroupheadError as error:
        message, code = output.error_text(error), exit_codes.for_error(error)
    except KeyboardInterrupt:
        message, code = "interrupted", ExitCode.CANCELLED
    except Exception as error:
        if (shortage := describe_shortage(error)) is None:
            raise
        message, code = shortage, ExitCode.FAILED
    output.tell_error(message, getattr(arguments, "json", False))
    return code


def build_parser(chosen: Container[str]) -> argparse.ArgumentParser:
    """Only the chosen commands' modules are imported, and only they get their arguments."""
    parser = argparse.ArgumentParser(
        prog="grouphead",
        description="Multi-GPU training in Caffe's tradition, with Python layers on every device.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in commands.SUMMARIES.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )
        if name in chosen:
            module = importlib.import_module(f"{commands.__name__}.{commands.MODULES[name]}")
            getattr(module, f"add_{name}_arguments")(subparser)
            subparser.set_defaults(execute=getattr(module, f"execute_{name}"))
    return parser


class _Version(argparse.Action):
    """Unlike argparse's own action, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        output.print_result(f"grouphead {options.version()}")
        parser.exit()
