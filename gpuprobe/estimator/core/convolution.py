"""The workspace that cuDNN takes for a convolution when memory is plentiful.

cuDNN chooses its kernel by heuristics that are not published. This follows what its tensor-core kernels need: they
read and write channels-last, so other operands are transposed into the workspace.
"""

from __future__ import annotations

from math import prod

from msgspec import Struct

from gpuprobe.units import round_up

# Tensor cores read channels 16 bytes at a time.
_ALIGNMENT = 16


class Convolution(Struct, frozen=True, kw_only=True):
    # Batch, channels, then each spatial size.
    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    itemsize: int = 4
    channels_last: bool = False


def workspace_bytes(convolution: Convolution) -> int:
    """The same for the forward pass and for each of the two gradients."""
    (_, inputs, *_), (_, outputs, *_) = convolution.input, convolution.output
    is_depthwise = convolution.groups == inputs > 1
    is_matrix_product = prod(convolution.kernel) == convolution.stride == 1
    if convolution.channels_last or is_depthwise or is_matrix_product:
        return 0
    channels = max(1, _ALIGNMENT // convolution.itemsize)
    shapes = convolution.input, convolution.output, (outputs, inputs // convolution.groups, *convolution.kernel)
    return sum(shape[0] * round_up(shape[1], channels) * prod(shape[2:]) for shape in shapes) * convolution.itemsize
