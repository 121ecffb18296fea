"""Layers from the Hugging Face Hub that transformers puts in place of a model's own, when it loads one onto a GPU.

https://github.com/huggingface/kernels-community/tree/40d4194f48b6775c4be4776ed08035fabb0e758f
"""

from __future__ import annotations

import importlib.util
from functools import cache, partial
from typing import Any

import torch

from ..script.external.patching import replaces
from ..script.imports import after_import
from ..script.session import Session
from . import mamba

# A model's own code for these keeps about what the kernel keeps, and takes a few more temporaries.
_LIKE_THEIR_OWN = (
    "activation", "rotary", "aiter-rope", "recurrent_", "causal_conv1d", "RMSNormGated", "state_update", "megablocks",
)  # fmt: skip
# Repository -> the package that a model's own code calls for the same kernels, if it is installed.
_PACKAGES = {"fla": "fla", "mamba-ssm": "mamba_ssm"}


def install(session: Session) -> None:
    # The module has moved between releases.
    for name in ("kernels._internals.layer.layer", "kernels.layer.layer", "kernels.layer"):
        after_import(name, lambda module: replaces(module, "_get_layer_memoize")(partial(_find_layer, session)))
    after_import("kernels._versions", lambda module: replaces(module, "select_revision_or_version")(_revision))


def _revision(select: Any, *args: Any, **options: Any) -> Any:
    """Only the Hub knows a version's commit, and it is asked even to name a layer in the log."""
    try:
        return select(*args, **options)
    except (OSError, ValueError):
        return f"v{options.get('version')}"


@cache
def _find_layer(session: Session, load: Any, repository: Any, own_class: Any) -> Any:
    """The class whose `forward` a module of `own_class` is given."""
    source = getattr(repository, "_repo_id", "")
    layer = getattr(repository, "layer_name", None) or repository.func_name
    if layer in _LAYERS:
        return _LAYERS[layer]
    name, package = f"{source}:{layer}", _PACKAGES.get(source.rpartition("/")[2])
    if any(part in name for part in _LIKE_THEIR_OWN) or (package and importlib.util.find_spec(package)):
        return _layer_of(own_class.forward)
    try:
        return load(repository, own_class)
    except Exception:
        session.leave_out(f"the Hub's kernel {name}, which is not downloaded and has no memory rule")
        return _layer_of(own_class.forward)


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    """Liger's keeps its input and one number a row, and writes its gradient over the one that it is given."""

    @staticmethod
    def forward(ctx: Any, source: Any, weight: Any) -> Any:
        ctx.save_for_backward(source.contiguous(), weight, source.new_empty(source.shape[:-1], dtype=torch.float32))
        return source.new_empty(source.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient.contiguous(), torch.empty_like(ctx.saved_tensors[1])


class _RmsNormLayer(torch.nn.Module):  # type: ignore[misc]
    can_torch_compile = True

    def forward(self, hidden_states: Any) -> Any:
        return _RmsNorm.apply(hidden_states, self.weight)


class _GatedDeltaRule(torch.autograd.Function):  # type: ignore[misc]
    """fla/ops/gated_delta_rule/chunk.py. It keeps one square matrix a chunk, and makes each chunk's state again."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, gate: Any, beta: Any, chunk: int) -> Any:
        normalized = query.new_empty(query.shape), key.new_empty(key.shape)
        ctx.save_for_backward(*normalized, value.contiguous(), gate, beta, key.new_empty(*value.shape[:3], chunk))
        ctx.chunk = chunk
        _scratch = _chunk_scratch(key, value, chunk)
        return value.new_empty(value.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        *inputs, _ = ctx.saved_tensors
        # The forward pass's temporaries, and a gradient for each.
        _scratch = [_chunk_scratch(inputs[1], inputs[2], ctx.chunk) for _ in range(2)]
        return *(each.new_empty(each.shape) for each in inputs), None


def _chunk_scratch(key: Any, value: Any, chunk: int) -> list[Any]:
    """Transformed keys, transformed and corrected values, and the state at the start of each chunk."""
    batch, length, heads, width = value.shape
    states = batch, -(-length // chunk), heads, key.shape[3], width
    return [
        value.new_empty(shape) for shape in ((batch, length, heads, key.shape[3]), value.shape, value.shape, states)
    ]


class _GatedDeltaRuleLayer(torch.nn.Module):  # type: ignore[misc]
    can_torch_compile = True

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        g: Any,
        beta: Any,
        chunk_size: int = 64,
        initial_state: Any = None,
        output_final_state: bool = False,
        **_: Any,
    ) -> Any:
        shape = len(value), value.shape[2], key.shape[3], value.shape[3]
        state = value.new_empty(shape, dtype=torch.float32) if output_final_state else None
        return _GatedDeltaRule.apply(query, key, value, g, beta, chunk_size), state


def _layer_of(forward: Any) -> Any:
    return type("Layer", (torch.nn.Module,), {"can_torch_compile": True, "forward": forward})


def _without_self(function: Any) -> Any:
    return lambda _, *args, **options: function(*args, **options)


_LAYERS = {
    "LigerRMSNorm": _RmsNormLayer,
    "chunk_gated_delta_rule": _GatedDeltaRuleLayer,
    **{name: _layer_of(_without_self(mamba.FUNCTIONS[name])) for name in mamba.FUNCTIONS if name.startswith("mamba")},
}
