"""The ways to name a GPU that torch's modes do not see: `torch.cuda.FloatTensor` and its like, and generators."""

from __future__ import annotations

from typing import Any

import torch

_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _TensorType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    is_cuda, is_sparse, layout = True, False, torch.strided
    dtype: Any

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        if all(isinstance(each, int) for each in args) or isinstance(args[0], torch.Size):
            shape = args[0] if args and isinstance(args[0], torch.Size) else args or (0,)
            return torch.empty(shape, dtype=cls.dtype, device=device)
        return torch.as_tensor(args[0], dtype=cls.dtype, device=device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """A generator on the CPU that says it is on the device that was asked for."""

    device = torch.device("cpu")

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == "cpu":
            return torch._C.Generator()
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass


def install() -> None:
    for kind in _TYPES:
        name = f"{kind}Tensor"
        setattr(
            torch.cuda, name, _TensorType(name, (), {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"})
        )
    torch.Generator = Generator
    set_default = torch.set_default_tensor_type

    def set_default_type(kind: Any) -> None:
        name = f"torch.cuda.{kind.__name__}" if isinstance(kind, _TensorType) else kind
        on_gpu = isinstance(name, str) and ".cuda." in name
        set_default(name.replace(".cuda.", ".") if on_gpu else name)
        torch.set_default_device("cuda" if on_gpu else None)

    torch.set_default_tensor_type = set_default_type
