"""The Hub's kernels for transformers' MXFP4 experts, which stay packed at 4 bits a weight.

https://github.com/huggingface/kernels-community/tree/40d4194f48b6775c4be4776ed08035fabb0e758f/gpt-oss-triton-kernels
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from .extensions import StandIn, allocates_nothing

# 32 weights of 4 bits share a scale.
_BLOCK_BYTES = 16


class _Packed:
    """The kernels' wrapper of a tensor. transformers sets `shape` to that of the unpacked weights."""

    def __init__(self, data: Any, dtype: Any = None) -> None:
        self.shape = data.shape
        self.storage = SimpleNamespace(data=data, layout=SimpleNamespace(unswizzle_data=lambda same: same))


def kernels(name: str) -> StandIn:
    def part(module: str, **rules: Any) -> StandIn:
        return StandIn(f"{name}.{module}", **rules)

    return StandIn(
        name,
        tensor=part("tensor", FP4=None, wrap_torch_tensor=_Packed, convert_layout=_convert_layout),
        tensor_details=part(
            "tensor_details",
            layout=part("layout", StridedLayout=None, make_default_matmul_mxfp4_w_layout=lambda **_: ("tiled", {})),
        ),
        routing=part("routing", routing=_route),
        swiglu=part("swiglu"),
        matmul_ogs=part(
            "matmul_ogs",
            matmul_ogs=_matmul,
            PrecisionConfig=SimpleNamespace,
            FusedActivation=lambda function, arguments, reduction: reduction,
            **dict.fromkeys(("FlexCtx", "InFlexData", "FnSpecs"), allocates_nothing),
        ),
    )


def _convert_layout(packed: _Packed, layout: Any) -> _Packed:
    """The weights are copied into the card's tiles. Their scales stay as they are."""
    return _Packed(packed.storage.data.clone()) if layout else packed


def _route(logits: Any, active: int) -> Any:
    routed = len(logits) * active
    gather, scatter = (logits.new_empty(routed, dtype=torch.int32) for _ in range(2))
    return SimpleNamespace(gate_scal=logits.new_empty(routed), n_expts_act=active), gather, scatter


def _matmul(source: Any, weight: _Packed, bias: Any, routing: Any, fused_activation: int = 1, **options: Any) -> Any:
    """One row for each expert that a token goes to. Scattering then sums a token's rows."""
    rows = source.new_empty(len(routing.gate_scal), weight.shape[-1] // fused_activation)
    if options.get("scatter_indx") is None:
        return rows
    return source.new_empty(len(rows) // routing.n_expts_act, rows.shape[1])


def as_stored(tensors: dict[str, Any]) -> dict[str, Any]:
    """A state dict as its checkpoint holds it: each packed matrix of experts as blocks of 32 weights, and scales."""
    stored = dict(tensors)
    for name, packed in tensors.items():
        if name.endswith(("gate_up_proj", "down_proj")) and packed.dtype == torch.uint8:
            blocks = stored[f"{name}_blocks"] = stored.pop(name).flatten(2).unflatten(-1, (-1, _BLOCK_BYTES))
            stored[f"{name}_scales"] = blocks.new_empty(blocks.shape[:-1])
    return stored
