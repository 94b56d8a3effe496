"""The variables and packages that a job has for itself."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from grouphead.spec.base import Repeated, Spec

_MOST_BYTES = 32 << 10

_RESERVED = {
    r"GROUPHEAD_.*|PMIX?_.*|NCCL_COMM_ID|NCCL_HOSTID|GRPC_ENABLE_FORK_SUPPORT": "remove it",
    r"CUDA_VISIBLE_DEVICES": "ask for devices under resources",
    r"PYTHON(PATH|HOME|USERBASE|PLATLIBDIR)": "use python_path or environment.packages",
}


def _checked_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name[:80]!r} is not a variable's name; use letters, digits and _")
        if "\0" in value:
            raise ValueError(f"{name} holds a zero byte, which no variable can; remove that")
        for pattern, fix in _RESERVED.items():
            if re.fullmatch(pattern, name):
                raise ValueError(f"{name} is Grouphead's to set for a worker; {fix}")
    if sum(len(f"{name}={value}".encode()) for name, value in variables.items()) > _MOST_BYTES:
        raise ValueError(f"they are over the limit of {_MOST_BYTES >> 10} KiB; put some in a file")
    return variables


def _checked_package(package: str) -> str:
    package = package.strip()
    if not package or package.startswith("-") or not package.isprintable() or len(package) > 1024:
        raise ValueError(
            f"{package[:80]!r} is not a package; write it like scipy, scipy==1.14.1 or ./my.whl, "
            "and give pip's options as variables, such as PIP_INDEX_URL"
        )
    return package


class Environment(Spec):
    """A package is what `pip install` takes: a requirement, or a wheel's or a folder's path."""

    variables: Annotated[dict[str, str], AfterValidator(_checked_variables)] = Field(
        default_factory=dict
    )
    packages: Annotated[
        Repeated[Annotated[str, AfterValidator(_checked_package)]], Field(max_length=100)
    ] = ()

    def __hash__(self) -> int:
        return hash((frozenset(self.variables.items()), self.packages))


def is_path(package: str) -> bool:
    """By pip's rule, but without looking whether there is such a file."""
    if "://" in package or re.match(r"[\w.-]+(\[[^]]*\])?\s*@", package):
        return False
    name = package.partition("[")[0]
    return "/" in name or name.startswith(".") or name.endswith((".whl", ".tar.gz", ".zip"))
