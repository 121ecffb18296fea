"""What each path answers."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from gpuprobe.errors import InputError
from gpuprobe.probe.access import OLDEST_READING
from gpuprobe.serve.messages import Request, Response, plain
from gpuprobe.serve.pages import Pages, negotiate
from gpuprobe.serve.work_queue import Deferred, WorkQueue
from gpuprobe.snapshot import Snapshot

_READ = ("GET", "HEAD")


def _json(status: int, value: object) -> Response:
    return Response(status, msgspec.json.encode(value) + b"\n", "application/json")


class Routes:
    def __init__(self, pages: Pages, latest: Callable[[], Snapshot]) -> None:
        """`latest` gives the last poll with the leases as they are now. It reads files, so it runs in a queue."""
        self._pages = pages
        self._latest = latest
        self._api = WorkQueue("api")
        self._routes: dict[str, tuple[tuple[str, ...], Callable[[Request], Response | Deferred]]] = {
            "/metrics": (_READ, self._metrics),
            "/healthz": (_READ, lambda _: plain(200, "ok")),
            "/readyz": (_READ, self._ready),
            "/api/v1/devices": (_READ, lambda _: Deferred(self._api, lambda: _json(200, self._latest()))),
            "/api/v1/preflight": (
                ("POST",),
                lambda request: Deferred(self._api, lambda: self._preflight(request.body)),
            ),
            "/": (_READ, lambda _: Deferred(self._api, self._status)),
        }

    def __call__(self, request: Request) -> Response | Deferred:
        if request.path not in self._routes:
            return plain(404, f"no such path; there are {' '.join(self._routes)}")
        methods, answer = self._routes[request.path]
        if request.method not in methods:
            return plain(405, f"use {methods[0]}", ("Allow", ", ".join(methods)))
        return answer(request)

    def _metrics(self, request: Request) -> Response:
        headers = request.headers
        return self._pages.metrics(negotiate(headers.get("accept", ""), headers.get("accept-encoding", "")))

    def _ready(self, _: Request) -> Response:
        snapshot = self._pages.snapshot
        if snapshot.origin != "live" or any(backend.state == "up" for backend in snapshot.backends):
            return plain(200, "ready")
        states = "".join(f"\n{backend.name}: {backend.state}" for backend in snapshot.backends)
        return plain(503, f"no backend has fresh data{states}")

    def _status(self) -> Response:
        from gpuprobe.serve.status_page import status_page

        return status_page(self._pages.snapshot)

    def _preflight(self, body: bytes) -> Response:
        # Most daemons are only ever scraped, and need not hold these.
        from gpuprobe.admit.decide import Policy, decide
        from gpuprobe.admit.need import declared_footprint
        from gpuprobe.job.load import declared_job

        try:
            job = declared_job(body)
            host = self._latest()
            stale = host.origin == "live" and time.time() - host.oldest_reading > OLDEST_READING
            # The caller's visible devices are unknown, so any will do, and the verdict says which.
            verdict = decide(job, declared_footprint(job), [] if stale else [host], Policy(choose_any=True))
        except InputError as error:
            return _json(400, {"schema": 1, "error": str(error), "file": None, "line": error.line, "key": error.key})
        self._pages.count(verdict.verdict)
        return _json(200, verdict)
