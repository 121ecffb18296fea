"""From a job's plan to what the worker is asked, and the keys that a trace cannot follow."""

from __future__ import annotations

from typing import Any

from gpuprobe.estimator.core.attention import choose_attention
from gpuprobe.estimator.core.optimizers import OPTIMIZERS
from gpuprobe.estimator.core.plan import TORCH_TYPES, Plan
from gpuprobe.estimator.trace.messages import Recipe


def recipe_of(plan: Plan, config: dict[str, Any] | None) -> Recipe:
    """What to trace: the job's callable, or with `config`, the `transformers` model that those fields describe."""
    job, placement, fields = plan.job, plan.placement, config or {}
    _note_unused_keys(plan, config)
    _note_unmodelled(plan, fields)
    optimizer = OPTIMIZERS[placement.optimizer].in_torch
    by_rule = placement.optimizer != "none" and optimizer is None
    marks_states = bool(placement.sharding) or placement.master_weights or by_rule
    autocast, lora = plan.scheme == "amp", None
    if job.lora:
        lora = {"rank": job.lora.rank, "targets": plan.lora_targets, "dropout": job.lora.dropout or 0}
        lora["in_fp32"] = plan.fp32_adapters
    return Recipe(
        model=None if config else job.model,
        config=config,
        model_args={} if config else job.model_args,
        inputs=job.inputs,
        step=job.step,
        input_shape=job.input_shape,
        seq_len=job.seq_len,
        new_tokens=job.new_tokens,
        train=plan.training,
        weight_type=("float32" if config else None) if autocast else TORCH_TYPES.get(plan.width),
        autocast_type=TORCH_TYPES[plan.width] if autocast else None,
        marks_states=marks_states,
        optimizer=None if marks_states else optimizer,
        accumulates=placement.accumulates and not marks_states,
        eval_batch_size=None if job.eval_batch_size == job.batch_size else job.eval_batch_size,
        evaluates_alike=job.eval_batch_size is not None and job.eval_batch_size == job.batch_size,
        checkpointing=bool(job.gradient_checkpointing),
        attention=choose_attention(
            plan, str(fields.get("attn_implementation") or fields.get("_attn_implementation") or "")
        ),
        loss="none" if job.loss == "none" else None,
        lora=lora,
        before_torch_2=plan.before("torch", (2,)),
    )


def _note_unused_keys(plan: Plan, config: dict[str, Any] | None) -> None:
    job, note = plan.job, plan.notes.assumptions.append
    if job.inputs and (job.input_shape or job.seq_len):
        note("`inputs` makes the batch, so input_shape and seq_len are not used")
    if job.input_shape and job.seq_len and not job.inputs and config is None:
        note("input_shape makes the batch; seq_len is only for a decoder of `transformers`")


def _note_unmodelled(plan: Plan, config: dict[str, Any]) -> None:
    job = plan.job
    settings = {
        "quantization": job.quantization or (config.get("quantization_config") and "in the config"),
        "tensor_parallel": (job.tensor_parallel or 1) > 1 and job.tensor_parallel,
        "pipeline_parallel": (job.pipeline_parallel or 1) > 1 and job.pipeline_parallel,
        # A `step` computes the loss in its own way, and that is traced.
        "loss": job.loss in ("chunked", "fused") and not job.step and plan.training and job.loss,
    }
    plan.notes.unmodelled += [
        f"{key} {value} is not modelled for a traced model" for key, value in settings.items() if value
    ]
