"""The shape rules that every reader shares. A format's reader only translates its options into these."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from gpuprobe.estimator.graph.network import Shape

MOST_AXES = 32
MOST_ELEMENTS = 2**60


class LayerError(Exception):
    """What is wrong with one layer. The reader adds the file, the line and the layer's name."""


def show(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def checked(shape: Iterable[int]) -> Shape:
    shape = tuple(shape)
    if len(shape) > MOST_AXES:
        raise LayerError(f"has {len(shape)} axes; the limit is {MOST_AXES}")
    if any(side < 1 for side in shape):
        raise LayerError(f"comes to {show(shape)}, which is empty; the input is too small for this net")
    if prod(shape) > MOST_ELEMENTS:
        raise LayerError("has more elements than any device holds")
    return shape


def with_rank(shape: Shape, least: int, most: int | None = None) -> Shape:
    """The same shape, if it has that many axes."""
    if not least <= len(shape) <= (most or least):
        wanted = least if most is None else f"at least {least}" if len(shape) < least else f"at most {most}"
        raise LayerError(f"needs an input of {wanted} axes, batch included, but gets {show(shape)}")
    return shape


def at_least(shape: Shape, axes: int) -> Shape:
    return with_rank(shape, axes, MOST_AXES)


def axis_of(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise LayerError(f"axis {axis} is outside {show(shape)}")
    return axis % len(shape)


def with_side(shape: Shape, axis: int, side: int) -> Shape:
    axis = axis_of(shape, axis)
    return (*shape[:axis], side, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, side: int = 1) -> Shape:
    axis = axis_of((*shape, 1), axis)
    return (*shape[:axis], side, *shape[axis:])


def windows(side: int, kernel: int, stride: int, padding: int = 0, dilation: int = 1, *, ceil: bool = False) -> int:
    """How many places a sliding window takes along one axis. `padding` is that of both ends together."""
    span = dilation * (kernel - 1) + 1
    room = side + padding - span
    count = (-(-room // stride) if ceil else room // stride) + 1
    if count < 1:
        raise LayerError(f"its window of {span} does not fit an input of {side}; the input is too small for this net")
    return count


def same_windows(side: int, stride: int) -> int:
    return -(-side // stride)


def spread(side: int, kernel: int, stride: int, padding: int = 0, dilation: int = 1) -> int:
    """The side of a transposed convolution: the inverse of `windows`."""
    return (side - 1) * stride + dilation * (kernel - 1) + 1 - padding


def divided(total: int, parts: int, what: str) -> int:
    if parts < 1 or total % parts:
        raise LayerError(f"{total} {what} do not divide into {parts}")
    return total // parts


def filter_shape(channels: int, filters: int, groups: int, kernel: Sequence[int]) -> Shape:
    return (filters, divided(channels, groups, "channels"), *kernel)


def concatenated(shapes: Sequence[Shape], axis: int) -> Shape:
    joined = with_side(shapes[0], axis, 0)
    for shape in shapes:
        if len(shape) != len(joined) or with_side(shape, axis, 0) != joined:
            raise LayerError(f"cannot join {show(shapes[0])} and {show(shape)} along axis {axis}")
    return with_side(joined, axis, sum(shape[axis] for shape in shapes))


def alike(shapes: Sequence[Shape]) -> Shape:
    for shape in shapes:
        if shape != shapes[0]:
            raise LayerError(f"needs inputs of one shape, but gets {show(shapes[0])} and {show(shape)}")
    return shapes[0]


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, side in enumerate(shape, len(result) - len(shape)):
            if side != 1 and result[axis] not in (1, side):
                raise LayerError(f"cannot combine {show(shapes[0])} and {show(shape)}")
            result[axis] = max(result[axis], side)
    return tuple(result)


def reshaped(shape: Shape, target: Sequence[int]) -> Shape:
    """`target`, with its one -1 worked out."""
    known = prod(side for side in target if side != -1)
    result = tuple(prod(shape) // known if side == -1 and known else side for side in target)
    if list(target).count(-1) > 1 or prod(result) != prod(shape) or any(side < 1 for side in result):
        raise LayerError(f"cannot reshape {show(shape)} to {show(target)}")
    return result


def flattened(shape: Shape, first: int = 1, last: int = -1) -> Shape:
    if len(shape) == first:
        return (*shape, 1)
    first, last = axis_of(shape, first), axis_of(shape, last)
    return (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :])


def permuted(shape: Shape, order: Sequence[int]) -> Shape:
    if sorted(axis_of(shape, axis) for axis in order) != list(range(len(shape))):
        raise LayerError(f"{list(order)} is not an order of the axes of {show(shape)}")
    return tuple(shape[axis] for axis in order)


def reduced(shape: Shape, axes: Iterable[int] | None, keep: bool) -> Shape:
    """What a sum over `axes` leaves. None means all of them."""
    gone = set(range(len(shape))) if axes is None else {axis_of(shape, axis) for axis in axes}
    return tuple(1 if axis in gone else side for axis, side in enumerate(shape) if keep or axis not in gone)


def squeezed(shape: Shape, axes: Sequence[int]) -> Shape:
    return reduced(shape, axes or [axis for axis, side in enumerate(shape) if side == 1], keep=False)


def transposed(shape: Shape) -> Shape:
    """With the last two axes swapped."""
    return (*shape[:-2], *reversed(shape[-2:]))


def multiplied(left: Shape, right: Shape) -> Shape:
    """A matrix product over the last two axes."""
    if at_least(left, 2)[-1] != at_least(right, 2)[-2]:
        raise LayerError(f"cannot multiply {show(left)} by {show(right)}")
    return (*broadcast([left[:-2], right[:-2]]), left[-2], right[-1])


def sliced(side: int, start: int | None, stop: int | None, step: int | None = None) -> int:
    return len(range(side)[start : stop : step or 1])
