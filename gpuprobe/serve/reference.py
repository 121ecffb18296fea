"""Writes the lists in docs/metrics.md: `python -m gpuprobe.serve.reference docs/metrics.md`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuprobe.backends.registry import CONDITIONS
from gpuprobe.serve.dcgm import DCGM_METRICS, LABELS
from gpuprobe.serve.metric import OF_DEVICE, Metric
from gpuprobe.serve.metrics import SECTIONS
from gpuprobe.serve.tenant_metrics import process_metrics


def updated(page: str) -> str:
    """The page, with what stands between each `<!--NAME-->` and the next `<!--end-->` written anew."""
    sections = (f"### {title}\n\n{_listed(metrics, OF_DEVICE)}" for title, metrics in SECTIONS.items())
    parts = {
        "metrics": "\n\n".join(sections),
        "processes": _listed(process_metrics(0), OF_DEVICE),
        "conditions": "\n".join(f"- `{name}` ({each.level}): {each.message}." for name, each in CONDITIONS.items()),
        "dcgm": _listed(DCGM_METRICS, LABELS),
    }
    return re.sub(r"(?s)<!--(\w+)-->.*?<!--end-->", lambda it: f"<!--{it[1]}-->\n{parts[it[1]]}\n<!--end-->", page)


def _listed(metrics: Iterable[Metric], common_labels: Sequence[str]) -> str:
    lines = []
    for metric in metrics:
        labels = ",".join(name for name in metric.labels if name not in common_labels)
        lines.append(f"- `{metric.name}{labels and f'{{{labels}}}'}`: {metric.help}")
    return "\n".join(lines)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text()))
