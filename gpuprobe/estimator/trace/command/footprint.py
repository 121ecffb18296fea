"""The footprint of a training command, from a dry run of it."""

from __future__ import annotations

import time
from collections.abc import Iterator

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, GpuprobeError
from gpuprobe.estimator.trace.command import cache, series, settings
from gpuprobe.estimator.trace.command.invocation import Invocation, invocation_of
from gpuprobe.estimator.trace.command.messages import Engine
from gpuprobe.estimator.trace.command.report import footprint_of
from gpuprobe.estimator.trace.command.settings import with_settings
from gpuprobe.footprint import Colocated, Footprint, Progress
from gpuprobe.job.command import Command, command_of, visible_device_warnings
from gpuprobe.job.command.settings import SPELLINGS, setting_flag
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device
from gpuprobe.text import printable

__all__ = ["adjustable", "alternatives", "footprint", "read_command", "with_settings"]


# A script's earlier Python commands are each a dry run of their own, so only the last few are sized.
_MOST_EARLIER = 3
# What code raises when it has fewer predictions than labels, and how many evaluations are run whole to give it them.
_MISMATCHES = ("ValueError", "IndexError", "KeyError", "AssertionError", "RuntimeError")
_MOST_WHOLE = 2
_ENGINE_VARIABLES = ("HF_", "HUGGING", "VLLM_", "PYTORCH_")
# Keys that describe a model's training. A dry run takes these from the script.
_DESCRIBING = (
    "precision", "quantization", "optimizer", "attention", "loss", "gradient_checkpointing", "lora", "sharding",
    "offload", "tensor_parallel", "pipeline_parallel", "input_shape", "new_tokens", "memory_fraction",
)  # fmt: skip


def read_command(job: Job) -> Job:
    """The job with the counts and sizes that its command gives. Where the two differ, the command is what will run."""
    command = command_of(job)
    flags = {key: setting_flag(command.arguments, key) for key in SPELLINGS}
    given = {key: int(flag.value or 0) if flag else None for key, flag in flags.items()}
    given |= {"gpus": command.gpus or job.gpus or command.visible_gpus or None, "nodes": command.nodes or job.nodes}
    unused = [key for key, value in given.items() if getattr(job, key) not in (None, value)]
    unused += [key for key in _DESCRIBING if getattr(job, key) not in (None, ())]
    warnings = [f"`{key}` has no effect here, because the command is sized as it stands" for key in unused]
    return replace(
        job, **given, warnings=tuple(dict.fromkeys((*job.warnings, *warnings, *visible_device_warnings(command))))
    )


def footprint(
    job: Job, *, device: Device, layers: bool = False, progress: Progress | None = None, need_only: bool = False
) -> Footprint:
    """Of a shell script that runs several Python commands, the footprint of the largest."""
    last = command_of(job)
    earlier = series.distinct_earlier(last)
    sized: list[tuple[Command, Footprint]] = []
    unsized = [(command, "a dry run sizes only a script's last few commands") for command in earlier[:-_MOST_EARLIER]]
    for command in (*earlier[-_MOST_EARLIER:], last):
        own = job if command is last else replace(job, gpus=command.gpus, nodes=command.nodes)
        is_required = command is last and not sized
        try:
            result = _result(own, command, device, progress)
            if result.run.sizes or is_required:
                sized.append((command, _footprint(own, command, result, device, need_only)))
        except GpuprobeError as error:
            if is_required:
                raise
            unsized.append((command, str(error)))
    return series.largest(sized, unsized) if earlier else sized[0][1]


def _result(job: Job, command: Command, device: Device, progress: Progress | None) -> cache.Result:
    invocation = invocation_of(job, command, device)
    if not (result := cache.load(invocation)):
        started = time.time()
        try:
            result = _run(job, invocation, progress)
        except CannotTellError as error:
            raise CannotTellError("; ".join((str(error), *command.notes))) from None
        cache.store(invocation, result, started)
    settings.remember_options(command, result.options)
    return result


def _run(job: Job, invocation: Invocation, progress: Progress | None) -> cache.Result:
    """A script may fail for want of the predictions that were skipped. It is then run with that evaluation whole."""
    from gpuprobe.estimator.trace.command.process import dry_run

    result, whole = dry_run(job, invocation, progress), list[str]()
    while (failure := result.run.failure) and failure.problem.startswith(_MISMATCHES) and len(whole) < _MOST_WHOLE:
        if not result.run.last_evaluation:
            break
        whole.append(result.run.last_evaluation)
        request = replace(invocation.request, options={**invocation.request.options, "whole_loops": whole})
        result = dry_run(job, replace(invocation, request=request), progress)
    return result


def _footprint(job: Job, command: Command, result: cache.Result, device: Device, need_only: bool) -> Footprint:
    found = footprint_of(job, result.run, device, need_only=need_only)
    assumptions = list(command.notes)
    if command.all_gpus and not command.gpus:
        assumptions.append(
            f"{command.launcher} starts a process for each GPU, and was shown {job.gpus or 1} (--set gpus=N)"
        )
    warnings = ["the dry run was not isolated"] if result.method == "none" else []
    return replace(
        found,
        # Advice changes the flag, whose value may be for all ranks together and so differ from the batch that was seen.
        batch_size=settings.value_of(command, "batch_size") or found.batch_size,
        seq_len=settings.value_of(command, "seq_len") or found.seq_len,
        assumptions=(*found.assumptions, *assumptions),
        warnings=(*found.warnings, *warnings),
        colocated=_colocated(command, result.run.engine) if result.run.engine else None,
    )


def _colocated(command: Command, engine: Engine) -> Colocated:
    # The command's own variables say where the engine finds its model.
    variables = (f"{name}={value}" for name, value in command.environ.items() if name.startswith(_ENGINE_VARIABLES))
    return Colocated(
        command=("env", *variables, "vllm", "serve", *engine.arguments),
        version=printable(engine.version),
        start_bytes=engine.start_bytes,
        slack_bytes=engine.slack_bytes,
    )


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    return settings.adjustable_keys(job)


def alternatives(job: Job, footprint: Footprint, device: Device) -> Iterator[tuple[Job, str]]:
    """The command with expandable segments, if the tensors alone would fit."""
    tensors, room = footprint.tensor_peak_bytes or 0, device.available_bytes or 0
    if tensors < room and job.allocator != "expandable" and device.vendor == "nvidia":
        yield with_settings(job, {"allocator": "expandable"}), "let the allocator grow its segments"
