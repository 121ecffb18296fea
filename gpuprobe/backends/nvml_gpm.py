"""Profiling through NVML's GPM, on Hopper and later. Each figure is the mean between two samples."""

from __future__ import annotations

import functools
import time

from gpuprobe.backends.nvml_binding import ask, nv

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuprobe.backends.base import Reading

# Field of the device, its key there, nvml.h's number for the metric, and the factor from percent or MiB a second.
_METRICS = (
    ("activity_ratio", "graphics", 1, 0.01),
    ("activity_ratio", "sm", 2, 0.01),
    ("activity_ratio", "sm_occupancy", 3, 0.01),
    ("activity_ratio", "tensor", 5, 0.01),
    ("activity_ratio", "memory", 10, 0.01),
    ("pcie_bytes_per_second", "transmit", 20, 2**20),
    ("pcie_bytes_per_second", "receive", 21, 2**20),
)
# The driver renews its counters every 100 ms, and samples must be further apart than that.
_SHORTEST_SECONDS = 0.15


def is_supported(card: object) -> bool:
    support = ask(nv.nvmlGpmQueryDeviceSupport, card)
    return bool(support and support.isSupportedDevice)


class Profiler:
    """Samples one card, or one GPU instance of it."""

    def __init__(self, gpu_instance: int | None) -> None:
        self._instance = gpu_instance
        self._older, self._newer = ask(nv.nvmlGpmSampleAlloc), ask(nv.nvmlGpmSampleAlloc)
        self._sampled_at: float | None = None
        self._reading: Reading = {}

    def __del__(self) -> None:
        for sample in filter(None, (self._older, self._newer)):
            nv.nvmlGpmSampleFree(sample)

    def read(self, card: object) -> Reading:
        """The activity since the last call. It is empty at the first, and after a sample has failed."""
        now, before = time.monotonic(), self._sampled_at
        if not (self._older and self._newer) or (before is not None and now < before + _SHORTEST_SECONDS):
            return self._reading
        self._older, self._newer, self._sampled_at, self._reading = self._newer, self._older, None, {}
        if self._instance is None:
            taken = ask(nv.nvmlGpmSampleGet, card, self._newer)
        else:
            taken = ask(nv.nvmlGpmMigSampleGet, card, self._instance, self._newer)
        if taken:
            self._sampled_at, self._reading = now, {} if before is None else self._between_samples()
        return self._reading

    def _between_samples(self) -> Reading:
        query = _query()
        query.sample1, query.sample2 = self._older, self._newer
        reading: Reading = {}
        if ask(nv.nvmlGpmMetricsGet, query):
            for (field, key, _, factor), metric in zip(_METRICS, query.metrics, strict=False):
                if metric.nvmlReturn == nv.NVML_SUCCESS:
                    reading.setdefault(field, {})[key] = round(metric.value * factor, 6)
        return reading


@functools.cache
def _query() -> Any:
    query = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(_METRICS))
    for (_, _, number, _), metric in zip(_METRICS, query.metrics, strict=False):
        metric.metricId = number
    return query
