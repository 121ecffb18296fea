"""axolotl. Synthetic samples go into a file that stands in the config's datasets, so its own packing runs on them.

https://github.com/axolotl-ai-cloud/axolotl/tree/v0.19.0/src/axolotl/utils/data
"""

from __future__ import annotations

import functools
import json
import os
import tempfile
from typing import Any

from ..faults import Untraceable
from ..script.imports import after_import
from .samples import STEPS, Samples, text_within, words

# Room for the marks that a tokenizer puts round a sample, which would make axolotl drop it as too long.
_MARKS = 4
# Larger than the images that a processor with a fixed size or number of tiles lets through.
_LARGE_IMAGE = 2048


def install(samples: Samples) -> None:
    after_import("axolotl", lambda _: _on_start(samples))
    after_import("axolotl.loaders.tokenizer", functools.partial(_note_special_tokens, samples))
    after_import("axolotl.utils.data.sft", functools.partial(_patch, samples, "prepare_datasets"))
    after_import("axolotl.utils.data.rl", functools.partial(_patch, samples, "prepare_preference_datasets"))


def _on_start(samples: Samples) -> None:
    os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
    samples.allow_missing_tokenizer()


def _note_special_tokens(samples: Samples, module: Any) -> None:
    """axolotl refuses an adapter beside special tokens that the tokenizer lacks."""
    load = module.load_tokenizer

    @functools.wraps(load)
    def load_tokenizer(cfg: Any) -> Any:
        samples.special_tokens = [token for token in (cfg.special_tokens or {}).values() if isinstance(token, str)]
        return load(cfg)

    module.load_tokenizer = load_tokenizer


def _patch(samples: Samples, name: str, module: Any) -> None:
    if not (prepare := getattr(module, name, None)):
        return

    @functools.wraps(prepare)
    def prepare_or_make(cfg: Any, tokenizer: Any, *args: Any, **options: Any) -> Any:
        def synthetic() -> Any:
            _use_synthetic(samples, cfg, tokenizer, options.get("processor"))
            return prepare(cfg, tokenizer, *args, **options)

        return samples.real_or(lambda: prepare(cfg, tokenizer, *args, **options), synthetic)

    setattr(module, name, prepare_or_make)


def _use_synthetic(samples: Samples, cfg: Any, tokenizer: Any, processor: Any) -> None:
    from axolotl.utils.dict import DictDefault

    folder = tempfile.mkdtemp()
    row, kind = (_conversation(samples, cfg, processor), "chat_template") if processor else _sample(cfg, tokenizer)

    def dataset(name: str, rows: int) -> list[Any]:
        with open(path := os.path.join(folder, f"{name}.jsonl"), "w") as file:
            file.write((json.dumps(row) + "\n") * rows)
        return [DictDefault(path=path, ds_type="json", split="train", type=kind)]

    rows = samples.rows(cfg.micro_batch_size, cfg.gradient_accumulation_steps, length=cfg.sequence_len)
    evaluates = cfg.val_set_size or cfg.test_datasets
    # Its packing sampler counts whole optimizer steps, and drops the last batches.
    cfg.datasets = dataset("train", rows * (STEPS if cfg.sample_packing else 1))
    eval_rows = 2 * (cfg.eval_batch_size or cfg.micro_batch_size) * samples.session.request["world_size"]
    cfg.test_datasets = dataset("test", eval_rows) if evaluates else None
    cfg.update(val_set_size=0, pretraining_dataset=None, streaming=False, dataset_exact_deduplication=False)
    cfg.update(dataset_prepared_path=os.path.join(folder, "prepared"), dataset_num_proc=1, dataset_processes=1)
    cfg.update(min_sample_len=None, max_steps=cfg.max_steps or STEPS, push_dataset_to_hub=None)


def _sample(cfg: Any, tokenizer: Any) -> tuple[dict[str, Any], str | None]:
    """A sample, and the dataset type that reads it."""
    length, method = cfg.sequence_len, getattr(cfg.rl, "value", cfg.rl)
    if method or cfg.reward_model:
        text = text_within(tokenizer, length - 2 * _MARKS)
        if cfg.reward_model:
            cfg.excess_length_strategy = "truncate"
            return {"system": "", "input": "A:", "chosen": text, "rejected": text}, "bradley_terry.chat_template"
        if method == "kto":
            return {"prompt": "A:", "completion": text, "label": True}, None
        if method in ("dpo", "ipo", "orpo", "simpo"):
            return {"prompt": "A:", "chosen": text, "rejected": text}, None
        raise Untraceable(None, f"the data is not at hand, and the prompts of `rl: {method}` have no length to assume")
    cfg.skip_prepare_dataset = False
    # Token 1 is also a class, for a model that labels each token.
    return {"input_ids": [1] * length, "attention_mask": [1] * length, "labels": [1] * length}, None


def _conversation(samples: Samples, cfg: Any, processor: Any) -> dict[str, Any]:
    """A sample with an image. axolotl leaves these to the model's processor, and does not cut them."""
    if not hasattr(processor, "image_processor"):
        raise Untraceable(None, "neither the data nor the files of the model's image processor are at hand")
    size = cfg.image_size or _size_at_limit(processor.image_processor)
    path = samples.image(*((size, size) if isinstance(size, int) else size))
    question = [{"type": "image", "path": path}, {"type": "text", "text": "A:"}]
    answer = [{"type": "text", "text": words(cfg.sequence_len)}]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _size_at_limit(image_processor: Any) -> int:
    """An image size beyond which the processor's output grows no more."""
    from PIL import Image

    images = (Image.new("RGB", (side, side)) for side in (_LARGE_IMAGE, _LARGE_IMAGE * 5 // 4))
    large, larger = (image_processor(images=[image], return_tensors="pt")["pixel_values"].shape for image in images)
    if large != larger:
        raise Untraceable(None, "the data is not at hand, and no `image_size` limits its images")
    return _LARGE_IMAGE
