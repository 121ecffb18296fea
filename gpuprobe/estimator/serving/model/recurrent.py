"""The weights and state of a block that keeps a state of fixed size in place of keys and values.

The states' shapes: https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/model_executor/layers/mamba/mamba_utils.py
"""

from __future__ import annotations

from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.model.builder import Builder

_STATE = "ssm_state_size|state_size|mamba_d_state"


def add_recurrent(build: Builder) -> None:
    assert build.family.recurrent is not None
    _BLOCKS[build.family.recurrent](build)


def _add(build: Builder, *, projected: int, inner: int, convolved: int, kernel: int, state: int, other: int) -> None:
    """Every such block projects in, convolves `convolved` channels, and projects `inner` channels out."""
    block = build.family.recurrent_name
    build.linear(f"{block}.in_proj", "recurrent", projected, build.hidden)
    build.linear(f"{block}.out_proj", "recurrent", build.hidden, inner)
    build.vector(f"{block}.conv1d", convolved * kernel + other, "recurrent")
    build.holds(projected + convolved + inner)
    conv = convolved * (kernel - 1)
    build.caches.append(LayerCache(layer=build.index, kind="recurrent", conv_elements=conv, state_elements=state))


def _expanded(build: Builder) -> int:
    return max(1, int(build.config.number("mamba_expand|expand", 2, most=64) * build.hidden))


def _mamba(build: Builder) -> None:
    config, inner = build.config, _expanded(build)
    state, names = config.size(_STATE, 16), "mamba_dt_rank|time_step_rank"
    rank = -(-build.hidden // 16) if config.raw(names) in (None, "auto") else build.required(names)
    kernel = config.size("conv_kernel|mamba_d_conv", 4)
    other = inner * (2 * rank + 3 * state + 3)
    _add(build, projected=2 * inner, inner=inner, convolved=inner, kernel=kernel, state=inner * state, other=other)


def _mamba2(build: Builder) -> None:
    config = build.config
    heads, state = build.required("mamba_num_heads|mamba_n_heads|num_heads"), build.required(_STATE)
    inner = heads * config.size("mamba_head_dim", 0) or config.size("mamba_d_ssm", _expanded(build))
    convolved = inner + 2 * config.size("mamba_n_groups|n_groups", 1) * state
    _add(
        build,
        projected=inner + convolved + heads,
        inner=inner,
        convolved=convolved,
        kernel=config.size("conv_kernel|mamba_d_conv", 4),
        state=inner * state,
        other=convolved + inner + 3 * heads,
    )


def _gated_delta(build: Builder) -> None:
    heads = build.required("linear_num_value_heads")
    key_size, value_size = build.required("linear_key_head_dim"), build.required("linear_value_head_dim")
    inner = heads * value_size
    convolved = 2 * build.required("linear_num_key_heads") * key_size + inner
    _add(
        build,
        projected=convolved + inner + 2 * heads,
        inner=inner,
        convolved=convolved,
        kernel=build.config.size("linear_conv_kernel_dim", 4),
        state=inner * key_size,
        other=2 * heads + value_size,
    )


def _kimi_delta(build: Builder) -> None:
    config, nested = build.config, build.config.section("linear_attn_config")
    heads = nested.size("num_heads", 0) or build.required("linear_num_heads")
    size = nested.size("head_dim", 0) or build.required("linear_head_dim")
    inner = heads * size
    _add(
        build,
        projected=3 * inner + 2 * size + heads,
        inner=inner,
        convolved=3 * inner,
        kernel=nested.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4)),
        state=inner * size,
        other=inner * (2 * size + 1) + heads + size,
    )


def _convolution(build: Builder) -> None:
    hidden, kernel = build.hidden, build.config.size("conv_l_cache", 3)
    _add(build, projected=3 * hidden, inner=hidden, convolved=hidden, kernel=kernel, state=0, other=0)


_BLOCKS = {
    "mamba": _mamba,
    "mamba2": _mamba2,
    "gated_delta": _gated_delta,
    "kimi_delta": _kimi_delta,
    "convolution": _convolution,
}
