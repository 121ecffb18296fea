"""What each layer of a served model keeps between tokens. Every engine sizes its cache from these."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

# full: keys and values of every token. windowed: of the last `window` tokens. chunked: of the current chunk of `window`
# tokens. latent: one compressed vector a token (MLA). recurrent: a state of fixed size a request (Mamba, linear).
CacheKind = Literal["full", "windowed", "chunked", "latent", "recurrent"]


class LayerCache(Struct, frozen=True, kw_only=True):
    """Counts are of elements, for the whole model. A layer with attention and a state has two; a plain MLP has none."""

    layer: int
    kind: CacheKind
    # A latent cache has one head, whose key is the whole vector, and no value.
    heads: int = 0
    key_size: int = 0
    value_size: int = 0
    window: int | None = None
    # The bytes a token of a sparse attention's index, whose type is fixed.
    index_bytes: int = 0
    # A request's recurrent state: the convolution's last inputs, and the state proper.
    conv_elements: int = 0
    state_elements: int = 0

    @property
    def token_elements(self) -> int:
        return self.heads * (self.key_size + self.value_size)

    def tokens_kept(self, context: int, in_flight: int = 0) -> int:
        """The tokens held for one request of `context` tokens, when a step adds up to `in_flight` to it."""
        if self.kind == "recurrent":
            return 0
        return context if self.window is None else min(context, self.window + in_flight)
