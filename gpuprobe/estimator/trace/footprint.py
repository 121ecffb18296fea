"""The footprint of a model that is sized by tracing."""

from __future__ import annotations

import re
from typing import Any

from gpuprobe.estimator.core.host import host_bytes
from gpuprobe.estimator.core.likely_error import DRIFT, allowance_error, likely_error
from gpuprobe.estimator.core.plan import resolve
from gpuprobe.estimator.core.states import outside_pool
from gpuprobe.estimator.trace import cache, scaling
from gpuprobe.estimator.trace.messages import Recipe, Trace
from gpuprobe.estimator.trace.placing import stages_of
from gpuprobe.estimator.trace.recipe import recipe_of
from gpuprobe.estimator.trace.replay import fallback_of, peaks_of
from gpuprobe.footprint import Footprint, Progress
from gpuprobe.job.spec import Job
from gpuprobe.versions import parse_version

_CALLABLE = re.compile(r"(.+\.py|[^\W\d]\w*(\.[^\W\d]\w*)*):[^\W\d]\w*(\.[^\W\d]\w*)*")


def is_callable(model: str) -> bool:
    """Whether `model` is written as `module:callable` or `file.py:callable`."""
    return bool(_CALLABLE.fullmatch(model))


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    """The keys worth trying as advice. Adapters are left out for a model that may have nothing pretrained to adapt."""
    keys = {"batch_size", "eval_batch_size", "gradient_accumulation", "gradient_checkpointing", "allocator"}
    keys |= {"optimizer", "precision", "attention"}
    if job.world_size > 1 or footprint.framework == "transformers":
        keys |= {"gpus", "sharding", "offload"}
    return frozenset(keys | {"lora"} if footprint.framework == "transformers" else keys)


def traced_footprint(
    job: Job,
    *,
    layers: bool = False,
    progress: Progress | None = None,
    config: dict[str, Any] | None = None,
    need_only: bool = False,
) -> Footprint:
    """Sizes the job's callable, or with `config`, the `transformers` model that those fields describe."""
    for key, reference in (("inputs", job.inputs), ("step", job.step)):
        if reference and not is_callable(reference):
            raise job.error(key, f"{reference!r} is not written as module:callable or file.py:callable")
    if job.batch_size is None:
        raise job.error("batch_size", "is needed to trace a model, and has no default")
    if job.memory_fraction:
        raise job.error("memory_fraction", "PyTorch takes no share at start; to leave room, give `headroom`")
    if job.framework not in (None, "pytorch", "transformers", "litgpt"):
        raise job.error("framework", f"only PyTorch models can be traced, not {job.framework}'s")
    plan = resolve(job, stored_type=str(config.get("dtype") or config.get("torch_dtype") or "") if config else None)
    recipe, placement, assumptions = recipe_of(plan, config), plan.placement, plan.notes.assumptions
    trace = _trace(job, recipe, job.batch_size, progress)
    expandable = job.allocator == "expandable"
    peaks = peaks_of(trace, placement, expandable=expandable, need_only=need_only)
    found = {name: version for name, version in trace.versions.items() if name not in job.versions}
    if "torch" in job.versions:
        # This interpreter's CUDA says nothing of another torch's.
        found.pop("cuda", None)
    assumptions.append("traced with " + ", ".join(f"{name} {version}" for name, version in trace.versions.items()))
    asked, used = job.versions.get("transformers"), trace.versions.get("transformers")
    differs = asked and used and (parse_version(asked) or ())[:2] != (parse_version(used) or ())[:2]
    if differs:
        assumptions.append(f"transformers {asked} is taken to allocate as {used} does; set `python` to trace with it")
    # A callable builds its weights in RAM. A checkpoint is taken to be mapped from its files.
    on_host = host_bytes(plan, stages_of(trace), copies_on_load=not trace.is_pretrained)
    return Footprint(
        method="trace",
        framework="transformers" if trace.is_pretrained else "pytorch",
        versions=found | job.versions,
        batch_size=job.batch_size,
        seq_len=job.seq_len,
        parameters=trace.parameters,
        trainable_parameters=trace.trainable_parameters if recipe.train else 0,
        tensor_peak_bytes=peaks.tensor,
        pool_peak_bytes=peaks.pool,
        breakdown=peaks.breakdown,
        outside_pool=outside_pool(placement),
        attention_fallback=fallback_of(trace, placement, peaks.need, expandable=expandable),
        largest_allocation_bytes=peaks.largest,
        likely_error=likely_error(plan, peaks),
        allowance_error_bytes=allowance_error(peaks, outside_pool(placement), DRIFT if differs else 0),
        peak_at=peaks.at,
        host_bytes=on_host,
        only_adds=frozenset(trace.left_out),
        assumptions=(*assumptions, *trace.assumptions),
        unmodelled=(*plan.notes.unmodelled, *trace.unmodelled, *trace.left_out),
        layers=trace.layers if layers else (),
    )


def _trace(job: Job, recipe: Recipe, batch_size: int, progress: Progress | None) -> Trace:
    site = cache.Site.of(job)
    traces = cache.load(site, recipe)
    exact = next((trace for trace in traces if trace.batch_size == batch_size), None)
    if found := exact or scaling.interpolate(traces, batch_size):
        return found
    from gpuprobe.estimator.trace.process import run_trace

    traced, read_since = run_trace(job, site, recipe, batch_size, progress)
    cache.store(site, recipe, [*traces, traced.trace], traced.dependencies, read_since)
    return traced.trace
