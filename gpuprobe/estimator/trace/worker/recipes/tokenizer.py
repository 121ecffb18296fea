"""A tokenizer of single bytes, in place of one whose files are missing. Only the number of tokens matters to memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..script.imports import after_import
from . import processor

# With no files, transformers 5 builds a tokenizer that has its special tokens and nothing else.
_FEWEST_TOKENS = 200
_END = "<|endoftext|>"
_CHAT = (
    "{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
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
        revision = options.get("revision")
        try:
            found = load(cls, source, *args, **options)
            if not hasattr(found, "vocab_size") or len(found) >= _FEWEST_TOKENS or has_files(source, revision):
                return found
        except Exception:
            if has_files(source, revision):
                raise
        config = config_of(source, revision)
        images = processor.images_of(config)
        tokenizer = _of_bytes(str(source), options.get("padding_side") or "right", config, images)
        tokenizer.add_tokens(on_missing(), special_tokens=True)
        if not (images and "Processor" in name):
            return tokenizer
        made = load(cls, processor.folder_with(config, images, tokenizer))
        made.tokenizer, made.chat_template = tokenizer, tokenizer.chat_template
        return made

    loader.from_pretrained = classmethod(from_pretrained)


def has_files(source: Any, revision: str | None) -> bool:
    from transformers.utils import hub

    for name in _FILES:
        try:
            if hub.cached_file(source, name, revision=revision):
                return True
        except OSError:
            continue
    return False


def config_of(source: Any, revision: str | None = None) -> Any:
    """None where a tokenizer is named apart from its model, or the model brings its own code."""
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def _of_bytes(name: str, padding_side: str, config: Any, images: processor.Images | None) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = processor.token_ids(config, images) if images else {}
    free = (number for number in itertools.count() if number not in vocabulary.values())
    vocabulary.update(dict(zip(sorted(pre_tokenizers.ByteLevel.alphabet()), free)))  # noqa: B905
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer: Any = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=backend,
        bos_token="<|start|>",
        eos_token=_END,
        pad_token="<|pad|>",
        chat_template=_CHAT.replace("IMAGE", images.placeholder if images else ""),
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
        name_or_path=name,
        **({"extra_special_tokens": images.tokens} if images else {}),
    )
    return tokenizer
