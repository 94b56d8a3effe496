"""The coordinator's figures, for Prometheus. They name no user, and a job only by its id."""

import asyncio
import collections
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector

from grouphead_service.addresses import Address, Certificate
from grouphead_service.auth.guard import Guard
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import ServiceError
from grouphead_service.status import DeviceState, FailureKind, State
from grouphead_service.store.records import Job

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_SCRAPE_SECONDS = 10.0
_IDLE_SECONDS = 10.0


@asynccontextmanager
async def serve_metrics(
    coordinator: Coordinator, guard: Guard, address: Address, certificate: Certificate | None
) -> AsyncIterator[Address]:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Gauges(coordinator))
    _count_events(coordinator, guard, registry)
    try:
        server = _MetricsServer(address, certificate)
    except OSError as error:
        raise ServiceError(f"cannot serve metrics on {address}: {error.strerror}") from None
    server.set_app(make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    try:
        yield replace(address, port=server.server_port)
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _MetricsServer(ThreadingMixIn, WSGIServer):
    """Prometheus's own shakes hands on the thread that accepts, which an idle client then holds."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address, certificate: Certificate | None) -> None:
        self._tls = certificate.context() if certificate else None
        places = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        self.address_family = places[0][0]
        super().__init__((str(places[0][4][0]), address.port), _QuietHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = super().get_request()
        connection.settimeout(_IDLE_SECONDS)
        if self._tls:
            # The first read then does it, on the connection's own thread.
            connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        return connection, peer

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that goes quiet, hangs up or speaks no TLS is not worth a traceback."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """A line for each scrape would drown the service's log."""


def _count_events(coordinator: Coordinator, guard: Guard, registry: CollectorRegistry) -> None:
    def counter(name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"grouphead_{name}", meaning, labels, registry=registry)

    def timer(name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(f"grouphead_{name}", meaning, labels, registry=registry, buckets=_BUCKETS)

    attempts = counter("attempts", "Launches of jobs")
    failures = counter("attempt_failures", "Launches that failed", "kind")
    calls = counter("calls", "Calls with one answer, and refusals", "method", "code")
    call_seconds = timer("call_seconds", "Time in which a call was answered", "method")
    for kind in FailureKind:
        failures.labels(kind)

    def on_change(before: Job | None, job: Job) -> None:
        if before and job.attempt.number > before.attempt.number:
            attempts.inc()
        if before and before.phase and before.failure is None and job.failure:
            failures.labels(job.failure.kind).inc()
        elif before and before.failure is None and job.restarts_used > before.restarts_used:
            # It failed and was queued again within one change, as when its only host is lost.
            failures.labels(FailureKind.LOST).inc()

    def on_call(method: str, code: grpc.StatusCode, seconds: float) -> None:
        calls.labels(method, code.name).inc()
        if code is grpc.StatusCode.OK:
            call_seconds.labels(method).observe(seconds)

    coordinator.jobs.listeners.append(on_change)
    coordinator.on_pass = timer("scheduling_seconds", "Time of a scheduling pass").observe
    guard.on_call = on_call


class _Gauges(Collector):
    """It is called on the HTTP server's threads, and reads the coordinator on its own loop."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(_SCRAPE_SECONDS)

    async def _read(self) -> list[Metric]:
        coordinator, gauges = self._coordinator, list[Metric]()

        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            gauges.append(family := GaugeMetricFamily(f"grouphead_{name}", meaning, labels=labels))
            return family

        jobs, counts = gauge("jobs", "Jobs in the store", "state"), coordinator.store.count_jobs()
        for state in State:
            jobs.add_metric([state], counts[state])
        now = time.time()
        waits = (now - job.queue_time for line in coordinator.jobs.queue.lines() for job in line)
        gauge("longest_wait_seconds", "Of any queued job").add_metric([], max(waits, default=0))
        attached = gauge("host_attached", "1 if its agent is attached", "host")
        for member in coordinator.hosts:
            attached.add_metric([member.host.name], member.stream is not None)
        devices = gauge("devices", "Room for workers", "host", "kind", "state")
        counted = collections.Counter(
            (each.host, each.kind, each.state) for each in coordinator.devices()
        )
        for host, kind in sorted({key[:2] for key in counted}):
            for condition in DeviceState:
                devices.add_metric([host, kind, condition], counted[host, kind, condition])
        for name, field, meaning in (
            ("job_step", "step", "Steps that a running job has finished"),
            ("job_loss", "loss", "A running job's training loss"),
            ("job_images_per_second", "images_per_second", "A running job's speed"),
        ):
            family = gauge(name, meaning, "id")
            for job in coordinator.jobs.running:
                if (value := getattr(job.progress, field)) is not None:
                    family.add_metric([job.id], value)
        return gauges
