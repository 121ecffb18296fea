"""Carries each poll from the monitor to the pages, adding the host's leases."""

from __future__ import annotations

import math
import time

from msgspec.structs import replace

from gpuprobe.backends.pci import ASLEEP
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.monitor import Monitor
from gpuprobe.serve.pages import Pages, withdrawn
from gpuprobe.serve.server import Log
from gpuprobe.snapshot import Device, Snapshot

_HEALTHY, _GONE = "is healthy", "is no longer listed"
_MOST_GONE = 256


class Publisher:
    def __init__(self, monitor: Monitor, pages: Pages, host: str, lifetime: float, log: Log) -> None:
        """A poll that no other has followed within `lifetime` seconds is stale."""
        self._monitor = monitor
        self._pages = pages
        self._host = host
        self._lifetime = lifetime
        self._log = log
        self._poll = (monitor.snapshot, math.inf)
        # UUID -> the device's name, and its state as last logged.
        self._states: dict[str, tuple[str, str]] = {}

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
        self._log_devices(snapshot)

    def _log_devices(self, snapshot: Snapshot) -> None:
        """Each change of a device's state. One that is sound when it is first seen is not mentioned."""
        states = {device.uuid: (f"{device.label} {device.uuid}", _state(device)) for device in snapshot.devices}
        gone = {uuid: (name, _GONE) for uuid, (name, _) in self._states.items() if uuid not in states}
        for uuid, (name, state) in (gone | states).items():
            if state != self._states.get(uuid, (name, _HEALTHY))[1]:
                self._log(f"{name} {state}")
        # MIG slices come and go for ever, so only the last few that have gone are remembered.
        self._states = dict(list(gone.items())[-_MOST_GONE:]) | states


def _state(device: Device) -> str:
    if not device.up or device.healthy is False:
        return f"cannot take work: {'; '.join(device.problems) or 'its driver reports a fault'}"
    # A laptop's card falls asleep many times an hour.
    notes = [note for note in (*device.problems, *device.warnings) if note != ASLEEP]
    return f"needs attention: {'; '.join(notes)}" if notes else _HEALTHY
