"""Which way of sizing a job goes to. Each is imported only when it is asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, Protocol

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.graph import formats
from gpuprobe.footprint import GENERIC_CARD, Footprint, Progress
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import ENGINES, Job
from gpuprobe.snapshot import Device


class _CommandSizer(Protocol):
    """A module that sizes a job from its command line: the serving estimator, or the dry run."""

    def read_command(self, job: Job) -> Job: ...

    def footprint(
        self, job: Job, *, device: Device, layers: bool, progress: Progress | None, need_only: bool
    ) -> Footprint: ...

    def adjustable(self, job: Job, footprint: Footprint) -> frozenset[str]: ...

    def with_settings(self, job: Job, settings: dict[str, Any]) -> Job: ...

    def alternatives(self, job: Job, footprint: Footprint, device: Device) -> Iterator[tuple[Job, str]]: ...


def _command_sizer(job: Job) -> _CommandSizer | None:
    if job.memory is not None or not (job.is_command or job.framework in ENGINES or ".gguf" in (job.model or "")):
        return None
    if import_module("gpuprobe.estimator.serving.claims").claims(job):
        return import_module("gpuprobe.estimator.serving.footprint")
    if import_module("gpuprobe.estimator.trace.recipes.claims").claims(job):
        return import_module("gpuprobe.estimator.trace.recipes.footprint")
    return import_module("gpuprobe.estimator.trace.command.footprint") if job.is_command else None


def read_command(job: Job) -> Job:
    """The job with the keys that its command line decides, such as its GPU count."""
    sizer = _command_sizer(job)
    return sizer.read_command(job) if sizer else job


def estimate_footprint(
    job: Job,
    *,
    card: Callable[[], Device] | None = None,
    layers: bool = False,
    progress: Progress | None = None,
    need_only: bool = False,
) -> Footprint:
    """`card` gives the judged card, and is called only for a job that behaves differently from card to card.

    With `need_only`, the pool's peak may be left unknown, which is several times quicker.
    """
    if sizer := _command_sizer(job):
        device = card() if card else GENERIC_CARD
        return sizer.footprint(job, device=device, layers=layers, progress=progress, need_only=need_only)
    assert job.model is not None
    path = os.path.abspath(os.path.join(job.folder, os.path.expanduser(job.model)))
    if formats.claims(path):
        return formats.file_footprint(job, path, layers=layers)
    if ":" in job.model and not os.path.exists(path):
        from gpuprobe.estimator.trace.footprint import is_callable, traced_footprint

        if is_callable(job.model):
            return traced_footprint(job, layers=layers, progress=progress, need_only=need_only)
    return _config_footprint(job, path, layers, progress, need_only)


def _config_footprint(job: Job, path: str, layers: bool, progress: Progress | None, need_only: bool) -> Footprint:
    """Sizes a Hugging Face config from its family's description, or else by tracing the model that it builds."""
    from gpuprobe.estimator.config.footprint import described_footprint
    from gpuprobe.estimator.config.source import load_config
    from gpuprobe.estimator.core.config_fields import UndescribedError

    config = load_config(job, path, progress)
    try:
        return described_footprint(job, config, layers=layers, need_only=need_only)
    except UndescribedError as error:
        why = f"{error} cannot be sized from a config alone"
    if job.framework == "litgpt":
        raise CannotTellError(f"{why}, and litgpt cannot be traced; give `memory` instead")
    from gpuprobe.estimator.trace.footprint import traced_footprint

    try:
        traced = traced_footprint(job, layers=layers, progress=progress, need_only=need_only, config=config.as_written)
    except CannotTellError as error:
        raise CannotTellError(f"{why}, and tracing failed: {error}") from None
    except InputError as error:
        if error.key != "python" or job.python:
            raise
        raise CannotTellError(f"{why}, and tracing failed: {error.problem}") from None
    return replace(traced, assumptions=(f"{why}, so it was traced", *traced.assumptions))


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    """The job keys that take effect for this job, and so are worth trying as advice."""
    if sizer := _command_sizer(job):
        return sizer.adjustable(job, footprint)
    if footprint.method == "config":
        from gpuprobe.estimator.config.footprint import adjustable_keys

        return adjustable_keys(job)
    if footprint.method == "command":  # The dry run of a training config.
        from gpuprobe.estimator.trace.recipes.claims import CONFIG_KEYS

        return CONFIG_KEYS
    if footprint.method == "trace":
        from gpuprobe.estimator.trace import footprint as traced

        return traced.adjustable(job, footprint)
    return formats.adjustable(job, footprint) if footprint.method == "graph" else frozenset()


def with_settings(job: Job, settings: dict[str, Any]) -> Job:
    """The job with these keys changed, in its command too. Raises ValueError for a value that the key cannot take."""
    if sizer := _command_sizer(job):
        return sizer.with_settings(job, settings)
    return replace(job, **{key: KEYS[key].parse(value) for key, value in settings.items()})


def alternatives(job: Job, footprint: Footprint, device: Device) -> Iterator[tuple[Job, str]]:
    """Changed jobs that no job key expresses, such as an engine's own flags, each with a summary."""
    sizer = _command_sizer(job)
    return sizer.alternatives(job, footprint, device) if sizer else iter(())
