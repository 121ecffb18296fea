"""Which jobs a serving engine sizes. Light to import, since every job is asked."""

from __future__ import annotations

from gpuprobe.estimator.serving.engines import ENGINES, Registration
from gpuprobe.job.spec import Job


def claims(job: Job) -> bool:
    """Whether the job is an engine's command, a model with an engine as its `framework`, or an engine's own file."""
    if job.is_command:
        # The plain spelling needs no search of PATH or of shell scripts.
        if any(engine.program_in(job.command or ()) for engine in ENGINES):
            return True
        from gpuprobe.estimator.serving.invocation import find_invocation
        from gpuprobe.job.command import command_of

        return find_invocation(command_of(job)) is not None
    return engine_for_model(job) is not None


def engine_for_model(job: Job) -> Registration | None:
    if job.model is None:
        return None
    named = [engine for engine in ENGINES if job.framework == engine.framework]
    by_file = [engine for engine in ENGINES if job.model.lower().endswith(engine.model_suffixes)]
    return next(iter(named + by_file), None)
