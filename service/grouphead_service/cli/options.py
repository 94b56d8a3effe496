"""What commands share of their flags: the types of values, a job, and a coordinator's address."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from pathlib import Path
from typing import TYPE_CHECKING

import grouphead
from grouphead.errors import InputError
from grouphead.spec.units import parse_duration
from grouphead_service.cli import output

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec
    from grouphead_service.client import Client


def version() -> str:
    from importlib import metadata  # Here, since it is slow to load.

    try:
        return metadata.version("grouphead")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def limit(text: str) -> int | str:
    if text.strip().lower() == "none":
        return "none"
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", text):
        raise ArgumentTypeError(f"{text!r} is neither a whole number nor none")
    return int(text)


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def device(text: str) -> str:
    name = text.strip().lower()
    if name not in ("auto", "cpu", "cuda"):
        raise ArgumentTypeError(f"{text!r} is not auto, cpu or cuda; --gpus picks GPUs by id")
    return name


def gpu_ids(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of GPU ids, such as 0,2")
    return [int(word) for word in words]


def gpus_or_none(text: str) -> list[int]:
    return [] if text.strip().lower() == "none" else gpu_ids(text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_job_arguments(parser: ArgumentParser) -> None:
    """For the commands that take a job and run it on this machine."""
    add = parser.add_argument
    add("job", type=Path, metavar="JOB", help="the job file, or a Caffe solver file")
    add("--workers", type=count, metavar="N", help="train on exactly N workers")
    add("--device", type=device, metavar="D", help="auto, cpu or cuda")
    add("--gpus", type=gpu_ids, metavar="0,2", help="the GPUs to take, one for each worker")
    add("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    add("--json", action="store_true", help="print the outcome as one JSON value")


def job_changes(arguments: Namespace) -> list[str]:
    """The flags as changes to the job. They come after `--set`, so they win."""
    workers, kind = arguments.workers, arguments.device
    if arguments.gpus is not None:
        if kind == "cpu":
            raise InputError("--gpus and --device cpu contradict each other; give one of them")
        workers, kind = workers or len(arguments.gpus), "cuda"
    fields = {"workers": workers, "min_workers": workers, "device": kind}
    given = (f"resources.{name}={value}" for name, value in fields.items() if value is not None)
    return [*arguments.set, *given]


def load_job(arguments: Namespace) -> "JobSpec":
    with output.prints_to_stderr():
        return grouphead.load_job(arguments.job, job_changes(arguments), live_code=True)


def add_connection_arguments(parser: ArgumentParser, patience: float, then: str) -> None:
    """The flags by which a command finds its coordinator."""
    group = parser.add_argument_group("coordinator", "Flags win over the variables in brackets.")
    add = group.add_argument
    add("--address", metavar="HOST:PORT", help="the coordinator's address [GROUPHEAD_ADDRESS]")
    add_credential_arguments(group, "your token")
    add(
        "--patience",
        type=seconds,
        default=patience,
        metavar="S",
        help=f"seconds to wait for a lost coordinator before {then} (default: %(default)g)",
    )


def add_credential_arguments(group: _ArgumentGroup, token_name: str) -> None:
    add = group.add_argument
    token = group.add_mutually_exclusive_group().add_argument
    token("--token", help=f"{token_name}; others here can see a command's flags [GROUPHEAD_TOKEN]")
    token(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"a file with {token_name} [GROUPHEAD_TOKEN_FILE]",
    )
    add(
        "--tls-ca",
        type=Path,
        metavar="FILE",
        help="the issuer of the coordinator's certificate [GROUPHEAD_TLS_CA]",
    )
    add(
        "--insecure",
        action="store_true",
        help="do not use TLS, even off loopback [GROUPHEAD_INSECURE=1]",
    )


def require_whole_key_pair(arguments: Namespace) -> None:
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise InputError("--tls-cert and --tls-key go together; give both")


def add_client_arguments(parser: ArgumentParser, *, takes_id: bool = False) -> None:
    if takes_id:
        parser.add_argument("id", metavar="ID", help="the job's id, or the start of it")
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    add_connection_arguments(parser, 120, "this gives up")


def connect(arguments: Namespace) -> "Client":
    from grouphead_service.addresses import find_endpoint, find_token
    from grouphead_service.client import Client

    # Whoever has set nothing is first told of the address.
    find_endpoint(arguments.address, arguments.tls_ca, arguments.insecure)
    return Client(
        arguments.address,
        find_token(arguments.token, arguments.token_file),
        tls_ca=arguments.tls_ca,
        insecure=arguments.insecure,
        patience=arguments.patience,
    )
