"""Collective operations on hollow tensors, which must not copy their data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..hollow import Layout, convert, leaves
from ..values import worth_computing

if TYPE_CHECKING:
    from .device import ScriptDevice


def run(device: ScriptDevice, op: Any, args: Any, kwargs: Any) -> Any:
    """Runs one of c10d's operations. Its first argument is written to, and its second, if it has tensors, is read."""
    written = list(leaves(args[0]))
    read = list(leaves(args[1:2])) or written
    known = all(map(device.known, read))
    if all(worth_computing(Layout.of(tensor)) for tensor in written + read):
        result = op(*args, **kwargs)
    else:
        known = False
        originals = {}

        def emptied(tensor: Any) -> Any:
            stand_in = tensor.new_empty(0)
            originals[stand_in] = tensor
            return stand_in

        # All-to-all's sizes would not add up to an empty tensor.
        rest: list[Any] = [
            [] if isinstance(each, list) and not any(True for _ in leaves(each)) else each for each in args
        ]
        result = convert(op(*convert(rest, torch.Tensor, emptied), **kwargs), torch.Tensor, originals.__getitem__)
    for tensor in written:
        if not known:
            device.forget(tensor)
        elif (block := device.ledger.find(tensor)) and not block.is_weight:
            block.known = block.known or tensor.numel() * tensor.element_size() == block.nbytes
    return result
