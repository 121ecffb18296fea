"""The weights and cache of an attention block: grouped or latent."""

from __future__ import annotations

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.model.builder import Builder
from gpuprobe.estimator.serving.model.layout import Attention, window_of

HEADS = "num_attention_heads|n_head|n_heads"
# DeepSeek's index keeps a key in fp8 and one fp32 scale for it.
_INDEX_SCALE_BYTES = 4


def add_attention(build: Builder, kind: Attention) -> None:
    build.heads = build.required(HEADS)
    if own := build.config.items("num_attention_heads_per_layer")[build.index : build.index + 1]:
        if not isinstance(own[0], int) or not 0 < own[0] < 2**16:
            raise build.config.error("num_attention_heads_per_layer", "expected a number of heads for each layer")
        build.heads = own[0]
    if build.config.size("kv_lora_rank", 0, least=0):
        _add_latent(build)
    else:
        _add_grouped(build, kind)


def _key_value_heads(config: Config, heads: int) -> int:
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        return 1
    names = "num_key_value_heads|num_kv_heads|n_head_kv|multi_query_group_num|num_attention_groups"
    count = config.size(names, heads)
    if heads % count:
        raise config.error(names, f"{heads} attention heads cannot share {count} key and value heads")
    return count


def _add_grouped(build: Builder, kind: Attention) -> None:
    config, family, hidden, heads = build.config, build.family, build.hidden, build.heads
    size = config.size("head_dim|attention_head_dim|kv_channels", max(1, hidden // heads))
    shared = _key_value_heads(config, heads)
    keys_are_values = kind == "full" and config.flag("attention_k_eq_v")
    if kind == "full":
        size = config.size("global_head_dim", size)
        shared = config.size("num_global_key_value_heads", shared) if keys_are_values else shared
    if kind == "windowed":
        size = config.size("swa_head_dim", size)
        shared = config.size("swa_num_key_value_heads", shared * family.windowed_heads)
    for key in config.mapping("per_layer_config"):
        if str(key).lstrip("0") == str(build.index).lstrip("0"):
            own = config.section("per_layer_config").section(key)
            size, shared = own.size("head_dim", size), own.size("num_key_value_heads", shared)

    block = family.attention_name
    bias = config.flag("attention_bias|use_bias|qkv_bias|use_qkv_bias|bias", family.qkv_bias)
    # A family whose biases are on queries, keys and values alone never has one on the output.
    output_bias = bias and (family.output_bias or not family.qkv_bias) and not build.name.startswith(("glm", "stable"))
    gate = "element" if config.raw("gating") == "per-element" else family.attention_gate
    queries = heads * (size + {"element": size, "head": 1, None: 0}[gate])
    value_size = config.size("swa_v_head_dim|v_head_dim" if kind == "windowed" else "v_head_dim", size)
    build.linear(f"{block}.q_proj", "attention", queries, hidden, bias=bias)
    build.linear(f"{block}.o_proj", "attention", hidden, heads * value_size, bias=output_bias)
    build.vector(f"{block}.sinks", heads * (build.name == "gpt_oss"))
    if family.qk_norm or (config.flag("use_qk_norm") and build.name != "llama4"):
        build.vector(f"{block}.qk_norm", (heads + shared) * size if family.qk_norm == "projection" else 2 * size)
    build.holds(queries + (heads + 2 * shared) * size)
    # The last layers of Gemma's small models read the caches of earlier ones.
    if build.index >= build.layers - config.size("num_kv_shared_layers", 0, least=0):
        return
    build.linear(f"{block}.k_proj", "key_value", shared * size, hidden, bias=bias)
    if not keys_are_values:
        build.linear(f"{block}.v_proj", "key_value", shared * value_size, hidden, bias=bias)
    window = {"windowed": window_of(config), "chunked": config.size("attention_chunk_size", 0, least=0)}.get(kind)
    build.caches.append(
        LayerCache(
            layer=build.index,
            kind=kind if window else "full",
            heads=shared,
            key_size=size,
            value_size=value_size,
            window=window or None,
        )
    )


def _add_latent(build: Builder) -> None:
    config, hidden, heads, block = build.config, build.hidden, build.heads, build.family.attention_name
    rank, rotary = build.required("kv_lora_rank"), config.size("qk_rope_head_dim", 0, least=0)
    plain = build.required("qk_nope_head_dim")
    values = config.size("v_head_dim", max(1, hidden // heads))
    queries, query_rank = heads * (plain + rotary), config.size("q_lora_rank", 0, least=0)
    if query_rank:
        build.linear(f"{block}.q_a_proj", "repeated", query_rank, hidden)
    build.linear(f"{block}.{'q_b_proj' if query_rank else 'q_proj'}", "attention", queries, query_rank or hidden)
    build.linear(f"{block}.kv_a_proj_with_mqa", "repeated", rank + rotary, hidden)
    build.linear(f"{block}.kv_b_proj", "attention", heads * (plain + values), rank)
    build.linear(f"{block}.o_proj", "attention", hidden, heads * values)
    build.vector(f"{block}.kv_a_layernorm", rank + query_rank)
    index_size = config.size("index_head_dim", 0, least=0)
    if config.items("indexer_types")[build.index : build.index + 1] == ["shared"]:
        index_size = 0
    if index_size:
        index_heads = build.required("index_n_heads")
        build.linear(f"{block}.indexer.wq_b", "repeated", index_heads * index_size, query_rank or hidden)
        build.linear(f"{block}.indexer.wk", "repeated", index_size, hidden)
        build.vector(f"{block}.indexer.weights_proj", index_heads * hidden + 2 * index_size)
    build.expanded_latent = heads * (plain + values)
    build.holds(queries + heads * values)
    index_bytes = index_size and index_size + _INDEX_SCALE_BYTES
    build.caches.append(
        LayerCache(layer=build.index, kind="latent", heads=1, key_size=rank + rotary, index_bytes=index_bytes)
    )
