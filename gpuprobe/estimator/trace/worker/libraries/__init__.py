"""Memory rules for libraries whose kernels need a GPU.

A library's own Python runs as it would on the card. A rule stands in only for its native code, by making the
allocations that the native code makes.
"""

from __future__ import annotations

from ..script.session import Session
from . import (
    bitsandbytes,
    custom_ops,
    deepspeed,
    diffusers,
    extensions,
    flash_attn,
    gptq,
    hub_kernels,
    hub_layers,
    liger,
    mamba,
    triton,
    vllm_client,
    vllm_engine,
    xformers,
)

_RULES = (
    custom_ops, extensions, triton, bitsandbytes, deepspeed, diffusers, flash_attn, gptq, hub_kernels, hub_layers,
    liger, mamba, vllm_client, vllm_engine, xformers,
)  # fmt: skip


def install(session: Session) -> None:
    """Sets each rule to take effect when the script imports its library."""
    for rules in _RULES:
        rules.install(session)
