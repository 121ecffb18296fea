"""Hollow tensors: ordinary CPU tensors over address space that is never touched, so they cost no memory.

Libraries treat them as real, and take the paths that they take in a real run. torch's own FakeTensor is recognised
by `transformers`, which then builds attention masks that a real run skips.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_META = torch.device("meta")
_SCALARS = {int, float, bool, str, type(None), torch.dtype}


class Layout(NamedTuple):
    """All that a kernel's choice of outputs depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return _span(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return int(self.span * self.dtype.itemsize)

    def on_meta(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=_META)


@cache
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * strides[axis] for axis, size in enumerate(shape))


def hollow(layout: Layout) -> tuple[Any, mmap.mmap]:
    """A tensor that reads as zeros, and the region under it, which lives as long as the tensor's storage."""
    # An empty tensor gets one element, so that it too has an address of its own.
    region = mmap.mmap(
        -1, layout.nbytes or layout.dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    )
    return torch.frombuffer(region, dtype=layout.dtype).as_strided_(layout.shape, layout.strides), region


def leaves(value: Any, kind: Any = torch.Tensor) -> Iterator[Any]:
    """Every `kind` in nested tuples, lists and mappings."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, kind):
                yield item
            elif type(item) not in _SCALARS:
                yield from leaves(item, kind)
    elif isinstance(value, Mapping):
        yield from leaves(list(value.values()), kind)


def convert(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with every `kind` in it changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: convert(item, kind, change) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(convert(item, kind, change) for item in value)
    return value


def as_meta(value: Any) -> Any:
    """`value` with a meta tensor of the same layout in each tensor's place."""
    return convert(value, torch.Tensor, lambda tensor: Layout.of(tensor).on_meta())


def _signature(value: Any) -> Any:
    if type(value) in _SCALARS:
        # 1, 1.0 and True are equal, but promote differently.
        return type(value), value
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (tuple, list)):
        return tuple(map(_signature, value))
    return None if isinstance(value, torch._C.Generator) else value


_known_layouts: dict[Any, Any] = {}


def output_layouts(op: Any, rule: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `op` returns, with a Layout for each tensor. `rule` works that out on meta tensors, once for each shape."""
    key = op, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())), torch.get_default_dtype()
    if key not in _known_layouts:
        meta_args, meta_kwargs = as_meta((args, kwargs))
        if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
            meta_kwargs["device"] = _META
        if "generator" in meta_kwargs:
            meta_kwargs["generator"] = None
        _known_layouts[key] = convert(rule(*meta_args, **meta_kwargs), torch.Tensor, Layout.of)
    return _known_layouts[key]
