"""vLLM's paged cache. Layers of each kind form groups of one size, which all draw blocks from one pool.

https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/v1/core/kv_cache_utils.py#L959
"""

from __future__ import annotations

import bisect

from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.split import Stage
from gpuprobe.estimator.serving.vllm import releases
from gpuprobe.estimator.serving.vllm.options import Options
from gpuprobe.units import round_up

_BLOCK_TOKENS = 16
_ELEMENT_BYTES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc"), 1.0),
    **dict.fromkeys(("float16", "bfloat16"), 2.0),
    # 656 bytes for a vector of 576, whose rotary part stays in 16 bits.
    "fp8_ds_mla": 656 / 576,
    "nvfp4": 0.5 + 1 / 16,
}
# A kind with up to this many times the fewest layers pads the others to its own number.
_PADDED_UP_TO = 1.5


def cache_dtype(setup: Setup) -> str:
    given = setup.flags.text("kv-cache-dtype") or "auto"
    stored = setup.model.cache_dtype if setup.release >= releases.CHECKPOINT_CACHE_TYPE else None
    return stored or given if given == "auto" else given


def is_known(dtype: str) -> bool:
    return dtype == "auto" or dtype in _ELEMENT_BYTES


class Pages:
    """The cache of one GPU."""

    def __init__(self, setup: Setup, options: Options, stage: Stage) -> None:
        flags = setup.flags
        self._setup, self._options, self._layers = setup, options, stage.caches
        self._element_bytes = _ELEMENT_BYTES.get(cache_dtype(setup), options.itemsize)
        self._shards = flags.count("decode-context-parallel-size") or 1
        batches = setup.split.stages + 1 if setup.release >= releases.TWO_BATCHES_IN_FLIGHT else 1
        self._in_flight = options.batch_tokens * batches
        self._block_tokens = flags.count("block-size") or _BLOCK_TOKENS

        token = max(map(self._token_bytes, stage.caches), default=0)
        state = max(map(self._state_bytes, stage.caches), default=0)
        if token:  # A page must hold a recurrent state, so attention's blocks grow to match.
            self._block_tokens = max(self._block_tokens, round_up(-(-state // token), _BLOCK_TOKENS))
        self._page = max(token * self._block_tokens, state)
        counts = stage.caches.values()
        self._windows = {cache: self._window(cache) for cache in stage.caches}
        self._mixed = len({self._windows[cache] or cache.kind == "recurrent" for cache in stage.caches}) > 1
        fewest, most = min(counts, default=0), max(counts, default=0)
        self._group = most if most < _PADDED_UP_TO * fewest else fewest

    def _token_bytes(self, cache: LayerCache) -> int:
        return round(cache.token_elements * self._element_bytes) + cache.index_bytes

    def _state_bytes(self, cache: LayerCache) -> int:
        flags = self._setup.flags
        conv = flags.text("mamba-cache-dtype")
        state = flags.text("mamba-ssm-cache-dtype")
        state = self._setup.model.state_dtype or conv if state in (None, "auto") else state
        conv_size, state_size = (4 if dtype == "float32" else self._options.itemsize for dtype in (conv, state))
        return cache.conv_elements * conv_size + cache.state_elements * state_size

    def _window(self, cache: LayerCache) -> int | None:
        """The window beyond which the layer's blocks are freed."""
        flags, release = self._setup.flags, self._setup.release
        hybrid = release >= (releases.HYBRID_CHUNKS if cache.kind == "chunked" else releases.HYBRID_CACHE)
        hybrid = hybrid and not flags.switch("disable-hybrid-kv-cache-manager")
        frees = (hybrid or len(self._layers) == 1) and not flags.switch("disable-sliding-window")
        return cache.window if frees else None

    def _layer_bytes(self, cache: LayerCache, context: int) -> int:
        """What one layer holds for one request."""
        if cache.kind == "recurrent":
            mode = self._setup.flags.text("mamba-cache-mode")
            if mode == "all":
                return self._page * -(-context // self._block_tokens)
            # With prefix caching, the last full block's state is kept beside the running one.
            by_default = self._setup.release >= releases.CACHES_STATES and self._mixed
            aligned = mode == "align" or self._setup.flags.switch("enable-prefix-caching", by_default)
            return self._page * (1 + aligned + self._setup.draft_tokens)
        tokens = -(-context // self._shards)
        if self._windows[cache]:
            # A window need not start at the start of a block.
            tokens = cache.tokens_kept(context, self._in_flight) + self._block_tokens * (cache.kind == "windowed")
        return round_up(tokens, self._block_tokens) * self._token_bytes(cache)

    def request_bytes(self, context: int) -> int:
        """The cache that one request of this length takes, with the layers that pad its groups."""
        return sum(
            (round_up(layers, self._group) if self._mixed else layers) * self._layer_bytes(cache, context)
            for cache, layers in self._layers.items()
        )

    @property
    def block_bytes(self) -> int:
        if self._mixed:
            return self._group * self._page
        pages = ((self._token_bytes(cache) * self._block_tokens or self._page, n) for cache, n in self._layers.items())
        return sum(page * layers for page, layers in pages)

    @property
    def batch_bytes(self) -> int:
        """The least cache with which whole graphs are captured: a block for each request's recurrent state."""
        checks = self._setup.release >= releases.CHECKS_STATE_BLOCKS and self._options.whole_graphs
        has_states = any(cache.kind == "recurrent" for cache in self._layers)
        return self._options.requests * self.block_bytes if checks and has_states else 0

    def tokens(self, size: int, context: int) -> int:
        """The "GPU KV cache size" that vLLM logs for a cache of `size` bytes."""
        if self._setup.release >= releases.TOKENS_BY_REQUEST or not any(map(self._token_bytes, self._layers)):
            return size * context // self.request_bytes(context)
        groups = sum(-(-layers // self._group) for layers in self._layers.values()) if self._mixed else 1
        return size // self.block_bytes // groups * self._block_tokens * self._shards

    def longest_context(self, size: int, limit: int) -> int:
        if self.request_bytes(limit) <= size:
            return limit
        return bisect.bisect_right(range(1, limit + 1), size, key=self.request_bytes)
