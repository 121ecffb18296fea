"""A job's footprint, whether it is declared or estimated."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from gpuprobe.admit.need import declared_footprint
from gpuprobe.errors import CannotTellError
from gpuprobe.footprint import GENERIC_CARD, Footprint, Progress
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device


def resolved(job: Job) -> Job:
    """The job with what its command line decides, such as its GPU count, and with warnings where the two disagree."""
    if job.command and not job.is_command:
        from gpuprobe.job.command import contradictions

        job = replace(job, warnings=tuple(dict.fromkeys((*job.warnings, *contradictions(job)))))
    if job.memory is not None:
        return job
    from gpuprobe.estimator.dispatch import read_command

    if job.recipe:
        from gpuprobe.admit.training_configs import with_checkpoint_type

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
    from gpuprobe.estimator.trace.recipes.claims import claims

    def estimated(job: Job) -> Footprint:
        found = estimate_footprint(job, card=card, layers=layers, progress=progress, need_only=need_only)
        return _with_notes_of(job, _with_engine(found, progress))

    if job.is_command and claims(job):
        return _of_tool_command(job, estimated)
    if not (job.recipe and job.trains):
        return estimated(job)
    from gpuprobe.admit.training_configs import best_footprint

    in_files = job.recipe.unmodelled

    def dry_run() -> Footprint:
        from gpuprobe.estimator.trace.recipes import configs

        found = configs.footprint(job, card=card or (lambda: GENERIC_CARD), progress=progress, need_only=need_only)
        others = tuple(setting for setting in job.unmodelled if setting not in in_files)
        return _with_notes_of(replace(job, assumptions=(), unmodelled=others), _with_engine(found, progress))

    return best_footprint(job, lambda: estimated(job), dry_run)


def _of_tool_command(job: Job, estimated: Callable[[Job], Footprint]) -> Footprint:
    """The command of TRL, axolotl or LLaMA-Factory. Where the tool is not installed, its config is what gets sized."""
    from gpuprobe.admit.training_configs import with_checkpoint_type, with_remark
    from gpuprobe.estimator.trace.recipes.footprint import described, why_not_installed

    if not (missing := why_not_installed(job)):
        return estimated(job)
    config = described(job)
    if config.model is None or not config.trains:
        raise CannotTellError(missing)
    found = estimated(with_checkpoint_type(config))
    found = with_remark(found, missing) if found.unmodelled else found
    return replace(found, warnings=(f"only the config was read: {missing}", *found.warnings))


def _with_engine(footprint: Footprint, progress: Progress | None) -> Footprint:
    if not footprint.colocated:
        return footprint
    from gpuprobe.admit.colocated import with_engine

    return with_engine(footprint, footprint.colocated, progress)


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
