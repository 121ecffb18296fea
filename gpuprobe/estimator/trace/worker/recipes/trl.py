"""TRL's own scripts, as `trl sft` and its like run them.

https://github.com/huggingface/trl/tree/v1.9.0/trl/scripts
"""

from __future__ import annotations

import collections
import functools
import re
from typing import Any

from ..faults import Untraceable
from ..script.imports import after_import
from .samples import STEPS, Samples, constant_reward, words
from .tokenizer import config_of

_METHODS = ("sft", "dpo", "kto", "grpo", "rloo")
_GENERATING = ("grpo", "rloo")
# An allowance for the vision tower's activations. An image's tokens count towards `max_length` as text's do.
_NO_IMAGES_ERROR = 0.15
_MISSING = object()


def install(samples: Samples) -> None:
    script = re.search(r"(?:^|/)trl[./]scripts[./](\w+?)(?:\.py)?$", samples.session.request["target"])
    if script and script[1] in _METHODS:
        samples.allow_missing_tokenizer()
        after_import("datasets", functools.partial(_patch_loading, samples, "load_dataset"))
        after_import("trl.scripts.utils", functools.partial(_patch_loading, samples, "get_dataset"))
        after_import("trl.scripts.utils", functools.partial(_patch_parser, samples))
        after_import(f"trl.trainer.{script[1]}_trainer", functools.partial(_patch_trainer, samples, script[1]))


def _patch_parser(samples: Samples, module: Any) -> None:
    """The scripts pass over a config's unknown keys in silence."""
    set_defaults = module.TrlParser.set_defaults_with_config

    @functools.wraps(set_defaults)
    def set_and_warn(parser: Any, **config: Any) -> Any:
        unknown = set_defaults(parser, **config)
        for key in (key for key in config if f"--{key}" in unknown):
            samples.session.warn(f"TRL's script has no argument `{key}`")
        return unknown

    module.TrlParser.set_defaults_with_config = set_and_warn


def _patch_loading(samples: Samples, name: str, module: Any) -> None:
    """The trainer's arguments decide what a sample is, so missing data is only marked here."""
    if not (load := getattr(module, name, None)):
        return

    @functools.wraps(load)
    def load_or_mark(*args: Any, **options: Any) -> Any:
        if "split" in options:  # One part of a mixture, which `get_dataset` answers for.
            return load(*args, **options)
        return samples.real_or(lambda: load(*args, **options), lambda: collections.defaultdict(lambda: _MISSING))

    setattr(module, name, load_or_mark)


def _patch_trainer(samples: Samples, method: str, module: Any) -> None:
    trainer = getattr(module, f"{method.upper()}Trainer")
    initialize = trainer.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, *positional: Any, **options: Any) -> None:
        _load_tokenizer(options)
        if options.get("train_dataset") is _MISSING or not samples.has_real_tokenizer:
            _use_synthetic(samples, method, options)
        initialize(self, *positional, **options)

    trainer.__init__ = __init__


def _model_name(options: dict[str, Any]) -> str:
    model = options["model"]
    return model if isinstance(model, str) else str(model.config._name_or_path)


def _load_tokenizer(options: dict[str, Any]) -> Any:
    """The trainer loads it later. Whether it is at hand decides whether real text gives real lengths."""
    from transformers import AutoTokenizer

    trusted = (getattr(options["args"], "model_init_kwargs", None) or {}).get("trust_remote_code", False)
    return AutoTokenizer.from_pretrained(_model_name(options), trust_remote_code=trusted)


def _use_synthetic(samples: Samples, method: str, options: dict[str, Any]) -> None:
    from datasets import Dataset

    args = options["args"]
    if method in _GENERATING:
        row, rows = _prompt(samples, options), args.generation_batch_size // args.num_generations
    else:
        length = getattr(args, "max_length", None) or getattr(args, "max_seq_length", None)
        if not length:
            raise Untraceable(None, "the data is not at hand, and no `max_length` limits its samples")
        row = _sample(method, args, length)
        rows = samples.rows(args.per_device_train_batch_size, args.gradient_accumulation_steps, length=length)
    if getattr(config_of(_model_name(options)), "vision_config", None):
        samples.session.assume("the samples are text alone, and images would need more", error=_NO_IMAGES_ERROR)
    options["train_dataset"] = Dataset.from_list([row] * rows)
    if options.get("eval_dataset") is not None:
        options["eval_dataset"] = Dataset.from_list([row] * args.per_device_eval_batch_size * args.world_size)
    args.dataset_num_proc = None  # The data may have been at hand, and only the tokenizer missing.
    args.max_steps = args.max_steps if args.max_steps > 0 else STEPS


def _sample(method: str, args: Any, length: int) -> dict[str, Any]:
    """The trainers cut each to `length`."""
    text = words(length)
    if method == "dpo":
        return {"prompt": "A:", "chosen": f" {text}", "rejected": f" no {text}"}
    if method == "kto":
        return {"prompt": "A:", "completion": f" {text}", "label": True}
    # A loss over every token keeps the most. Wrapped packing would make more rows of the text, and no longer ones.
    args.assistant_only_loss = args.completion_only_loss = False
    return {args.dataset_text_field or "text": text}


def _prompt(samples: Samples, options: dict[str, Any]) -> dict[str, Any]:
    options["reward_funcs"] = [constant_reward(each) for each in options.get("reward_funcs") or []]
    return {"prompt": samples.prompt(_load_tokenizer(options), getattr(options["args"], "max_prompt_length", None))}
