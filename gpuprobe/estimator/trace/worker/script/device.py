"""The hollow device under a script, where each tensor is on the host or on a GPU, as the script has put it.

The host's data is real, and operations on it really run. Weights, large made-up tensors and all that is on a GPU
are hollow.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import values
from ..device import FROM_HOST, HollowDevice, Kind
from ..hollow import Layout, convert, leaves
from . import bounds, collectives, plausible, sparse
from .ledger import HOST, ScriptLedger, is_wrapper, plain_tensors

# A call that names no device puts its result where its operands are.
UNNAMED: Any = object()

_BLANK = {"empty", "empty_strided", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros"}
_MADE_UP = _BLANK | {"randn", "rand", "randn_like", "rand_like", "normal", "ones", "ones_like", "full"}
# On the host, a blank tensor from this size is hollow, so that it costs nothing if it becomes a weight.
_LEAST_HOLLOW_BYTES = 2**16
# Made-up floats beyond this size are not worked out. They are weights, optimizer state or synthetic inputs.
_MOST_MADE_UP_BYTES = 2**24
# These take operands from the host and the GPU at once.
_MIXING = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_", "_foreach_copy_"}
# Before torch 2.2, a fake mode sits above this one and passes nothing down.
_FAKE_MODE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
_KEEPS_REGISTERED_KERNEL = ("aten", "prims", "profiler")


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


def _is_large_float(tensor: Any) -> bool:
    is_dense_float = tensor.is_floating_point() and tensor.layout == torch.strided
    return bool(is_dense_float and tensor.numel() * tensor.element_size() >= _LEAST_HOLLOW_BYTES)


class Call(threading.local):
    """What this thread's Python code is in."""

    # How many modules' forward passes are under way, and whether a dataset's code is running.
    module_depth = 0
    in_dataset = False
    # The torch function, and its arguments.
    name = ""
    arguments: Any = ()
    # The GPU or HOST that it names.
    target: Any = UNNAMED
    # Whether it was given a guessed number.
    guessed = False
    # The GPU that "cuda" means.
    current_gpu = 0


class ScriptDevice(HollowDevice):
    ledger: ScriptLedger

    def __init__(self) -> None:
        super().__init__()
        self.ledger = ScriptLedger()
        self.call = Call()
        self.operations = 0
        self._last_gpu: int | None = HOST
        # Operation, as "namespace::name" -> torch code to run in its place.
        self.rules: dict[str, Callable[..., Any]] = {
            # Hollow gradients never overflow, so no step is skipped.
            "aten::_amp_foreach_non_finite_check_and_unscale_": lambda *_: None,
            "aten::_amp_update_scale_": _first,
            "_c10d_functional::wait_tensor": _first,
        }
        # Each is asked for a rule for an operation from outside torch that `rules` does not have.
        self.rule_finders: list[Callable[[Any], Callable[..., Any] | None]] = []
        # Returns a context in which tensors show their device. `Placement` sets it.
        self.showing_devices: Callable[[], Any] = suppress

    def empty(self, shape: Sequence[int], dtype: Any, gpu: int | None = HOST, *, mapped: bool = False) -> Any:
        """A hollow tensor of unknown values. One that is `mapped` from a file takes none of the host's RAM."""
        with self.real(), self._on(gpu):
            return self.ledger.new_tensor(bounds.contiguous(shape, dtype), on_host=mapped)

    def gpu_of(self, tensor: Any) -> int | None:
        with torch._C.DisableTorchFunction():
            for plain in plain_tensors(tensor):
                if (block := self.ledger.find(plain)) and block.gpu is not HOST:
                    return block.gpu
        return getattr(tensor, "_gpuprobe_gpu", HOST)

    def known(self, tensor: Any) -> bool:
        with torch._C.DisableTorchFunction():
            return self._all_known(plain_tensors(tensor))

    def _all_known(self, tensors: list[Any]) -> bool:
        for tensor in tensors:
            if (block := self.ledger.find(tensor)) and not block.known and tensor.numel():
                return False
        return True

    def forget(self, tensor: Any) -> None:
        """Makes the tensor's values unknown."""
        with torch._C.DisableTorchFunction():
            for plain in plain_tensors(tensor):
                if not plain.is_meta and plain.layout == torch.strided:
                    self.ledger.block(plain).known = False

    def as_weight(self, tensor: Any) -> Any:
        """The data for a new parameter. Its values are unknown for good, so that initialising it costs nothing."""
        with torch._C.DisableTorchFunction():
            if is_wrapper(tensor) or tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
                return tensor
            if not self.ledger.find(tensor) and _is_large_float(tensor):
                tensor = self.empty(tensor.shape, tensor.dtype)
            block = self.ledger.block(tensor)
        block.known, block.is_weight = False, True
        return tensor

    @contextmanager
    def real(self) -> Iterator[None]:
        """Plain torch: nothing in here is seen or recorded."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    @contextmanager
    def _on(self, gpu: int | None) -> Iterator[None]:
        here = self.ledger.here
        before, here.gpu = here.gpu, gpu
        try:
            yield
        finally:
            here.gpu = before

    @property
    def may_bound(self) -> bool:
        """Whether an unknown size may be taken at its largest. In a training pass, that would size another job."""
        trains = self.in_backward or (self.ledger.phase == "forward" and torch.is_grad_enabled())
        return not trains or bounds.is_called_from(bounds.METRICS, bounds.DETECTORS)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _FAKE_MODE is not None and torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
            # DTensor works out its shapes on fake tensors, which take no memory.
            # One that says it is on a GPU would make torch look for a driver.
            on_gpu = getattr((kwargs := kwargs or {}).get("device"), "type", None) == "cuda"
            return op(*args, **({**kwargs, "device": torch.device("cpu")} if on_gpu else kwargs))
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            # The class turns it into operations on plain tensors, and those come back here.
            return NotImplemented
        self.operations += 1
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _dispatch(self, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        rule = self.rules.get(op._schema.name)
        if not rule and op.namespace not in _KEEPS_REGISTERED_KERNEL:
            rule = next(filter(None, (find(op) for find in self.rule_finders)), None)
        if rule:
            with self, self.showing_devices():
                return rule(*args, **kwargs)
        return super()._dispatch(op, kind, args, kwargs)

    def _route(self, op: Any, kind: Kind, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        if op.namespace == "c10d":
            return collectives.run(self, op, args, kwargs)
        if kind.name in sparse.BUILDERS or any(tensor.is_sparse for tensor in tensors):
            result = sparse.run(self, op, kind, args, kwargs)
            if result is not NotImplemented:
                return result
            tensors += [part for tensor in tensors if tensor.is_sparse for part in plain_tensors(tensor)]
        blocks = [self.ledger.find(tensor) for tensor in tensors]
        source = next((block.gpu for block in blocks if block and block.gpu is not HOST), HOST)
        gpu = self._destination(kind, kwargs, source, bool(tensors))
        self._last_gpu = self._last_gpu if gpu is HOST else gpu
        if "device" in kwargs:
            kwargs = {
                **kwargs,
                "device": torch.device("cpu"),
                **({"pin_memory": False} if kwargs.get("pin_memory") else {}),
            }
        here = self.ledger.here
        before, here.gpu = here.gpu, gpu
        try:
            if gpu is HOST and source is HOST and all(not block or block.known for block in blocks):
                return self._on_host(op, kind, args, kwargs)
            if kind.name in FROM_HOST:
                result = self._holding(args[0])
            else:
                if source is not HOST and kind.name not in _MIXING:
                    self._pull_operands(tensors, blocks, source)
                result = self._run(op, kind, args, kwargs, tensors)
            self._finish(op, kind, args, kwargs, tensors, result)
            if kind.name == "_to_copy" and source is HOST and gpu is not HOST:
                self._moved(args[0], result)
            return result
        finally:
            here.gpu = before

    def _destination(self, kind: Kind, kwargs: Any, source: int | None, has_operands: bool) -> Any:
        call, named = self.call, kwargs.get("device")
        if named is not None and named.type == "cuda":
            return call.current_gpu if named.index is None else named.index
        if call.target is not UNNAMED and not kind.writes:
            return call.target
        if has_operands and kind.name not in FROM_HOST:
            return source
        if call.name in ("tensor", "as_tensor"):
            return HOST
        if self.in_backward and call.name in ("backward", "grad") and self._last_gpu is not HOST:
            # A gradient's formula is making a tensor beside those that it has just worked on.
            return self._last_gpu
        # A kernel is making a tensor beside those of the call.
        return next((gpu for gpu in map(self.gpu_of, leaves(call.arguments)) if gpu is not HOST), HOST)

    def _on_host(self, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        if kind.name in _MADE_UP and kwargs.get("layout") in (None, torch.strided) and "out" not in kwargs:
            like = args[0] if isinstance(args[0], torch.Tensor) else None
            shape = next((each for each in args if isinstance(each, (list, tuple))), None)
            dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
            nbytes = (prod(shape) if shape is not None else 0 if like is None else like.numel()) * dtype.itemsize
            too_large = dtype.is_floating_point and nbytes > _MOST_MADE_UP_BYTES
            if too_large or (kind.name in _BLANK and nbytes >= _LEAST_HOLLOW_BYTES):
                result = self._create(op, kind, args, kwargs, known=False)
                self.ledger.block(result).known = not too_large
                return result
        if kind.name in ("resize_", "resize_as_") and self.ledger.find(args[0]):
            return self._run(op, kind, args, kwargs, [])
        result = op(*args, **kwargs)
        if self.call.guessed:
            for tensor in leaves(result):
                self.forget(tensor)
        return result

    def _pull_operands(self, tensors: list[Any], blocks: list[Any], gpu: int) -> None:
        """A real GPU cannot work on a tensor on the host. One that gets here was moved in a way that was not seen."""
        for tensor, block in zip(tensors, blocks):  # noqa: B905
            if (not block or block.gpu is HOST) and _is_large_float(tensor):
                block = self.ledger.block(tensor)
                self.ledger.move(block, gpu, block.nbytes)

    def _moved(self, source: Any, result: Any) -> None:
        block, ledger = self.ledger.find(source), self.ledger
        if block and block.is_weight:
            ledger.count_as(result, "weights")
        elif ledger.phase != "load":
            ledger.count_as(result, "inputs")

    def _finish(self, op: Any, kind: Kind, args: Any, kwargs: Any, tensors: list[Any], result: Any) -> None:
        ledger = self.ledger
        outputs = list(leaves(result))
        if not outputs:
            return
        if self.call.guessed:
            for output in outputs:
                self.forget(output)
        if not ledger.block(outputs[0]).known:
            plausible.fill(op, kind, args, kwargs, tensors, outputs, ledger)
        if ledger.extensions and kind.name in ("cat", "stack"):
            # In a full run, the pieces that were skipped would be joined too.
            pieces = ledger.extensions.keys() & {block.index for block in map(ledger.find, tensors) if block}
            joined = ledger.block(outputs[0]).index
            if pieces and joined is not None:
                ledger.extend(joined, sum(ledger.sizes[ledger.extensions[piece]] for piece in pieces))

    def _answer(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        if known:
            return op(*args, **kwargs)
        if not op._schema.returns:
            return None
        if kind.name == "_local_scalar_dense":
            if self.call.name in bounds.SIZED_BY_NUMBERS and not args[0].is_floating_point():
                values.refuse(self.call.name)
            return op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            # Whether two tensors are equal. Only the same data is taken to be.
            return all(each.data_ptr() == args[0].data_ptr() for each in leaves(args))
        return op(*args, **kwargs)

    def _measure(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        has_known_size = kwargs.get("output_size") is not None or (kind.name == "masked_select" and self.known(args[1]))
        lists_classes = "unique" in kind.name and not args[0].is_floating_point()
        if not known and lists_classes and bounds.is_called_from(bounds.METRICS):
            # It is checking that there are no more classes than it was told of.
            known = True
        if not (known or has_known_size):
            largest = bounds.largest_result(kind.name, args, kwargs)
            if largest is not None and (self.may_bound or kind.name in bounds.EXACT):
                if kind.name not in bounds.EXACT:
                    self.assumptions[bounds.assumption()] = None
                return convert(largest, Layout, self.ledger.new_tensor)
        return super()._measure(op, kind, args, kwargs, known)

    def _unknown_positions(self, mask: Any) -> list[Any]:
        if not self.may_bound:
            return super()._unknown_positions(mask)
        self.assumptions[bounds.assumption()] = None
        return [torch.zeros(1, dtype=torch.long).expand(mask.numel())] * mask.dim()

    def _open_blas(self, gpu: int | None = 0) -> None:
        super()._open_blas(self.ledger.here.gpu)

    def _trust_choices(self, indices: Any) -> None:
        # Outside a model, topk picks predictions, and routes nothing.
        if self.call.module_depth or self.in_backward:
            super()._trust_choices(indices)
