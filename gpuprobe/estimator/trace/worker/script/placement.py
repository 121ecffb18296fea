"""Shows a script where its tensors are, and follows it when it moves them. To torch itself they are all on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils._device as default_device
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ..faults import calling_frame, is_own
from ..values import refuse
from . import bounds, guesses
from .device import UNNAMED, ScriptDevice
from .ledger import HOST, is_wrapper

_Tensor = torch.Tensor
_CPU = torch.device("cpu")
# They are called all the time, and neither make a tensor nor ask where one is.
_DESCRIPTIONS = {
    *(
        getattr(_Tensor, name).__get__
        for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "data", "is_meta")
    ),
    *(getattr(_Tensor, name) for name in ("size", "dim", "numel", "stride", "is_floating_point", "is_contiguous")),
    torch._C._set_grad_enabled,
}
_MOVES = (_Tensor.to, _Tensor.cuda, _Tensor.cpu)
_GUESSED = "numbers that the script reads from unknown tensors, such as its loss, were given plausible values"


class Placement(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, device: ScriptDevice) -> None:
        super().__init__()
        self._device, self._call = device, device.call
        device.showing_devices = self.active
        gpu_of = device.gpu_of
        self._handlers: dict[Any, Callable[..., Any]] = {
            _Tensor.device.__get__: self._device_of,
            _Tensor.is_cuda.__get__: lambda tensor: gpu_of(tensor) is not HOST,
            _Tensor.is_cpu.__get__: lambda tensor: gpu_of(tensor) is HOST and tensor.is_cpu,
            _Tensor.get_device: lambda tensor: -1 if (gpu := gpu_of(tensor)) is HOST else gpu,
            _Tensor.to: self._to,
            _Tensor.cuda: self._cuda,
            _Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            _Tensor.type: self._type,
            _Tensor.type_as: self._to,
            _Tensor.pin_memory: lambda tensor, *_, **__: tensor,
            _Tensor.is_pinned: lambda tensor, *_, **__: gpu_of(tensor) is HOST,
            _Tensor.share_memory_: lambda tensor: tensor,
            _Tensor.__deepcopy__: self._deep_copy,
            _Tensor.item: self._item,
            _Tensor.tolist: self._tolist,
            _Tensor.numpy: self._numpy,
            _Tensor.__bool__: self._bool,
            _Tensor.__int__: self._int,
            torch.device: lambda *args, **kwargs: torch.device(
                *_named(args[:1] if len(args) == 1 else ()) or args, **kwargs
            ),
            torch._C._nn._parse_to: self._parse_to,
            torch._pad_packed_sequence: self._pad_packed,
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """torch sets a mode aside while it handles a call. This brings it back, for the script's code inside that."""
        if self in _get_current_function_mode_stack():
            yield
        else:
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return func(*args, **kwargs)
        if types and func in _MOVES and is_wrapper(args[0]) and type(args[0]) in types:
            # Such a class moves or unpacks its own parts, and takes the arguments as the script gave them.
            return NotImplemented
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        named = kwargs.get("device")
        if named is None and default_device.CURRENT_DEVICE and func in default_device._device_constructors():
            named = default_device.CURRENT_DEVICE
        if named is None or (target := self.target_of(named)) is UNNAMED:
            return self._run(func, args, kwargs, UNNAMED)
        result = self._run(func, args, {**kwargs, "device": _CPU}, target)
        # Such as `as_tensor`, which sees no reason to copy.
        return self._to(result, named) if isinstance(result, _Tensor) else result

    def _run(self, func: Any, args: Any, kwargs: Any, target: Any) -> Any:
        call, name = self._call, getattr(func, "__name__", "")
        guessed = guesses.Guess.any_made and guesses.has_guess((args, tuple(kwargs.values())))
        if name == "__getitem__":
            args = args[0], self._bounded(args[1])
        elif guessed and name in bounds.SIZED_BY_NUMBERS:
            sizes = args[: 1 + (name == "new_full")] if name.endswith("full") else (args, tuple(kwargs.values()))
            if guesses.has_guess(sizes):
                refuse(name)
        before = call.name, call.arguments, call.target, call.guessed
        call.name, call.arguments, call.target, call.guessed = name, args, target, guessed
        try:
            return func(*args, **kwargs)
        finally:
            call.name, call.arguments, call.target, call.guessed = before

    def _bounded(self, index: Any) -> Any:
        """An index in which each slice that ends at an unknown place runs to the edge."""
        if type(index) is tuple:
            return tuple(map(self._bounded, index))
        if not isinstance(index, slice):
            return index
        start, stop = (None if self._is_unknown(end) else end for end in (index.start, index.stop))
        if start is index.start and stop is index.stop:
            return index
        if not self._device.may_bound:
            refuse("slicing")
        self._device.assumptions[bounds.assumption()] = None
        return slice(start, stop, index.step)

    def _is_unknown(self, number: Any) -> bool:
        return isinstance(number, guesses.Guess) or (isinstance(number, _Tensor) and not self._device.known(number))

    def target_of(self, named: Any) -> Any:
        """The GPU or HOST that a device argument names, or UNNAMED for another kind, such as meta."""
        device = torch.device(*_named([named]))
        if device.type == "cuda":
            return self._call.current_gpu if device.index is None else device.index
        return HOST if device.type == "cpu" else UNNAMED

    def _device_of(self, tensor: Any) -> Any:
        gpu = self._device.gpu_of(tensor)
        return tensor.device if gpu is HOST or tensor.is_meta else torch.device("cuda", gpu)

    def _parse_to(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _Tensor):
            args = self._device_of(args[0]), args[0].dtype, *args[1:]
        if "device" in kwargs:
            kwargs["device"] = _named([kwargs["device"]])[0]
        return torch._C._nn._parse_to(*_named(args[:1]), *args[1:], **kwargs)

    def _to(self, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        if torch.nn.parameter.is_lazy(tensor):  # It has no shape to read yet.
            tensor = tensor.data
        named, dtype, _, memory_format = self._parse_to(*args, **kwargs)
        target = UNNAMED if named is None else self.target_of(named)
        options = {"dtype": dtype, "copy": copy, **({"memory_format": memory_format} if memory_format else {})}
        if target is UNNAMED:
            return self._run(_Tensor.to, (tensor,), {**options, "device": named}, UNNAMED)
        options["copy"] = copy or self._device.gpu_of(tensor) != target
        return self._run(_Tensor.to, (tensor,), {**options, "device": _CPU}, target)

    def _cuda(self, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return self._to(tensor, "cuda" if device is None else device, **options)

    def _type(self, tensor: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
        if dtype is None:
            on_gpu = self._device.gpu_of(tensor) is not HOST
            return tensor.type().replace("torch.", "torch.cuda.") if on_gpu else tensor.type()
        if isinstance(dtype, torch.dtype):
            return self._to(tensor, dtype)
        legacy = (
            getattr(torch.cuda if ".cuda." in dtype else torch, dtype.split(".")[-1]) if type(dtype) is str else dtype
        )
        return self._to(tensor, "cuda" if legacy.is_cuda else "cpu", legacy.dtype)

    def _pad_packed(self, rows: Any, batch_sizes: Any, *options: Any) -> Any:
        """The lengths belong on the host. The kernel writes them unseen, so they would count as unknown."""
        padded, _ = self._run(torch._pad_packed_sequence, (rows, batch_sizes, *options), {}, UNNAMED)
        with self._device.real():
            return padded, (batch_sizes > torch.arange(int(batch_sizes[0]))[:, None]).sum(1)

    def _deep_copy(self, tensor: Any, memo: dict[int, Any]) -> Any:
        """torch would copy the storage, which fills real memory and loses its place."""
        if isinstance(tensor, _Tensor) and type(tensor) is _Tensor and self._device.ledger.find(tensor):
            result = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            result.__dict__.update(copy.deepcopy(tensor.__dict__, memo))
            return result
        return tensor.__deepcopy__(memo)

    def _guesses(self, tensor: Any) -> bool:
        if self._device.known(tensor):
            return False
        self._device.assumptions[_GUESSED] = None
        return True

    def _item(self, tensor: Any) -> Any:
        value = tensor.item()
        if not self._guesses(tensor):
            return value
        return guesses.decide(value) if isinstance(value, bool) else guesses.guess(value)

    def _tolist(self, tensor: Any) -> Any:
        return guesses.guess(tensor.tolist()) if self._guesses(tensor) else tensor.tolist()

    def _numpy(self, tensor: Any, **options: Any) -> Any:
        self._guesses(tensor)
        return tensor.numpy(**options)

    def _bool(self, tensor: Any) -> bool:
        return guesses.decide(bool(tensor)) if self._guesses(tensor) else bool(tensor)

    def _int(self, tensor: Any) -> int:
        # `int` gives a plain number, which cannot be followed. Inside a library's model it is likely to be a size.
        if self._guesses(tensor) and self._call.module_depth and not is_own(calling_frame().f_code.co_filename):
            refuse("int")
        return int(tensor)


def _named(devices: Any) -> list[Any]:
    """A bare number names a GPU, which torch only accepts where it has one."""
    return [f"cuda:{each}" if type(each) is int else each for each in devices]
