"""A serving job's footprint and its variations, each handed to the job's engine. For jobs that `claims` accepts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

from msgspec.structs import replace

from gpuprobe.estimator.serving.claims import engine_for_model
from gpuprobe.estimator.serving.engines import Registration
from gpuprobe.estimator.serving.invocation import Invocation, find_invocation
from gpuprobe.footprint import Footprint
from gpuprobe.job.command import parse_command
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device


def read_command(job: Job) -> Job:
    """The job with `framework`, `gpus`, `nodes`, and the sizes that its command gives."""
    _environment.cache_clear()
    _invocation.cache_clear()
    engine, invocation = _engine(job)
    warnings = tuple(dict.fromkeys((*job.warnings, *(invocation.warnings if invocation else ()))))
    return engine.load().read_command(replace(job, framework=engine.framework, warnings=warnings), invocation)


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
    invocation = _invocation(job.command or ()) if job.is_command else None
    engine = invocation.engine if invocation else engine_for_model(job)
    assert engine is not None
    return engine, invocation


# Advice asks about each changed command several times. These are kept until the next job is read.
@lru_cache(maxsize=64)
def _invocation(words: tuple[str, ...]) -> Invocation | None:
    return find_invocation(parse_command(words, environ=_environment()), _environment())


@cache
def _environment() -> dict[str, str]:
    return dict(os.environ)
