"""The objects that run a job on Kubernetes: its ConfigMaps, a Service, and an Indexed Job."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.cli.kubernetes import files
from grouphead_service.cli.kubernetes.files import PodFiles

Manifest = dict[str, Any]

GPU = "nvidia.com/gpu"
OWN_VARIABLES = ("GROUPHEAD_TOKEN", "JOB_COMPLETION_INDEX", "POD_NAMESPACE")
VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"

APPLY_BYTES = 255 << 10
"""`kubectl apply` copies an object into one of its annotations, which hold 256 KiB in all."""

_PORT = 7420
_CONTAINER = "grouphead"
_INDEX = "batch.kubernetes.io/job-completion-index"
_INSTANCE = "app.kubernetes.io/instance"
_SECONDS_TO_EXIT = 30
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)(--)?[A-Za-z/][\w./-]*", re.ASCII)


@dataclass(frozen=True)
class Settings:
    """`flags` are those of `run`. With no `tls_secret`, the nodes talk in the clear.

    If `is_name_final`, the objects have just that `name`. `resume` is an earlier run's folder.
    """

    name: str
    is_name_final: bool
    namespace: str | None
    image: str
    nodes: int
    flags: Sequence[str]
    stop_timeout: float
    restarts: int
    resume: str | None
    output_claim: str
    secret: str
    tls_secret: str | None
    requests: Mapping[str, str]
    limits: Mapping[str, str]
    shared_memory: str
    user: tuple[int, int]
    variables: Mapping[str, str]
    variable_secrets: Sequence[str]
    node_selector: Mapping[str, str]
    tolerations: Sequence[Mapping[str, str]]
    pull_secrets: Sequence[str]
    annotations: Mapping[str, str]
    runtime_class: str | None
    queue: str | None


@dataclass(frozen=True)
class Run:
    """`name` is the Job's, and `folder` that of the results on the output claim."""

    name: str
    folder: str
    manifests: list[Manifest]


def describe_run(settings: Settings, pod: PodFiles) -> Run:
    """The names end in a digest of all else, so a changed job never meets another's objects."""
    digest = _digest(_manifests(settings, pod, "", settings.resume or ""))
    unique = f"{settings.name}-{digest}"
    name, folder = settings.name if settings.is_name_final else unique, settings.resume or unique
    return Run(name, folder, _manifests(replace(settings, name=name), pod, unique, folder))


def as_yaml(manifests: Sequence[Manifest]) -> str:
    """It is all ASCII, so that no locale, terminal or editor changes it."""
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=2**30).removesuffix("\n")


def applied_size(manifest: Manifest) -> int:
    """At most its bytes in Go's JSON, which spells <, > and & out."""
    text = json.dumps(manifest, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&"))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Readers of YAML disagree on what is a number or a boolean, so few words go unquoted."""
        style = None if _PLAIN.fullmatch(text) else "|" if "\n" in text else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _literal(text: str) -> str:
    """In a command and in variables, Kubernetes expands $(NAME), and turns $$ into $."""
    return text.replace("$", "$$")


def _given(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value}


def _manifests(settings: Settings, pod: PodFiles, unique: str, folder: str) -> list[Manifest]:
    labels = {"app.kubernetes.io/name": "grouphead-job", _INSTANCE: settings.name}

    def manifest(version: str, kind: str, name: str, **fields: object) -> Manifest:
        metadata = {"name": name} | _given(namespace=settings.namespace) | {"labels": dict(labels)}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    maps, volumes, mounts = [], *_volumes(settings, pod)
    for number, (content, keys) in enumerate(_packed(pod.carried)):
        name, volume = f"{unique}-{number}", f"files-{number}"
        maps.append(manifest("v1", "ConfigMap", name, immutable=True, **content))
        volumes.append({"name": volume, "configMap": {"name": name}})
        # Mounted one by one they are plain files, and not links into a folder named by the time.
        mounts += (_mount(volume, path, key) for path, key in keys.items())
    # One wildcard certificate fits every NAME.NAMESPACE.svc, but none fits pods' own names.
    head = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels | {_INDEX: "0"},
        "ports": [{"name": "head", "port": _PORT}],
    }
    template = {
        "metadata": {"labels": labels} | _given(annotations=dict(settings.annotations)),
        "spec": _pod(settings, _container(settings, pod, folder, mounts), volumes),
    }
    job = manifest("batch/v1", "Job", settings.name, spec=_job(settings) | {"template": template})
    if settings.queue:
        job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = settings.queue
    return [*maps, manifest("v1", "Service", settings.name, spec=head), job]


def _packed(carried: Mapping[Path, bytes]) -> list[tuple[Manifest, dict[Path, str]]]:
    """The content of each ConfigMap, and the keys of its files."""
    maps: list[tuple[Manifest, dict[Path, str]]] = []
    room = 0
    for number, (path, content) in enumerate(carried.items()):
        key = f"{number}-{re.sub(r'[^A-Za-z0-9_.-]', '_', path.name)[-60:]}"
        field, value = "data", content.decode(errors="replace")
        if value.encode() != content or "\0" in value or applied_size({"": value}) > APPLY_BYTES:
            field, value = "binaryData", base64.b64encode(content).decode()
        if (size := applied_size({key: value})) > room:
            maps.append(({}, {}))
            room = APPLY_BYTES - 1024
        room -= size
        maps[-1][0].setdefault(field, {})[key] = value
        maps[-1][1][path] = key
    return maps


def _job(settings: Settings) -> Manifest:
    def on_exit(action: str, *codes: ExitCode) -> Manifest:
        test = {"containerName": _CONTAINER, "operator": "In", "values": list(map(int, codes))}
        return {"action": action, "onExitCodes": test}

    disrupted = [{"type": "DisruptionTarget", "status": "True"}]
    rules = [
        {"action": "Ignore", "onPodConditions": disrupted},
        on_exit(
            "FailJob", ExitCode.FAILED, ExitCode.BAD_INPUT, ExitCode.DENIED, ExitCode.TIME_LIMIT
        ),
        on_exit("Ignore", ExitCode.CANCELLED),
    ]
    return _given(suspend=bool(settings.queue)) | {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        # All pods fail together. Counted as one Job's, both the limit and the delay would be spent
        # as many times faster as there are nodes.
        "backoffLimitPerIndex": settings.restarts,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        # The old pod must have written its checkpoint before the new one looks for it.
        "podReplacementPolicy": "Failed",
        # A pod that is lost at the very end would otherwise wait for a node 0 that has finished.
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
    }


def _pod(settings: Settings, container: Manifest, volumes: list[Manifest]) -> Manifest:
    user, group = settings.user
    on_gpus = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] * (
        GPU in settings.limits
    )
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(settings.stop_timeout) + _SECONDS_TO_EXIT,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # The pause container is then process 1, and reaps orphans. Ours gets signals as usual.
        "shareProcessNamespace": True,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": group,
            "fsGroup": group,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **_given(
            runtimeClassName=settings.runtime_class,
            nodeSelector=dict(settings.node_selector),
            tolerations=[*on_gpus, *map(dict, settings.tolerations)],
            imagePullSecrets=[{"name": name} for name in settings.pull_secrets],
        ),
        "containers": [container],
        "volumes": volumes,
    }


def _container(settings: Settings, pod: PodFiles, folder: str, mounts: list[Manifest]) -> Manifest:
    def from_pod(field: str) -> Manifest:
        return {"fieldRef": {"fieldPath": f"metadata.{field}"}}

    token = {"secretKeyRef": {"name": settings.secret, "key": "token"}}
    sources = token, from_pod(f"annotations['{_INDEX}']"), from_pod("namespace")
    own = [{"name": n, "valueFrom": s} for n, s in zip(OWN_VARIABLES, sources, strict=True)]
    variables = {"HOME": str(files.SCRATCH), **settings.variables}
    if GPU not in settings.limits:
        # NVIDIA's base images say "all", which would show this pod the GPUs of others.
        variables[VISIBLE_GPUS] = "void"
    tls = {"--tls-cert": "tls.crt", "--tls-key": "tls.key", "--tls-ca": "ca.crt"}
    privacy = [word for flag, key in tls.items() for word in (flag, str(files.SECRET / key))]
    return {
        "name": _CONTAINER,
        "image": settings.image,
        "command": ["grouphead"],
        "args": [
            *("run", str(files.JOB_FILE), "--nodes", str(settings.nodes)),
            *("--node-rank", "$(JOB_COMPLETION_INDEX)"),
            *("--head", f"{settings.name}.$(POD_NAMESPACE).svc:{_PORT}"),
            *(privacy if settings.tls_secret else ["--insecure"]),
            *("--out", _literal(str(files.OUTPUT / folder))),
            "--resume" if settings.resume else "--resume-if-present",
            *map(_literal, settings.flags),
        ],
        "workingDir": str(pod.working_folder),
        "env": [*own, *({"name": n, "value": _literal(v)} for n, v in variables.items())],
        **_given(envFrom=[{"secretRef": {"name": name}} for name in settings.variable_secrets]),
        "resources": {"requests": dict(settings.requests), "limits": dict(settings.limits)},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    }


def _volumes(settings: Settings, pod: PodFiles) -> tuple[list[Manifest], list[Manifest]]:
    """All but the ConfigMaps, and their mounts."""
    writable: dict[str, tuple[Path, Manifest]] = {
        "output": (files.OUTPUT, {"persistentVolumeClaim": {"claimName": settings.output_claim}}),
        "scratch": (files.SCRATCH, {"emptyDir": {}}),
        "shm": (
            files.SHARED_MEMORY,
            {"emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}},
        ),
    }
    data = [(each, each.path) for each in pod.mounts if each.claim and each.path]
    paths, closed = [pod.working_folder, *pod.carried, *(path for _, path in data)], Path("/root")
    is_covered = any(each.path == closed for each in pod.mounts)
    # Only root may enter the image's own.
    if any(path.is_relative_to(closed) for path in paths) and not is_covered:
        writable["root"] = (closed, {"emptyDir": {}})
    volumes: list[Manifest] = [{"name": name, **source} for name, (_, source) in writable.items()]
    mounts: list[Manifest] = [{"name": n, "mountPath": str(p)} for n, (p, _) in writable.items()]
    if settings.tls_secret:
        items = [{"key": key, "path": key} for key in ("tls.crt", "tls.key", "ca.crt")]
        secret = {"secretName": settings.tls_secret, "defaultMode": 0o440, "items": items}
        volumes.append({"name": "tls", "secret": secret})
        mounts.append(_mount("tls", files.SECRET))
    # A pod that has two volumes of one claim may never start.
    names: dict[str | None, str] = {settings.output_claim: "output"}
    for each, path in sorted(data, key=lambda pair: pair[1]):
        if each.claim not in names:
            names[each.claim] = f"data-{len(names)}"
            # So Kubernetes does not change the files' group either.
            source = {"claimName": each.claim, "readOnly": True}
            volumes.append({"name": names[each.claim], "persistentVolumeClaim": source})
        mounts.append(_mount(names[each.claim], path, each.folder))
    return volumes, mounts


def _mount(volume: str, path: Path, within: str = "") -> Manifest:
    return {"name": volume, "mountPath": str(path)} | _given(subPath=within, readOnly=True)
