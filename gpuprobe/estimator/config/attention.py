"""Attention: the projections, rotary positions, the KV cache, and each kernel."""

from __future__ import annotations

from msgspec import Struct

from gpuprobe.estimator.config.builder import Builder
from gpuprobe.estimator.config.linear import adapted_qkv, is_target, linear, product, weight
from gpuprobe.estimator.config.lora_targets import QKV
from gpuprobe.estimator.config.pointwise import norm
from gpuprobe.estimator.core.autograd import Value
from gpuprobe.estimator.core.timeline import KV_CACHE, PROMPT_CACHE
from gpuprobe.units import round_up

_LARGEST_FLASH_HEAD = 256


class AttentionScope(Struct, frozen=True, kw_only=True):
    """The positions, mask and bias that one attention layer attends with."""

    queries: int
    # The positions that are new to it, and those in its cache.
    fresh: int
    past: int = 0
    caches: bool = False
    mask: Value | None = None
    bias: Value | None = None
    rotary: Value | None = None
    # For cross-attention: the encoder's output.
    source: Value | None = None

    @property
    def keys(self) -> int:
        return self.fresh + self.past


def local_heads(b: Builder) -> tuple[int, int]:
    a, split = b.architecture, b.settings.tensor_parallel
    return a.heads // split, max(1, a.kv_heads // split)


def attention(b: Builder, x: Value, scope: AttentionScope) -> tuple[Value, tuple[Value, ...]]:
    """Returns the layer's output, and the probabilities that eager attention returns with it."""
    a = b.architecture
    projected = q, k, v = _project(b, x, scope)
    if a.qk_norm:
        q, k = norm(b, q, a.head_size), norm(b, k, a.head_size)
    if scope.rotary:
        q, k, unrotated = _rotate(b, q, scope.rotary), _rotate(b, k, scope.rotary), (q, k)
        b.hold(*unrotated)
    if scope.caches:
        k, v = _cache(b, k, scope), _cache(b, v, scope)
    extra: tuple[Value, ...] = ()
    if b.settings.attention == "eager":
        mixed, *rest = _eager(b, q, k, v, scope)
        extra = tuple(rest)
    else:
        mixed = _fused(b, q, k, v, scope)
    output = linear(b, mixed, local_heads(b)[0] * a.head_size, a.hidden, a.output_bias, "o")
    b.hold(x, q, k, v, *(projected if a.fused_qkv else ()))
    return output, extra


def _project(b: Builder, x: Value, scope: AttentionScope) -> tuple[Value, ...]:
    a = b.architecture
    heads, kv_heads = local_heads(b)
    widths = heads * a.head_size, kv_heads * a.head_size, kv_heads * a.head_size
    if not a.fused_qkv:
        sources = x, scope.source or x, scope.source or x
        return tuple(linear(b, sources[i], a.hidden, widths[i], a.qkv_bias, QKV[i]) for i in range(3))
    if b.profile.name == "litgpt" and is_target(b, *QKV):
        bias = (b.parameter(sum(widths)),) if a.qkv_bias else ()
        fused = adapted_qkv(b, x, product(b, x, weight(b, sum(widths), a.hidden), bias), widths)
    else:
        fused = linear(b, x, a.hidden, sum(widths), a.qkv_bias, *QKV)
    return b.split(fused, *(x.count // a.hidden * width for width in widths))


def _rotate(b: Builder, x: Value, table: Value) -> Value:
    """x * cos + rotate_half(x) * sin, over the rotated share of each head."""
    itemsize = x.itemsize if b.profile.name == "litgpt" else max(x.itemsize, table.itemsize)
    term = int(x.count * b.architecture.rotary_share) * itemsize
    return b.op((x,), x.count, itemsize, scratch=(term, term), backward=(term, term))


def _cache(b: Builder, fresh: Value, scope: AttentionScope) -> Value:
    """Returns the cache with `fresh` appended. Concatenation holds the old and the new tensor at once."""
    width = b.batch * local_heads(b)[1] * b.architecture.head_size
    if not scope.past:
        return b.keep(b.copy(fresh, PROMPT_CACHE))
    old = b.given(width * scope.past, fresh.itemsize, KV_CACHE)
    if b.profile.copies_cache:
        b.keep(old)
    return b.keep(b.op((old, fresh), width * scope.keys, fresh.itemsize, part=KV_CACHE))


def _for_each_head(b: Builder, x: Value, scope: AttentionScope) -> Value:
    heads, kv_heads = local_heads(b)
    if heads == kv_heads:
        return x
    return b.op((x,), b.batch * heads * scope.keys * b.architecture.head_size, x.itemsize)


def _eager(b: Builder, q: Value, k: Value, v: Value, scope: AttentionScope) -> tuple[Value, Value]:
    a = b.architecture
    heads, kv_heads = local_heads(b)
    # Falcon broadcasts its one key head, so each product makes its own copy. The others repeat them beforehand.
    broadcasts = a.always_masks and kv_heads == 1
    k, v = _for_each_head(b, k, scope), v if broadcasts else _for_each_head(b, v, scope)
    repeated = () if broadcasts else (k, v)
    itemsize = 4 if a.widens == "scores" and not b.settings.autocast else b.compute
    # A batched product copies operands whose heads and batch it cannot fold into one axis.
    folds = b.batch == 1
    left = _operand(b, q, itemsize, folds)
    right = _operand(b, k, itemsize, folds or scope.caches or heads != kv_heads)
    count = b.batch * heads * scope.queries * scope.keys
    scores = b.op((left, right), count, itemsize, b.factors(left, right))
    widened = (left, right) if a.widens == "scores" else ()
    # GPT-Neo masks where the others scale, to the same cost.
    scores = b.scale(scores)
    if a.caps_scores:
        scores = b.scale(b.op((b.scale(scores),), count, itemsize, saves_output=True))
    for term in (scope.bias, scope.mask):
        scores = b.add(scores, term) if term else scores
    probabilities = _softmax(b, scores, 4 if a.widens != "nothing" or b.settings.autocast else scores.itemsize)
    if a.norm != "t5" or a.masks_bias:
        probabilities = b.cast(probabilities, (q if a.widens == "softmax" else v).itemsize)
    b.hold(scores)
    probabilities = b.dropout(probabilities, a.attention_dropout)
    v = _for_each_head(b, v, scope) if broadcasts else v
    left, right = (
        b.cast(probabilities, b.compute),
        _operand(b, v, b.compute, folds or scope.caches or heads != kv_heads),
    )
    mixed = b.copy(b.op((left, right), q.count, b.compute, b.factors(left, right)))
    b.hold(*repeated, *widened)
    return mixed, probabilities


def _operand(b: Builder, x: Value, itemsize: int, folds: bool) -> Value:
    return b.cast(x, itemsize) if folds or x.itemsize != itemsize else b.copy(x)


def _softmax(b: Builder, scores: Value, itemsize: int) -> Value:
    # CUDA widens fp16 as it reads, but bf16 beforehand. Its backward kernel starts from a product.
    scores = b.cast(scores, itemsize) if b.settings.bf16 else scores
    return b.op((scores,), scores.count, itemsize, saves_output=True, backward=(scores.count * itemsize,))


def _fused(b: Builder, q: Value, k: Value, v: Value, scope: AttentionScope) -> Value:
    """Flash or memory-efficient attention, which keep one number a row and no scores."""
    a = b.architecture
    heads, kv_heads = local_heads(b)
    masked = bool(scope.mask or scope.bias)
    shares = b.profile.shares_kv and not masked and a.head_size <= _LARGEST_FLASH_HEAD
    if b.settings.attention == "sdpa" and not shares and not (scope.queries == 1 and b.profile.shares_kv):
        if b.profile.name == "litgpt" and heads != kv_heads > 1:
            q = b.copy(q)
        if kv_heads > 1:
            k, v = _for_each_head(b, k, scope), _for_each_head(b, v, scope)
        kv_heads = heads
    q, k, v = b.cast(q, b.compute), b.cast(k, b.compute), b.cast(v, b.compute)
    no_kernel = (b.compute == 4 and a.head_size % 4) or (a.broadcasts_keys and b.settings.attention == "sdpa")
    if no_kernel or not b.settings.fuses_attention(kv_heads != heads and shares):
        return _unfused(b, q, k, v, scope)
    rows, columns = (128, 32) if b.compute == 2 and not masked else (64, 64)
    backward = [b.batch * heads * round_up(scope.queries, rows) * round_up(a.head_size, columns) * 4]
    if kv_heads != heads:
        backward += [b.batch * heads * scope.keys * a.head_size * b.compute] * 2
    inputs = [q, k, v]
    scores = scope.queries * scope.keys
    if scope.bias:
        bias = b.copy(scope.bias) if a.relative_buckets else scope.bias
        inputs.append(b.cast(bias, b.compute))
        backward += [b.batch * heads * scores * b.compute] if bias.needs_gradient else []
    elif scope.mask:
        inputs.append(b.op((scope.mask,), b.batch * scores, b.compute))
    keeps = (b.batch * heads * scope.queries * 4,)
    return b.op((*inputs,), q.count, b.compute, (*inputs,), keeps=keeps, backward=(*backward,), saves_output=True)


def _unfused(b: Builder, q: Value, k: Value, v: Value, scope: AttentionScope) -> Value:
    """With no fused kernel, sdpa falls back to the whole matrix of scores, in fp32."""
    rows = b.batch * local_heads(b)[0] * scope.keys
    q, k, v = b.cast(q, 4), b.cast(k, 4), b.cast(v, 4)
    if k.count < rows * b.architecture.head_size:
        k, v = _for_each_head(b, k, scope), _for_each_head(b, v, scope)
    repeated, q, k = k, b.scale(q), b.scale(k)
    bias = (scope.bias,) if scope.bias else ()
    scores = b.op((q, k, *bias), rows * scope.queries, 4, b.factors(q, k))
    probabilities = b.op(
        (scores,), scores.count, 4, saves_output=True, scratch=(scores.count,), backward=(scores.nbytes,)
    )
    probabilities = b.dropout(probabilities, b.architecture.attention_dropout)
    b.hold(repeated)
    return b.copy(b.cast(b.op((probabilities, v), q.count, 4, b.factors(probabilities, v)), b.compute))
