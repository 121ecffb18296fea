"""A transformer as a choice of building blocks and their sizes."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpuprobe.versions import Version

Body = Literal["decoder", "encoder", "encoder-decoder", "vision"]
Head = Literal["language", "masked", "sequence", "token", "none"]
# rms, gemma and t5 are written out in Python, and differ in what they hold in fp32; narrow holds nothing in it.
Norm = Literal["layer", "rms", "gemma", "t5", "narrow"]
# Where the norms stand: before or after each half, on both sides, or before two halves that run side by side.
Layout = Literal["pre", "post", "sandwich", "parallel", "parallel-shared"]


class Experts(Struct, frozen=True, kw_only=True):
    count: int
    per_token: int
    intermediate: int
    fp32_shares: bool = False
    dense_layers: frozenset[int] = frozenset()


class Image(Struct, frozen=True, kw_only=True):
    channels: int
    height: int
    width: int
    patch: int

    @property
    def patches(self) -> int:
        return (self.height // self.patch) * (self.width // self.patch)


class Tower(Struct, frozen=True, kw_only=True):
    """The vision tower of a multimodal model that is given text. It is loaded, but not run."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int


class Architecture(Struct, frozen=True, kw_only=True):
    body: Body = "decoder"
    vocabulary: int
    hidden: int
    layers: int
    decoder_layers: int = 0

    heads: int
    kv_heads: int
    head_size: int
    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotary_share: float = 0.0
    # The release of transformers until which each layer had its own table of rotations, for the longest sequence.
    rotary_tables_until: Version = (4, 45)
    alibi: bool = False
    relative_buckets: int = 0
    window: int = 0
    windowed_layers: frozenset[int] = frozenset()
    # What eager attention works out in fp32 whatever the model's type.
    widens: Literal["nothing", "softmax", "scores"] = "softmax"
    caps_scores: bool = False
    # The release of transformers from which sdpa is the default, if it is.
    sdpa_since: Version | None = (4, 36)
    has_flash: bool = True
    # Whether each layer has a causal mask of its own, for the longest sequence.
    stores_mask: bool = False
    # Whether sdpa is given a mask even where the causal flag would do.
    always_masks: bool = False
    # Whether the mask is added into the position bias, which then has a copy for each sample.
    masks_bias: bool = False
    # Whether sdpa is given one key head to broadcast, which no fused kernel does.
    broadcasts_keys: bool = False

    intermediate: int
    activation: str
    gated: bool = False
    fused_gate: bool = False
    mlp_bias: bool = False
    experts: Experts | None = None

    norm: Norm = "layer"
    norm_weights: bool = True
    layout: Layout = "pre"
    final_norm: bool = True
    # Whether a variable keeps the attention's output alive through the MLP.
    holds_attention: bool = False
    # An MLP that is a module of its own has its input held by the caller until it returns.
    mlp_is_module: bool = True

    longest: int = 0
    # The rows of a learned table of positions, which `longest` cannot go beyond.
    positions: int = 0
    token_types: int = 0
    embedding_width: int = 0
    image: Image | None = None

    embedding_dropout: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False
    activation_dropout: bool = False

    head: Head = "language"
    labels: int = 2
    tied: bool = False
    head_bias: bool = False
    caps_logits: bool = False
    # Which heads have a dense layer over the first token.
    pooled_heads: tuple[Head, ...] = ()
    use_cache: bool = True
    # Whether that layer is part of the classifier, as in RoBERTa, and not of the pretrained body.
    pools_in_head: bool = False
    idle_tower: Tower | None = None
