"""Warnings for a command that will not do what its job describes, or will not keep to the GPUs that it is given."""

from __future__ import annotations

from collections.abc import Iterator

from gpuprobe.errors import InputError
from gpuprobe.job.command.flags import flags_in, plain_name
from gpuprobe.job.command.parse import command_of
from gpuprobe.job.command.settings import SPELLINGS, setting_flag
from gpuprobe.job.command.spec import Command
from gpuprobe.job.spec import Job

_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "fp32": "fp32", "float32": "fp32"}


def contradictions(job: Job) -> list[str]:
    """Where a described job and its command disagree. A command that cannot be read gives no warnings."""
    try:
        command = command_of(job)
    except InputError:
        return []
    return [*_counts(job, command), *_settings(job, command), *visible_device_warnings(command)]


def visible_device_warnings(command: Command) -> list[str]:
    """Says so when the launcher would pass over the GPUs that `run` chooses for it."""
    warning = (
        "deepspeed ignores CUDA_VISIBLE_DEVICES when it has --num_gpus, --num_nodes, --include or --exclude, so it "
        "takes the first GPUs or those named, whatever is free; without these flags gpuprobe can choose for it"
    )
    return [warning] if command.ignores_visible_devices else []


def _counts(job: Job, command: Command) -> Iterator[str]:
    gpus, nodes = job.gpus or 1, job.nodes or 1
    if command.processes and command.processes != gpus:
        yield (
            f"{command.launcher} starts {command.processes} process{'es' * (command.processes > 1)} on each node, but "
            f"the job has `gpus: {gpus}` and is given that many; set `gpus: {command.processes}` or change the command"
        )
    if command.nodes and command.nodes != nodes:
        yield f"the command runs on {command.nodes} node{'s' * (command.nodes > 1)}, but the job has `nodes: {nodes}`"


def _settings(job: Job, command: Command) -> Iterator[str]:
    for key in SPELLINGS:
        described, flag = getattr(job, key), setting_flag(command.arguments, key)
        if described is not None and flag and int(flag.value or 0) != described:
            yield f"the job was sized with `{key}: {described}`, but its command has {flag.name} {flag.value}"
    for flag in flags_in(command.arguments):
        name, value = plain_name(flag.name), (flag.value or "true").lower()
        if name in ("mixed_precision", "dtype", "torch_dtype", "precision"):
            dtype = _DTYPES.get(value.partition("-")[0])
        else:
            dtype = name if name in ("bf16", "fp16") and value == "true" else None
        if dtype and job.precision and not job.precision.endswith(dtype):
            shown = " ".join(filter(None, (flag.name, flag.value)))
            yield f"the job was sized with `precision: {job.precision}`, but its command has {shown}"
