"""Each family of transformers: its building blocks, and where its config gives their sizes.

The defaults are those of the family's config class in transformers.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gpuprobe.estimator.config.architecture import Architecture, Experts, Head, Image, Layout, Tower
from gpuprobe.estimator.core.config_fields import Config, UndescribedError

MOST_LAYERS = 4096
_HEADS_FIELD = "num_attention_heads|n_head|num_heads"
_KV_FIELD = "num_key_value_heads|num_kv_heads"
_BIASED: dict[str, Any] = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}

# The end of a class's name in `architectures` -> its head.
_HEADS: tuple[tuple[str, Head], ...] = (
    ("ForCausalLM", "language"),
    ("LMHeadModel", "language"),
    ("ForConditionalGeneration", "language"),
    ("ForMaskedLM", "masked"),
    ("ForSequenceClassification", "sequence"),
    ("ForImageClassification", "sequence"),
    ("ForTokenClassification", "token"),
    ("ForQuestionAnswering", "token"),
)
_HEADS_OF_BODY: dict[str, tuple[Head, ...]] = {
    "decoder": ("language", "sequence", "token", "none"),
    "encoder": ("masked", "sequence", "token", "none"),
    "encoder-decoder": ("language",),
    "vision": ("sequence", "none"),
}


def _sizes(c: Config, vocabulary: int, hidden: int, layers: int, heads: int, intermediate: int = 0) -> Architecture:
    """Plain multi-head attention and a GELU MLP, four times as wide unless `intermediate` is given."""
    hidden = c.main_size("hidden_size|n_embd|n_embed|d_model", hidden)
    heads = c.main_size(_HEADS_FIELD, heads)
    return Architecture(
        vocabulary=c.main_size("vocab_size", vocabulary) if vocabulary else 0,
        hidden=hidden,
        layers=c.main_size("num_hidden_layers|n_layer|num_layers", layers, most=MOST_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        intermediate=c.size("intermediate_size|n_inner|ffn_hidden_size|ffn_dim|d_ff", intermediate or 4 * hidden),
        activation=c.word("hidden_activation") or c.word("hidden_act|activation_function|activation"),
        attention_dropout=c.nonzero("attention_dropout"),
        longest=c.size("max_position_embeddings|n_positions", 0),
        use_cache=c.flag("use_cache", True),
    )


def _with(a: Architecture, c: Config, activation: str, tied: bool, **blocks: Any) -> Architecture:
    return replace(a, activation=a.activation or activation, tied=c.flag("tie_word_embeddings", tied), **blocks)


def _llama_like(
    c: Config, sizes: tuple[int, ...], kv_heads: int = 0, head_size: int = 0, gemma: bool = False, **blocks: Any
) -> Architecture:
    a = _sizes(c, *sizes)
    shared: dict[str, Any] = {
        "kv_heads": c.nullable_size(_KV_FIELD, kv_heads) or a.heads,
        "head_size": c.size("head_dim", head_size or a.head_size),
        "gated": True,
        "norm": "gemma" if gemma else "rms",
        "rotary_share": 1.0,
        "rotary_tables_until": () if gemma else a.rotary_tables_until,
    }
    return _with(a, c, "gelu_pytorch_tanh" if gemma else "silu", gemma, **shared | blocks)


def _attention_bias(c: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), c.flag("attention_bias"))


def _rotary_share(c: Config, default: float) -> float:
    default = c.number("partial_rotary_factor|rotary_pct", default)
    return c.section("rope_parameters").number("partial_rotary_factor", default)


def _windowed(
    a: Architecture, c: Config, window: int, slides: Callable[[int], bool] | None = None, on: bool = True
) -> Architecture:
    """Every layer slides, unless the family has a rule for which do, which `layer_types` overrides."""
    window = c.nullable_size("sliding_window", window) if on else 0
    layers = frozenset(filter(slides, range(a.layers)) if slides else range(a.layers))
    if slides and (types := c.items("layer_types")):
        if any(kind not in ("sliding_attention", "full_attention") for kind in types):
            raise UndescribedError("layer_types other than full and sliding attention")
        layers = frozenset(index for index in range(a.layers) if types[index % len(types)] == "sliding_attention")
    return replace(a, window=window, windowed_layers=layers) if window else a


def _llama(c: Config) -> Architecture:
    a = _llama_like(c, (32000, 4096, 32, 32, 11008), mlp_bias=c.flag("mlp_bias"), **_attention_bias(c))
    return replace(a, rotary_tables_until=(4, 41))


def _mistral(c: Config, window: int = 4096) -> Architecture:
    return _windowed(
        _llama_like(c, (32000, 4096, 32, 32, 14336), 8, sdpa_since=(4, 37), rotary_tables_until=(4, 42)), c, window
    )


def _experts(c: Config, count: int, per_token: int, intermediate: int) -> Experts:
    count = c.size("num_local_experts|num_experts", count)
    per_token = c.size("num_experts_per_tok", min(per_token, count), most=count)
    return Experts(count=count, per_token=per_token, intermediate=intermediate)


def _mixtral(c: Config) -> Architecture:
    a = _mistral(c, window=0)
    return replace(a, experts=replace(_experts(c, 8, 2, a.intermediate), fp32_shares=True), rotary_tables_until=(4, 48))


def _qwen(c: Config, **blocks: Any) -> Architecture:
    a = _llama_like(c, (151936, 4096, 32, 32, 22016), 32, **blocks)
    first = c.size("max_window_layers", 28, least=0)
    return _windowed(a, c, 4096, lambda index: index >= first, c.flag("use_sliding_window"))


def _qwen2(c: Config) -> Architecture:
    return _qwen(c, qkv_bias=True)


def _qwen3(c: Config) -> Architecture:
    return _qwen(c, head_size=128, qk_norm=True, **_attention_bias(c))


def _qwen3_moe(c: Config) -> Architecture:
    a = _llama_like(c, (151936, 2048, 24, 32, 6144), 4, qk_norm=True, **_attention_bias(c))
    step, listed = c.size("decoder_sparse_step", 1), c.items("mlp_only_layers")[:MOST_LAYERS]
    dense = frozenset(index for index in range(a.layers) if (index + 1) % step or index in listed)
    experts = replace(_experts(c, 128, 8, c.size("moe_intermediate_size", 768)), dense_layers=dense)
    return _windowed(replace(a, experts=experts), c, 4096, on=c.flag("use_sliding_window"))


def _gemma(c: Config) -> Architecture:
    return _llama_like(c, (256000, 3072, 28, 16, 24576), 16, 256, gemma=True, **_attention_bias(c))


def _later_gemma(c: Config, vocabulary: int, period: int, caps: float, **blocks: Any) -> Architecture:
    a = _llama_like(c, (vocabulary, 2304, 26, 8, 9216), 4, 256, gemma=True, **_attention_bias(c), **blocks)
    a = replace(a, layout="sandwich", caps_logits=c.nonzero("final_logit_softcapping", caps, most=1e9))
    return _windowed(a, c, 4096, lambda index: (index + 1) % period > 0)


def _gemma2(c: Config) -> Architecture:
    caps_scores = c.nonzero("attn_logit_softcapping", 50, most=1e9)
    return _later_gemma(c, 256000, 2, 30, caps_scores=caps_scores, sdpa_since=None)


def _gemma3_text(c: Config) -> Architecture:
    return _later_gemma(c, 262208, c.size("sliding_window_pattern", 6), 0, qk_norm=True)


def _gemma3(c: Config) -> Architecture:
    """The text model, with the SigLIP tower and its projection loaded beside it."""
    a, vision = _gemma3_text(c.section("text_config", inherits=True)), c.section("vision_config")
    tower = _sizes(vision, 0, 768, 12, 12, 3072)
    width, patch = tower.hidden, vision.size("patch_size", 16)
    mlp = 2 * width * tower.intermediate + tower.intermediate + width
    attention, norm = 4 * width * (width + 1), 2 * width
    embeddings = width * (
        vision.size("num_channels", 3) * patch**2 + 1 + (vision.size("image_size", 224) // patch) ** 2
    )
    pooling = width + attention + norm + mlp if vision.flag("vision_use_head", True) else 0
    projection = width * (a.hidden + 1)
    idle = embeddings + tower.layers * (attention + mlp + 2 * norm) + norm + pooling + projection
    idle_tower = Tower(parameters=idle, layers=tower.layers, hidden=width, intermediate=tower.intermediate)
    return replace(a, idle_tower=idle_tower, caps_logits=False, tied=c.flag("tie_word_embeddings", True))


def _dropouts(c: Config, embedding: str, residual: str, default: float = 0.0) -> dict[str, Any]:
    return {"embedding_dropout": c.nonzero(embedding, default), "residual_dropout": c.nonzero(residual, default)}


def _phi(c: Config) -> Architecture:
    a = _sizes(c, 51200, 2048, 24, 32, 8192)
    a = _with(a, c, "gelu_new", False, **_BIASED, **_dropouts(c, "embd_pdrop", "resid_pdrop"))
    a = replace(a, kv_heads=c.size(_KV_FIELD, a.heads), qk_norm=c.flag("qk_layernorm"), head_bias=True)
    return replace(a, layout="parallel-shared", rotary_share=_rotary_share(c, 0.5), sdpa_since=(4, 39))


def _phi3(c: Config) -> Architecture:
    a = _llama_like(
        c, (32064, 3072, 32, 32, 8192), fused_qkv=True, fused_gate=True, sdpa_since=(4, 45), rotary_tables_until=()
    )
    return _windowed(replace(a, rotary_share=_rotary_share(c, 1), residual_dropout=c.nonzero("resid_pdrop")), c, 0)


def _falcon(c: Config) -> Architecture:
    a = _sizes(c, 65024, 4544, 32, 71)
    new, alibi = c.flag("new_decoder_architecture"), c.flag("alibi")
    kv_heads = c.size("num_kv_heads", a.heads) if new else 1 if c.flag("multi_query", True) else a.heads
    layout: Layout = "parallel" if c.size("num_ln_in_parallel_attn", 2 if new else 1) == 2 else "parallel-shared"
    a = _with(a, c, "gelu", True, **dict.fromkeys(_BIASED, c.flag("bias")), kv_heads=kv_heads, fused_qkv=True)
    a = replace(a, layout=layout if c.flag("parallel_attn", True) else "pre", holds_attention=True, always_masks=True)
    return replace(a, alibi=alibi, rotary_share=float(not alibi), residual_dropout=c.nonzero("hidden_dropout"))


def _learned_positions(a: Architecture, default: int, reserved: int = 0) -> Architecture:
    return replace(a, longest=a.longest or default, positions=(a.longest or default) + reserved)


def _gpt2(c: Config) -> Architecture:
    a = _learned_positions(_sizes(c, 50257, 768, 12, 12), 1024)
    a = _with(a, c, "gelu_new", True, **_BIASED, **_dropouts(c, "embd_pdrop", "resid_pdrop", 0.1))
    a = replace(a, fused_qkv=True, attention_dropout=c.nonzero("attn_pdrop", 0.1), holds_attention=True)
    return replace(a, widens="scores" if c.flag("reorder_and_upcast_attn") else "nothing", sdpa_since=(4, 42))


def _gpt_neo(c: Config) -> Architecture:
    a = _learned_positions(_sizes(c, 50257, 2048, 24, 16), 2048)
    a = _with(a, c, "gelu_new", True, output_bias=True, mlp_bias=True, **_dropouts(c, "embed_dropout", "resid_dropout"))
    return replace(a, widens="scores", sdpa_since=None, stores_mask=True, holds_attention=True)


def _gpt_neox(c: Config) -> Architecture:
    a = _sizes(c, 50432, 6144, 44, 64, 24576)
    bias = c.flag("attention_bias", True)
    a = _with(a, c, "gelu", False, qkv_bias=bias, output_bias=bias, mlp_bias=True, fused_qkv=True)
    a = replace(a, **_dropouts(c, "hidden_dropout", "hidden_dropout"), rotary_share=_rotary_share(c, 0.25))
    return replace(a, layout="parallel" if c.flag("use_parallel_residual", True) else "pre", sdpa_since=(4, 42))


def _opt(c: Config) -> Architecture:
    a = _learned_positions(_sizes(c, 50272, 768, 12, 12, 3072), 2048, reserved=2)
    before, width = c.flag("do_layer_norm_before", True), c.size("word_embed_proj_dim", a.hidden)
    a = _with(a, c, "relu", True, **dict.fromkeys(_BIASED, c.flag("enable_bias", True)), sdpa_since=(4, 46))
    a = replace(a, layout="pre" if before else "post", final_norm=before and not c.flag("_remove_final_layer_norm"))
    a = replace(a, norm_weights=c.flag("layer_norm_elementwise_affine", True), mlp_is_module=False)
    return replace(a, residual_dropout=c.nonzero("dropout", 0.1), embedding_width=0 if width == a.hidden else width)


def _encoder(c: Config, vocabulary: int, dropout: float, **blocks: Any) -> Architecture:
    a = _with(_sizes(c, vocabulary, 768, 12, 12, 3072), c, "gelu", True, **_BIASED | blocks)
    a = replace(a, **_dropouts(c, "hidden_dropout_prob", "hidden_dropout_prob", dropout), use_cache=False)
    return replace(a, attention_dropout=c.nonzero("attention_probs_dropout_prob", dropout), widens="nothing")


def _bert(c: Config, vocabulary: int = 30522) -> Architecture:
    if c.flag("is_decoder") or c.word("position_embedding_type", "absolute") != "absolute":
        raise UndescribedError("a BERT that decodes or has relative positions")
    a = _learned_positions(_encoder(c, vocabulary, 0.1, body="encoder", layout="post", final_norm=False), 512)
    a = replace(a, token_types=c.size("type_vocab_size", 2), head_bias=True, pooled_heads=("sequence", "none"))
    return replace(a, sdpa_since=(4, 41))


def _roberta(c: Config, vocabulary: int = 50265) -> Architecture:
    a = _bert(c, vocabulary)
    # Positions count from just after the padding token's.
    return replace(a, longest=max(1, a.longest - 2), pools_in_head=True, sdpa_since=(4, 45))


def _t5(c: Config) -> Architecture:
    a = _sizes(c, 32128, 512, 6, 8, 2048)
    mlp, dropout = c.word("feed_forward_proj", "relu"), c.nonzero("dropout_rate", 0.1)
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.rpartition("-")[2]
    a = _with(a, c, activation, True, body="encoder-decoder", gated=mlp.startswith("gated-"), norm="t5")
    a = replace(
        a, decoder_layers=c.size("num_decoder_layers", a.layers, most=MOST_LAYERS), head_size=c.size("d_kv", 64)
    )
    a = replace(a, embedding_dropout=dropout, attention_dropout=dropout, residual_dropout=dropout)
    a = replace(a, activation_dropout=dropout, relative_buckets=c.size("relative_attention_num_buckets", 32))
    return replace(a, widens="nothing", sdpa_since=(5, 15), has_flash=False, longest=0)


def _vit(c: Config) -> Architecture:
    sides = c.raw("image_size")
    if isinstance(sides, list) or isinstance(c.raw("patch_size"), list):
        raise UndescribedError("an image or patch size given by side")
    side = c.size("image_size", 224)
    image = Image(
        channels=c.size("num_channels", 3), height=side, width=side, patch=c.size("patch_size", 16, most=side)
    )
    a = _encoder(c, 0, 0, body="vision", qkv_bias=c.flag("qkv_bias", True), image=image, positions=image.patches + 1)
    return replace(a, pooled_heads=("none",), widens="softmax", sdpa_since=(4, 41), longest=0)


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "phi": _phi,
    "phi3": _phi3,
    "falcon": _falcon,
    "gpt2": _gpt2,
    "gpt_neo": _gpt_neo,
    "gpt_neox": _gpt_neox,
    "opt": _opt,
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": lambda c: _roberta(c, 30522),
    "t5": _t5,
    "vit": _vit,
}


def describe(c: Config) -> Architecture:
    """Raises UndescribedError rather than guess."""
    family = c.word("model_type").lower()
    if not family:
        raise c.error("model_type", "is missing, so this is not a Hugging Face config.json")
    if family not in FAMILIES:
        raise UndescribedError(f"the family {family[:60]!r}")
    for field in ("add_cross_attention", "output_attentions", "output_hidden_states", "use_bidirectional_attention"):
        if c.flag(field):
            raise UndescribedError(field)
    if c.mapping("pruned_heads"):
        raise UndescribedError("pruned_heads")
    a = FAMILIES[family](c)
    if a.heads % a.kv_heads:
        raise c.error(_KV_FIELD, f"{a.heads} attention heads cannot be shared among {a.kv_heads} key-value heads")
    if not a.head_size or (a.hidden % a.heads and a.norm == "layer"):
        raise c.error(_HEADS_FIELD, f"a hidden size of {a.hidden} cannot be split into {a.heads} heads")
    return _with_head(a, c)


def foreign_class(c: Config) -> str | None:
    """A class such as LlavaLlamaForCausalLM, which builds something of its own around a family."""
    name = _class_name(c)
    stem = re.split("For|Model|LMHead|With", name)[0].lower()
    # Falcon's first name was RW.
    own = {"", "rw", *(re.sub("_text|[_-]", "", family) for family in FAMILIES)}
    return None if stem.removesuffix("text") in own else name


def _class_name(c: Config) -> str:
    return str(next(iter(c.items("architectures")), ""))[:80]


def _with_head(a: Architecture, c: Config) -> Architecture:
    possible = _HEADS_OF_BODY[a.body]
    name = _class_name(c)
    head = next((head for ending, head in _HEADS if name.endswith(ending)), None) if name else possible[0]
    if head is None and name.endswith("Model") and "Heads" not in name:
        head = "none"
    if head is None or head not in possible:
        raise UndescribedError(f"the head of {name!r}")
    labels = c.size("num_labels", len(c.mapping("id2label")) or 2)
    return replace(a, head=head, labels=2 if name.endswith("Answering") else labels)
