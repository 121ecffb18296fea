"""The description of a served model, before it is split over GPUs."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpuprobe.estimator.serving.cache import LayerCache

# How tensor parallelism treats a weight. Every GPU has all of a `repeated` one; `key_value` splits by whole heads.
Part = Literal["embedding", "head", "attention", "key_value", "recurrent", "mlp", "experts", "tower", "repeated"]


class Weight(Struct, frozen=True, kw_only=True):
    # The module's name, in the style of the family's checkpoints.
    name: str
    part: Part
    layer: int | None = None
    elements: int
    # (outputs, inputs) of a linear layer, which is what can be quantized. Experts make `elements` a multiple of it.
    matrix: tuple[int, int] | None = None
    # None for a weight that is held in the engine's floating-point type.
    stored_bytes: int | None = None

    def size(self, itemsize: int) -> int:
        return self.elements * itemsize if self.stored_bytes is None else self.stored_bytes


class Experts(Struct, frozen=True, kw_only=True):
    count: int
    per_token: int
    width: int
    layers: frozenset[int] = frozenset()


class Encoder(Struct, frozen=True, kw_only=True):
    """What a vision tower handles at once. Tokens are the language model's."""

    image_tokens: int
    # The most for one video, where that is more than for an image.
    video_tokens: int = 0
    # Elements for each token: at the tower's peak, and in its output.
    working_elements: int
    output_elements: int
    depth: int
    width: int


class Decoder(Struct, frozen=True, kw_only=True):
    """The language model."""

    family: str
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    tied: bool
    gated: bool
    weights: tuple[Weight, ...]
    caches: tuple[LayerCache, ...]
    # The most elements for each token that one block holds at once, which tensor parallelism divides.
    widest_block: int
    mlp_width: int
    experts: Experts | None = None
    # Elements for each token when latent attention expands its cache.
    expanded_latent: int = 0
    generates: bool = True


class Model(Struct, frozen=True, kw_only=True, eq=False):
    """Compared by identity, so that what is worked out from one is cheap to look up."""

    decoder: Decoder
    # The decoder's and the towers', as they are stored.
    weights: tuple[Weight, ...]
    parameters: int
    from_headers: bool
    dtype: str
    default_context: int
    # None where no position limits it.
    longest_context: int | None
    # The engine's table of sines and cosines for rotary embeddings.
    rotary_elements: int
    multimodal_positions: bool = False
    encoder: Encoder | None = None
    quantization: str | None = None
    # The channels of a layer that share one scale, which tensor parallelism must not part.
    scale_block: int = 1
    # The types that the checkpoint asks for.
    cache_dtype: str | None = None
    state_dtype: str | None = None
    # Layers that predict further tokens, which are loaded only for speculative decoding.
    draft_layers: int = 0
    assumptions: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
