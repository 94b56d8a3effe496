"""Grouphead's service. The names below are its public interface; its submodules are private.

They load on first use, so that `grouphead --help` and the keeper start at once.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grouphead_service.client import Client
    from grouphead_service.errors import DeniedError, NotFoundError, ServiceError, UnreachableError
    from grouphead_service.status import (
        DeviceStatus,
        JobStatus,
        MetricSeries,
        TokenStatus,
        UserStatus,
    )
    from grouphead_service.sweep_status import SweepStatus

__all__ = [
    "Client",
    "DeniedError",
    "DeviceStatus",
    "JobStatus",
    "MetricSeries",
    "NotFoundError",
    "ServiceError",
    "SweepStatus",
    "TokenStatus",
    "UnreachableError",
    "UserStatus",
]

_MODULES = {
    "Client": "client",
    "DeviceStatus": "status",
    "JobStatus": "status",
    "MetricSeries": "status",
    "SweepStatus": "sweep_status",
    "TokenStatus": "status",
    "UserStatus": "status",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)
