"""This host's devices, kept current by a thread that polls each backend and restarts those that fail."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuprobe.backends.pci import ASLEEP
from gpuprobe.backends.registry import BACKENDS, VENDOR_OF_BACKEND
from gpuprobe.probe.host import DEFAULT_TIMEOUT, chosen_backends
from gpuprobe.probe.host_memory import host_memory
from gpuprobe.probe.merge import LIBCUDA, cuda_fails, native_uuids, only_opencl_knows_free, snapshot_of
from gpuprobe.probe.presence import driver_file_times
from gpuprobe.probe.source import Source, stop_all, wait_for_sources
from gpuprobe.snapshot import Snapshot

_REQUEST = {"watch": True, "sensors": True}
# How long one backend's answer waits for the others', so that a round makes one snapshot.
_GATHER_SECONDS = 0.05
# A failure is retried after this share of the time that it has lasted: soon at first, and cheaply for ever.
_RETRY_SHARE = 0.1
_LONGEST_RETRY = 60.0
_ABSENT_RETRY = 600.0
# CUDA is slow to start, so whether it still does is checked after this many polls, and sooner while it fails.
_CUDA_POLLS, _FAILING_CUDA_POLLS = 300, 10


class _Retry:
    """When to try again a backend that is not up."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._file_times: object = None
        self._failing_since = self._tried_at = -math.inf

    def due(self, source: Source, now: float) -> bool:
        if source.state == "up":
            self._failing_since = now
            return True
        if source.state == "absent" and not source.reply.get("may_arrive"):
            pause = _ABSENT_RETRY
        else:
            pause = min((self._tried_at - self._failing_since) * _RETRY_SHARE, _LONGEST_RETRY)
        if (current := driver_file_times(self._backend)) != self._file_times:
            self._file_times, self._failing_since = current, now
        elif now < self._tried_at + pause:
            return False
        self._tried_at = now
        return True


class Monitor:
    """No reading in `snapshot` is older than the interval plus the timeout, but for the readers' slow ones."""

    def __init__(
        self, backends: Sequence[str] | None = None, interval: float = 1.0, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._interval = interval
        self._sources = {name: Source(name, timeout) for name in (*BACKENDS, LIBCUDA)}
        self._retries = {name: _Retry(name) for name in chosen_backends(backends)}
        # The native devices for which OpenCL's and libcuda's limits were last read.
        self._limits_read_for: dict[str, Sequence[str]] = {}
        self._polls_since_cuda = 0
        self._published = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self.snapshot = snapshot_of(self._sources, host_memory())

    def __enter__(self) -> Monitor:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._wake, self._waker = os.pipe()
        self._thread.start()

    def stop(self) -> None:
        """End the thread and every worker."""
        with self._published:
            running, self._stopping = self._thread.is_alive() and not self._stopping, True
            self._published.notify_all()
        if running:
            os.close(self._waker)
            self._thread.join()
            os.close(self._wake)

    def wait(self, previous: Snapshot | None = None, timeout: float | None = None) -> Snapshot:
        """The snapshot, as soon as it is no longer `previous` (by default the current one), or at the timeout."""
        previous = previous or self.snapshot
        with self._published:
            self._published.wait_for(lambda: self.snapshot is not previous or self._stopping, timeout)
        return self.snapshot

    def is_complete(self, snapshot: Snapshot) -> bool:
        """Whether every chosen backend had answered, or run out of time, when `snapshot` was made."""
        return all(backend.state != "skipped" for backend in snapshot.backends if backend.name in self._retries)

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._poll()
            except Exception as error:
                # Were the thread to end here, the last snapshot would pass for a fresh one for ever.
                failed = {"state": "down", "detail": f"internal error: {error!r}"}
                down = (
                    replace(each, **failed) if each.name in self._retries else each for each in self.snapshot.backends
                )
                self._publish(
                    replace(
                        self.snapshot, time=time.time(), devices=(), cards=(), host_memory=None, backends=tuple(down)
                    )
                )
                stop_all(list(self._sources.values()))
                self._sources = {name: Source(name, source.timeout) for name, source in self._sources.items()}
                self._limits_read_for, self._retries = {}, {name: _Retry(name) for name in self._retries}
                wait_for_sources((), time.monotonic() + self._interval, self._wake)
        stop_all(list(self._sources.values()))

    def _poll(self) -> None:
        sources = list(self._sources.values())
        next_round, publish_at = time.monotonic(), math.inf
        while not self._stopping:
            changed = [source for source in sources if source.advance() and self._has_changed(source)]
            now = time.monotonic()
            refreshed = False
            if now >= next_round:
                next_round = max(next_round + self._interval, now + self._interval / 2)
                refreshed = self._start_round(now)
            if changed or refreshed:
                failed = any(source.state == "down" for source in changed)
                publish_at = min(publish_at, now if failed else now + _GATHER_SECONDS)
            if publish_at < math.inf and (now >= publish_at or not any(source.awaited for source in sources)):
                publish_at = math.inf
                self._update()
            wait_for_sources(sources, min(next_round, publish_at), self._wake)

    def _has_changed(self, source: Source) -> bool:
        return source.name == LIBCUDA or source.backend not in self.snapshot.backends

    def _start_round(self, now: float) -> bool:
        """Ask each backend that is due. True if the snapshot has changed without any worker's answer."""
        changed = False
        self._expire_cuda_check()
        for name, retry in self._retries.items():
            source = self._sources[name]
            if name == "opencl" and source.state == "up" and not only_opencl_knows_free(self._sources):
                # Its limits stand, and a CPU device's free memory is read without it.
                source.last_success = time.time()
                changed |= not any(each.awaited and each.state == "up" for each in self._sources.values())
            elif not source.busy and retry.due(source, now):
                source.ask(_REQUEST)
                changed |= self._has_changed(source)
        return changed

    def _expire_cuda_check(self) -> None:
        libcuda = self._sources[LIBCUDA]
        self._polls_since_cuda += 1
        due = self._polls_since_cuda >= (_FAILING_CUDA_POLLS if cuda_fails(libcuda) else _CUDA_POLLS)
        # Starting CUDA would wake a sleeping card.
        if due and libcuda.state != "absent" and not any(ASLEEP in each.problems for each in self.snapshot.devices):
            self._polls_since_cuda = 0
            self._limits_read_for.pop(LIBCUDA, None)

    def _update(self) -> None:
        self._publish(snapshot_of(self._sources, host_memory()))
        opencl, libcuda = self._sources["opencl"], self._sources[LIBCUDA]
        if not opencl.busy and not only_opencl_knows_free(self._sources):
            opencl.release()
        if not libcuda.busy:
            libcuda.release()
        if any(self._sources[name].state == "skipped" for name in VENDOR_OF_BACKEND if name in self._retries):
            return
        uuids = native_uuids(self._sources)
        if "opencl" in self._retries:
            self._limits_read_for.setdefault("opencl", uuids)
            self._read_limits(opencl, uuids)
        if self._sources["nvml"].state == "up":
            self._read_limits(libcuda, uuids)

    def _read_limits(self, source: Source, uuids: Sequence[str]) -> None:
        """Read the limits again if the devices have changed. It takes a new worker, as a runtime lists them once."""
        if self._limits_read_for.get(source.name) != uuids and not source.busy:
            if source.resident:
                source.release()
            else:
                self._limits_read_for[source.name] = uuids
                source.ask(_REQUEST)

    def _publish(self, snapshot: Snapshot) -> None:
        with self._published:
            self.snapshot = snapshot
            self._published.notify_all()
