"""How each framework, and each release of it, runs the same architecture."""

from __future__ import annotations

import os
import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.config.architecture import Architecture, Version
from gpuprobe.job.spec import Job

_CURRENT: Version = (10**9,)
_INSTALLED = ("torch", "transformers", "bitsandbytes")


class Profile(Struct, frozen=True, kw_only=True):
    name: Literal["transformers", "litgpt", "vllm"]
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
    # Before 2.2, torch's mean kept its input for the backward pass.
    mean_keeps_input: bool = False
    # Before 0.43, bitsandbytes kept each 4-bit layer's input, and unpacked to fp16 whatever the model's type.
    early_bitsandbytes: bool = False


def release(versions: dict[str, str], library: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", versions[library]))) if library in versions else _CURRENT


def profile_of(framework: str, versions: dict[str, str]) -> Profile:
    library = release(versions, "transformers")
    if framework == "litgpt":
        profile = Profile(
            name="litgpt", grows_cache=False, all_logits=True, widens_loss=False, shares_kv=False,
            fp32_adapters=False, stacks_experts=False, quantizes_head=True,
        )  # fmt: skip
    elif framework == "vllm":
        profile = Profile(name="vllm", grows_cache=False, fp32_adapters=False, stacks_experts=False)
    else:
        profile = Profile(
            name="transformers",
            copies_cache=library < (4, 42),
            fp32_adapters=library >= (4, 43),
            all_logits=library < (4, 45),
            fp32_logits=library < (4, 46),
            shifts_logits=library < (4, 49),
            shares_kv=library >= (4, 54) and release(versions, "torch") >= (2, 5),
            trims_cache_to_window=library >= (4, 56),
            stacks_experts=library >= (5,),
        )
    return replace(
        profile,
        always_fuses_shared_kv="torch" in versions and release(versions, "torch") >= (2, 14),
        mean_keeps_input=release(versions, "torch") < (2, 2),
        early_bitsandbytes=release(versions, "bitsandbytes") < (0, 43),
    )


def as_built(a: Architecture, profile: Profile, versions: dict[str, str]) -> Architecture:
    """A family's code differs by release, and LitGPT and vLLM have their own."""
    if profile.name != "transformers" or release(versions, "transformers") >= a.rotary_tables_until:
        a = replace(a, rotary_tables_until=())
    if profile.name == "transformers":
        return _as_released(a, release(versions, "transformers"))
    activation = "gelu" if "gelu" in a.activation else a.activation
    a = replace(a, fused_qkv=True, activation=activation, stores_mask=False, sdpa_since=(0,), has_flash=True)
    a = replace(a, always_masks=False)
    if profile.name == "vllm":
        return replace(a, alibi=False, fused_gate=a.gated, norm=a.norm if a.norm == "layer" else "fused", window=0)
    # LitGPT's RMSNorm stayed in the model's type until the time of torch 2.2.
    norm = "narrow" if a.norm == "rms" and release(versions, "torch") < (2, 2) else a.norm
    a = replace(a, tied=False, fused_gate=False, norm=norm, use_cache=False, holds_attention=True)
    return replace(a, embedding_dropout=False, attention_dropout=False, residual_dropout=False)


def _as_released(a: Architecture, library: Version) -> Architecture:
    if a.relative_buckets and a.sdpa_since and library < a.sdpa_since:  # T5
        return replace(a, masks_bias=True, widens="softmax")
    if a.always_masks and a.kv_heads == 1 and (5,) <= library < (5, 25):  # Falcon
        return replace(a, broadcasts_keys=True)
    return a


def installed_versions(job: Job) -> dict[str, str]:
    """What is installed beside the job's interpreter, read from folder names: running it would take seconds."""
    if not job.python:
        return {}
    import glob
    import shutil

    python = shutil.which(job.python) or job.python
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    versions = {}
    for path in sorted(glob.glob(f"{prefix}/lib/python3*/*-packages/[tb]*.dist-info")):
        match = re.fullmatch(r"(\w+)-(\d+(?:\.\d+)*).*?(?:\+cu(\d+)(\d))?\.dist-info", os.path.basename(path))
        if match and match[1] in _INSTALLED:
            versions[match[1]] = match[2]
            if match[1] == "torch" and match[3] and "torch" not in job.versions:
                versions["cuda"] = f"{match[3]}.{match[4]}"
    return versions
