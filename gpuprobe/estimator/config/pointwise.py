"""Norms and activation functions, with the tensors that their Python code makes along the way."""

from __future__ import annotations

from gpuprobe.estimator.config.builder import Builder
from gpuprobe.estimator.core.autograd import Value

# Activation -> (whether it saves its input, whether it saves its output, other tensors of that size that it saves).
ACTIVATION_RULES: dict[str, tuple[bool, bool, int]] = {
    **dict.fromkeys(("gelu", "gelu_pytorch_tanh", "silu", "swish", "mish", "leaky_relu"), (True, False, 0)),
    **dict.fromkeys(("relu", "tanh", "sigmoid"), (False, True, 0)),
    "gelu_new": (True, False, 3),
    "gelu_python": (False, False, 3),
    "gelu_fast": (True, False, 6),
    "quick_gelu": (True, False, 1),
    "relu2": (False, False, 1),
}


def activation(b: Builder, x: Value, name: str = "") -> Value:
    name = name or b.architecture.activation
    saves_input, saves_output, others = ACTIVATION_RULES[name]
    if not others:
        return b.op((x,), x.count, x.itemsize, (x,) if saves_input else (), saves_output=saves_output)
    # Autocast runs pow in fp32, and all that follows from it.
    wide = 4 if b.settings.autocast and name in ("gelu_new", "relu2") else x.itemsize
    size = x.count * wide
    if not x.needs_gradient:
        return b.op((x,), x.count, wide, scratch=(x.nbytes, *(size,) * ((others + 2) // 3)))
    keeps = (x.nbytes, *(size,) * (others - 1))
    if wide != x.itemsize and saves_input:
        return b.op((x,), x.count, wide, keeps=(size, *keeps), backward=(size,))
    return b.op((x,), x.count, wide, (x,) if saves_input else (), keeps=keeps, backward=(size,))


def norm(b: Builder, x: Value, width: int = 0) -> Value:
    a = b.architecture
    width = width or a.hidden
    statistics = x.count // width * 4
    if a.norm == "layer":
        weights = (b.parameter(width), b.parameter(width)) if a.norm_weights else ()
        x = b.cast(x, 4) if b.settings.autocast else x
        return b.op((x, *weights), x.count, x.itemsize, (x,), keeps=(statistics, statistics))
    gain = b.parameter(width)
    # x * rsqrt(mean(x ** 2)): the backward pass holds a product, a spread mean and two terms of the square's.
    wide = x if a.norm == "narrow" else b.cast(x, 4)
    keeps = (statistics, wide.nbytes) if b.profile.mean_keeps_input and x.needs_gradient else (statistics,)
    saves = (wide, x) if a.norm == "t5" and wide is not x else (wide,)
    normed = b.op(saves, x.count, wide.itemsize, saves, keeps=keeps, backward=(wide.nbytes,) * 3)
    if a.norm != "gemma":
        normed = b.cast(normed, gain.itemsize if a.norm == "t5" else x.itemsize)
    itemsize = max(normed.itemsize, gain.itemsize)
    backward = (x.count * itemsize,) if gain.needs_gradient else ()
    scaled = b.op((normed, gain), x.count, itemsize, b.factors(normed, gain), backward=backward)
    return b.cast(scaled, x.itemsize) if a.norm == "gemma" else scaled
