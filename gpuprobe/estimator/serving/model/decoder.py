"""A language model's weights and caches, built layer by layer from its config."""

from __future__ import annotations

from msgspec.structs import replace

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.model import attention, feed_forward, recurrent
from gpuprobe.estimator.serving.model.builder import Builder
from gpuprobe.estimator.serving.model.families import Family
from gpuprobe.estimator.serving.model.layout import layer_blocks
from gpuprobe.estimator.serving.model.spec import Decoder

POSITIONS = "max_position_embeddings|n_positions|max_seq_len|seq_length|max_sequence_length|model_max_length"


def read_decoder(config: Config, name: str, family: Family, *, tied: bool) -> Decoder:
    layers = layer_blocks(config, name, family)
    build = Builder(config, name, family, len(layers))
    for index, blocks in enumerate(layers):
        build.layer = index
        if blocks.attention:
            attention.add_attention(build, blocks.attention)
        if blocks.recurrent:
            recurrent.add_recurrent(build)
        if blocks.feed_forward == "experts":
            feed_forward.add_experts(build)
        elif blocks.feed_forward:
            feed_forward.add_mlp(build)
        build.vector("input_layernorm", _norms(config, family) * build.norm_size)
    build.layer = None
    vocabulary = build.required("vocab_size|padded_vocab_size")
    _add_ends(build, vocabulary, tied)
    with_experts = frozenset(index for index, blocks in enumerate(layers) if blocks.feed_forward == "experts")
    return Decoder(
        family=name,
        layers=len(layers),
        hidden=build.hidden,
        vocabulary=vocabulary,
        heads=build.heads,
        tied=tied,
        gated=family.gated,
        weights=tuple(build.weights),
        caches=tuple(build.caches) if family.generates else (),
        widest_block=build.widest_block,
        mlp_width=build.mlp_width,
        experts=build.experts and replace(build.experts, layers=with_experts),
        expanded_latent=build.expanded_latent,
        generates=family.generates,
    )


def _norms(config: Config, family: Family) -> int:
    shares_one = config.flag("parallel_attn") and not config.flag("new_decoder_architecture")
    return 1 if shares_one else family.norms


def _add_ends(build: Builder, vocabulary: int, tied: bool) -> None:
    config, family, hidden = build.config, build.family, build.hidden
    build.vector("embed_tokens", vocabulary * hidden, "embedding")
    if family.positions == "learned":
        build.vector("embed_positions", config.size(POSITIONS, 0) * hidden)
    # Gemma's small models give each layer an embedding of its own.
    if each := config.size("hidden_size_per_layer_input", 0, least=0):
        rows = config.size("vocab_size_per_layer_input", vocabulary)
        build.vector("embed_tokens_per_layer", rows * build.layers * each, "embedding")
        build.vector("per_layer_projections", 3 * build.layers * each * hidden)
    build.vector("norm", build.norm_size if family.norms else 0)
    if not tied:
        build.linear("lm_head", "head", vocabulary, hidden, bias=config.flag("lm_head_bias", family.head_bias))
