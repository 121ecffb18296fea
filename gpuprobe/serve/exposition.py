"""Metrics as Prometheus text or OpenMetrics. prometheus-client writes the series; a poll only fills in their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import prometheus_client
from prometheus_client.openmetrics.exposition import generate_latest

from gpuprobe.serve.metric import Key, Metric, PageData

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class _Collector(NamedTuple):
    family: prometheus_client.Metric

    def collect(self) -> list[prometheus_client.Metric]:
        return [self.family]


class _Family:
    """One metric's lines. They are laid out again only when its series change, and filled in when a value does."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._values: tuple[float, ...] = ()
        self._templates: dict[Key, bytes] = {}
        self.lines = b""
        name, kind = metric.name, metric.kind
        self.headers = {
            TEXT: self._header(name, "untyped" if kind == "unknown" else kind),
            OPENMETRICS: self._header(name.removesuffix("_total") if kind == "counter" else name, kind),
        }

    def _header(self, name: str, kind: str) -> bytes:
        return f"# HELP {name} {self._metric.help}\n# TYPE {name} {kind}\n".encode()

    def update(self, data: PageData) -> None:
        series = self._metric.read(data)
        values = tuple(series.values())
        if list(series) != list(self._templates):
            known = self._templates | self._lay_out([key for key in series if key not in self._templates])
            self._templates = {key: known[key] for key in series}
        elif values == self._values:
            return
        self.lines, self._values = b"".join(self._templates.values()) % values, values

    def _lay_out(self, keys: list[Key]) -> dict[Key, bytes]:
        name, labels = self._metric.name, self._metric.labels
        family = prometheus_client.Metric(name, "", "gauge")
        for key in keys:
            family.add_sample(name, {label: value for label, value in zip(labels, key, strict=True) if value}, 0)
        written: bytes = generate_latest(_Collector(family))  # type: ignore[no-untyped-call]
        series = (line.rpartition(b" ")[0] for line in written.split(b"\n") if line and not line.startswith(b"#"))
        return {key: each.replace(b"%", b"%%") + b" %.15g\n" for key, each in zip(keys, series, strict=True)}


class Exposition:
    """Writes pages of metrics, reusing the lines that have not changed. For one thread at a time."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._families = [_Family(metric) for metric in metrics]
        self._data: PageData | None = None

    def write(self, data: PageData, content_type: str) -> bytes:
        if data is not self._data:
            self._data = None
            for family in self._families:
                family.update(data)
            self._data = data
        parts = [
            part for family in self._families if family.lines for part in (family.headers[content_type], family.lines)
        ]
        return b"".join([*parts, b"# EOF\n"] if content_type == OPENMETRICS else parts)
