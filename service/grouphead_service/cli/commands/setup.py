"""Getting started: `init` writes a job, `schema` teaches an editor and `completion` a shell."""

import shlex
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from grouphead import front
from grouphead.errors import InputError
from grouphead_service.cli import commands, output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.cli.starters import SCHEMA, STARTERS


def add_init_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=".", metavar="DIR", help="default: this folder")
    add(
        "--template",
        choices=STARTERS,
        default="digits",
        help="fine-tune a classifier or a language model, or train a U-Net to segment; by "
        "default a small net learns digits",
    )
    add("--json", action="store_true", help="print the outcome as one JSON value")


def execute_init(arguments: Namespace) -> ExitCode:
    from grouphead.spec.files import expand_path

    folder = expand_path(arguments.folder)
    make_files, extras = STARTERS[arguments.template]
    files = make_files() | {SCHEMA: f"{front.job_schema()}\n".encode()}
    _write_all({folder / name: content for name, content in files.items()})
    job = folder / "job.yaml"
    output.say(f"Wrote {job}, with {extras}. To train it:")
    output.say(f"  {shlex.join(['grouphead', 'run', str(job)])}")
    if arguments.json:
        output.print_json({"path": str(job), "error": None})
    return ExitCode.SUCCESS


def _write_all(files: dict[Path, bytes]) -> None:
    """Or none of them, and never over a file that is there."""
    written = []
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written.append(path)
                file.write(content)
    except OSError as error:
        for each in written:
            with suppress(OSError):
                each.unlink()
        if isinstance(error, FileExistsError):
            raise InputError(f'"{error.filename}" exists already; choose another folder') from None
        raise InputError(
            f'cannot write "{path}": {error.strerror}; choose another folder'
        ) from None


def add_schema_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "For an editor: grouphead schema > job.schema.json"


def execute_schema(arguments: Namespace) -> ExitCode:

    output.print_result(front.job_schema())
    return ExitCode.SUCCESS


def add_completion_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell to write for")
    parser.epilog = 'In ~/.bashrc, for example: eval "$(grouphead completion bash)"'


def execute_completion(arguments: Namespace) -> ExitCode:
    import shtab

    from grouphead_service.cli.main import build_parser

    def offer_paths(parser: ArgumentParser) -> None:
        action: Any
        for action in parser._actions:
            if action.metavar == "DIR":
                action.complete = shtab.DIRECTORY
            elif action.type is Path or action.metavar == "FILE":
                action.complete = shtab.FILE
            for each in action.choices.values() if isinstance(action.choices, dict) else ():
                if isinstance(each, ArgumentParser):
                    offer_paths(each)

    parser = build_parser(commands.SUMMARIES)
    offer_paths(parser)
    output.print_result(shtab.complete(parser, arguments.shell))
    return ExitCode.SUCCESS
