"""Metrics as Prometheus text or OpenMetrics. Each series is laid out once, and a poll only fills in the values.

prometheus-client would load TLS and three web servers, a fifth of the daemon's memory. The tests compare with it.
"""

from __future__ import annotations

from collections.abc import Iterable

from gpuprobe.serve.metric import Key, Metric, PageData

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"

# The formats' three escapes in a label's value, and a template's own.
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "%": "%%"})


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
            self._templates = {key: self._templates.get(key) or self._template(key) for key in series}
        elif values == self._values:
            return
        self.lines, self._values = b"".join(self._templates.values()) % values, values

    def _template(self, key: Key) -> bytes:
        pairs = sorted(zip(self._metric.labels, key, strict=True))
        labels = ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs if value)
        return f"{self._metric.name}{labels and f'{{{labels}}}'} %.15g\n".encode()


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
