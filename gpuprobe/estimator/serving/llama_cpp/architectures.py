"""What each layer of a GGUF model keeps between tokens, by architecture.

A header does not say which layers are windowed or recurrent: llama.cpp decides that in each architecture's
`load_arch_hparams` (https://github.com/ggml-org/llama.cpp/tree/f5e6915c2/src/models). So an architecture that is not
listed here is not sized.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.serving.cache import CacheKind, LayerCache
from gpuprobe.estimator.serving.llama_cpp.metadata import Metadata


class _Rules(Struct, frozen=True, kw_only=True):
    # One layer in this many has full attention and the rest a window, unless the header has its own pattern.
    # With 0 all have a window, and with None none has.
    window_period: int | None = None
    full_first: bool = False
    # The window when the header has none, and the one that replaces whatever window the header has.
    window: int = 0
    fixed_window: int = 0
    # Only the model with this many layers has windows.
    windowed_depth: int | None = None
    window_kind: CacheKind = "windowed"
    # Which layers keep a state: all, all beside their attention, those with no KV heads (and no MLP), or all but every
    # `full_attention_interval`th.
    recurrent: Literal["all", "beside", "no heads", "no heads or mlp", "interval"] | None = None
    # Layers from this one on read the cache of earlier ones.
    shared_from: int | None = None


# These see the whole input at once, so they have no cache and give no logits.
ENCODERS = (
    "bert", "eurobert", "gemma-embedding", "jina-bert-v2", "jina-bert-v3", "modern-bert", "neo-bert", "nomic-bert",
    "nomic-bert-moe",
)  # fmt: skip
_PLAIN = """
    apertus arcee arctic baichuan bailingmoe bailingmoe2 bitnet bloom chameleon chatglm codeshell command-r dbrx deci
    deepseek deepseek2 deepseek2-ocr dots1 ernie4_5 ernie4_5-moe exaone falcon gemma glm4 glm4moe gpt2 gptneox granite
    granitemoe grok grovemoe hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 internlm2 jais jais2 llama maincoder minicpm
    minicpm3 minimax-m2 mistral3 mistral4 mpt nemotron olmo olmoe openelm orion paddleocr pangu-embedded phi2 phi3
    phimoe plamo plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe refact seed_oss smollm3 stablelm
    starcoder starcoder2 xverse
"""
_GROUPS = {
    _PLAIN: _Rules(),
    "gemma2": _Rules(window_period=2, window=4096),
    "gpt-oss": _Rules(window_period=2),
    "gemma3": _Rules(window_period=6),
    "gemma3n": _Rules(window_period=5, shared_from=20),
    "afmoe cohere2 exaone-moe mellum muse-glimmer olmo2": _Rules(window_period=4),
    "cohere2moe laguna": _Rules(window_period=4, full_first=True),
    "exaone4": _Rules(window_period=4, window=4096, windowed_depth=64),
    "plamo3": _Rules(window_period=8),
    "smallthinker": _Rules(window_period=4, full_first=True, fixed_window=4096),
    "llama4": _Rules(window_period=4, window=8192, fixed_window=8192, window_kind="chunked"),
    "gemma4 granite_swa mimo2 step35": _Rules(window_period=0),
    "arwkv7 mamba mamba2 rwkv6 rwkv6qwen2 rwkv7": _Rules(recurrent="all"),
    "falcon-h1": _Rules(recurrent="beside"),
    "granitehybrid jamba kimi-linear lfm2moe plamo2": _Rules(recurrent="no heads"),
    "lfm2": _Rules(recurrent="no heads", window_period=0),
    "nemotron_h nemotron_h_moe": _Rules(recurrent="no heads or mlp"),
    "qwen35 qwen35moe qwen3next": _Rules(recurrent="interval"),
    # Ollama's names for two of those.
    "gptoss": _Rules(window_period=2),
    "qwen25vl": _Rules(),
}
_RULES = {name: rules for names, rules in _GROUPS.items() for name in names.split()}


def layer_caches(architecture: str, metadata: Metadata) -> tuple[LayerCache, ...]:
    """The caches of all layers, in order. Raises CannotTellError for an architecture that is not known."""
    if architecture in ENCODERS:
        return ()
    if (rules := _RULES.get(architecture)) is None:
        raise CannotTellError(f"the cache of the GGUF architecture {architecture[:60]!r} is not known")
    heads = metadata.by_layer("attention.head_count")
    kv_heads = metadata.by_layer("attention.head_count_kv", heads)
    recurrent = _recurrent_layers(rules, metadata, kv_heads)
    windows = _windows(rules, metadata)
    unused = metadata.number("nextn_predict_layers", 0) + metadata.number("attention.shared_kv_layers", 0)
    caches = []
    for layer in range(min(metadata.layers - unused, rules.shared_from or metadata.layers)):
        if recurrent[layer]:
            conv, state = _state_elements(metadata, heads[0])
            caches.append(LayerCache(layer=layer, kind="recurrent", conv_elements=conv, state_elements=state))
        if kv_heads[layer] and (rules.recurrent == "beside" or not recurrent[layer]):
            head_size = metadata.number("embedding_length") // (heads[0] or max(*heads, 1))
            caches.append(_attention(rules, metadata, layer, kv_heads[layer], head_size, windows[layer]))
    return tuple(caches)


def _attention(rules: _Rules, metadata: Metadata, layer: int, heads: int, head_size: int, window: int) -> LayerCache:
    key, value = (metadata.number(f"attention.{part}_length", head_size) for part in ("key", "value"))
    if window:
        return LayerCache(
            layer=layer,
            kind=rules.window_kind,
            heads=heads,
            key_size=metadata.number("attention.key_length_swa", key),
            value_size=metadata.number("attention.value_length_swa", value),
            window=window,
        )
    if metadata.number("attention.key_length_mla", 0):
        return LayerCache(layer=layer, kind="latent", heads=heads, key_size=key)
    return LayerCache(layer=layer, kind="full", heads=heads, key_size=key, value_size=value)


def _windows(rules: _Rules, metadata: Metadata) -> list[int]:
    """Each layer's window, or 0 for full attention."""
    if rules.window_period is None or rules.windowed_depth not in (None, metadata.layers):
        return [0] * metadata.layers
    window = metadata.number("attention.sliding_window", rules.window)
    if window and rules.fixed_window:
        window = rules.fixed_window
    key = "attention.sliding_window_pattern"
    if isinstance(metadata.get(key), tuple):
        return [window if windowed else 0 for windowed in metadata.by_layer(key)]
    period = metadata.number(key, rules.window_period)
    full = 0 if rules.full_first else period - 1
    return [0 if period and layer % period == full else window for layer in range(metadata.layers)]


def _recurrent_layers(rules: _Rules, metadata: Metadata, kv_heads: tuple[int, ...]) -> list[bool]:
    if rules.recurrent == "no heads":
        return [not heads for heads in kv_heads]
    if rules.recurrent == "no heads or mlp":
        widths = metadata.by_layer("feed_forward_length")
        return [not heads and not width for heads, width in zip(kv_heads, widths, strict=True)]
    if rules.recurrent == "interval":
        interval = metadata.positive("full_attention_interval", 4)
        pattern = tuple((layer + 1) % interval for layer in range(metadata.layers))
        return [bool(each) for each in metadata.by_layer("attention.recurrent_layers", pattern)]
    return [rules.recurrent is not None] * metadata.layers


def _state_elements(metadata: Metadata, heads: int) -> tuple[int, int]:
    """The elements of a slot's convolution inputs, and of its state (src/llama-hparams.cpp: n_embd_r, n_embd_s)."""
    width = metadata.number("embedding_length")
    if head_size := metadata.number("wkv.head_size", 0):
        return metadata.number("token_shift_count", 2) * width, width * head_size
    if taps := metadata.number("shortconv.l_cache", 0):
        return width * (taps - 1), 0
    kept_inputs = metadata.positive("ssm.conv_kernel") - 1
    if head_size := metadata.number("kda.head_dim", 0):
        return 3 * kept_inputs * heads * head_size, heads * head_size**2
    inner, state = metadata.number("ssm.inner_size"), metadata.number("ssm.state_size")
    return kept_inputs * (inner + 2 * metadata.number("ssm.group_count", 0) * state), inner * state
