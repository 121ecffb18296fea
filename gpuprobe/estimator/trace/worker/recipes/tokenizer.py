"""A tokenizer of single bytes, in place of one whose files are missing. Only the number of tokens matters to memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..script.imports import after_import

# With no files, transformers 5 builds a tokenizer that has its special tokens and nothing else.
_FEWEST_TOKENS = 200
_END = "<|endoftext|>"
_CHAT = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_LOADERS = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.models.auto.tokenization_auto": "AutoTokenizer",
    "transformers.models.auto.processing_auto": "AutoProcessor",
}


def install(on_missing: Callable[[], list[str]]) -> None:
    """`on_missing` is told of each stand-in, and gives the special tokens that it must have."""
    for module, name in _LOADERS.items():
        after_import(module, functools.partial(_fall_back, name=name, on_missing=on_missing))


def _fall_back(module: Any, name: str, on_missing: Callable[[], list[str]]) -> None:
    loader = getattr(module, name)
    load = loader.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: type, source: Any, *args: Any, **options: Any) -> Any:
        try:
            found = load(cls, source, *args, **options)
            if not hasattr(found, "vocab_size") or len(found) >= _FEWEST_TOKENS or _has_files(source, options):
                return found
        except Exception:
            if _has_files(source, options):
                raise
        tokenizer = _of_bytes(str(source), options.get("padding_side") or "right")
        tokenizer.add_tokens(on_missing(), special_tokens=True)
        return tokenizer

    loader.from_pretrained = classmethod(from_pretrained)


def _has_files(source: Any, options: dict[str, Any]) -> bool:
    from transformers.utils import hub

    for name in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt"):
        try:
            if hub.cached_file(source, name, revision=options.get("revision")):
                return True
        except OSError:
            continue
    return False


def _of_bytes(name: str, padding_side: str) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer: Any = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=backend,
        bos_token="<|start|>",
        eos_token=_END,
        pad_token="<|pad|>",
        chat_template=_CHAT,
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
        name_or_path=name,
    )
    return tokenizer
