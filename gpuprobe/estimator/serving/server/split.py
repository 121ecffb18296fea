"""How tensor, pipeline and expert parallelism divide a model's weights and caches among GPUs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.model.spec import Decoder, Model, Weight
from gpuprobe.units import round_up

# Both engines pad the vocabulary to this before they split it.
_VOCABULARY_PADDING = 64


class Split(Struct, frozen=True, kw_only=True):
    """Among how many GPUs each part is divided."""

    tensor: int = 1
    attention: int = 1
    embedding: int = 1
    mlp: int = 1
    head: int = 1
    experts: int = 1
    tower: int = 1
    # Whether each GPU has whole experts, and not a slice of each.
    whole_experts: bool = False
    stages: int = 1


class Stage(Struct, frozen=True, kw_only=True):
    """What one GPU of a pipeline stage holds."""

    layers: range
    first: bool
    last: bool
    weight_bytes: int
    expert_bytes: int
    tower_bytes: int
    # Of the weights, those in layers, which are the ones that can be offloaded.
    layer_bytes: int
    # Each kind of cache, with this GPU's share of the heads -> its number of layers.
    caches: dict[LayerCache, int]


def even_split(tensor: int, stages: int = 1) -> Split:
    parts = ("tensor", "attention", "embedding", "mlp", "head", "experts", "tower")
    return replace(Split(stages=stages), **dict.fromkeys(parts, tensor))


def split_problems(model: Model, split: Split) -> Iterator[str]:
    """Why the engines refuse to divide the model in this way."""
    decoder = model.decoder
    sizes = {
        "attention heads": (decoder.heads, split.attention),
        "MLP channels": (decoder.mlp_width, split.mlp),
        "padded vocabulary entries": (round_up(decoder.vocabulary, _VOCABULARY_PADDING), split.embedding),
    }
    if decoder.experts and not split.whole_experts:
        sizes["channels in each expert"] = (decoder.experts.width, split.experts)
    for what, (size, ways) in sizes.items():
        if size % ways:
            yield f"the model's {size:,} {what} cannot be divided among {ways} GPUs"
    for heads in {cache.heads for cache in decoder.caches if cache.heads}:
        if max(heads, split.attention) % min(heads, split.attention):
            yield f"the model's {heads} key and value heads cannot be divided among {split.attention} GPUs"
    if model.quantization in ("awq", "gptq") and split.mlp > 1 and decoder.mlp_width // split.mlp % model.scale_block:
        yield f"{split.mlp} GPUs would cut the MLP's quantized groups of {model.scale_block} channels"
    if split.stages > decoder.layers:
        yield f"the model's {decoder.layers} layers cannot make {split.stages} pipeline stages"


def cuts_expert_blocks(model: Model, slices: int) -> bool:
    """Whether cutting each expert into this many slices would part an FP8 block from its scale."""
    experts = model.decoder.experts
    return bool(experts and model.quantization == "fp8" and slices > 1 and experts.width // slices % model.scale_block)


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """Layers left over go to the stages before the last, which has the head.

    https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/distributed/utils.py#L95
    """
    stages = min(stages, layers)
    each, left = divmod(layers, stages)
    return [each + (stages - 1 - left <= stage < stages - 1) for stage in range(stages)]


def stages_of(
    decoder: Decoder, weights: Sequence[Weight], split: Split, counts: Sequence[int], itemsize: int
) -> Iterator[Stage]:
    """One GPU of each stage, when the stages have `counts` layers and unquantized weights take `itemsize` bytes."""
    shares = _shares(decoder, split)
    key_heads = {cache.layer: cache.heads for cache in decoder.caches if cache.heads}
    held: dict[tuple[int | None, str], float] = {}
    for weight in weights:
        share = shares[weight.part]
        if weight.part == "key_value":  # A head is never cut, so with too few of them each is repeated.
            share = max(share, 1 / key_heads.get(weight.layer or 0, split.attention))
        place = (weight.layer, weight.part)
        held[place] = held.get(place, 0) + weight.size(itemsize) * share
    start = 0
    for number, count in enumerate(counts):
        layers, first, last = range(start, start + count), number == 0, number == len(counts) - 1
        start += count
        here = {"embedding": first or (last and decoder.tied), "head": last}
        in_layers = {place: size for place, size in held.items() if place[0] is not None and place[0] in layers}
        outside = sum(size for (layer, part), size in held.items() if layer is None and here.get(part, True))
        yield Stage(
            layers=layers,
            first=first,
            last=last,
            weight_bytes=round(sum(in_layers.values()) + outside),
            expert_bytes=round(sum(size for (_, part), size in in_layers.items() if part == "experts")),
            tower_bytes=round(held.get((None, "tower"), 0)),
            layer_bytes=round(sum(in_layers.values())),
            caches=Counter(_share_of(cache, split.attention) for cache in decoder.caches if cache.layer in layers),
        )


def _shares(decoder: Decoder, split: Split) -> dict[str, float]:
    count = decoder.experts.count if decoder.experts else 1
    return {
        "embedding": 1 / split.embedding,
        "head": 1 / split.head,
        "attention": 1 / split.attention,
        "key_value": 1 / split.attention,
        "recurrent": 1 / split.attention,
        "mlp": 1 / split.mlp,
        "experts": -(-count // split.experts) / count if split.whole_experts else 1 / split.experts,
        "tower": 1 / split.tower,
        "repeated": 1,
    }


def _share_of(cache: LayerCache, ways: int) -> LayerCache:
    return replace(
        cache,
        layer=0,
        heads=cache.heads and max(1, cache.heads // ways),
        conv_elements=cache.conv_elements // ways,
        state_elements=cache.state_elements // ways,
    )
