"""This host's devices, read when asked."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence

from gpuprobe.backends.registry import BACKENDS, BACKENDS_OF, OPENCL, VENDOR_OF_BACKEND
from gpuprobe.errors import InputError
from gpuprobe.probe.host_memory import own_memory
from gpuprobe.probe.merge import LIBCUDA, cuda_fails, snapshot_of
from gpuprobe.probe.presence import driver_file_times
from gpuprobe.probe.source import Source, collect, stop_all
from gpuprobe.snapshot import Runtime, Snapshot
from gpuprobe.text import did_you_mean

DEFAULT_TIMEOUT = 5.0
_CUDA_RETRY_SECONDS = 5.0


def chosen_backends(backends: Iterable[str] | None) -> tuple[str, ...]:
    names = BACKENDS if backends is None else tuple(backends)
    for name in names:
        if name not in BACKENDS:
            raise InputError(f"{name!r} is not one of {', '.join(BACKENDS)}{did_you_mean(name, BACKENDS)}")
    return names


def probe_host(backends: Sequence[str] | None = None, timeout: float = DEFAULT_TIMEOUT) -> Snapshot:
    """All that the backends can tell of this host."""
    with HostProbe(backends, timeout) as probe:
        return probe.full_snapshot()


class HostProbe:
    """Reads this host's devices on demand, and keeps its workers from one snapshot to the next."""

    def __init__(self, backends: Sequence[str] | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._backends = chosen_backends(backends)
        self._sources = {name: Source(name, timeout) for name in (*BACKENDS, LIBCUDA)}
        self._file_times: dict[str, object] = {}
        self._cuda_asked_at: float | None = None

    def __enter__(self) -> HostProbe:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        stop_all(list(self._sources.values()))

    def prefetch(self, runtime: Runtime | None = None) -> None:
        """Start on the next snapshot, which is then quicker. It is read afresh if it comes much later."""
        self._ask(self._needed(runtime), sensors=False)

    def snapshot(self, runtime: Runtime | None = None) -> Snapshot:
        """What a verdict needs, without sensors. OpenCL is slow to start, so it is asked only when it matters."""
        names = self._needed(runtime)
        self._read(names, sensors=False)
        if "opencl" in self._backends and all(self._sources[name].state == "absent" for name in names):
            self._read({"opencl"} - set(names), sensors=False)
            names.append("opencl")
        return self._snapshot_of(names)

    def full_snapshot(self) -> Snapshot:
        self._read(self._backends, sensors=True)
        return self._snapshot_of(self._backends)

    def _needed(self, runtime: Runtime | None) -> list[str]:
        # OpenCL has its own limits, and the others have the free memory.
        names = VENDOR_OF_BACKEND if runtime is None else BACKENDS if runtime == OPENCL else BACKENDS_OF[runtime]
        return [name for name in names if name in self._backends]

    def _ask(self, names: Iterable[str], *, sensors: bool) -> None:
        for source in map(self._sources.__getitem__, names):
            if source.awaited and source.asked_recently:
                continue
            source.advance()
            if not source.busy and not self._is_still_absent(source):
                source.ask({"sensors": sensors})
            # Where there is surely a driver, the two can start side by side.
            if source.name == "nvml" and os.path.exists("/dev/nvidiactl"):
                self._ask_cuda()

    def _ask_cuda(self) -> None:
        """Find out whether CUDA starts. That is slow, so it is done once, and again only while it fails."""
        nvml, libcuda, now = self._sources["nvml"], self._sources[LIBCUDA], time.monotonic()
        libcuda.advance()
        due = self._cuda_asked_at is None or (cuda_fails(libcuda) and now > self._cuda_asked_at + _CUDA_RETRY_SECONDS)
        if due and not libcuda.busy:
            self._cuda_asked_at = now
            if nvml.resident and not nvml.busy and libcuda.gone:
                libcuda.ask_through(nvml)
            else:
                libcuda.ask({})

    def _is_still_absent(self, source: Source) -> bool:
        """`run` reads ten times a second, and must not start a worker each time to find nothing."""
        before, self._file_times[source.name] = self._file_times.get(source.name), driver_file_times(source.name)
        return (
            source.state == "absent" and not source.reply.get("may_arrive") and before == self._file_times[source.name]
        )

    def _read(self, names: Iterable[str], *, sensors: bool) -> None:
        sources = [self._sources[name] for name in names]
        self._ask((source.name for source in sources), sensors=sensors)
        collect(sources)
        if any(source.name == "nvml" and source.state == "up" for source in sources):
            self._ask_cuda()
            collect([self._sources[LIBCUDA]])
            self._sources[LIBCUDA].release()

    def _snapshot_of(self, asked: Sequence[str]) -> Snapshot:
        """The snapshot from the backends in `asked`. Another's earlier answer would be stale."""
        sources = {name: each if name in (*asked, LIBCUDA) else Source(name, 0) for name, each in self._sources.items()}
        return snapshot_of(sources, own_memory())
