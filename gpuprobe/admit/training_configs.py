"""For a job that is read from training configs, the choice between the fast path and a dry run of their tool."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, GpuprobeError, InputError
from gpuprobe.estimator.config.source import load_config
from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.core.plan import TORCH_TYPES
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job


def _model_config(job: Job) -> Config:
    return load_config(job, os.path.join(job.folder, os.path.expanduser(job.model or "")))


def with_checkpoint_type(job: Job) -> Job:
    """The job with its precision, for a tool that trains in the checkpoint's own type. The model's config tells it."""
    recipe = job.recipe
    if not (recipe and job.model and (recipe.precisions or recipe.tool == "llama-factory")):
        return job
    try:
        config = _model_config(job)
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


def best_footprint(job: Job, fast: Callable[[], Footprint], dry_run: Callable[[], Footprint]) -> Footprint:
    """The fast path's where it models all of the job. Else the dry run's, and failing that, the reason for neither.

    `dry_run` raises CannotTellError with what would make it possible.
    """
    recipe = job.recipe
    assert recipe

    @cache
    def quick() -> Footprint | CannotTellError:
        try:
            return fast()
        except CannotTellError as error:
            return error
        except InputError as error:
            # PEFT passes over a target that the model lacks, so the tool may well accept the config.
            if error.key != "lora" or "lora" in recipe.own:
                raise
            return CannotTellError(str(error))

    if not recipe.unmodelled and isinstance(found := quick(), Footprint) and found.unmodelled == job.unmodelled:
        return found
    _model_config(job)  # Without it a dry run would fail too, and much later.
    try:
        traced = dry_run()
    except CannotTellError as obstacle:
        if isinstance(found := quick(), Footprint):
            return with_remark(found, str(obstacle))
        raise CannotTellError(f"{found}; {obstacle}") from None
    left_out = [setting for setting in traced.unmodelled if setting not in job.unmodelled]
    if left_out and isinstance(found := quick(), Footprint) and _least_need(found) > _least_need(traced):
        return with_remark(found, f"a dry run left out {left_out[-1]}")
    return traced


def _least_need(footprint: Footprint) -> int:
    """What the job is sure to need, whatever its unmodelled settings do."""
    return sum(footprint.breakdown.values()) if footprint.only_adds.issuperset(footprint.unmodelled) else 0


def with_remark(footprint: Footprint, remark: str) -> Footprint:
    """Adds to the last unmodelled setting, which is where the verdict's reasons end."""
    *earlier, last = footprint.unmodelled
    only_adds = footprint.only_adds | ({f"{last}; {remark}"} if last in footprint.only_adds else set())
    return replace(footprint, unmodelled=(*earlier, f"{last}; {remark}"), only_adds=only_adds - {last})
