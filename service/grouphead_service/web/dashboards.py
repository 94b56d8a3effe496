"""Puts together the dashboard of a cluster, and that of a folder."""

import secrets
import socket
from collections.abc import Iterable
from pathlib import Path

from grouphead_service.addresses import Address
from grouphead_service.auth.guard import Guard
from grouphead_service.auth.tokens import Caller, Tokens
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import Role
from grouphead_service.store.database import Store
from grouphead_service.web.access import Access
from grouphead_service.web.app import Dashboard
from grouphead_service.web.cluster_pages import ClusterPages
from grouphead_service.web.folders import FolderRuns
from grouphead_service.web.job_forms import JobForms
from grouphead_service.web.job_pages import JobPages
from grouphead_service.web.runs import ClusterRuns
from grouphead_service.web.sweep_pages import SweepPages

_READER = "reader"


def host_names(address: Address, given: Iterable[str]) -> list[str]:
    """Those by which a browser may ask for a dashboard at that address."""
    own = () if address.is_loopback else (socket.gethostname(), socket.getfqdn())
    return [address.host, *own, *given]


def cluster_dashboard(
    coordinator: Coordinator, guard: Guard, key: bytes, names: list[str]
) -> Dashboard:
    runs, cluster = ClusterRuns(coordinator), ClusterPages(coordinator)
    sweeps, forms = SweepPages(coordinator), JobForms(coordinator, runs)
    parts = JobPages(runs, cluster.summary, sweeps.recent), forms, cluster, sweeps
    access = Access(coordinator.tokens, guard, key, names)
    return Dashboard(access, [page for part in parts for page in part.pages()])


def folder_dashboard(folder: Path, names: list[str], has_login: bool) -> tuple[Dashboard, str]:
    """With the token that it asks for, which lasts as long as it does."""
    tokens = Tokens(Store())
    _, secret = tokens.create(_READER, Role.ADMIN)
    guard = Guard(tokens, CoordinatorSettings().calls_per_second, {})
    anyone = None if has_login else Caller(Role.ADMIN, _READER)
    access = Access(tokens, guard, secrets.token_bytes(32), names, anyone)
    return Dashboard(access, JobPages(FolderRuns(folder)).pages(), str(folder)), secret
