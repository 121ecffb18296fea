"""A running job's GPU memory, sampled from the driver."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from gpuprobe.launch.signals import start_thread
from gpuprobe.leases.proctree import Identity
from gpuprobe.leases.records import traced_processes
from gpuprobe.snapshot import Device, Snapshot

_INTERVAL_SECONDS = 0.1
# Sampling rests for this many times as long as a sample took, so that a slow driver is not kept busy.
_REST = 10
_LONGEST_REST_SECONDS = 1.0
# A job takes about this long from a failed allocation to its exit.
_LAST_SECONDS = 5.0
_LEAST_SAMPLES = 3
_BLIND_AFTER_SECONDS = 5.0


class Sample(NamedTuple):
    """One device at one time."""

    uuid: str
    time: float
    total: int
    free: int
    own: int
    # What the driver lists under other processes.
    others: int

    @property
    def room(self) -> int:
        return self.own + self.free

    @property
    def not_ours(self) -> int:
        return self.total - self.room


class Usage(NamedTuple):
    """What sampling showed. Sizes are per GPU."""

    peak: int | None = None
    # The device that left the job the least room, as it was when the job ended.
    last: Sample | None = None
    # Whether the job's processes still hold memory.
    holding: bool = False
    # Why the peak may be well below the real one.
    doubt: str | None = None
    # The job's processes that held memory.
    pids: frozenset[int] = frozenset()


class _DeviceSamples:
    """One device through the run."""

    def __init__(self, before: Device) -> None:
        self._not_ours_before = (before.total_bytes or 0) - (before.free_bytes or 0)
        self.peak = self.samples = 0
        self.latest: Sample | None = None
        self._last_held: deque[Sample] = deque()
        self._pids: set[int] = set()
        self.holders: set[int] = set()

    def add(self, device: Device, roots: tuple[Identity, ...]) -> bool:
        traced = traced_processes(device, roots)
        if traced is None or not device.up or device.total_bytes is None or device.free_bytes is None:
            return False
        listed = {process.pid: process.used_bytes or 0 for process in device.processes or ()}
        # The driver lists a process for a moment after it has gone from /proc.
        self._pids = (self._pids & listed.keys()) | {process.pid for process in traced}
        self.holders.update(process.pid for process in traced)
        own = sum(process.used_bytes or 0 for process in traced)
        others = sum(size for pid, size in listed.items() if pid not in self._pids)
        self.latest = Sample(device.uuid, time.monotonic(), device.total_bytes, device.free_bytes, own, others)
        if own:
            self.peak, self.samples = max(self.peak, own), self.samples + 1
            self._last_held.append(self.latest)
            while self._last_held[0].time < self.latest.time - _LAST_SECONDS:
                self._last_held.popleft()
        return True

    def at_the_end(self) -> Sample | None:
        """The job at its fullest in its last seconds, with the least room that it had in them."""
        if not self._last_held or self.latest is None:
            return None
        last = self._last_held[-1]
        # Another job may have taken memory after our last sample of this one.
        arrived = max(0, self.latest.others - last.others)
        room = min(last.room - arrived, *(moment.room for moment in self._last_held))
        own = min(room, max(moment.own for moment in self._last_held))
        others = max(self.latest.others, *(moment.others for moment in self._last_held))
        return last._replace(own=max(0, own), free=room - own, others=others)

    def had_untraced_memory(self) -> bool:
        """Whether memory that is not traced to the job came and went with it, as a container's or a server's would."""
        if not self._last_held or self.latest is None:
            return False
        during = sorted(moment.not_ours for moment in self._last_held)[len(self._last_held) // 2]
        return during - max(self._not_ours_before, self.latest.not_ours) > self.peak // 4


class Sampler:
    def __init__(self, read_host: Callable[[], Snapshot], devices: Collection[Device], roots: tuple[Identity, ...]):
        self._read_host, self._roots = read_host, roots
        self._tracks = {device.uuid: _DeviceSamples(device) for device in devices}
        # OpenCL lists no processes, and is slow to ask.
        self._listed = any(device.native_runtime != "opencl" for device in devices)
        self._started = self._last_seen = time.monotonic()
        self._blind_seconds = 0.0
        self._done = threading.Event()
        self._thread = start_thread(self._run)

    def _run(self) -> None:
        if not self._listed:
            return
        rest = 0.0
        while not self._done.wait(rest):
            before = time.monotonic()
            self._sample()
            rest = min(max(_INTERVAL_SECONDS, _REST * (time.monotonic() - before)), _LONGEST_REST_SECONDS)
        self._sample()  # In this thread, since a probe's worker ends with the thread that started it.

    def _sample(self) -> None:
        try:
            devices = [device for device in self._read_host().devices if device.uuid in self._tracks]
        except Exception:  # Nothing that goes wrong in measuring may reach the job.
            return
        if sum(self._tracks[device.uuid].add(device, self._roots) for device in devices) == len(self._tracks):
            self._note_gap()

    def _note_gap(self) -> None:
        now = time.monotonic()
        if now - self._last_seen > _BLIND_AFTER_SECONDS:
            self._blind_seconds += now - self._last_seen
        self._last_seen = now

    def finish(self) -> Usage:
        self._done.set()
        self._thread.join()
        self._note_gap()
        tracks = [track for track in self._tracks.values() if track.peak]
        if not tracks:
            seen = (track.latest for track in self._tracks.values() if track.latest)
            return Usage(last=min(seen, key=lambda moment: moment.room, default=None))
        ends = filter(None, (track.at_the_end() for track in tracks))
        return Usage(
            peak=max(track.peak for track in tracks),
            last=min(ends, key=lambda moment: moment.room),
            holding=any(track.latest and track.latest.own for track in tracks),
            doubt=self._doubt(tracks),
            pids=frozenset(pid for track in tracks for pid in track.holders),
        )

    def _doubt(self, tracks: list[_DeviceSamples]) -> str | None:
        if max(track.samples for track in tracks) < _LEAST_SAMPLES:
            return "it held memory too briefly to be measured"
        if self._blind_seconds > (time.monotonic() - self._started) / 10:
            return "its memory could not be sampled for much of the run"
        if any(track.had_untraced_memory() for track in tracks):
            return "other memory came and went with it, and may have been its own"
        return None
