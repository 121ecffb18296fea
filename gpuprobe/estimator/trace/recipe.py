"""From a job's keys to what the worker is asked, with each default and each key that a trace cannot follow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpuprobe.estimator.core.lora_targets import DEFAULT_TARGETS
from gpuprobe.estimator.core.precision import SHORT_NAMES, in_full
from gpuprobe.estimator.core.states import Placement, offloading_stage
from gpuprobe.estimator.trace.messages import Recipe
from gpuprobe.job.spec import Job, Sharding

_TYPES = {short: name for name, short in SHORT_NAMES.items()}
_TORCH_OPTIMIZERS = ("none", "sgd", "sgd-momentum", "adam", "adamw", "adagrad", "rmsprop")


def recipe_of(job: Job, config: dict[str, Any] | None) -> tuple[Recipe, Placement, list[str]]:
    """What to trace, where this rank keeps the model's states, and the assumptions made."""
    if config is None and job.framework not in (None, "pytorch", "transformers", "litgpt", "vllm"):
        raise job.error("framework", f"only PyTorch models can be traced, not {job.framework}'s")
    train = job.trains
    replicas = job.world_size // ((job.tensor_parallel or 1) * (job.pipeline_parallel or 1))
    notes = list(_defaults(job, config, train))
    sharding = job.sharding or _usual_sharding(job, train and replicas > 1)
    if sharding != job.sharding:
        notes.append(f"sharding {sharding}")
    scheme, _, width = _precision(job, config, train, sharding, notes).rpartition("-")
    placement = Placement(
        optimizer=(job.optimizer or "adamw") if train else "none",
        master_weights=scheme == "mixed",
        accumulates=(job.gradient_accumulation or 1) > 1,
        sharding=sharding,
        replicas=replicas,
        offload=job.offload,
    )
    marks_states = bool(sharding) or placement.master_weights or placement.optimizer not in _TORCH_OPTIMIZERS
    lora = None
    if job.lora:
        lora = {"rank": job.lora.rank, "targets": job.lora.targets or DEFAULT_TARGETS, "dropout": job.lora.dropout or 0}
    recipe = Recipe(
        model=None if config else job.model,
        config=config,
        model_args={} if config else job.model_args,
        inputs=job.inputs,
        step=job.step,
        input_shape=job.input_shape,
        seq_len=job.seq_len,
        new_tokens=job.new_tokens,
        train=train,
        weight_type=_TYPES.get("fp32" if scheme == "amp" and config else "" if scheme == "amp" else width),
        autocast_type=_TYPES[width] if scheme == "amp" else None,
        marks_states=marks_states,
        optimizer="none" if marks_states else placement.optimizer,
        accumulates=placement.accumulates and not marks_states,
        eval_batch_size=None if job.eval_batch_size == job.batch_size else job.eval_batch_size,
        evaluates_alike=job.eval_batch_size is not None and job.eval_batch_size == job.batch_size,
        checkpointing=bool(job.gradient_checkpointing),
        attention=job.attention,
        loss="none" if job.loss == "none" else None,
        lora=lora,
        before_torch_2=bool(re.match(r"[01](\.|$)", job.versions.get("torch", ""))),
    )
    return recipe, placement, notes


def _usual_sharding(job: Job, replicated: bool) -> Sharding | None:
    if job.offload:
        return offloading_stage(job.offload)
    return "ddp" if replicated else None


def _defaults(job: Job, config: dict[str, Any] | None, train: bool) -> Iterator[str]:
    if train and job.task is None:
        yield "task train"
    if train and job.optimizer is None:
        yield "optimizer adamw"
    if job.inputs and (job.input_shape or job.seq_len):
        yield "`inputs` makes the batch, so input_shape and seq_len are not used"
    if job.input_shape and job.seq_len and not job.inputs and config is None:
        yield "input_shape makes the batch; seq_len is only for a decoder of `transformers`"
    if job.lora and not job.lora.targets:
        yield f"lora targets {', '.join(DEFAULT_TARGETS)}"


def _precision(
    job: Job, config: dict[str, Any] | None, train: bool, sharding: Sharding | None, notes: list[str]
) -> str:
    """The job's precision in full, or nothing to leave the model as its code builds it."""
    if job.precision:
        return in_full(job.precision, job, train, sharding, notes)
    if config is None:
        notes.append("precision as the model is built, which is fp32 unless its code says otherwise")
        return ""
    saved = None if train else config.get("dtype") or config.get("torch_dtype")
    width = SHORT_NAMES.get(str(saved), "fp32")
    notes.append(f"precision {width}")
    return width


def unmodelled(job: Job, config: dict[str, Any] | None) -> Iterator[str]:
    """The settings that change memory and that a trace cannot follow."""
    settings = {
        "quantization": job.quantization or ((config or {}).get("quantization_config") and "in the config"),
        "tensor_parallel": (job.tensor_parallel or 1) > 1 and job.tensor_parallel,
        "pipeline_parallel": (job.pipeline_parallel or 1) > 1 and job.pipeline_parallel,
        # A `step` computes the loss in its own way, and that is traced.
        "loss": job.loss in ("chunked", "fused") and not job.step and job.task != "infer" and job.loss,
        "framework": (job.framework == "vllm" or (config and job.framework == "litgpt")) and job.framework,
    }
    yield from (f"{key} {value} is not modelled for a traced model" for key, value in settings.items() if value)
