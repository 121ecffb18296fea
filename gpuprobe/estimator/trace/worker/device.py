"""A stand-in for the GPU: it answers every operation with hollow tensors, and enters them in the ledger."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import values
from .faults import Untraceable, blame, calling_line
from .fused import FUSED
from .hollow import Layout, as_meta, convert, leaves, output_layouts
from .kernels import LAYOUT_RULES, describe_convolution, hidden_bytes
from .ledger import Ledger

_next_node = torch._C._autograd._get_sequence_nr
FROM_HOST = ("lift_fresh", "lift_fresh_copy")
# They change how a storage is seen and touch no data, though their schemas do not say so.
_RESHAPES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "detach_", "record_stream"}
_BLAS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation", "_grouped_mm"}
_RESIZES = ("resize_", "resize_as_")


class Kind(NamedTuple):
    """What the device needs to know of an operation."""

    name: str
    # Made of other operations, with no kernel of its own.
    composite: bool
    touches_data: bool
    # Position and name of each argument that it writes to.
    writes: tuple[tuple[int, str], ...]
    returns_tensors: bool
    shape_from_values: bool


@cache
def kind_of(op: Any) -> Kind:
    schema, name = op._schema, op._schema.name.partition("::")[2]
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    is_view = torch.Tag.inplace_view in op.tags or (not writes and any(each.alias_info for each in schema.returns))
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return Kind(
        name=name,
        composite=has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        touches_data=name in FROM_HOST + _RESIZES or not (is_view or name in _RESHAPES or op.namespace == "profiler"),
        writes=writes,
        returns_tensors=any("Tensor" in str(each.type) for each in schema.returns),
        shape_from_values=torch.Tag.dynamic_output_shape in op.tags and name != "index",
    )


class HollowDevice(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.in_backward = False
        # Whether sdpa has been called.
        self.attends = False
        self.assumptions: dict[str, None] = {}
        self._reads_host = False
        self._sent: list[Any] = []
        self._origins: dict[int, tuple[str, int] | None] = {}
        self._blas_threads: set[tuple[int | None, bool]] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and asking to be skipped would import the compiler."""
        return False

    @contextmanager
    def from_host(self) -> Iterator[None]:
        """What is read in here stays on the host. Any other tensor that a step reads must be on the device."""
        self._reads_host = True
        yield
        self._reads_host = False

    def send(self, tensor: Any) -> None:
        """Set-up code has put this on the GPU, where it stays whether or not a step reads it."""
        if not (self.ledger.recording or self._reads_host or tensor.is_meta):
            self._sent.append(weakref.ref(tensor))

    def place_sent(self) -> None:
        for tensor in (reference() for reference in self._sent):
            if tensor is not None:
                self.ledger.place(tensor, "other tensors")

    def known(self, tensor: Any) -> bool:
        return self.ledger.block(tensor).known

    def _all_known(self, tensors: list[Any]) -> bool:
        return all(map(self.known, tensors))

    def read(self, operation: str, tensor: Any, *, guarded: bool = False) -> bool:
        """Whether Python may trust what it reads from `tensor`. Set-up code may read anything: it takes no memory.

        A whole number may be a size or an index, so it is given only to a caller that guards its uses.
        """
        if not self.ledger.recording or tensor.is_meta or self.known(tensor):
            return True
        if not (guarded or tensor.is_floating_point()):
            values.refuse(operation)
        self.assumptions["numbers that the job reads out of tensors are taken to be logged, not to steer it"] = None
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = kind_of(op), kwargs or {}
        if self.ledger.recording and not self.in_backward and _next_node() - 1 not in self._origins:
            # Autograd has just made this operation's node, if it needs one.
            self._origins[_next_node() - 1] = calling_line()
        try:
            return self._dispatch(op, kind, args, kwargs)
        except (Exception, Untraceable) as error:
            node = torch._C._current_autograd_node()
            origin = self._origins.get(node._sequence_nr()) if hasattr(node, "_sequence_nr") else None
            blame(error, kind.name, origin)
            raise

    def _dispatch(self, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        if kind.composite:
            # Under inference_mode these arrive whole.
            with self:
                return FUSED.get(op.name().partition("::")[2], op.decompose)(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if not kind.touches_data:
                return op(*args, **kwargs)
            tensors = list(leaves((args, tuple(kwargs.values()))))
            target = kwargs.get("device")
            if target.type == "meta" if target else any(each.is_meta for each in tensors):
                return op(*args, **kwargs)
            return self._route(op, kind, args, kwargs, tensors)

    def _route(self, op: Any, kind: Kind, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        """Decides where an operation runs. In a callable's steps, all that is read is on the device."""
        if kind.name in FROM_HOST:
            # A lone number, such as an optimizer's step count, stays on the host.
            return self._holding(args[0], on_host=args[0].dim() == 0)
        if self.ledger.recording and not self._reads_host and kind.name not in _RESIZES:
            for tensor in tensors:
                if tensor.dim() and not tensor.is_meta and tensor.layout == torch.strided:
                    self.ledger.place(tensor, "weights")
        return self._run(op, kind, args, kwargs, tensors)

    def _run(self, op: Any, kind: Kind, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        if kind.name in _RESIZES:
            return self._resize(args[0], Layout.of(op(*as_meta(args), **kwargs)))
        if kwargs.get("layout") not in (None, torch.strided) or any(each.layout != torch.strided for each in tensors):
            raise Untraceable(kind.name, "sparse tensors take memory according to their values")
        if kind.name == "_pack_padded_sequence":
            return self._pack(*args)
        blind = kind.name in values.BLIND and not (tensors and tensors[0].requires_grad and kind.name == "zeros_like")
        known = kind.name not in values.NOISE and self._all_known(tensors[1:] if blind else tensors)
        if kind.writes:
            return self._write(op, kind, args, kwargs, known)
        if not kind.returns_tensors:
            return self._answer(op, kind, args, kwargs, known)
        if kind.shape_from_values:
            return self._measure(op, kind, args, kwargs, known)
        return self._create(op, kind, args, kwargs, known)

    def _holding(self, real: Any, on_host: bool = False) -> Any:
        layout = Layout.of(torch.empty_like(real, device="meta"))
        return self.ledger.new_tensor(layout, known=True, on_host=on_host).copy_(real)

    def _pack(self, padded: Any, lengths: Any, _batch_first: bool) -> tuple[Any, Any]:
        """A row for each position of each sequence, and on the host, how many sequences reach each position."""
        if not self.known(lengths):
            values.refuse("pack_padded_sequence")
        batch_sizes = (lengths > torch.arange(int(lengths.max()))[:, None]).sum(1)
        rows = Layout.of(padded).on_meta().new_empty(int(batch_sizes.sum()), *padded.shape[2:])
        return self.ledger.new_tensor(Layout.of(rows)), batch_sizes

    def _resize(self, tensor: Any, layout: Layout) -> Any:
        room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
        if layout.span <= room:
            return tensor.as_strided_(layout.shape, layout.strides)
        return tensor.set_(self.ledger.new_tensor(layout))

    def _answer(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        """An operation that returns a Python value, or only checks its arguments."""
        if known or (kind.name == "_local_scalar_dense" and not self.read("item", args[0])):
            return op(*args, **kwargs)
        if not op._schema.returns:
            return None
        if torch.Tag.data_dependent_output in op.tags and self.ledger.recording:
            values.refuse(kind.name)
        return op(*args, **kwargs)

    def _measure(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        """An operation whose result has a shape that depends on values."""
        if not known and kind.name == "masked_select" and self.known(args[1]):
            count = int(args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum())
            return self.ledger.new_tensor(Layout((count,), (1,), args[0].dtype))
        if not known and kwargs.get("output_size") is not None:
            return self._create(op, kind, args, kwargs, known)
        if not known and self.ledger.recording:
            values.refuse(kind.name)
        return convert(op(*args, **kwargs), torch.Tensor, self._holding)

    def _write(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in kind.writes]
        targets = list(leaves(written))
        if kind.writes[0][0] and kind.returns_tensors:
            # An `out=` argument is grown to fit.
            layouts = output_layouts(op, op, args, kwargs)
            if len(op._schema.returns) != len(written):
                return convert(layouts, Layout, self.ledger.new_tensor)
            for target, layout in zip(targets, leaves(layouts, Layout)):  # noqa: B905
                if target.shape != layout.shape:
                    self._resize(target, layout)
        known = known and all(self._worth_writing(target) for target in targets)
        if known:
            op(*args, **kwargs)
        for target in targets:
            block = self.ledger.block(target)
            block.known = known and (block.known or target.numel() * target.element_size() == block.nbytes)
        if not op._schema.returns:
            return None
        return written[0] if len(op._schema.returns) == 1 else tuple(written)

    def _worth_writing(self, target: Any) -> bool:
        return values.worth_computing(Layout.of(target)) and not self.ledger.block(target).is_weight

    def _create(self, op: Any, kind: Kind, args: Any, kwargs: Any, known: bool) -> Any:
        name, ledger = kind.name, self.ledger
        if name == "index":
            args = args[0], self._positions(args[1])
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        layouts = output_layouts(op, LAYOUT_RULES.get(name, op), args, kwargs)
        known = known and all(map(values.worth_computing, leaves(layouts, Layout)))
        copies = [ledger.take(size) for size in hidden_bytes(name, args)] if ledger.recording else []
        if ledger.recording and name in ("convolution", "convolution_backward"):
            outputs, known = self._convolve(name, args, layouts), False
        else:
            outputs = convert(layouts, Layout, lambda layout: ledger.new_tensor(layout, known=known))
        if known:
            if name == "histc":  # Only CUDA's kernel takes integers.
                args = args[0].double(), *args[1:]
            for output, real in zip(leaves(outputs), leaves(op(*args, **kwargs))):  # noqa: B905
                if output.shape == real.shape:
                    output.copy_(real)
        if ledger.recording:
            self._after(name, args, outputs, known)
        for block in reversed(copies):
            ledger.give_back(block)
        return outputs

    def _positions(self, indices: list[Any]) -> list[Any]:
        """`indices` with each mask turned into the positions that it selects, which fixes the result's shape."""
        plain: list[Any] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                plain.append(index)
            else:
                plain += index.nonzero().unbind(1) if self.known(index) else self._unknown_positions(index)
        return plain

    def _unknown_positions(self, mask: Any) -> list[Any]:
        values.refuse("indexing by a mask")

    def _convolve(self, name: str, args: Any, layouts: Any) -> Any:
        """Each of cuDNN's passes takes its output, then holds a workspace while it runs."""
        if name == "convolution":
            output = self.ledger.new_tensor(layouts)
            self.ledger.convolve(describe_convolution(args[0], args[1], output, args[3:]))
            return output
        gradients = []
        for layout, of in zip(layouts, ("input", "weight", "bias")):  # noqa: B905
            gradients.append(layout and self.ledger.new_tensor(layout))
            if layout and of != "bias":
                convolution = describe_convolution(args[1], args[2], args[0], args[4:])
                self.ledger.convolve({**convolution, "weight_gradient": of == "weight"})
        return tuple(gradients)

    def _after(self, name: str, args: Any, outputs: Any, known: bool) -> None:
        if name in _BLAS:
            self._open_blas()
        elif name == "add" and self.in_backward and not args[0]._is_view():
            self.ledger.summed(args[0], outputs)
        elif name == "rand" and known and outputs.numel() == 1:
            # Layer drop skips a layer when this is low, and the step that skips none is the fullest.
            outputs.fill_(0.99)
        elif name == "topk" and not known and values.worth_computing(Layout.of(outputs[1])):
            values.even_choices(outputs[1], args[0].shape[args[2] if len(args) > 2 else -1])
            self._trust_choices(outputs[1])

    def _open_blas(self, gpu: int | None = 0) -> None:
        # The backward pass has a thread, and so a cuBLAS handle, of its own.
        if (gpu, self.in_backward) not in self._blas_threads:
            self._blas_threads.add((gpu, self.in_backward))
            self.ledger.take(0, "cublas")

    def _trust_choices(self, indices: Any) -> None:
        self.ledger.block(indices).known = True
        self.assumptions["topk chooses evenly, so every expert gets the same number of tokens"] = None
