"""A job's footprint, whether it is declared or estimated."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from gpuprobe.admit.need import declared_footprint
from gpuprobe.errors import CannotTellError
from gpuprobe.footprint import GENERIC_CARD, Footprint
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

    if job.recipe:
        from gpuprobe.estimator.trace.recipes.checkpoint import with_checkpoint_type

        job = with_checkpoint_type(job)
    return read_command(job)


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

    def estimated() -> Footprint:
        found = estimate_footprint(job, card=card, layers=layers, progress=progress, need_only=need_only)
        return _with_notes_of(job, found)

    if not (job.recipe and job.trains):
        return estimated()
    return _from_configs(job, estimated, card or (lambda: GENERIC_CARD), progress, need_only)


def _from_configs(
    job: Job, fast: Callable[[], Footprint], card: Callable[[], Device], progress: Progress | None, need_only: bool
) -> Footprint:
    """The fast path where it models all of the job. Else a dry run of the tool, and failing that, why not."""
    assert job.recipe
    others = tuple(setting for setting in job.unmodelled if setting not in job.recipe.unmodelled)

    @cache
    def quick() -> Footprint | CannotTellError:
        try:
            return fast()
        except CannotTellError as error:
            return error

    if not job.recipe.unmodelled and isinstance(found := quick(), Footprint) and found.unmodelled == others:
        return found
    from gpuprobe.estimator.trace.recipes import configs

    try:
        found = configs.footprint(job, card=card, progress=progress, need_only=need_only)
    except CannotTellError as obstacle:
        if isinstance(found := quick(), Footprint):
            return _with_remark(found, str(obstacle))
        raise CannotTellError(f"{found}; {obstacle}" if str(obstacle) not in str(found) else str(found)) from None
    return _with_notes_of(replace(job, assumptions=(), unmodelled=others), found)


def _with_remark(footprint: Footprint, remark: str) -> Footprint:
    """Adds to the last unmodelled setting, which is where the verdict's reasons end."""
    *earlier, last = footprint.unmodelled
    only_adds = footprint.only_adds | ({f"{last}; {remark}"} if last in footprint.only_adds else set())
    return replace(footprint, unmodelled=(*earlier, f"{last}; {remark}"), only_adds=only_adds - {last})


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
