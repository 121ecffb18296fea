"""Sparse tensors in coordinate form on the GPU, each a pair of hollow tensors: its indices and its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..device import Kind
from ..hollow import convert, leaves
from .ledger import HOST, sparse_parts

if TYPE_CHECKING:
    from .device import ScriptDevice

BUILDERS = {"_sparse_coo_tensor_with_dims_and_tensors"}
# Their result has at most the entries of their sparse operands together.
_SPARSE_RESULT = {"_to_copy", "clone", "_coalesce", "add", "sub", "mul", "div", "neg", "sparse_mask"}
_DENSE_RESULT = {"mm", "addmm", "_sparse_addmm", "bmm", "mv", "_to_dense"}
_DESCRIPTIONS = {"_nnz", "sparse_dim", "dense_dim", "is_coalesced"}


def run(device: ScriptDevice, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
    """Returns NotImplemented for an operation that stays on the host, or whose result has no known size."""
    if kind.name in BUILDERS or kind.name in _DESCRIPTIONS:
        return op(*args, **kwargs)
    tensors = list(leaves(args))
    if all(device.gpu_of(each) is HOST for each in tensors) and not isinstance(device.call.target, int):
        return NotImplemented
    sparse = [each for each in tensors if each.is_sparse]
    if kind.writes:
        for tensor in leaves(args[0]):
            device.forget(tensor)
        return args[0] if op._schema.returns else None
    if kind.name in _DENSE_RESULT or (kind.name in ("add", "sub") and len(sparse) < len(tensors)):
        gpu = next(gpu for gpu in map(device.gpu_of, tensors) if gpu is not HOST)

        def dense(tensor: Any) -> Any:
            return device.empty(tensor.shape, tensor.dtype, gpu, mapped=True) if tensor.is_sparse else tensor

        operands = convert(args, torch.Tensor, dense)
        stand_in = {"_sparse_addmm": torch.ops.aten.addmm, "_to_dense": lambda tensor, *_: tensor.clone()}
        with device:
            return stand_in.get(kind.name, op)(*operands, **kwargs)
    if kind.name in _SPARSE_RESULT:
        indices, values = zip(*map(sparse_parts, sparse))  # noqa: B905
        with device:
            joined = torch.cat(indices, dim=1), torch.cat(values).to(kwargs.get("dtype") or sparse[0].dtype)
        result = torch.ops.aten._sparse_coo_tensor_unsafe(*joined, sparse[0].shape)
        return result._coalesced_(kind.name == "_coalesce" or (len(sparse) == 1 and sparse[0].is_coalesced()))
    return NotImplemented
