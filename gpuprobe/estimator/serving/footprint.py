"""A serving job's footprint and its variations, each handed to the job's engine. For jobs that `claims` accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from gpuprobe.estimator.serving.claims import engine_for_model
from gpuprobe.estimator.serving.engines import Registration
from gpuprobe.estimator.serving.invocation import Invocation, find_invocation
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device


def read_command(job: Job) -> Job:
    """The job with `framework`, `gpus`, `nodes`, and the sizes that its command gives."""
    engine, invocation = _engine(job)
    return engine.load().read_command(replace(job, framework=engine.framework), invocation)


def footprint(
    job: Job,
    *,
    device: Device,
    layers: bool = False,
    progress: Callable[[str], None] | None = None,
    need_only: bool = False,
) -> Footprint:
    """The footprint on `device`. `need_only` changes nothing, since sizing is quick."""
    engine, invocation = _engine(job)
    return engine.load().footprint(job, invocation, device=device, layers=layers, progress=progress)


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    engine, invocation = _engine(job)
    return engine.load().adjustable(job, invocation, footprint)


def with_settings(job: Job, settings: dict[str, Any]) -> Job:
    engine, invocation = _engine(job)
    return engine.load().with_settings(job, invocation, settings)


def alternatives(job: Job, footprint: Footprint, device: Device) -> Iterator[tuple[Job, str]]:
    engine, invocation = _engine(job)
    return engine.load().alternatives(job, invocation, footprint, device)


def _engine(job: Job) -> tuple[Registration, Invocation | None]:
    invocation = find_invocation(job) if job.is_command else None
    engine = invocation.engine if invocation else engine_for_model(job)
    assert engine is not None
    return engine, invocation
