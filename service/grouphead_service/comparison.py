"""The settings in which jobs differ. A job is the mapping that its resolved job.yaml holds."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_NO_BEARING = ("name", "format_version", "tags")


def settings(job: Mapping[str, Any]) -> dict[str, Any]:
    """Every value, under its key as `--set` spells it. A layer goes by its name."""
    return dict(_flattened("", job))


def differing_settings(jobs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each job, its values of the keys on which the jobs do not agree. None means not set."""
    flat = [settings(job) for job in jobs]
    keys = [
        key
        for key in dict.fromkeys(key for each in flat for key in each)
        if key not in _NO_BEARING and any(each.get(key) != flat[0].get(key) for each in flat)
    ]
    return [{key: each.get(key) for key in keys} for each in flat]


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if key == "net.layers" and isinstance(value, list):
        yield from _layers(value)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flattened(f"{key}.{name}" if key else str(name), item)
    else:
        yield key, value


def _layers(layers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Layers that share a name, as those of two phases may, go by their index."""
    names = [str(each.get("name", "")) if isinstance(each, Mapping) else "" for each in layers]
    counts = Counter(names)
    for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
        if name and counts[name] == 1:
            rest = {key: value for key, value in layer.items() if key != "name"}
            yield from _flattened(f"net.layers.{name}", rest)
        else:
            yield from _flattened(f"net.layers.{index}", layer)
