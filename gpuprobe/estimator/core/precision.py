"""What a job's `precision` means, given how it trains."""

from __future__ import annotations

from gpuprobe.estimator.core.states import DEEPSPEED
from gpuprobe.job.spec import Job, Sharding

# torch's name for a type, as a config gives it -> a job's.
SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MEANINGS = {"amp": "autocast over fp32 weights", "mixed": "16-bit weights with an fp32 master copy"}


def in_full(precision: str, job: Job, training: bool, sharding: Sharding | None, notes: list[str]) -> str:
    """`fp32`, or a scheme and a 16-bit type."""
    scheme, _, width = precision.rpartition("-")
    trains_weights = training and not job.lora
    if scheme == "pure" and trains_weights and sharding in DEEPSPEED:
        notes.append(f"precision {precision} is taken as mixed-{width}: DeepSpeed keeps an fp32 master copy")
        return f"mixed-{width}"
    if scheme or width == "fp32":
        return precision
    if not trains_weights:
        return f"pure-{width}"
    scheme = "amp" if sharding in (None, "ddp") else "mixed"
    notes.append(f"precision {precision} is taken as {scheme}-{width}: {_MEANINGS[scheme]}")
    return f"{scheme}-{width}"
