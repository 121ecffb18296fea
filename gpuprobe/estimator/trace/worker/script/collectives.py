"""Collective operations on hollow tensors, which must not copy their data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..hollow import Layout, convert, leaves
from ..values import worth_computing

if TYPE_CHECKING:
    from .device import ScriptDevice

# A shorter run of numbers could be a tensor's shape.
_FEWEST_POSITIONS = 16


def run(device: ScriptDevice, op: Any, args: Any, kwargs: Any) -> Any:
    """Runs one of c10d's operations. Its first argument is written to, and its second, if it has tensors, is read."""
    written = list(leaves(args[0]))
    read = list(leaves(args[1:2])) or written
    is_small = all(worth_computing(Layout.of(tensor)) for tensor in written + read)
    known = is_small and all(map(device.known, read))
    # The fake group's own copying refuses shapes that NCCL takes, such as a flat output for rows.
    result = op(*args, **kwargs) if is_small and read is written else _without_data(op, args, kwargs)
    if is_small and read is not written:
        _receive(op._schema.name, written, read)
    for tensor in written:
        if not known:
            device.forget(tensor)
        elif (block := device.ledger.find(tensor)) and not block.is_weight:
            block.known = block.known or tensor.numel() * tensor.element_size() == block.nbytes
    return result


def _without_data(op: Any, args: Any, kwargs: Any) -> Any:
    originals = {}

    def emptied(tensor: Any) -> Any:
        stand_in = tensor.new_empty(0)
        originals[stand_in] = tensor
        return stand_in

    # All-to-all's sizes would not add up to an empty tensor.
    rest: list[Any] = [[] if isinstance(each, list) and not any(True for _ in leaves(each)) else each for each in args]
    return convert(op(*convert(rest, torch.Tensor, emptied), **kwargs), torch.Tensor, originals.__getitem__)


def _receive(name: str, written: list[Any], read: list[Any]) -> None:
    """Every rank is taken to send what this one does."""
    if "tensor_coalesced" in name:  # Several collectives in one call.
        for target, source in zip(written, read):  # noqa: B905
            _receive(name.replace("coalesced", ""), [target], [source])
        return
    sent = torch.cat([tensor.reshape(-1) for tensor in read])
    if not sent.numel():
        return
    ranks = -(-sum(tensor.numel() for tensor in written) // len(sent))
    received = sent.repeat(ranks, 1)
    if "gather" in name and _are_positions(read[0]):
        # Under sequence parallelism, each rank has the next part of the sequence.
        received += torch.arange(ranks)[:, None] * read[0].shape[-1]
    sizes = [tensor.numel() for tensor in written]
    for tensor, part in zip(written, received.view(-1)[: sum(sizes)].split(sizes)):  # noqa: B905
        tensor.copy_(part.view(tensor.shape))


def _are_positions(tensor: Any) -> bool:
    is_long_row = tensor.dtype == torch.long and tensor.dim() and tensor.shape[-1] >= _FEWEST_POSITIONS
    return bool(is_long_row and (tensor.diff() == 1).all())
