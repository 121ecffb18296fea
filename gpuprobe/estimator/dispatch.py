"""Which estimator a job's model goes to. Each is imported only when it is asked."""

from __future__ import annotations

import os
from collections.abc import Callable

from gpuprobe.estimator.graph import formats
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job


def estimate_footprint(
    job: Job, *, layers: bool = False, progress: Callable[[str], None] | None = None, need_only: bool = False
) -> Footprint:
    """With `need_only`, the pool's peak may be left unknown, which is several times quicker."""
    assert job.model is not None
    path = os.path.abspath(os.path.join(job.folder, os.path.expanduser(job.model)))
    if formats.claims(path):
        return formats.file_footprint(job, path, layers=layers)
    if ":" in job.model and not os.path.exists(path):
        from gpuprobe.estimator.trace.footprint import is_callable, traced_footprint

        if is_callable(job.model):
            return traced_footprint(job, layers=layers, progress=progress, need_only=need_only)
    from gpuprobe.estimator.config.footprint import transformer_footprint

    return transformer_footprint(job, path, layers=layers, progress=progress, need_only=need_only)


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    """The job keys that take effect for this model, and so are worth trying as advice."""
    if footprint.method == "config":
        from gpuprobe.estimator.config.footprint import adjustable_keys

        return adjustable_keys(job)
    if footprint.method == "trace":
        from gpuprobe.estimator.trace import footprint as traced

        return traced.adjustable(job, footprint)
    return formats.adjustable(job, footprint) if footprint.method == "graph" else frozenset()
