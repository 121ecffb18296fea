"""What a metric is, and what it is read from. A value that is unknown has no series."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.text import printable

# A series's label values, in the order of its metric's `labels`. An empty one is left out.
Key = tuple[str, ...]
Series = dict[Key, float]
Kind = Literal["gauge", "counter", "unknown"]

OF_DEVICE = ("uuid", "gpu")


class PageData:
    """What one page of metrics is read from."""

    def __init__(self, snapshot: Snapshot, verdicts: Mapping[str, int]) -> None:
        self.snapshot = snapshot
        self.verdicts = verdicts
        self.devices = _keyed(snapshot.devices)
        self.cards = _keyed(snapshot.cards)


class Metric(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    read: Callable[[PageData], Series]

    @property
    def kind(self) -> Kind:
        """dcgm-exporter's counters lack `_total`, without which OpenMetrics allows no counter."""
        if self.name.endswith("_total"):
            return "counter"
        return "unknown" if self.name.endswith(("_CONSUMPTION", "_COUNTER", "_ROWS")) else "gauge"


def label(text: str | None) -> str:
    return printable(text) if text else ""


def _keyed(devices: tuple[Device, ...]) -> list[tuple[Key, Device]]:
    return [((label(device.uuid), str(device.index)), device) for device in devices]
