"""The latest snapshot, and its metrics in the forms that scrapers ask for."""

from __future__ import annotations

import math
import threading
import time
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.serve.exposition import OPENMETRICS, TEXT, Exposition
from gpuprobe.serve.messages import Response, preferences
from gpuprobe.serve.metric import Metric, PageData
from gpuprobe.snapshot import Snapshot

# A form that was asked for this recently is written after each poll, so that no scrape waits for it.
_WANTED_SECONDS = 90
_GZIP = 16 + zlib.MAX_WBITS


class Form(NamedTuple):
    content_type: str
    gzip: bool


@lru_cache(maxsize=16)
def negotiate(accept: str, accept_encoding: str) -> Form:
    types = {"application/openmetrics-text": OPENMETRICS, "text/plain": TEXT, "*/*": TEXT}
    content_type = next((types[name] for name in preferences(accept) if name in types), TEXT)
    return Form(content_type, "gzip" in preferences(accept_encoding))


class _Page(NamedTuple):
    data: PageData
    expires: float
    responses: dict[Form, Response]


class Pages:
    """Safe for any thread. Readings that are not replaced in time are withdrawn, whatever has got stuck."""

    def __init__(self, metrics: Iterable[Metric], snapshot: Snapshot) -> None:
        self._exposition = Exposition(metrics)
        self._writing = threading.RLock()
        self._wanted: dict[Form, float] = {}
        self._verdicts = {"fits": 0, "rejected": 0, "unknown": 0}
        self._page = _Page(PageData(snapshot, self._verdicts), math.inf, {})

    @property
    def snapshot(self) -> Snapshot:
        return self._current().data.snapshot

    def metrics(self, form: Form) -> Response:
        self._wanted[form] = time.monotonic()
        page = self._current()
        return page.responses.get(form) or self._write(page, form)

    def publish(self, snapshot: Snapshot, expires: float) -> None:
        """`expires` is by `time.monotonic`."""
        with self._writing:
            page = _Page(PageData(snapshot, self._verdicts), expires, {})
            recently = time.monotonic() - _WANTED_SECONDS
            for form, asked in self._wanted.copy().items():
                if asked > recently:
                    self._write(page, form)
            self._page = page

    def count(self, verdict: str) -> None:
        with self._writing:
            self._verdicts = self._verdicts | {verdict: self._verdicts[verdict] + 1}
            self._page = _Page(PageData(self._page.data.snapshot, self._verdicts), self._page.expires, {})

    def _current(self) -> _Page:
        if time.monotonic() > self._page.expires:
            with self._writing:
                if time.monotonic() > self._page.expires:
                    self._page = _Page(PageData(withdrawn(self._page.data.snapshot), self._verdicts), math.inf, {})
        return self._page

    def _write(self, page: _Page, form: Form) -> Response:
        with self._writing:
            body = self._exposition.write(page.data, form.content_type)
        headers = [("Vary", "Accept, Accept-Encoding")]
        if form.gzip:
            compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP)
            body = compressor.compress(body) + compressor.flush()
            headers.append(("Content-Encoding", "gzip"))
        response = page.responses[form] = Response(200, body, form.content_type, tuple(headers))
        return response


def withdrawn(snapshot: Snapshot) -> Snapshot:
    backends = (
        replace(backend, state="down", detail="the daemon's polling has stalled") if backend.state == "up" else backend
        for backend in snapshot.backends
    )
    return replace(snapshot, devices=(), cards=(), leases=(), host_memory=None, backends=tuple(backends))
