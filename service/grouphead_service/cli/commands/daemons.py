"""The programs of a cluster: `serve`, a coordinator with an agent for this host, and `agent`."""

import gc
import logging
import math
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead.errors import InputError
from grouphead_service import limits
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.settings import CoordinatorSettings, Deadlines, Sharing

if TYPE_CHECKING:
    import asyncio

    from grouphead.host.devices import HostDevice
    from grouphead_service.agent.agent import Agent
    from grouphead_service.agent.host import AgentSettings
    from grouphead_service.agent.isolation.sandbox import Sandboxes

_LOG = logging.getLogger("grouphead_service")

_TIMEOUTS = {
    "start": "workers to get their files, import user code and build the net",
    "join": "workers to form their group",
    "stall": "a step, with its evaluation and checkpoint",
    "stop": "workers to checkpoint when asked to stop",
    "host": "a silent host to be heard again",
}
_SHORTEST_HOST_TIMEOUT = 2.0
_ALLOCATIONS_PER_COLLECTION = 3_000

_LEAVE_SECONDS = 600.0

HOST_FLAGS = ("name", "cpu_workers", "gpus", "share_gpus", "interface", "run_as", "hide")


def add_serve_arguments(parser: ArgumentParser) -> None:
    add, defaults = parser.add_argument, CoordinatorSettings()
    add(
        "--listen",
        default="127.0.0.1:7420",
        metavar="HOST:PORT",
        help="where to listen (default: %(default)s)",
    )
    add(
        "--state",
        type=Path,
        metavar="DIR",
        help="the folder for jobs and tokens (default: in ~/.local/state)",
    )
    add("--no-agent", action="store_true", help="offer none of this host's devices")
    add("--agent-token-file", type=Path, metavar="FILE", help="accept its token from agents")
    add("--web", metavar="HOST:PORT", help="serve the dashboard there, with the same tokens")
    add_privacy_arguments(parser)
    add("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics there, with no token")
    _add_host_arguments(parser)
    group = parser.add_argument_group("jobs")

    def setting(flag: str, kind: object, metavar: str, default: float | None, meaning: str) -> None:
        described = f"{meaning} (default: %(default)g)"
        group.add_argument(flag, type=kind, default=default, metavar=metavar, help=described)  # type: ignore[arg-type]

    setting("--restarts", options.whole_number, "N", defaults.restarts, "restarts after faults")
    every, kept = defaults.checkpoint_seconds, defaults.checkpoints_kept
    setting("--checkpoint-every", options.seconds, "S", every, "seconds between extra checkpoints")
    setting("--keep-checkpoints", options.count, "N", kept, "checkpoints kept of each job")
    setting("--rate-limit", options.count, "N", defaults.calls_per_second, "each user's calls/s")
    for name, purpose in _TIMEOUTS.items():
        seconds = getattr(defaults.deadlines, name)
        setting(f"--{name}-timeout", options.seconds, "S", seconds, f"seconds for {purpose}")
    group = parser.add_argument_group("sharing")
    group.add_argument(
        "--preempt",
        action="store_true",
        help="stop and requeue jobs for a higher priority, or for a user far below their share",
    )
    turn, half_life = defaults.sharing.turn_seconds, defaults.sharing.half_life
    wait = "seconds that a job waits, and another runs, before it preempts for its share"
    setting("--preempt-after", options.duration, "S", turn, wait)
    setting(
        "--half-life", options.duration, "S", half_life, "seconds until device time counts half"
    )


def add_privacy_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tls-cert", type=Path, metavar="FILE", help="the certificate and its chain, as PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its private key, as PEM")
    add("--insecure", action="store_true", help="allow no TLS, even off loopback")
    add(
        "--web-name",
        action="append",
        default=[],
        metavar="NAME",
        help="a further host name that browsers use for the dashboard, such as a proxy's",
    )


def execute_serve(arguments: Namespace) -> ExitCode:
    import asyncio

    _show_service_log()
    asyncio.run(_serve(arguments))
    return ExitCode.SUCCESS


async def _serve(arguments: Namespace) -> None:
    from grouphead.spec.files import expand_path
    from grouphead_api.connection import Endpoint
    from grouphead_service import addresses
    from grouphead_service.addresses import Address
    from grouphead_service.agent.agent import Agent
    from grouphead_service.agent.isolation import private_paths
    from grouphead_service.coordinator import state_folder
    from grouphead_service.rpc.server import Server
    from grouphead_service.status import Role
    from grouphead_service.tasks import in_background

    settings, address = _settings(arguments), Address.parse(arguments.listen)
    metrics_address = arguments.metrics and Address.parse(arguments.metrics)
    web_address = arguments.web and Address.parse(arguments.web)
    certificate = arguments.tls_cert and addresses.Certificate(
        arguments.tls_cert, arguments.tls_key
    )
    for each in filter(None, (address, metrics_address, web_address)):
        addresses.require_privacy(each, certificate, arguments.insecure)
    credentials = certificate.credentials() if certificate else None
    folder = expand_path(arguments.state or _default_folder("coordinator")).absolute()
    async with AsyncExitStack() as stack:
        coordinator = stack.enter_context(state_folder.open_coordinator(folder, settings))
        secret = [folder, *filter(None, [arguments.tls_key])]
        if arguments.agent_token_file:
            secret.append(token_file := expand_path(arguments.agent_token_file))
            state_folder.accept_agent_token(coordinator, token_file)
        stack.enter_context(private_paths.announced(secret))
        coordinator.private_paths.update(private_paths.to_wire(secret))
        trusted = [*filter(None, [arguments.tls_cert])]
        opening = open_host(arguments, folder / "work", "--state", math.inf, secret, trusted)
        host = None if arguments.no_agent else stack.enter_context(opening)
        server, agent = Server(coordinator), None
        address = server.listen(address, credentials)
        if host is not None:
            # The certificate need not name this host, so its own workers have a port without TLS.
            near = address if address.is_loopback and not certificate else server.listen()
            token = coordinator.tokens.create_for_this_process("agent", Role.AGENT)
            agent = Agent(Endpoint(str(near)), token, host)
        if metrics_address:
            from grouphead_service.coordinator.metrics import serve_metrics

            private = None if metrics_address.is_loopback else certificate
            metrics = serve_metrics(coordinator, server.guard, metrics_address, private)
            place = await stack.enter_async_context(metrics)
            _LOG.info("metrics are at http%s://%s/metrics", "s" if private else "", place)
        if web_address:
            from grouphead_service.web.dashboards import cluster_dashboard, host_names
            from grouphead_service.web.server import serving

            key, names = (
                state_folder.session_key(folder),
                host_names(web_address, arguments.web_name),
            )
            app = cluster_dashboard(coordinator, server.guard, key, names)
            url = await stack.enter_async_context(serving(app, web_address, certificate))
            _LOG.info("the dashboard is at %s", url)
        await server.add_health_and_reflection()
        # A full collection would otherwise walk all the imported modules, and hold up every call.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        signals = stop_signals()
        await stack.enter_async_context(server.running())

        async def announce() -> None:
            if agent is not None:
                await agent.attached.wait()
            await state_folder.publish_admin_token(coordinator, folder)
            _LOG.info("whoever has a token can run code on this cluster's hosts; for the admin:")
            _LOG.info("  %s", _exports(str(address), folder / state_folder.ADMIN_TOKEN))
            output.print_result(f"listening on {address}")

        async with in_background(announce()):
            if agent is None:
                await signals.get()
            else:
                await _run_agent(agent, signals, 2 * settings.deadlines.stop)


def _settings(arguments: Namespace) -> CoordinatorSettings:
    options.require_whole_key_pair(arguments)
    if arguments.web_name and not arguments.web:
        raise InputError("--web-name is for the dashboard; give --web too")
    given = [name for name in HOST_FLAGS if getattr(arguments, name) is not None]
    if arguments.no_agent and given:
        flag = given[0].replace("_", "-")
        raise InputError(f"--{flag} is for this host's agent, and --no-agent starts none")
    if arguments.host_timeout < _SHORTEST_HOST_TIMEOUT:
        raise InputError("--host-timeout must be 2 or more, since agents report every second")
    limits.require_at_most(arguments.restarts, limits.RESTARTS, "--restarts", "give fewer")
    deadlines = Deadlines(**{name: getattr(arguments, f"{name}_timeout") for name in _TIMEOUTS})
    checkpoints = arguments.checkpoint_every, arguments.keep_checkpoints
    sharing = Sharing(arguments.preempt, arguments.preempt_after, arguments.half_life)
    return CoordinatorSettings(
        deadlines, arguments.restarts, *checkpoints, arguments.rate_limit, sharing
    )


def _exports(address: str, token_file: Path) -> str:
    import shlex

    variables = f"GROUPHEAD_ADDRESS={address}", f"GROUPHEAD_TOKEN_FILE={token_file}"
    return shlex.join(["export", *variables])


def add_agent_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--work", type=Path, metavar="DIR", help="where jobs run (default: in ~/.local/state)"
    )
    _add_host_arguments(parser)
    options.add_connection_arguments(parser, 3600, "the workers are killed")


def execute_agent(arguments: Namespace) -> ExitCode:
    import asyncio

    from grouphead.spec.files import expand_path
    from grouphead_service import limits
    from grouphead_service.addresses import find_endpoint, find_token
    from grouphead_service.agent.agent import Agent
    from grouphead_service.agent.host import host_name
    from grouphead_service.agent.isolation import private_paths

    endpoint = find_endpoint(arguments.address, arguments.tls_ca, arguments.insecure)
    token = find_token(arguments.token, arguments.token_file)
    name = limits.checked_name(arguments.name or host_name(), "a host's name")
    folder = expand_path(arguments.work or _default_folder(f"agent-{name}")).absolute()
    _show_service_log()
    token_files = arguments.token_file, os.environ.get("GROUPHEAD_TOKEN_FILE")
    secret = [folder, *(expand_path(each) for each in token_files if each)]
    trusted = [*filter(None, [endpoint.ca_file])]
    with (
        private_paths.announced(secret),
        open_host(arguments, folder, "--work", arguments.patience, secret, trusted) as host,
    ):

        async def run() -> None:
            agent = Agent(endpoint, token, host, private_paths.to_wire(secret))
            await _run_agent(agent, stop_signals(), _LEAVE_SECONDS)

        asyncio.run(run())
    return ExitCode.SUCCESS


def _add_host_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("this host").add_argument
    add("--name", help="this host's name in the cluster (default: its host name)")
    add(
        "--cpu-workers",
        type=options.whole_number,
        metavar="N",
        help="room for N CPU workers (default: none if it has GPUs, or else one for each core)",
    )
    add("--gpus", type=options.gpus_or_none, metavar="0,2", help="offer only these GPUs, or none")
    add(
        "--share-gpus",
        action="store_const",
        const=True,
        help="also offer GPUs that other programs are using",
    )
    add("--interface", metavar="NAME", help="the network interface for MPI and NCCL between hosts")
    add("--run-as", metavar="ACCOUNT", help="run workers as this account; needs root")
    add(
        "--sandbox",
        choices=("auto", "on", "off"),
        default="auto",
        help="wall jobs off with bubblewrap; auto does where it can (default: %(default)s)",
    )
    add(
        "--hide",
        action="append",
        type=Path,
        metavar="PATH",
        help="a further file or folder that sandboxed jobs must not see",
    )


def _default_folder(name: str) -> Path:
    from grouphead_service.agent.isolation.private_paths import state_home

    return state_home() / name


@contextmanager
def open_host(
    arguments: Namespace,
    folder: Path,
    flag: str,
    patience: float,
    secret: Sequence[Path] = (),
    trusted: Sequence[Path] = (),
) -> Iterator["AgentSettings"]:
    """`flag` is the one that names `folder`. The last two are as for `Sandboxes`."""
    from grouphead.host.environment import SHARED_MEMORY, check_shared_memory
    from grouphead_service.agent import attempt_folder, device_use, gpu_usage, host
    from grouphead_service.disk import locked_folder

    name = limits.checked_name(arguments.name or host.host_name(), "a host's name")
    interface = arguments.interface and host.checked_interface(arguments.interface)
    devices = _offered_devices(arguments.gpus, arguments.cpu_workers)
    gpus = sum(device.uuid is not None for device in devices)
    nvml = gpu_usage.GpuUsage() if gpus else None
    busy_with = nvml.busy_with if nvml and not arguments.share_gpus else None
    measure = device_use.UseMeter(devices, nvml).read
    with locked_folder(folder, "agent", flag):
        if arguments.run_as:
            host.check_account(arguments.run_as, folder)
        attempt_folder.remove_all(folder)
        # It only warns, since jobs of one worker need none.
        status, message = check_shared_memory(SHARED_MEMORY, gpus)
        if status != "passed" and sys.platform == "linux":
            output.notice(message)
        yield host.AgentSettings(
            name,
            devices,
            folder,
            busy_with,
            interface,
            arguments.run_as or "",
            patience,
            measure=measure,
            sandboxes=_sandboxes(arguments, folder, secret, trusted),
        )


def _sandboxes(
    arguments: Namespace, folder: Path, secret: Sequence[Path], trusted: Sequence[Path]
) -> "Sandboxes | None":
    from grouphead.spec.files import expand_path
    from grouphead_service.agent.isolation import mounts, sandbox

    hidden = [expand_path(each).absolute() for each in arguments.hide or ()]
    for path in hidden:
        if not os.path.lexists(path):
            raise InputError(f'--hide: "{path}" does not exist; correct it')
    problem = "--sandbox is off"
    if arguments.sandbox != "off":
        mounts.stop_importing_from_current_folder()
        sandboxes = sandbox.Sandboxes(folder, arguments.run_as or "", [*secret, *hidden], trusted)
        if not (problem := sandboxes.problem() or ""):
            _LOG.info("%s", sandbox.what_is_closed(sandboxes.account, sandboxes.secret))
            return sandboxes
    if arguments.sandbox == "on" or hidden:
        flag = "--hide" if hidden else "--sandbox on"
        raise InputError(f"{flag} needs a sandbox, but {problem}")
    _LOG.warning("%s", sandbox.what_is_open(problem, arguments.run_as or ""))
    return None


def _show_service_log() -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            output.say(self.format(record))

    handler = Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _LOG.addHandler(handler)
    _LOG.setLevel(logging.INFO)


def stop_signals() -> "asyncio.Queue[int]":
    """Those that come from now on. Under nohup, a closed terminal is not one."""
    import asyncio

    signals = asyncio.Queue[int]()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def _run_agent(agent: "Agent", signals: "asyncio.Queue[int]", leave_seconds: float) -> None:
    """At the first signal its jobs checkpoint and go back to the queue. The next kills them."""
    import asyncio

    from grouphead_service.tasks import race, wait_at_most

    async def insistence() -> None:
        # Tools such as `timeout` send one request twice: to the process, and to its group.
        await asyncio.sleep(0.2)
        while not signals.empty():
            signals.get_nowait()
        _LOG.info("waiting for this host's jobs to checkpoint; another signal kills them")
        await signals.get()

    async def obey_signals() -> None:
        await signals.get()
        agent.leave()
        await wait_at_most(leave_seconds, insistence())

    await race(agent.run(), obey_signals())


def _offered_devices(gpu_ids: list[int] | None, cpu_workers: int | None) -> list["HostDevice"]:
    from grouphead.host.devices import CPU, usable_gpus
    from grouphead.host.limits import cores

    gpus = usable_gpus(gpu_ids, output.notice)
    if cpu_workers is None:
        cpu_workers = 0 if gpus else cores()
    limits.require_at_most(len(gpus) + cpu_workers, limits.HOST_DEVICES, "devices", "offer fewer")
    if not gpus and not cpu_workers:
        raise InputError("this host would offer no device; give --cpu-workers 1 or more")
    return gpus + [CPU] * cpu_workers
