"""How each framework, and each release of it, runs the same architecture."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.core.likely_error import DRIFT
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.versions import is_at_least

# The release of transformers that the tests compare every family with.
_CHECKED_RELEASE = (5, 27)
# Allowances, from the worst comparisons with releases 4.57 to 5.20: for mixtures of experts, and for Falcon and T5.
_EXPERTS_DRIFT, _OLD_KERNEL_DRIFT = 0.8, 0.6
# No older release has been compared, and public reports from that time miss by more, for causes that are not known.
_OLDEST_COMPARED, _UNCOMPARED_DRIFT = (4, 57), 2 * DRIFT


class Profile(Struct, frozen=True, kw_only=True):
    name: Literal["transformers", "litgpt"]
    # The KV cache grows by concatenation, or is allocated whole at the start.
    grows_cache: bool = True
    # Whether the last token's cache stays alive while the next one's is built.
    copies_cache: bool = False
    trims_cache_to_window: bool = True
    # Whether a prompt gets logits for every position, when only the last is sampled.
    all_logits: bool = False
    fp32_logits: bool = False
    # Whether the loss copies the logits to shift them by a token.
    shifts_logits: bool = False
    widens_loss: bool = True
    # Whether sdpa is given shared keys and values as they are, not repeated for each head.
    shares_kv: bool = True
    # Before torch 2.14, only the flash kernel took them. A job that names no torch may well run such a release.
    always_fuses_shared_kv: bool = False
    fp32_adapters: bool = True
    # Whether the experts are two 3-D weights, which bitsandbytes does not quantize and LoRA merges into.
    stacks_experts: bool = True
    quantizes_head: bool = False
    # Whether it is LitGPT from before its first release, which ran the longest sample once, at the start.
    early_litgpt: bool = False
    # Before 2.2, torch's mean kept its input for the backward pass.
    mean_keeps_input: bool = False
    # Before 0.43, bitsandbytes unpacked 4-bit weights to fp16 whatever the model's type.
    unpacks_to_fp16: bool = False
    # Before 0.43.2, it stored each 4-bit layer's input on the autograd node, where the backward pass does not free it.
    # https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.43.1/bitsandbytes/autograd/_functions.py
    keeps_4bit_inputs: bool = False


def profile_of(framework: str, plan: Plan) -> Profile:
    if framework == "litgpt":
        profile = Profile(
            name="litgpt", grows_cache=False, all_logits=True, widens_loss=False, shares_kv=False,
            fp32_adapters=False, stacks_experts=False, quantizes_head=True,
            # LitGPT had no version number then, and every release of it needs torch 2.2.
            early_litgpt=plan.before("torch", (2, 2)),
        )  # fmt: skip
    else:
        profile = Profile(
            name="transformers",
            copies_cache=plan.before("transformers", (4, 42)),
            fp32_adapters=plan.fp32_adapters,
            all_logits=plan.before("transformers", (4, 45)),
            fp32_logits=plan.before("transformers", (4, 46)),
            shifts_logits=plan.before("transformers", (4, 49)),
            shares_kv=not plan.before("transformers", (4, 54)) and not plan.before("torch", (2, 5)),
            trims_cache_to_window=not plan.before("transformers", (4, 56)),
            stacks_experts=not plan.before("transformers", (5,)),
        )
    return replace(
        profile,
        always_fuses_shared_kv=is_at_least(plan.versions.get("torch"), (2, 14)),
        mean_keeps_input=plan.before("torch", (2, 2)),
        unpacks_to_fp16=plan.before("bitsandbytes", (0, 43)),
        keeps_4bit_inputs=plan.before("bitsandbytes", (0, 43, 2)),
    )


def as_built(a: Architecture, profile: Profile, plan: Plan) -> Architecture:
    """The architecture as this framework, at the job's release, implements it."""
    if profile.name != "transformers" or not plan.before("transformers", a.rotary_tables_until):
        a = replace(a, rotary_tables_until=())
    if profile.name == "transformers":
        return _as_released(a, plan)
    activation = "gelu" if "gelu" in a.activation else a.activation
    a = replace(a, fused_qkv=True, activation=activation, stores_mask=False, sdpa_since=(0,), has_flash=True)
    # RMSNorm stayed in the model's type until https://github.com/Lightning-AI/litgpt/commit/6178c7cc58
    norm = "narrow" if a.norm == "rms" and profile.early_litgpt else a.norm
    a = replace(a, tied=False, fused_gate=False, norm=norm, use_cache=False, holds_attention=True, always_masks=False)
    return replace(a, embedding_dropout=False, attention_dropout=False, residual_dropout=False)


def drift(a: Architecture, profile: Profile, plan: Plan) -> float:
    """The share by which activations may differ, under another release than the one that the tests check."""
    version = plan.versions.get(profile.name)
    if is_at_least(version, _CHECKED_RELEASE):
        return 0.0
    share = _EXPERTS_DRIFT if a.experts else _OLD_KERNEL_DRIFT if a.masks_bias or a.broadcasts_keys else DRIFT
    share = max(share, _UNCOMPARED_DRIFT) if plan.before("transformers", _OLDEST_COMPARED) else share
    # An unnamed release is as likely as not a current one.
    return share if version or profile.early_litgpt else share / 2


def _as_released(a: Architecture, plan: Plan) -> Architecture:
    if a.relative_buckets and a.sdpa_since and plan.before("transformers", a.sdpa_since):  # T5
        return replace(a, masks_bias=True, widens="softmax")
    broadcasts = plan.before("transformers", (5, 25)) and not plan.before("transformers", (5,))
    return replace(a, broadcasts_keys=True) if a.always_masks and a.kv_heads == 1 and broadcasts else a  # Falcon
