"""Changes a built model as the job's keys ask: checkpointing and attention."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .pretrained import implementation, is_pretrained


def blocks(model: Any) -> list[Any]:
    """The outermost runs of like modules: a transformer's layers, or the residual blocks of a ResNet."""
    found = []
    is_list = isinstance(model, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    kinds = [type(child) for child in model.children()]
    for child in model.children():
        is_block = is_list and kinds.count(type(child)) > 1 and next(child.children(), None) is not None
        # A stage is a list of blocks, and a ModuleList cannot be called.
        inner = blocks(child) if not is_block or isinstance(child, (nn.Sequential, nn.ModuleList)) else []
        found += inner or ([child] if is_block and not isinstance(child, nn.ModuleList) else [])
    return found


def checkpoint_activations(model: Any) -> str | None:
    """Returns how it was done, or None when the model offers no place for it."""
    if is_pretrained(model) and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return "checkpointing by the model's gradient_checkpointing_enable()"
    if hasattr(model, "set_grad_checkpointing"):
        try:
            model.set_grad_checkpointing(True)
        except AssertionError:  # timm's way to say that this model has none
            pass
        else:
            return "checkpointing by the model's set_grad_checkpointing()"
    if not (found := blocks(model)):
        return None
    for block in found:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    usual = Counter(type(block).__name__ for block in found).most_common(1)[0][0]
    return f"checkpointing around each of the model's {len(found)} repeated blocks, such as {usual}"


def choose_attention(model: Any, attention: str) -> None:
    if is_pretrained(model) and hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation(implementation(type(model), attention))
    elif attention == "eager":
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
