"""A training job with vLLM in its own process: the dry run sizes the training, and the serving estimator the engine."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from gpuprobe.errors import GpuprobeError
from gpuprobe.estimator.dispatch import estimate_footprint, read_command
from gpuprobe.estimator.serving.server.setup import CACHE, CONTEXT, WEIGHTS
from gpuprobe.footprint import Colocated, Footprint, Progress, Refusal
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device
from gpuprobe.units import format_size

_REMEDY = "in TRL, raise vllm_gpu_memory_utilization or lower vllm_max_model_length"


def with_engine(training: Footprint, engine: Colocated, progress: Progress | None) -> Footprint:
    try:
        job = read_command(Job(command=engine.command, versions={"vllm": engine.version}))
        served = estimate_footprint(job, progress=progress)
    except GpuprobeError as error:
        left_out = f"the vLLM engine in the training process ({error})"
        return replace(training, unmodelled=(*training.unmodelled, left_out), only_adds=training.only_adds | {left_out})
    return replace(training, on_device=partial(_together, training, engine, served))


def _together(training: Footprint, engine: Colocated, served: Footprint, device: Device) -> Footprint:
    """The engine's share is of the card's size, so each card has its own sum."""
    free = device.runtime_total_bytes if device.free_bytes is None else device.free_bytes
    served = served.on(device if free is None else replace(device, free_bytes=max(0, free - engine.start_bytes)))
    # The two have one context. Asleep, the engine gives back its weights and cache, and keeps its graphs and libraries.
    parts = served.breakdown | served.outside_pool
    takes, given_back = sum(parts.values()) - parts.get(CONTEXT, 0), parts.get(WEIGHTS, 0) + parts.get(CACHE, 0)
    adds = takes - min(given_back, engine.slack_bytes)
    note = f"vLLM {engine.version} takes {format_size(takes)} of the training's own GPU"
    if adds < takes:
        note += f", and {format_size(takes - adds)} of that is memory which training does not hold while vLLM is awake"
    left_out = tuple(f"vLLM's {setting}" for setting in served.unmodelled)
    is_tight = served.spare_bytes is not None and served.spare_bytes < served.allowance_error_bytes
    return replace(
        training,
        outside_pool=training.outside_pool | {"vLLM": adds},
        allowance_error_bytes=training.allowance_error_bytes + served.allowance_error_bytes,
        spare_bytes=served.spare_bytes if is_tight else None,
        assumptions=(*training.assumptions, note),
        unmodelled=(*training.unmodelled, *left_out),
        only_adds=training.only_adds | {f"vLLM's {setting}" for setting in served.only_adds},
        refusals=(*training.refusals, *_refusals(served)),
    )


def _refusals(served: Footprint) -> list[Refusal]:
    """Those that hold however much is free. The sum shows the others."""
    return [
        Refusal(each.code, f"{each.message}; {_REMEDY}" if each.code == "kv_cache" else each.message)
        for each in served.refusals
        if each.code in ("kv_cache", "gpu_count")
    ]
