"""What an estimate from a config assumes about the job's loop and libraries, in the words that the user sees."""

from __future__ import annotations

from collections.abc import Iterator

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.settings import NF4, Settings
from gpuprobe.estimator.core.plan import Plan


def note_assumptions(plan: Plan, a: Architecture, settings: Settings) -> None:
    notes, placement = plan.notes, settings.placement
    if a.idle_tower:
        notes.assumptions.append("the inputs are text, so the vision tower is loaded but not run")
    if a.body == "encoder-decoder" and not plan.job.new_tokens:
        notes.assumptions.append("the decoder's sequence is as long as the encoder's")
    if settings.quantization in NF4 and placement.gathers_weights:
        notes.assumptions.append(
            "bnb_4bit_quant_storage is the weights' type; without that, 4-bit weights are not sharded"
        )
    if settings.profile.early_litgpt:
        notes.assumptions.append("LitGPT is as in October 2023, since its releases need torch 2.2")
    if settings.training:
        notes.assumptions += [*_about_the_loop(a, settings), *_about_the_states(settings)]
        if settings.quantization in ("int8", "gptq-int4", "awq-int4") and placement.gathers_weights:
            notes.left_out(f"{settings.quantization} under {placement.sharding}, which cannot shard integers")


def _about_the_loop(a: Architecture, settings: Settings) -> Iterator[str]:
    if settings.attention == "sdpa" and not a.image:
        yield "every sample is seq_len long, with no padding mask"
    if settings.quantization and settings.itemsize == 2 and settings.profile.name != "litgpt":
        otherwise = f"if it is, give precision amp-{'bf16' if settings.bf16 else 'fp16'}, or fp32 without autocast"
        yield f"prepare_model_for_kbit_training, which widens the rest to fp32, is not called; {otherwise}"
    if settings.loss == "full" and a.head in ("language", "masked"):
        yield "the loop keeps the model's output, with its logits, through the backward pass"
    if settings.loss in ("chunked", "fused") and settings.adapters and "head" in settings.adapters.roles:
        yield "the loss is sized as full, since lm_head has an adapter"


def _about_the_states(settings: Settings) -> Iterator[str]:
    placement = settings.placement
    if placement.deepspeed:
        yield "DeepSpeed's buckets have their default sizes, and its Adam is fused"
    if placement.clones_shard and placement.sharding in ("zero1", "zero2") and placement.offloads_optimizer:
        yield "DeepSpeed is 0.18.3 or later, which copies its shard of the weights on the card before offloading it"
    if placement.sharding == "fsdp":
        yield "FSDP wraps each layer, and fetches one ahead"
        if placement.reentrant and settings.adapters:
            yield "checkpoints are reentrant before transformers 5, so FSDP keeps each layer's input and its gradient"
        if placement.accumulates and not settings.adapters:
            yield "FSDP accumulates under no_sync, as Trainer does, so gradients are not sharded"
    if placement.optimizer == "paged-adamw":
        yield "paged-adamw's state moves to host memory when the card is full, so it is counted there"
