"""The workspace that cuDNN takes for a convolution when memory is plentiful.

cuDNN chooses its kernel by heuristics that are not published, so each plausible choice has a rule here, and a job's
pool is replayed under all of them. They are allowances, and none is part of the need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod

from msgspec import Struct

from gpuprobe.units import round_up

# Tensor cores read channels 16 bytes at a time.
_ALIGNMENT = 16
# Winograd's F(4x4, 3x3) turns each 4x4 tile of an image, and each 3x3 filter, into 6x6 numbers.
_WINOGRAD_TILE, _WINOGRAD_NUMBERS = 4, 36


class Convolution(Struct, frozen=True, kw_only=True):
    # Batch, channels, then each spatial size.
    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    itemsize: int = 4
    channels_last: bool = False
    # Whether this pass works out the gradient of the weights.
    weight_gradient: bool = False
    # Whether cudnn.benchmark chose its kernel, by timing them all.
    searched: bool = False


Workspace = Callable[[Convolution], int]


def workspace_rules(convolutions: Iterable[Convolution]) -> list[Workspace]:
    """The choices that cuDNN may make for these, beside kernels that need no workspace."""
    searched = any(each.searched for each in convolutions)
    return [workspace_bytes, _with_pointwise_gradients, *([_with_winograd] if searched else [])]


def workspace_bytes(convolution: Convolution) -> int:
    """Tensor-core kernels work channels-last, so operands are transposed. A 1x1 convolution is a plain product."""
    return 0 if prod(convolution.kernel) == convolution.stride == 1 else _transposed(convolution)


def _with_pointwise_gradients(convolution: Convolution) -> int:
    """A weight's gradient sums over batch and position, which channels-first does not lay out as one axis."""
    return _transposed(convolution) if convolution.weight_gradient else workspace_bytes(convolution)


def _with_winograd(convolution: Convolution) -> int:
    """A search also times Winograd's kernels, which hold transformed copies of all three operands."""
    if not (convolution.searched and convolution.kernel == (3, 3) and convolution.stride == convolution.groups == 1):
        return _with_pointwise_gradients(convolution)
    (batch, inputs, *_), (_, outputs, *sides) = convolution.input, convolution.output
    tiles = batch * prod(-(-side // _WINOGRAD_TILE) for side in sides)
    return (tiles * (inputs + outputs) + inputs * outputs) * _WINOGRAD_NUMBERS * convolution.itemsize


def _transposed(convolution: Convolution) -> int:
    (_, inputs, *_), (_, outputs, *_) = convolution.input, convolution.output
    is_depthwise = convolution.groups == inputs > 1
    if convolution.channels_last or is_depthwise:
        return 0
    channels = max(1, _ALIGNMENT // convolution.itemsize)
    shapes = convolution.input, convolution.output, (outputs, inputs // convolution.groups, *convolution.kernel)
    return sum(shape[0] * round_up(shape[1], channels) * prod(shape[2:]) for shape in shapes) * convolution.itemsize
