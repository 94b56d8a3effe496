"""`kubernetes`: its flags, as Kubernetes would check them, and what they come to for a job."""

import os
import re
import unicodedata
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead import front
from grouphead.errors import InputError
from grouphead.spec.units import parse_size
from grouphead_service.cli import options, output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.settings import CoordinatorSettings, Deadlines

if TYPE_CHECKING:
    from argparse import _ActionsContainer

    from grouphead.spec.job import JobSpec
    from grouphead_service.cli.kubernetes.files import Mount
    from grouphead_service.cli.kubernetes.manifests import Settings

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DOMAIN = rf"(?=[^/:=]{{1,253}}([/:=]|$)){_LABEL}(\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_DOMAIN}/)?{_VALUE}"
_EFFECT = "NoSchedule|PreferNoSchedule|NoExecute"
_NAME_LENGTH = 50

# Cores and GiB for each worker.
_SHARES = {"cpu": (1, 2), "cuda": (4, 8)}
_TIMEOUTS = {
    "start": (Deadlines().start, "that workers have to import user code and build the net"),
    "join": (Deadlines().join, "that workers have to form their group"),
    "stall": (3600.0, "that workers have for one step, with its evaluation"),
    "stop": (Deadlines().stop, "that workers have to checkpoint on eviction"),
    # Kubernetes itself may hold a pod back for ten minutes before it replaces it.
    "node": (1800.0, "that pods wait for each other"),
}


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL) or re.search(
            "[\ud800-\udfff]", text
        ):
            raise ArgumentTypeError(f"{text[:100]!r} is not {wanted}")
        return text

    return checked


def _pair(key: str, value: str, wanted: str) -> Callable[[str], tuple[str, str]]:
    check = _matching(f"{key}=({value})", wanted)
    return lambda text: check(text).partition("=")[::2]


_object_name = _matching(_DOMAIN, "a name in Kubernetes; use lower-case letters, digits and -")
_job_name = _matching(
    rf"(?=[a-z].{{0,{_NAME_LENGTH - 1}}}$){_LABEL}",
    f"a Job's name; use up to {_NAME_LENGTH} lower-case letters, digits and -, with a letter first",
)


def _folder_name(text: str) -> str:
    """Pod 0 prints it as /output/NAME."""
    check = _matching(r"(?!\.\.?$)[^/\0-\x1f]{1,200}", "a folder's name on the output claim")
    return check(text.removeprefix("/output/").rstrip("/"))


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _mount(text: str) -> "Mount":
    from grouphead_service.cli.kubernetes.files import Mount

    pattern = rf"{_DOMAIN}(/(?!\.\.([/:]|$))[^/:]*)*(:.+)?"
    source, _, path = _matching(pattern, "CLAIM[/FOLDER][:PATH]")(text).partition(":")
    claim, _, folder = source.partition("/")
    return Mount(claim, _path(path) if path else None, folder.strip("/"))


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    if size < 1 << 20:
        raise ArgumentTypeError(f"{text} is only {size} bytes; give it a unit, as in 500M or 16G")
    return size


def _user(text: str) -> tuple[int, int]:
    pattern, wanted = r"[1-9]\d{0,8}(:\d{1,9})?", "UID or UID:GID of a user other than root"
    user, _, group = _matching(pattern, wanted)(text).partition(":")
    return int(user), int(group or user)


def _toleration(text: str) -> dict[str, str]:
    pattern, wanted = rf"{_KEY}(=({_VALUE})?)?(:({_EFFECT}))?", "a taint, as in gpu=a100:NoSchedule"
    taint, _, effect = _matching(pattern, wanted)(text).partition(":")
    key, equals, value = taint.partition("=")
    test = {"operator": "Equal", "value": value} if equals else {"operator": "Exists"}
    return {"key": key} | test | ({"effect": effect} if effect else {})


def _add(
    group: "_ActionsContainer",
    flag: str,
    kind: Callable[[str], object],
    metavar: str,
    text: str,
    default: object = None,
) -> None:
    """A flag whose default is a list may be repeated."""
    action = "append" if default == [] else "store"
    text += "" if default in (None, []) else " (default: %(default)s)"
    group.add_argument(flag, type=kind, action=action, default=default, metavar=metavar, help=text)


def add_kubernetes_arguments(parser: ArgumentParser) -> None:
    plain, image = parser.add_argument, _matching(r"\w[!-~]*", "an image's name")
    plain("job", type=Path, metavar="JOB", help="the job file, or a Caffe solver file")
    plain("--image", type=image, required=True, help="the image that the pods run")
    plain("--nodes", type=options.count, default=1, metavar="N", help="pods (default: 1)")
    plain("--workers", type=options.count, metavar="N", help="workers over all the pods")
    plain("--device", type=options.device, metavar="D", help="cpu or cuda; auto means cuda")
    plain("--set", action="append", default=[], metavar="a.b=v", help="change a field of the job")
    plain("--json", action="store_true", help="print the manifests as one JSON value")
    parser.set_defaults(gpus=None)

    add = partial(_add, parser.add_argument_group("names"))
    add("--name", _job_name, "NAME", "the Job's name (default: the job's name and a digest)")
    add(
        "--namespace",
        _matching(_LABEL, "a namespace's name"),
        "NAME",
        "its namespace (default: kubectl's)",
    )
    add("--queue", _matching(_VALUE, "a queue's name"), "NAME", "wait in this queue of Kueue's")

    add = partial(_add, parser.add_argument_group("files"))
    add("--data", _mount, "CLAIM[/FOLDER][:PATH]", "mount a claim there, read-only", [])
    add("--in-image", _path, "PATH", "the image has this file or folder", [])
    add("--include", str, "PATH", "also put this file or folder in the manifests", [])
    add("--output-claim", _object_name, "CLAIM", "the claim for results", "grouphead-output")
    add("--resume", _folder_name, "FOLDER", "continue the run in this folder of that claim")

    add = partial(_add, secrets := parser.add_argument_group("secrets"))
    add("--secret", _object_name, "NAME", "the Secret with the token and certificate", "grouphead")
    privacy = secrets.add_mutually_exclusive_group().add_argument
    privacy(
        "--tls-secret", type=_object_name, metavar="NAME", help="a Secret with only the certificate"
    )
    privacy("--insecure", action="store_true", help="do not use TLS between the pods")
    add("--pull-secret", _object_name, "NAME", "a Secret with which to pull the image", [])
    add("--env-secret", _object_name, "NAME", "a Secret whose keys become variables", [])

    add = partial(_add, parser.add_argument_group("each pod"))
    cores = _matching(r"(?=.*[1-9])(\d{1,4}(\.\d{1,3})?|\d{1,7}m)", "a number of cores, such as 8")
    variable = _pair(r"[A-Za-z_]\w*", ".*", "NAME=VALUE")
    resource = _pair(
        rf"(hugepages-\w+|ephemeral-storage|{_DOMAIN}/{_VALUE})",
        r"\d{1,18}([KMGT]i|[kMGT])?",
        "a further resource and its amount, as in rdma/hca=1",
    )
    label = _pair(_KEY, f"({_VALUE})?", "a label and its value, as in pool=a100")
    add("--cpus", cores, "N", "its cores (default: 4 for each GPU, or 1 for each CPU worker)")
    add("--memory", _size, "SIZE", "its memory (default: 8G for each GPU, or 2G, and no limit)")
    add("--shm-size", _size, "SIZE", "its /dev/shm (default: 1G for each worker)")
    add("--resource", resource, "NAME=N", "a further resource, such as an RDMA device", [])
    add("--env", variable, "NAME=VALUE", "a variable, such as one of NCCL's", [])
    add("--node-selector", label, "KEY=VALUE", "run only on nodes with this label", [])
    add("--toleration", _toleration, "KEY[=VALUE][:EFFECT]", "tolerate this taint", [])
    add("--annotation", _pair(_KEY, ".*", "KEY=VALUE"), "KEY=VALUE", "an annotation", [])
    add("--runtime-class", _object_name, "NAME", "its RuntimeClass, such as nvidia")
    add("--user", _user, "UID[:GID]", "whom it runs as", "10001")

    add = partial(_add, parser.add_argument_group("checkpoints and failures"))
    every, kept = CoordinatorSettings.checkpoint_seconds, CoordinatorSettings.checkpoints_kept
    add("--restarts", options.whole_number, "N", "restarts after lost pods", 20)
    add(
        "--checkpoint-every", options.seconds, "S", "seconds between checkpoints", round(every or 0)
    )
    add("--keep-checkpoints", options.count, "N", "timed checkpoints kept", kept)
    for name, (seconds, purpose) in _TIMEOUTS.items():
        add(f"--{name}-timeout", options.seconds, "S", f"seconds {purpose}", round(seconds))


def execute_kubernetes(arguments: Namespace) -> ExitCode:
    from grouphead_service.cli.kubernetes import files, manifests

    mounts = [*arguments.data, *(files.Mount(None, path) for path in arguments.in_image)]
    mounts = files.with_real_paths(mounts)
    workers = arguments.workers or arguments.nodes
    with output.prints_to_stderr():
        changes, there = options.job_changes(arguments), [m.path for m in mounts if m.path]
        job = front.load_portable_job(arguments.job, changes, workers, there)
    settings = _settings(arguments, job.spec, job.changes)
    pod = files.place_files(job, mounts, arguments.include, f"{_slug(job.spec.name)}-data")
    unset = [name for name in job.mentions.variables if name not in settings.variables]
    if unset and not settings.variable_secrets:
        output.notice(
            f"your code may read {', '.join(unset)}, which the pods do not inherit from this "
            "shell; give what it needs with --env or --env-secret"
        )
    run = manifests.describe_run(settings, pod)
    if max(map(manifests.applied_size, run.manifests)) > manifests.APPLY_BYTES:
        output.notice("one object is too large for plain `kubectl apply`; add --server-side")
    if arguments.json:
        output.print_json({"apiVersion": "v1", "kind": "List", "items": run.manifests})
    else:
        output.print_result(manifests.as_yaml(run.manifests))
    share = job.spec.resources.workers // settings.nodes
    kind = "GPU" if manifests.GPU in settings.limits else "CPU worker"
    output.say(f"Job {run.name}: {settings.nodes} pod(s), each with {share} {kind}(s)")
    output.say(f"Results: the folder {run.folder} of the claim {settings.output_claim}")
    return ExitCode.SUCCESS


def _settings(arguments: Namespace, job: "JobSpec", changes: tuple[str, ...]) -> "Settings":
    from grouphead_service.cli.kubernetes.manifests import (
        GPU,
        OWN_VARIABLES,
        VISIBLE_GPUS,
        Settings,
    )

    workers, device = _workers_per_pod(job, arguments.nodes), job.resources.device
    if device == "auto":
        output.notice("the job's device is auto, so the pods ask for GPUs; or give --device cpu")
        device = "cuda"
    variables, further = dict(arguments.env), dict(arguments.resource)
    if taken := sorted(variables.keys() & {*OWN_VARIABLES, VISIBLE_GPUS}):
        raise InputError(f"--env: {taken[0]} is set for each pod already; remove it")
    if GPU in further:
        raise InputError(f"--resource: each worker has one {GPU}; give --workers instead")
    cores, gib = _SHARES[device]
    # Workers count their threads by the limit. With none, each pod would take the whole node.
    limits = {"cpu": arguments.cpus or str(workers * (job.resources.threads or cores))}
    # The job's limit is for its workers, so the pod has some more for the command itself.
    held = job.resources.host_memory
    if memory := arguments.memory or (held and held + (1 << 30)):
        limits["memory"] = _quantity(memory)
    if held and memory and memory < held:
        raise InputError("--memory is less than resources.host_memory; raise it, or leave it out")
    limits |= ({GPU: str(workers)} if device == "cuda" else {}) | further
    flags = {"--workers": str(job.resources.workers), "--device": device}
    for name in ("checkpoint-every", "keep-checkpoints", *(f"{x}-timeout" for x in _TIMEOUTS)):
        flags[f"--{name}"] = f"{getattr(arguments, name.replace('-', '_')):.12g}"
    pairs = (*flags.items(), *(("--set", change) for change in changes))
    return Settings(
        name=arguments.name or _slug(job.name),
        is_name_final=bool(arguments.name),
        namespace=arguments.namespace,
        image=arguments.image,
        nodes=arguments.nodes,
        flags=[word for pair in pairs for word in pair],
        stop_timeout=arguments.stop_timeout,
        restarts=min(arguments.restarts, 2**31 - 1),
        resume=arguments.resume,
        output_claim=arguments.output_claim,
        secret=arguments.secret,
        tls_secret=None if arguments.insecure else arguments.tls_secret or arguments.secret,
        requests={"memory": f"{workers * gib}Gi"} | limits,
        limits=limits,
        shared_memory=_quantity(arguments.shm_size or workers << 30),
        user=arguments.user,
        variables=variables,
        variable_secrets=arguments.env_secret,
        node_selector=dict(arguments.node_selector),
        tolerations=arguments.toleration,
        pull_secrets=arguments.pull_secret,
        annotations=dict(arguments.annotation),
        runtime_class=arguments.runtime_class,
        queue=arguments.queue,
    )


def _workers_per_pod(job: "JobSpec", nodes: int) -> int:
    each, rest = divmod(job.resources.workers, nodes)
    if rest:
        counts = " or ".join(str(count * nodes) for count in (each, each + 1) if count)
        raise InputError(
            f"{job.resources.workers} worker(s) cannot be spread evenly over {nodes} pods; give "
            f"--workers {counts}, or change --nodes",
            job.origin.locate("resources", "workers"),
        )
    return each


def _quantity(size: int) -> str:
    mib = -(-size >> 20)
    return f"{mib}Mi" if mib % 1024 else f"{mib >> 10}Gi"


def _slug(name: str) -> str:
    """A Service's name begins with a letter, and a digest follows this."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall("[a-z0-9]+", plain))
    return (slug if slug[:1].isalpha() else f"job-{slug}")[: _NAME_LENGTH - 11].rstrip("-")
