"""A cluster's tokens, users and devices: `token`, `user` and `devices`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from grouphead.errors import InputError
from grouphead.spec.units import format_duration, format_size
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode

_ACTIONS = {
    "create": "make a token, and print it this once",
    "list": "list the tokens that are valid",
    "revoke": "revoke a token, or all of a name",
}
_USER_ACTIONS = {
    "set": "change a user's limits or weight; it takes an admin's token",
    "list": "list each user's limits and use, or without an admin's token, your own",
}
_USER_HEADER = (
    *("NAME", "WEIGHT", "RUNNING", "QUEUED", "DEVICES", "DISK", "MAX_PRIORITY"),
    *("GPU_TIME", "CPU_TIME"),
)


def add_token_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == "create":
            action.add_argument("name", metavar="NAME", help="the owner's name; jobs belong to it")
            action.add_argument("--role", default="user", help="user (the default), admin or agent")
        elif name == "revoke":
            action.add_argument("which", metavar="ID_OR_NAME", help="as `token list` shows them")
        options.add_client_arguments(action)


def execute_token(arguments: Namespace) -> ExitCode:
    with options.connect(arguments) as client:
        if arguments.action == "create":
            token, secret = client.create_token(arguments.name, arguments.role)
            output.say(
                f"Made {token.role} token {token.id} for {token.name}. It is not shown again."
            )
            if arguments.json:
                output.print_json(vars(token) | {"token": secret})
            else:
                output.print_result(secret)
            return ExitCode.SUCCESS
        is_revoking = arguments.action == "revoke"
        tokens = client.revoke_token(arguments.which) if is_revoking else client.tokens()
    if arguments.json:
        output.print_json([vars(token) for token in tokens])
    else:
        rows = ((each.id, each.name, each.role, output.moment(each.create_time)) for each in tokens)
        header = "REVOKED" if is_revoking else "ID", "NAME", "ROLE", "CREATED"
        output.print_result(output.table(header, rows))
    return ExitCode.SUCCESS


def add_user_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _USER_ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == "set":
            add = action.add_argument
            add("name", metavar="NAME", help="the name of the user's tokens")
            add(
                "--max-devices",
                type=options.limit,
                metavar="N",
                help="devices held at once, or none",
            )
            add(
                "--max-priority",
                type=options.limit,
                metavar="P",
                help="the highest priority, or none",
            )
            add(
                "--max-disk",
                metavar="SIZE",
                help="room for their jobs' files, such as 50G, or none",
            )
            add("--weight", type=float, metavar="W", help="their share of device time (at first 1)")
        options.add_client_arguments(action)


def execute_user(arguments: Namespace) -> ExitCode:
    from dataclasses import asdict

    with options.connect(arguments) as client:
        if arguments.action == "set":
            names = "weight", "max_devices", "max_priority", "max_disk"
            changes = {name: getattr(arguments, name) for name in names}
            if all(value is None for value in changes.values()):
                raise InputError("give --max-devices, --max-priority, --max-disk or --weight")
            users = [client.set_user(arguments.name, **changes)]
            if all(token.name != arguments.name for token in client.tokens()):
                output.notice(
                    f'no token has the name "{arguments.name}"; this applies once one has'
                )
        else:
            users = client.users()
    if arguments.json:
        values = [asdict(user) for user in users]
        values = [each | each.pop("limits") for each in values]
        output.print_json(values[0] if arguments.action == "set" else values)
        return ExitCode.SUCCESS
    rows = (
        (
            *(user.name, f"{user.limits.weight:g}", user.running, user.queued),
            _out_of(user.devices, user.limits.max_devices, str),
            _out_of(user.disk, user.limits.max_disk, format_size),
            user.limits.max_priority,
            *(format_duration(round(user.device_seconds[kind])) for kind in ("cuda", "cpu")),
        )
        for user in users
    )
    output.print_result(output.table(_USER_HEADER, rows))
    return ExitCode.SUCCESS


def _out_of(used: int, limit: int | None, spell: Callable[[int], str]) -> str:
    return spell(used) if limit is None else f"{spell(used)}/{spell(limit)}"


def add_devices_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--forget", metavar="HOST", help="first remove a host that will not return")
    options.add_client_arguments(parser)


def execute_devices(arguments: Namespace) -> ExitCode:
    with options.connect(arguments) as client:
        if arguments.forget is not None:
            client.forget_host(arguments.forget)
        devices = client.devices()
    if arguments.json:
        output.print_json([vars(device) for device in devices])
        return ExitCode.SUCCESS
    rows = (
        (d.host, d.device, d.state, d.job_id or d.reason, d.owner, d.description) for d in devices
    )
    output.print_result(output.table(("HOST", "DEVICE", "STATE", "BY", "OWNER", "MODEL"), rows))
    return ExitCode.SUCCESS
