"""`DataParallel`'s copies between GPUs, as plain moves. Each replica's memory then counts on its own GPU."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch.nn.parallel import comm


def _broadcast(tensors: Any, devices: Any, buffer_size: int = 0) -> list[list[Any]]:
    return [[tensor.detach().to(gpu) for tensor in tensors] for gpu in devices]


def _reduce(replicas: Any, destination: Any = None, buffer_size: int = 0) -> tuple[Any, ...]:
    sums = []
    for first, *others in zip(*replicas):  # noqa: B905
        sums.append(first.to(destination, copy=True))
        for other in others:
            sums[-1].add_(other.to(destination))
    return tuple(sums)


def _scatter(tensor: Any, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None) -> tuple[Any, ...]:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(gpu) for chunk, gpu in zip(chunks, devices))  # noqa: B905


def _gather(tensors: Any, dim: int = 0, destination: Any = None) -> Any:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    return tensors[0].new_empty(shape, device="cpu" if destination == -1 else destination)


def _apply_in_order(modules: Any, inputs: Any, keywords: Any = None, devices: Any = None) -> list[Any]:
    """torch gives each replica a thread. One after another, they take the same memory on each GPU."""
    outputs = []
    for index, module in enumerate(modules):
        arguments = inputs[index] if isinstance(inputs[index], (list, tuple)) else (inputs[index],)
        with torch.cuda.device(devices[index] if devices else None):
            outputs.append(module(*arguments, **(keywords[index] if keywords else {})))
    return outputs


def install() -> None:
    comm.broadcast_coalesced, comm.reduce_add_coalesced = _broadcast, _reduce
    comm.scatter, comm.gather = _scatter, _gather
    importlib.import_module("torch.nn.parallel.data_parallel").parallel_apply = _apply_in_order  # type: ignore[attr-defined]
