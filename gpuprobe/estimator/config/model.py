"""One forward pass of a whole model, as stages. Layers that are alike are recorded once."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.config.architecture import Architecture, Tower
from gpuprobe.estimator.config.attention import AttentionScope, attention, local_heads
from gpuprobe.estimator.config.builder import Builder
from gpuprobe.estimator.config.heads import head
from gpuprobe.estimator.config.linear import is_target, linear, product
from gpuprobe.estimator.config.lora_targets import OTHER, QKV
from gpuprobe.estimator.config.mlp import mixture, mlp
from gpuprobe.estimator.config.pointwise import norm
from gpuprobe.estimator.config.settings import Settings
from gpuprobe.estimator.core.autograd import Parameter, Stage, Value
from gpuprobe.estimator.core.timeline import CHECKPOINTS

INPUTS = "inputs"


class Pass(Struct, frozen=True, kw_only=True):
    batch: int
    length: int
    training: bool = False
    scored: bool = False
    # The tokens already in the cache, and how many sequences get a next one.
    past: int = 0
    samples: int = 0
    # An encoder's length, where `length` is its decoder's.
    encoded: int = 0
    # A pipeline stage's share of the layers.
    layers: range | None = None


def forward_pass(a: Architecture, settings: Settings, run: Pass) -> list[Stage]:
    b = Builder(a, settings, run.batch, run.training)
    layers = run.layers or range(a.layers)
    embedding = source = None
    b.begin("embeddings", "embedding")
    if a.body == "encoder-decoder":
        embedding = b.parameter(a.vocabulary, a.hidden)
        source = _encode(b, run, embedding)
        layers = range(a.decoder_layers)
        b.begin("decoder.embeddings", "embedding")
    if layers.start:
        x = b.given(run.batch * run.length * a.hidden, settings.itemsize, needs_gradient=run.training)
    elif a.image:
        x = _patches(b)
    else:
        embedding = embedding or b.parameter(a.vocabulary, a.embedding_width or a.hidden)
        x = _tokens(b, embedding, run.length)
    if a.idle_tower and not layers.start:
        _add_idle_tower(b, a.idle_tower)
    x = _stack(b, x, run, layers, "decoder.layers" if source else "layers", a.body.endswith("decoder"), source)
    if layers.stop < a.layers and not source:
        b.begin("boundary", "send")
        b.end(b.op((x,), 1, 4, (x,)))
        b.hold(*b.around_layers)
        return b.stages
    b.begin("head", a.head)
    x = _final_norm(b, x)
    if a.embedding_width:
        x = linear(b, x, a.hidden, a.embedding_width, False, OTHER)
    output = head(b, x, embedding, scored=run.scored, samples=run.samples)
    b.end(b.keep(output), *_head_shape(a, run))
    return b.stages


def _add_idle_tower(b: Builder, tower: Tower) -> None:
    """Its weights and their adapters count as trainable, as the library has them, but get no gradient."""
    idle = [b.parameter(tower.parameters)]
    sides = 2 * tower.hidden * sum(is_target(b, role) for role in (*QKV, OTHER))
    sides += 2 * (tower.hidden + tower.intermediate) * is_target(b, OTHER)
    if (adapters := b.settings.adapters) and sides:
        idle.append(b.parameter(tower.layers, adapters.rank, sides, itemsize=adapters.itemsize, adapter=True))
    for each in idle:
        each.needs_gradient = False


def _head_shape(a: Architecture, run: Pass) -> tuple[int, ...]:
    if a.head == "sequence":
        return (a.labels,)
    return run.length, {"token": a.labels, "none": a.hidden}.get(a.head, a.vocabulary)


def _encode(b: Builder, run: Pass, embedding: Parameter) -> Value:
    a = b.architecture
    if run.past:
        # The encoder ran for the first token, and its output was kept.
        return b.end(b.keep(b.given(run.batch * run.encoded * a.hidden, b.settings.itemsize)), run.encoded, a.hidden)
    x = _tokens(b, embedding, run.encoded)
    x = _stack(b, x, Pass(batch=run.batch, length=run.encoded), range(a.layers), "encoder.layers", False, None)
    b.begin("encoder.norm", "norm")
    return b.end(b.keep(_final_norm(b, x)), run.encoded, a.hidden)


def _final_norm(b: Builder, x: Value) -> Value:
    a = b.architecture
    x = b.dropout(norm(b, x), a.activation_dropout) if a.final_norm else x
    b.hold(*b.around_layers)
    b.around_layers.clear()
    return x


def _tokens(b: Builder, embedding: Parameter, length: int) -> Value:
    a = b.architecture
    ids = b.keep(b.given(b.batch * length, 8, INPUTS))
    x = looked_up = b.op((ids, embedding), ids.count * embedding.shape[1], embedding.itemsize)
    if a.embedding_width:
        x = looked_up = linear(b, x, a.embedding_width, a.hidden, False, OTHER)
    if a.token_types:
        x = b.add(x, b.op((b.parameter(a.token_types, a.hidden),), x.count, x.itemsize))
    if a.positions:
        # Families that reserve positions for padding look them up for each sample.
        count = x.count if a.positions > a.longest else length * a.hidden
        positions = b.op((b.parameter(a.positions, a.hidden),), count, embedding.itemsize)
        b.around_layers += [positions] if a.body == "decoder" else []
        x = b.add(x, positions)
    if a.body == "encoder":
        x = norm(b, x)
    x = b.dropout(x, a.embedding_dropout)
    b.around_layers.append(x if a.body == "encoder" else looked_up)
    return _requiring_gradient(b, x)


def _patches(b: Builder) -> Value:
    a = b.architecture
    assert a.image is not None
    patch = a.image.channels * a.image.patch**2
    pixels = b.keep(b.given(b.batch * a.image.patches * patch, b.settings.itemsize, INPUTS))
    x = product(b, pixels, b.parameter(a.hidden, patch), (b.parameter(a.hidden),))
    x = b.op((x, b.parameter(a.hidden)), x.count + b.batch * a.hidden, b.settings.itemsize)
    x = b.op((x, b.parameter(a.positions, a.hidden)), x.count, x.itemsize, passes_gradient=True)
    x = b.dropout(x, a.embedding_dropout)
    b.around_layers.append(x)
    return _requiring_gradient(b, x)


def _requiring_gradient(b: Builder, x: Value) -> Value:
    """To checkpoint a frozen model, transformers makes the embeddings a leaf, which keeps its gradient."""
    if x.needs_gradient or not (b.training and b.settings.checkpointing):
        return x
    return b.op((x, b.keep(b.given(1, 4, needs_gradient=True))), x.count, x.itemsize)


def _stack(b: Builder, x: Value, run: Pass, layers: range, name: str, causal: bool, source: Value | None) -> Value:
    a, settings = b.architecture, b.settings
    caches = causal and b.profile.grows_cache and not run.training and (a.use_cache or bool(run.samples))
    full = AttentionScope(queries=run.length, fresh=run.length, past=run.past, caches=caches)
    full = replace(full, rotary=_rotary_table(b, run), bias=_position_bias(b, full))
    windowed = full
    if a.window and b.profile.trims_cache_to_window:
        windowed = replace(full, past=min(run.past, a.window - 1))
    if causal and settings.attention == "eager" and not a.alibi:
        full = replace(full, mask=_mask(b, full, settings.itemsize))
        windowed = replace(windowed, mask=_mask(b, windowed, settings.itemsize)) if a.window else full
    elif a.window and settings.attention == "sdpa" and run.past + run.length >= a.window:
        windowed = replace(windowed, mask=_mask(b, windowed, 1))
    elif a.always_masks and settings.attention == "sdpa" and not a.alibi:
        full = windowed = replace(full, mask=_mask(b, full, 1))
    cross = None
    if source:
        cross = AttentionScope(queries=run.length, fresh=run.encoded, caches=caches, source=source)
        cross = replace(cross, bias=b.share(b.op((), a.heads * run.length * run.encoded, b.compute)))
    if a.masks_bias:
        full = windowed = _with_masked_bias(b, full)
        cross = cross and _with_masked_bias(b, cross)
    b.end(x, run.length, a.hidden)
    for indices, slides, dense in _layer_groups(a, layers, windowed != full):
        b.begin(name, "layer" if dense else "experts", indices)
        _add_buffers(b)
        x = b.end(_layer(b, x, windowed if slides else full, cross, dense), run.length, a.hidden)
        if b.training and settings.checkpointing:
            x.part = CHECKPOINTS
    return x


def _with_masked_bias(b: Builder, scope: AttentionScope) -> AttentionScope:
    assert scope.bias is not None
    masked = b.op((scope.bias,), b.batch * scope.bias.count, b.settings.itemsize)
    return replace(scope, bias=b.share(masked), mask=None)


def _layer_groups(a: Architecture, layers: range, windows_differ: bool) -> Iterator[tuple[tuple[int, ...], bool, bool]]:
    """Yields groups of identical layers as (indices, windowed, dense). The first layer is its own group, as its input
    may need no gradient. So is T5's last, which allocates the gradient of the shared position bias."""
    groups: dict[tuple[int, bool, bool], list[int]] = {}
    windowed = a.windowed_layers if windows_differ else ()
    dense = a.experts.dense_layers if a.experts else layers
    for index in layers:
        place = 0 if index == layers.start else 2 if a.relative_buckets and index == layers[-1] else 1
        groups.setdefault((place, index in windowed, index in dense), []).append(index)
    for (_, slides, is_dense), indices in groups.items():
        yield tuple(indices), slides, is_dense


def _rotary_table(b: Builder, run: Pass) -> Value | None:
    a = b.architecture
    if not a.rotary_share:
        return None
    return b.share(b.op((), 2 * run.length * max(1, int(a.head_size * a.rotary_share)), b.settings.itemsize))


def _position_bias(b: Builder, scope: AttentionScope) -> Value | None:
    a = b.architecture
    heads = local_heads(b)[0]
    if a.alibi:
        return b.share(b.op((), b.batch * heads * scope.queries * scope.keys, b.settings.itemsize))
    if not a.relative_buckets:
        return None
    pairs = scope.queries * scope.keys
    table = b.parameter(a.relative_buckets, heads)
    return b.share(b.op((table,), heads * pairs, table.itemsize, keeps=(pairs * 8,)))


def _mask(b: Builder, scope: AttentionScope, itemsize: int) -> Value:
    return b.share(b.op((), (b.batch if itemsize > 1 else 1) * scope.queries * scope.keys, itemsize))


def _add_buffers(b: Builder) -> None:
    a = b.architecture
    if a.stores_mask:
        b.stage.buffers.append(a.longest**2)
    if a.rotary_share and a.rotary_tables_until:
        b.stage.buffers += [a.longest * int(a.head_size * a.rotary_share) * b.settings.itemsize] * 2


def _layer(b: Builder, x: Value, scope: AttentionScope, cross: AttentionScope | None, dense: bool) -> Value:
    a = b.architecture

    def feed_forward(normed: Value) -> Value:
        return mlp(b, normed) if dense or not a.experts else mixture(b, normed, a.experts)

    def joined(residual: Value, branch: Value) -> Value:
        branch = b.dropout(norm(b, branch) if a.layout == "sandwich" else branch, a.residual_dropout)
        return norm(b, b.add(residual, branch)) if a.layout == "post" else b.add(residual, branch)

    def entering(residual: Value) -> Value:
        return residual if a.layout == "post" else norm(b, residual)

    normed = entering(x)
    attended, held = attention(b, normed, scope)
    if a.layout in ("parallel", "parallel-shared"):
        attended = b.dropout(attended, a.residual_dropout)
        fed = feed_forward(normed if a.layout == "parallel-shared" else norm(b, x))
        output = b.add(joined(attended, fed), x)
        held += (normed,) if a.holds_attention else ()
    else:
        middle = joined(x, attended)
        if cross:
            middle = joined(middle, attention(b, entering(middle), cross)[0])
        output = joined(middle, feed_forward(entering(middle)))
    b.hold(x, *held, *((attended,) if a.holds_attention else ()))
    return output
