"""Carries each poll from the monitor to the pages, adding the host's leases."""

from __future__ import annotations

import math
import time

from msgspec.structs import replace

from gpuprobe.leases.records import with_leases
from gpuprobe.probe.monitor import Monitor
from gpuprobe.serve.pages import Pages, withdrawn
from gpuprobe.serve.server import Log
from gpuprobe.snapshot import Snapshot


class Publisher:
    def __init__(self, monitor: Monitor, pages: Pages, host: str, lifetime: float, log: Log) -> None:
        """A poll that no other has followed within `lifetime` seconds is stale."""
        self._monitor = monitor
        self._pages = pages
        self._host = host
        self._lifetime = lifetime
        self._log = log
        self._poll = (monitor.snapshot, math.inf)

    def latest(self) -> Snapshot:
        """The last poll, with the leases as they are now."""
        snapshot, expires = self._poll
        if time.monotonic() > expires:
            snapshot = withdrawn(snapshot)
        snapshot = replace(snapshot, host=self._host)
        return with_leases(snapshot) if snapshot.devices else snapshot

    def publish_next(self) -> None:
        previous = self._poll[0]
        snapshot = self._monitor.wait(previous)
        if snapshot is previous:
            return
        expires = time.monotonic() + self._lifetime
        self._poll = (snapshot, expires)
        self._pages.publish(self.latest(), expires)
        for before, now in zip(previous.backends, snapshot.backends, strict=True):
            if now.state != before.state:
                self._log(f"{now.name} is {now.state}{f': {now.detail}' if now.detail else ''}")
