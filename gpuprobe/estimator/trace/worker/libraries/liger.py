"""Liger. Its kernels are Triton's, and only its fused experts size a tensor by what a kernel computed.

https://github.com/linkedin/Liger-Kernel/blob/v0.8.7/src/liger_kernel/ops/fused_moe.py
"""

from __future__ import annotations

from typing import Any

import torch

from ..script.imports import after_import
from ..script.session import Session


def install(session: Session) -> None:
    after_import("liger_kernel.ops.fused_moe", _bound_tiles)


def _bound_tiles(fused_moe: Any) -> None:
    def routing_metadata(choices: Any, experts: int, block_m_token: int = fused_moe.BLOCK_M_TOKEN) -> Any:
        routed = choices.numel()
        # At most, each expert leaves one tile part empty.
        tiles = routed // block_m_token + experts
        sizes = experts, experts + 1, routed, routed, routed, tiles, tiles
        return tuple(choices.new_empty(size, dtype=torch.int32) for size in sizes)

    fused_moe.compute_routing_metadata = routing_metadata
