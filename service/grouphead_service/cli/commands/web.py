"""`web`, the dashboard of local output folders."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from grouphead_service.cli import options, output
from grouphead_service.cli.commands import daemons
from grouphead_service.cli.exit_codes import ExitCode


def add_web_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        type=Path,
        metavar="FOLDER",
        help="an output folder, or a folder that holds some, such as runs",
    )
    add(
        "--listen",
        default="127.0.0.1:7421",
        metavar="HOST:PORT",
        help="where to listen (default: %(default)s)",
    )
    add("--login", action="store_true", help="ask for a token even on loopback")
    daemons.add_privacy_arguments(parser)


def execute_web(arguments: Namespace) -> ExitCode:
    import asyncio

    asyncio.run(_serve(arguments))
    return ExitCode.SUCCESS


async def _serve(arguments: Namespace) -> None:
    from grouphead.spec.files import expand_path, require_folder
    from grouphead_service.addresses import Address, Certificate, require_privacy
    from grouphead_service.web.dashboards import folder_dashboard, host_names
    from grouphead_service.web.server import serving

    require_folder(folder := expand_path(arguments.folder).absolute())
    options.require_whole_key_pair(arguments)
    address = Address.parse(arguments.listen)
    certificate = arguments.tls_cert and Certificate(arguments.tls_cert, arguments.tls_key)
    require_privacy(address, certificate, arguments.insecure)
    # Another name means a proxy, which would bring others to loopback.
    has_login = bool(arguments.login or arguments.web_name) or not address.is_loopback
    app, token = folder_dashboard(folder, host_names(address, arguments.web_name), has_login)
    signals = daemons.stop_signals()
    async with serving(app, address, certificate) as url:
        if has_login:
            output.say(f"Log in with this token: {token}")
        output.print_result(f"listening on {url}")
        await signals.get()
