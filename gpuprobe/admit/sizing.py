"""A job's footprint, whether it is declared or estimated."""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec.structs import replace

from gpuprobe.admit.need import declared_footprint
from gpuprobe.errors import GpuprobeError
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device

Progress = Callable[[str], None]


def resolved(job: Job) -> Job:
    """The job with what its command line decides, such as its GPU count, and with warnings where the two disagree."""
    if job.command and not job.is_command:
        from gpuprobe.job.command import contradictions

        job = replace(job, warnings=tuple(dict.fromkeys((*job.warnings, *contradictions(job)))))
    if job.memory is not None:
        return job
    from gpuprobe.estimator.dispatch import read_command

    return read_command(_with_checkpoint_type(job))


def _with_checkpoint_type(job: Job) -> Job:
    """Some tools train in the checkpoint's own type, which only the model's config tells."""
    recipe = job.recipe
    if not (recipe and job.model and (recipe.precisions or recipe.tool == "llama-factory")):
        return job
    from gpuprobe.estimator.config.source import load_config
    from gpuprobe.estimator.core.plan import TORCH_TYPES

    try:
        config = load_config(job, os.path.join(job.folder, os.path.expanduser(job.model)))
        named = config.word("dtype") or config.word("torch_dtype")
    except GpuprobeError:  # Sizing the model reports it.
        return job
    stored = next((short for short, name in TORCH_TYPES.items() if name == named), None)
    job = replace(job, recipe=replace(recipe, checkpoint_type=stored))
    if not recipe.precisions:
        return job
    if stored is None:
        note = f"precision {job.precision}, since the model's config names no type for the checkpoint"
        return replace(job, assumptions=(*job.assumptions, note))
    note = f"the model is loaded in its checkpoint's type, {stored}"
    return replace(job, precision=recipe.precisions[stored], assumptions=(*job.assumptions, note))


def footprint_of(
    job: Job,
    *,
    card: Callable[[], Device] | None = None,
    layers: bool = False,
    progress: Progress | None = None,
    need_only: bool = False,
) -> Footprint:
    """`card` gives the judged card. With `need_only`, figures that no verdict depends on may be left unknown."""
    if job.memory is not None:
        return declared_footprint(job)
    from gpuprobe.estimator.dispatch import estimate_footprint

    return _with_notes_of(
        job, estimate_footprint(job, card=card, layers=layers, progress=progress, need_only=need_only)
    )


def _with_notes_of(job: Job, footprint: Footprint) -> Footprint:
    on_device = footprint.on_device
    return replace(
        footprint,
        largest_allocation_bytes=job.largest_allocation or footprint.largest_allocation_bytes,
        assumptions=tuple(dict.fromkeys(job.assumptions + footprint.assumptions)),
        unmodelled=tuple(dict.fromkeys(job.unmodelled + footprint.unmodelled)),
        only_adds=job.only_adds | footprint.only_adds,
        on_device=(lambda device: _with_notes_of(job, on_device(device))) if on_device else None,
    )


def with_gpus_used(job: Job, footprint: Footprint) -> Job:
    """The job with the GPU count that its dry run showed, as when it spawns its own ranks."""
    return replace(job, gpus=footprint.gpus) if footprint.gpus else job
