"""Which blocks each layer has, from the many ways in which configs say so."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.model.families import Family

Attention = Literal["full", "windowed", "chunked"]

EXPERT_COUNT = "n_routed_experts|num_local_experts|num_experts|moe_num_experts"
MOST_LAYERS = 1024
_LAYER_LISTS = "layer_types|layers_block_type"


class Blocks(NamedTuple):
    attention: Attention | None = None
    recurrent: bool = False
    feed_forward: Literal["mlp", "experts"] | None = "mlp"


# Sparse attention, which is known only over a latent cache.
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")
_KINDS = {
    "full_attention": Blocks("full"),
    "attention": Blocks("full"),
    **dict.fromkeys(_INDEXED, Blocks("full")),
    "sliding_attention": Blocks("windowed"),
    "chunked_attention": Blocks("chunked"),
    "linear_attention": Blocks(recurrent=True),
    "mamba": Blocks(recurrent=True),
    "conv": Blocks(recurrent=True),
    "hybrid": Blocks("full", recurrent=True),
    "mlp": Blocks(),
    "moe": Blocks(feed_forward="experts"),
}
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def layer_blocks(config: Config, name: str, family: Family) -> list[Blocks]:
    """The blocks of each layer. Raises CannotTellError for a kind of layer that is not known."""
    listed = [_PATTERN_LETTERS.get(letter, letter) for letter in config.word("hybrid_override_pattern")]
    listed = listed or config.items(_LAYER_LISTS)
    spellings = "num_hidden_layers|n_layer|n_layers|num_layers"
    count = config.size(spellings, min(len(listed), MOST_LAYERS), most=MOST_LAYERS)
    if not count:
        raise config.error(spellings, "is missing")
    if listed and len(listed) < count:
        raise config.error(f"{_LAYER_LISTS}|hybrid_override_pattern", f"has {len(listed)} layers, not {count}")
    layers = []
    for index, kind in enumerate(listed[:count] or _unlisted_kinds(config, name, family, count)):
        blocks = _KINDS.get(kind) if isinstance(kind, str) else None
        unknown_index = kind in _INDEXED and not config.raw("kv_lora_rank")
        if blocks is None or unknown_index or (blocks.recurrent and not family.recurrent):
            raise CannotTellError(f"layer {index} of this {name} model is {ascii(kind)[:60]}, whose cache is not known")
        if family.recurrent_name == "mixer":  # Each of these layers is one block.
            layers.append(blocks._replace(feed_forward=None) if blocks.attention or blocks.recurrent else blocks)
        else:
            layers.append(blocks._replace(feed_forward="experts" if _has_experts(config, index) else "mlp"))
    return layers


def window_of(config: Config) -> int:
    return config.size("sliding_window", 0, least=0) if config.flag("use_sliding_window", True) else 0


def _unlisted_kinds(config: Config, name: str, family: Family, count: int) -> list[str]:
    layers = range(count)
    if name == "falcon_h1":
        return ["hybrid"] * count
    if family.recurrent:
        attending = _attention_among_recurrent(config, layers)
        return ["attention" if index in attending else "mamba" for index in layers]
    if marks := config.items("hybrid_layer_pattern"):
        return ["sliding_attention" if marks[index : index + 1] == [1] else "attention" for index in layers]
    chunked = config.size("attention_chunk_size", 0, least=0)
    if not chunked and not window_of(config):
        return ["attention"] * count
    pattern = config.raw("sliding_window_pattern")
    every = len(pattern) if isinstance(pattern, str) else config.size("sliding_window_pattern", family.full_every, 0)
    first = config.size("max_window_layers", 0, least=0)
    local = "chunked_attention" if chunked else "sliding_attention"
    return ["attention" if index < first or (every and (index + 1) % every == 0) else local for index in layers]


def _attention_among_recurrent(config: Config, layers: range) -> list[int]:
    if every := config.size("full_attention_interval", 0):
        return [*layers[every - 1 :: every]]
    if every := config.size("attn_layer_period", 0):
        return [*layers[config.size("attn_layer_offset", 0, least=0) :: every]]
    from_one = config.section("linear_attn_config").items("full_attn_layers")
    from_zero = config.items("attn_layer_indices|full_attn_idxs")
    return [index for index in layers if index + 1 in from_one or index in from_zero]


def _has_experts(config: Config, index: int) -> bool:
    if uniform_size(config, EXPERT_COUNT, 0) < 2 or not config.flag("enable_moe_block", True):
        return False
    if index < len(kinds := config.items("mlp_layer_types")):
        return bool(kinds[index] != "dense")
    if config.raw("moe_layers") is not None:
        return index in config.items("moe_layers")
    if listed := config.word("moe_layers_enum"):
        return str(index) in map(str.strip, listed.split(","))
    first = config.size("first_k_dense_replace|num_dense_layers|moe_layer_start_index", 0, least=0)
    last = config.size("moe_layer_end_index", -1, least=-1)
    if index < first or 0 <= last < index or index in config.items("mlp_only_layers"):
        return False
    if every := config.size("expert_layer_period", 0):
        return index % every == config.size("expert_layer_offset", 0, least=0)
    if isinstance(marks := config.raw("moe_layer_freq"), list):
        return index < len(marks) and bool(marks[index])
    every = config.size("decoder_sparse_step|interleave_moe_layer_step|moe_layer_interval", 1)
    return (index + 1) % every == 0 and index % config.size("moe_layer_freq", 1) == 0


def uniform_size(config: Config, names: str, default: int) -> int:
    """A size that some configs repeat for each layer. Where the layers differ, their mean."""
    value = config.raw(names)
    if isinstance(value, list) and value and all(isinstance(each, int) and 0 <= each < 2**31 for each in value):
        return int(sum(value) // len(value))
    return config.size(names, default, least=0)
