"""Some tools train in the checkpoint's own type, which only the model's config tells."""

from __future__ import annotations

import os

from msgspec.structs import replace

from gpuprobe.errors import GpuprobeError
from gpuprobe.estimator.config.source import load_config
from gpuprobe.estimator.core.plan import TORCH_TYPES
from gpuprobe.job.spec import Job


def with_checkpoint_type(job: Job) -> Job:
    """The job with the precision that follows from that type. Unchanged when the model's config cannot be read."""
    recipe = job.recipe
    if not (recipe and job.model and (recipe.precisions or recipe.tool == "llama-factory")):
        return job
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
