"""The changes that could shrink a job, in order of how little they change its results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gpuprobe.job.spec import Job

Settings = dict[str, Any]
_T = TypeVar("_T")

_STAGES = ("zero1", "zero2", "zero3")
_LORA = {"rank": 16, "targets": ["all-linear"]}
_WHOLE_PRECISION = (None, "fp32")


class Change(NamedTuple):
    # Job keys and their values, as a job file has them.
    settings: Settings
    summary: str

    def __or__(self, other: Change) -> Change:
        return Change(self.settings | other.settings, "; ".join(filter(None, (self.summary, other.summary))))


RECOMPUTE = Change({"gradient_checkpointing": True}, "recompute activations in the backward pass")


def remedies(job: Job, *, has_bf16: bool) -> Iterator[list[Change]]:
    """Each remedy as its degrees, mildest first."""
    if job.trains and job.batch_size and (job.eval_batch_size or 0) > job.batch_size:
        yield [Change({"eval_batch_size": job.batch_size}, "evaluate at the training batch size")]
    if job.trains and not job.gradient_checkpointing:
        yield [RECOMPUTE]
    if job.allocator != "expandable":
        yield [Change({"allocator": "expandable"}, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")]
    if job.attention == "eager":
        yield [Change({"attention": "sdpa"}, "use a fused attention kernel")]
    if job.trains and job.loss in (None, "full", "chunked"):
        yield [Change({"loss": "fused"}, "fuse the loss with the output layer")]
    half = "bf16" if has_bf16 else "fp16"
    for degrees in _for_training(job, half) if job.trains else _for_inference(job, half):
        if degrees:
            yield degrees


def _for_training(job: Job, half: str) -> Iterator[list[Change]]:
    if job.world_size > 1 and job.sharding != "fsdp":
        stages = _after(job.sharding, _STAGES)
        yield [Change(sharded(job, stage), f"shard with ZeRO {stage[-1]}") for stage in stages]
    if job.optimizer in (None, "adam", "adamw"):
        yield [Change({"optimizer": "adamw-8bit"}, "keep the optimizer's state in 8 bits")]
    if "optimizer" not in job.offload and job.lora is None and job.optimizer != "none":
        usual = {} if job.sharding in (*_STAGES, "fsdp") else sharded(job, "zero2")
        ways = [usual] + [sharded(job, "zero3")] * (job.sharding not in ("zero3", "fsdp"))
        yield [
            Change(way | {"offload": [*job.offload, "optimizer"]}, "keep the optimizer in host memory") for way in ways
        ]
    if job.precision != f"pure-{half}":
        autocast = [Change({"precision": f"amp-{half}"}, f"compute in {half}")] * (job.precision in _WHOLE_PRECISION)
        # Training in fp16 alone underflows, so only frozen weights are moved to it.
        pure = [Change({"precision": f"pure-{half}"}, f"keep the weights in {half}")] * bool(half == "bf16" or job.lora)
        yield autocast + pure
    if job.lora is None:
        yield [Change({"lora": _LORA, "precision": half}, f"train LoRA adapters over a frozen {half} model")]
    if job.quantization != "nf4-dq":
        adapters = {} if job.lora else {"lora": _LORA, "precision": half}
        yield [Change(adapters | {"quantization": "nf4-dq"}, "train adapters over a 4-bit model (QLoRA)")]


def sharded(job: Job, sharding: str) -> Settings:
    """Sharding libraries train on 32-bit master weights, whatever type the model was loaded in."""
    scheme, _, half = (job.precision or "").partition("-")
    if scheme in ("pure", "amp") and job.lora is None and job.sharding in (None, "ddp"):
        return {"sharding": sharding, "precision": f"mixed-{half}"}
    return {"sharding": sharding}


def _for_inference(job: Job, half: str) -> Iterator[list[Change]]:
    if job.precision in _WHOLE_PRECISION:
        yield [Change({"precision": half}, f"keep the weights in {half}")]
    if job.quantization in (None, "int8"):
        lighter = _after(job.quantization, ("int8", "nf4"))
        yield [Change({"quantization": name}, f"quantize the weights to {name}") for name in lighter]


def _after(current: object, ladder: Sequence[_T]) -> Sequence[_T]:
    return ladder[ladder.index(current) + 1 :] if current in ladder else ladder
