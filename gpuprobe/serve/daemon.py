"""`gpuprobe serve`, from its start to SIGTERM."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.probe.monitor import Monitor
from gpuprobe.serve.listener import Address, listen
from gpuprobe.serve.metric import Metric
from gpuprobe.serve.metrics import METRICS
from gpuprobe.serve.pages import Pages
from gpuprobe.serve.publisher import Publisher
from gpuprobe.serve.routes import Routes
from gpuprobe.serve.server import Log, Server
from gpuprobe.serve.tenant_metrics import process_metrics
from gpuprobe.snapshot import Snapshot

# The first clients wait this long at most for the first poll, rather than get an empty page.
_FIRST_POLL_SECONDS = 1.5
# How much later than its promise the monitor may publish before its last poll is withdrawn.
_SLACK_SECONDS = 0.5
_CHECK_FILES_SECONDS = 2.0
_ON_SIGHUP = "got SIGHUP, and still serving; a web configuration is reloaded whenever it changes"


class Settings(NamedTuple):
    listen: Address
    interval: float
    timeout: float
    backends: tuple[str, ...] | None
    host_name: str | None
    compat: str | None
    process_series: int
    web_config: str | None
    snapshot: str | None


def serve(settings: Settings, log: Log) -> None:
    """Must be called in the main thread, which then answers requests."""
    monitor = Monitor(settings.backends, settings.interval, settings.timeout)
    first = monitor.snapshot if settings.snapshot is None else _replay(settings.snapshot)
    first = replace(first, host=settings.host_name or first.host)
    pages = Pages(_metrics(settings), first)
    publisher = Publisher(monitor, pages, first.host, settings.interval + settings.timeout + _SLACK_SECONDS, log)
    routes = Routes(pages, (lambda: first) if settings.snapshot else publisher.latest)

    with ExitStack() as stack:
        server = stack.enter_context(Server(routes, log))
        scheme = "http" if settings.web_config is None else _watch_web_config(server, settings.web_config, log)
        listener = stack.enter_context(listen(settings.listen))
        signal.set_wakeup_fd(server.waker.fileno(), warn_on_full_buffer=False)
        stack.callback(signal.set_wakeup_fd, -1)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        # Scripts send it to make an exporter reload, and a closed terminal sends it too.
        signal.signal(signal.SIGHUP, lambda *_: server.soon(lambda: log(_ON_SIGHUP)))
        replay = f", replaying {settings.snapshot}" if settings.snapshot else ""
        log(f"listening on {scheme}://{Address(*listener.getsockname()[:2])}{replay}")

        if not settings.snapshot:
            stack.enter_context(monitor)
            stopped = threading.Event()
            stack.callback(stopped.set)
            _repeat("publisher", publisher.publish_next, stopped, log)
            _await_first_poll(pages, monitor)
        server.run(listener)


def _replay(path: str) -> Snapshot:
    from gpuprobe.probe.saved import read_snapshot

    return read_snapshot(path)


def _metrics(settings: Settings) -> list[Metric]:
    metrics = [*METRICS, *(process_metrics(settings.process_series) if settings.process_series else ())]
    if settings.compat:
        from gpuprobe.serve.dcgm import DCGM_METRICS

        metrics += DCGM_METRICS
    return metrics


def _watch_web_config(server: Server, path: str, log: Log) -> str:
    """Put the web configuration in force, and keep it so. Returns the URL scheme."""
    from gpuprobe.serve.web_config_watcher import WebConfigWatcher

    watcher = WebConfigWatcher(path, server, log)

    def check() -> None:
        time.sleep(_CHECK_FILES_SECONDS)
        watcher.refresh()

    _repeat("web configuration's watcher", check, threading.Event(), log)
    return "https" if watcher.config.tls else "http"


def _repeat(name: str, step: Callable[[], None], stopped: threading.Event, log: Log) -> None:
    """In a thread that is never waited for, since a file system or a user directory can hang it."""

    def run() -> None:
        while not stopped.is_set():
            try:
                step()
            except Exception as error:
                log(f"internal error in the {name}: {error!r}")

    threading.Thread(target=run, name=name, daemon=True).start()


def _await_first_poll(pages: Pages, monitor: Monitor) -> None:
    deadline = time.monotonic() + _FIRST_POLL_SECONDS
    while not monitor.is_complete(pages.snapshot) and time.monotonic() <= deadline:
        time.sleep(0.01)
