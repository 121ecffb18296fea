"""Models of the `transformers` library: building one from its config, and feeding it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .faults import BadSetting, Untraceable
from .hollow import leaves

# For a config that names no architecture, the first head that its family has.
_HEADS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "ImageClassification", "")
# These families have a causal head too, but are seldom trained with it.
_ENCODER_HEADS = ("Seq2SeqLM", "MaskedLM", "ImageClassification", "CausalLM", "")
_LABEL_EACH_SAMPLE = ("SequenceClassification", "ImageClassification")
_LABEL_EACH_TOKEN = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration", "TokenClassification")
# A cache that cannot be grown directly is fed tokens in this many runs. One at a time would take as long as the job.
_GENERATION_RUNS = 8


def is_pretrained(model: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(_base(model), library.PreTrainedModel)


def takes_tokens(model: Any) -> bool:
    return bool(_base(model).main_input_name == "input_ids")


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def model_class(fields: dict[str, Any]) -> Any:
    """Only the library's own classes are used: a config's remote code is never fetched or run."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise Untraceable(None, f"{sys.executable} has no transformers; set `python` to the job's own") from None
    family = fields.get("model_type")
    if family not in transformers.CONFIG_MAPPING:
        raise Untraceable(None, f"transformers {transformers.__version__} has no family {family!r}")
    config_class = transformers.CONFIG_MAPPING[family]
    for name in fields.get("architectures") or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    causal = fields.get("is_decoder") or not any(config_class in _mapping(head) for head in _ENCODER_HEADS[:2])
    for head in _HEADS if causal else _ENCODER_HEADS:
        if config_class in _mapping(head):
            return _mapping(head)[config_class]
    raise Untraceable(None, f"transformers {transformers.__version__} has no model for the family {family!r}")


def _mapping(head: str) -> Any:
    return getattr(sys.modules["transformers"], f"AutoModelFor{head}" if head else "AutoModel")._model_mapping


def from_config(fields: dict[str, Any], dtype: Any, attention: str | None) -> Any:
    import transformers

    dropped = ("quantization_config", "auto_map", "torch_dtype", "dtype", "attn_implementation", "_attn_implementation")
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(
        {name: value for name, value in fields.items() if name not in dropped}
    )
    # Labels cannot be shifted without these, and their values do not change memory.
    for name in ("decoder_start_token_id", "pad_token_id") if getattr(config, "is_encoder_decoder", False) else ():
        if getattr(config, name, None) is None:
            setattr(config, name, 0)
    kind = model_class(fields)
    options = {"attn_implementation": implementation(kind, attention)} if attention else {}
    torch.set_default_dtype(dtype)
    try:
        return kind._from_config(config, **options)
    finally:
        torch.set_default_dtype(torch.float32)


def implementation(kind: Any, attention: str) -> str:
    """The `attn_implementation` that allocates as `attention` does. flash-attn itself cannot load without a GPU."""
    interface = getattr(sys.modules["transformers"], "AttentionInterface", None)
    if attention == "flash" and interface and getattr(kind, "_supports_attention_backend", False):
        interface.register("fused_kernel", _flash_attention)
        return "fused_kernel"
    return "sdpa" if attention != "eager" and getattr(kind, "_supports_sdpa", True) else "eager"


def _flash_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, dropout: float = 0.0, **_: Any) -> Any:
    """flash-attn takes a sliding window and shared keys as they are, with no mask and no repeats."""
    shared = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, **shared)
    return output.transpose(1, 2).contiguous(), None


def example(model: Any, recipe: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """A full batch with no padding, and labels where the model has a loss of its own."""
    base = _base(model)
    config, head, name = base.config, type(base).__name__, base.main_input_name
    if takes_tokens(model):
        if not recipe["seq_len"]:
            raise BadSetting("seq_len", "is needed to size this model, and has no default")
        first = token_ids(batch_size, recipe["seq_len"], avoid=getattr(config, "pad_token_id", None))
    else:
        first = torch.empty(batch_size, *(recipe["input_shape"] or _picture(config, name)))
    batch = {name: first}
    has_decoder = getattr(config, "is_encoder_decoder", False)
    if has_decoder and not recipe["seq_len"]:
        raise BadSetting("seq_len", "is needed to size this model's decoder, and has no default")
    if recipe["train"] and recipe["loss"] != "none" and "labels" in inspect.signature(base.forward).parameters:
        if head.endswith(_LABEL_EACH_SAMPLE):
            batch["labels"] = torch.zeros(batch_size, dtype=torch.long)
        elif head.endswith(_LABEL_EACH_TOKEN) and recipe["seq_len"]:
            batch["labels"] = token_ids(batch_size, recipe["seq_len"])
    if has_decoder and "labels" not in batch:
        batch["decoder_input_ids"] = token_ids(batch_size, 1 if recipe["new_tokens"] else recipe["seq_len"])
    return batch


def token_ids(batch_size: int, length: int, avoid: int | None = None) -> Any:
    return torch.full((batch_size, length), 2 if avoid == 1 else 1, dtype=torch.long)


def _picture(config: Any, name: str) -> tuple[int, ...]:
    size = getattr(config, "image_size", None)
    if name != "pixel_values" or not size:
        raise BadSetting("input_shape", f"is needed to size this model's {name}, and has no default")
    return getattr(config, "num_channels", 3), *(size if isinstance(size, (list, tuple)) else (size, size))


def generate(model: Any, batch: Any, new_tokens: int, ledger: Any) -> None:
    """Runs the prompt, grows the cache to its full length, and runs the last token."""
    if not (is_pretrained(model) and model.can_generate() and isinstance(batch, Mapping)):
        raise BadSetting("new_tokens", "needs a transformers model that can generate")
    options: dict[str, Any] = {"use_cache": True}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = 1
    output = model(**batch, **options)
    count_cache(output, ledger)
    _sample(output)
    name = "decoder_input_ids" if "decoder_input_ids" in batch else "input_ids"
    if name == "decoder_input_ids":
        options["encoder_outputs"] = (output.encoder_last_hidden_state,)
    # A recurrent model keeps a state of fixed size in the cache's place.
    cache = getattr(output, "past_key_values", None)
    del output
    if cache is None or new_tokens < 2:
        return

    def feed(count: int) -> Any:
        return model(**{name: token_ids(len(batch[name]), count)}, past_key_values=cache, **options)

    ledger.part = "KV cache"
    left = 0 if _grow(getattr(cache, "self_attention_cache", cache), new_tokens - 2) else new_tokens - 2
    ledger.part = "activations"
    for count in [left // _GENERATION_RUNS] * _GENERATION_RUNS + [left % _GENERATION_RUNS]:
        cache = feed(count).past_key_values if count else cache
    _sample(feed(1))


def count_cache(output: Any, ledger: Any) -> None:
    """Enters the keys and values that a forward pass returned under their own part of the breakdown."""
    cache = getattr(output, "past_key_values", None)
    for part in (cache, *(getattr(cache, f"{kind}_attention_cache", None) for kind in ("self", "cross"))):
        for tensor in leaves([vars(layer) for layer in getattr(part, "layers", ())]):
            ledger.count_as(tensor, "KV cache of the prompt")


def _grow(cache: Any, tokens: int) -> bool:
    """Lengthens each layer's keys and values without running the model. Returns False for any other kind of cache."""
    layers = getattr(cache, "layers", None)
    if not layers or any(type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer") for layer in layers):
        return False
    for layer in layers if tokens else ():
        if not torch.is_tensor(layer.keys) or layer.keys.dim() != 4:
            continue
        length = min(layer.keys.shape[2] + tokens, getattr(layer, "sliding_window", sys.maxsize) - 1)
        for name in ("keys", "values"):
            old = getattr(layer, name)
            setattr(layer, name, old.new_empty(*old.shape[:2], length, old.shape[3]))
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length += tokens
    return True


def _sample(output: Any) -> None:
    """`generate` holds the last logits in float32, a processed copy, and their probabilities."""
    logits = output.logits[:, -1].to(torch.float32, copy=True)
    logits.clone().softmax(-1)
