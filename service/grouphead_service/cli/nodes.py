"""`grouphead run --nodes`: its flags, and what node 0 and the others do and say."""

import logging
import math
import os
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import psutil

from grouphead.errors import FolderInUseError, GroupheadError, InputError
from grouphead.host.devices import HostDevice, describe_workers, usable_gpus
from grouphead.host.launchers import refuse_foreign_launcher
from grouphead.spec.job import MAX_WORKERS, JobSpec
from grouphead_api.connection import Endpoint
from grouphead_api.v1.nodes_pb2 import Node, NodeShare
from grouphead_service import addresses
from grouphead_service.addresses import Address, Certificate
from grouphead_service.agent.fork_server import ForkServer
from grouphead_service.agent.host import AgentSettings, checked_interface, host_name
from grouphead_service.agent.supervisor import is_agent_fault
from grouphead_service.cli import exit_codes, local_runs, options, output, results
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.embedded import EmbeddedCoordinator
from grouphead_service.errors import DeniedError, ListenError, UnreachableError
from grouphead_service.files.bundle import gather
from grouphead_service.nodes import placement
from grouphead_service.nodes.head import LATE_SECONDS, Head, open_head
from grouphead_service.nodes.member import Member, work_folder
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import JobStatus, State

_TORCHRUN_PORT = "29500"
_SHORTEST_TOKEN = 16

_STALL_SECONDS = 3600.0
"""Nobody may be watching, and a collective that hangs between nodes would hold them for ever."""


@dataclass(frozen=True)
class NodeGroup:
    """Where this node stands. A group of one has no `head`."""

    nodes: int
    rank: int
    head: Address | None


def read_group(arguments: Namespace, variables: Mapping[str, str]) -> NodeGroup:
    """Flags win over torchrun's variables."""
    nodes, rank, head = arguments.nodes, arguments.node_rank, arguments.head
    if nodes == 1:
        variables = {}
    if nodes is None:
        least, _, most = variables["PET_NNODES"].partition(":")
        if most and most.strip() != least.strip():
            raise InputError(f"PET_NNODES is {least}:{most}, but a job's nodes are a fixed number")
        nodes = _number(least, "PET_NNODES")
    if not 1 <= nodes <= MAX_WORKERS:
        raise InputError(f"a job can have from 1 to {MAX_WORKERS} nodes, not {nodes}")
    if rank is None and variables.get("PET_NODE_RANK"):
        rank = _number(variables["PET_NODE_RANK"], "PET_NODE_RANK")
    if rank is not None and rank >= nodes:
        raise InputError(f"the node's rank is {rank}, but ranks count from 0, up to {nodes - 1}")
    if nodes == 1:
        return NodeGroup(1, 0, None)
    if head is None and (host := variables.get("PET_MASTER_ADDR", "").strip().strip("[]")):
        port = variables.get("PET_MASTER_PORT", "").strip() or _TORCHRUN_PORT
        head = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if rank is None:
        raise InputError(f"which of the {nodes} nodes is this? Give --node-rank, or PET_NODE_RANK")
    if head is None:
        raise InputError("where is node 0? Give its HOST:PORT as --head, or set PET_MASTER_ADDR")
    if (address := Address.parse(head)).port == 0 or address.host in ("0.0.0.0", "::"):
        raise InputError(f"the other nodes cannot dial {address}; give node 0's own HOST:PORT")
    return NodeGroup(nodes, rank, address)


def _number(text: str, name: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10):
        raise InputError(f"{name} is {text[:40]!r}, which is not a whole number")
    return int(text)


def run_node(
    arguments: Namespace, settings: CoordinatorSettings, fork_server: ForkServer | None
) -> ExitCode:
    group = read_group(arguments, os.environ)
    is_port_taken = "TORCHELASTIC_RUN_ID" in os.environ and group.head and not arguments.head
    if is_port_taken or os.environ.get("LOCAL_WORLD_SIZE", "1").strip() != "1":
        refuse_foreign_launcher(os.environ, "give it `--workers {}`")
    if group.nodes > 1 and math.isinf(settings.deadlines.stall):
        settings = replace(settings, deadlines=replace(settings.deadlines, stall=_STALL_SECONDS))
    if group.rank == 0:
        options.require_whole_key_pair(arguments)
    if arguments.insecure and (arguments.tls_cert or arguments.tls_ca):
        raise InputError("--insecure and the --tls flags contradict each other; give one or other")
    if group.head is not None and group.head.is_loopback:
        # All the nodes are on this machine, and would otherwise each take all of its cores.
        os.environ.setdefault("GROUPHEAD_CPU_SHARE", f"1/{group.nodes}")
    interface = arguments.interface and checked_interface(arguments.interface)
    host = AgentSettings(
        placement.host_of(group.rank), (), interface=interface, fork_server=fork_server
    )
    own = _describe_node(arguments, group)
    if arguments.gpus and not arguments.workers:
        arguments.workers = len(arguments.gpus) * group.nodes
    if group.head is not None and group.rank > 0:
        return _follow(arguments, group.head, own, host)
    listening = _listening(arguments, group.head) if group.head else (None, None, None)
    with ExitStack() as stack:
        try:
            embedded, head = stack.enter_context(open_head(own, settings, *listening))
        except ListenError as error:
            raise _in_use(arguments, error) from None
        code, message = ExitCode.FAILED, "node 0 failed; its output has the cause"
        try:
            code, message = _lead(arguments, own, host, embedded, head)
        except GroupheadError as error:
            cause = _in_use(arguments, error) if isinstance(error, FolderInUseError) else error
            code, message = exit_codes.for_error(cause), f"on node 0: {output.error_text(error)}"
            output.tell_error(output.error_text(error), arguments.json)
        except KeyboardInterrupt:
            code, message = ExitCode.CANCELLED, "node 0 was told to stop"
            output.tell_error("interrupted", arguments.json)
        finally:
            is_stopped = code is ExitCode.CANCELLED
            theirs = ExitCode.UNREACHABLE if is_stopped else code
            embedded.call(head.end(theirs, message, awaits_absent=not is_stopped))
    return code


def _in_use(arguments: Namespace, error: GroupheadError) -> GroupheadError:
    """If this is a retry, the port or the folder may be that of a try which is about to end."""
    may_pass = arguments.resume or arguments.resume_if_present
    return (UnreachableError if may_pass else InputError)(str(error))


def _describe_node(arguments: Namespace, group: NodeGroup) -> Node:
    node = Node(rank=group.rank, nodes=group.nodes, host=host_name(), version=options.version())
    flags = [("--workers", arguments.workers), ("--device", arguments.device)]
    flags += [("the job", arguments.job.name), *(("--set", each) for each in arguments.set)]
    node.words.extend(f"{flag} {value!a}" for flag, value in flags if value is not None)
    try:
        gpus = [] if arguments.device == "cpu" else usable_gpus(arguments.gpus, output.notice)
    except GroupheadError as error:
        # It matters only if the job turns out to want GPUs, and then all nodes must hear of it.
        gpus, node.gpu_fault = [], str(error)
    for gpu in gpus:
        node.gpus.add(name=gpu.name, uuid=gpu.uuid, description=gpu.description)
    return node


def _shared_token(arguments: Namespace, head: Address) -> str:
    if not (token := addresses.given_token(arguments.token, arguments.token_file)):
        raise DeniedError(
            "the nodes need one token to share; make it with `openssl rand -hex 32`, and set "
            "GROUPHEAD_TOKEN to it on each, or use --token-file"
        )
    if len(token) < _SHORTEST_TOKEN and not head.is_loopback:
        output.notice("the token is short enough to guess, and whoever has it can run code here")
    return token


def _listening(arguments: Namespace, head: Address) -> tuple[Address, Certificate | None, str]:
    """A name may stand for a proxy or a Service, so only an address of our own narrows it."""
    certificate = arguments.tls_cert and Certificate(arguments.tls_cert, arguments.tls_key)
    addresses.require_privacy(head, certificate, arguments.insecure or addresses.is_tls_waived())
    own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    address = head if head.is_loopback or head.host in own else replace(head, host="::")
    return address, certificate, _shared_token(arguments, head)


def _endpoint(arguments: Namespace, head: Address) -> Endpoint:
    """All nodes may have node 0's flags, and a certificate that signs itself is its own issuer."""
    authority = arguments.tls_ca
    if head.is_loopback and not (authority or arguments.tls_cert):
        return Endpoint(str(head))  # GROUPHEAD_TLS_CA is then for some standing coordinator.
    authority = authority or (None if os.environ.get("GROUPHEAD_TLS_CA") else arguments.tls_cert)
    return addresses.find_endpoint(str(head), authority, arguments.insecure)


def _lead(
    arguments: Namespace, own: Node, host: AgentSettings, embedded: EmbeddedCoordinator, head: Head
) -> tuple[ExitCode, str]:
    """Gives the exit code, and what to tell the other nodes."""
    plan = local_runs.plan_from(arguments, _load_job(arguments, own))
    job, nodes = plan.job, [own]
    placement.worker_counts(job, own.nodes)
    if plan.has_steps_left:
        if absent := head.absent():
            output.say(f"Waiting for {absent}.")
        nodes = embedded.call(head.gather(arguments.node_timeout))
    else:
        # The others may have exited for good, having been told that the job had finished.
        with suppress(UnreachableError):
            nodes = embedded.call(head.gather(min(arguments.node_timeout, LATE_SECONDS)))
    if len(nodes) < own.nodes:
        alone = job.resources.model_copy(update={"workers": 1, "min_workers": 1})
        job = job.model_copy(update={"resources": alone})
    shares = placement.divide(job, nodes)
    inputs = gather(job, arguments.include) if len(nodes) > 1 else ()
    devices = placement.devices_of(own, shares[0])
    with plan.open():
        with embedded.attach(replace(host, devices=devices)) as client:
            if len(nodes) > 1:
                for share in shares:
                    share.job_name = job.name.encode(errors="replace").decode()
                embedded.call(head.deal(shares))
            results.announce(plan, _describe_workers(nodes, shares, devices))
            status = client.submit(job, folder=plan.folder, first_step=plan.step, inputs=inputs)
            embedded.call(head.watch_over(status.id))
            status, was_signalled = local_runs.follow(client, status.id, job)
        local_runs.tidy_up(plan, status, on_gpus=shares[0].on_gpus)
    code, message = _ending(status, nodes, head.interruption, was_signalled)
    if code not in (ExitCode.SUCCESS, ExitCode.TIME_LIMIT) and len(nodes) > 1:
        output.say(_sentence(message.partition("; ")[0]))
    again = f"start every node again, with --out {plan.folder} --resume-if-present"
    local_runs.tell_outcome(status, plan, arguments.json, again)
    return code, message


def _load_job(arguments: Namespace, own: Node) -> JobSpec:
    """A job that asks for no more than one worker gets one on each node, or what torchrun would."""
    job = local_runs.load_job(arguments)
    each = (own.nodes > 1 and os.environ.get("PET_NPROC_PER_NODE", "").strip().lower()) or "1"
    if each in ("auto", "gpu", "cpu"):
        each = str(len(own.gpus) if own.gpus and job.resources.device != "cpu" else 1)
    workers = own.nodes * _number(each, "PET_NPROC_PER_NODE")
    if arguments.workers or job.resources.workers > 1 or workers <= 1:
        return job
    # It is loaded again, since the batch of a Caffe solver follows from the workers.
    arguments.workers = workers
    return local_runs.load_job(arguments)


def _describe_workers(nodes: list[Node], shares: list[NodeShare], own: list[HostDevice]) -> str:
    if len(nodes) == 1:
        return describe_workers(own)
    workers, kind = sum(share.workers for share in shares), "GPU" if shares[0].on_gpus else "CPU"
    return f"{workers} {kind} workers on {', '.join(map(placement.title, nodes))}"


def _ending(
    status: JobStatus, nodes: list[Node], interruption: str, was_signalled: bool
) -> tuple[ExitCode, str]:
    if status.state is State.SUCCEEDED:
        return ExitCode.SUCCESS, "the job has finished, and node 0 has its results"
    code = results.exit_code_for_retries(status)
    if failure := status.failure:
        host = status.workers[failure.rank].host
        node = next(each for each in nodes if placement.host_of(each.rank) == host)
        place = f"the job failed on {placement.title(node)}"
        # Such as a lack of room for the job's files, which another try would meet again.
        if faults := [each for each in status.notices if is_agent_fault(each)]:
            return ExitCode.FAILED, f"{place}; {faults[0]}"
        return (
            code,
            f"{interruption if failure.kind.may_pass and interruption else place}; {failure}",
        )
    if code is ExitCode.TIME_LIMIT:
        return code, "the job reached its time limit"
    if was_signalled:
        return ExitCode.CANCELLED, "node 0 was told to stop"
    return ExitCode.UNREACHABLE, interruption or "a worker was told to stop"


def _follow(arguments: Namespace, head: Address, own: Node, host: AgentSettings) -> ExitCode:
    # The agent would complain of losing node 0, even at the job's end. This node says what counts.
    logging.getLogger("grouphead_service").addHandler(logging.NullHandler())
    endpoint, token = _endpoint(arguments, head), _shared_token(arguments, head)
    output.say(f"This is node {own.rank} of {own.nodes}. Waiting for node 0, at {head}.")
    with closing(Member(endpoint, token, own)) as member:
        answer = member.attend(arguments.node_timeout, output.notice)
        ending, was_signalled = answer.ending, False
        if not answer.HasField("ending"):
            devices = placement.devices_of(own, answer.share)
            output.say(f"Training node 0's {answer.share.job_name}: {describe_workers(devices)}")
            with (
                work_folder() as folder,
                local_runs.cancel_on_signal(member.stop) as signalled,
            ):
                host = replace(host, devices=devices, work_folder=folder)
                ending = member.work(answer.share, host)
            was_signalled = signalled.is_set()
    code = ExitCode(ending.exit_code)
    if code is ExitCode.UNREACHABLE and was_signalled:
        code = ExitCode.CANCELLED
    if code is not ExitCode.SUCCESS:
        output.tell_error(ending.message, arguments.json)
        return code
    output.say(_sentence(ending.message))
    if arguments.json:
        output.print_json({"error": None})
    return code


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
