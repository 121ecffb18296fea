"""LLaMA-Factory's two trainers. Synthetic samples enter in its common form, so its own template cuts and packs them.

https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/data/loader.py
https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/v1/core/data_engine.py
"""

from __future__ import annotations

import functools
import json
import math
import os
import tempfile
from typing import Any

from ..script.imports import after_import
from .samples import STEPS, Samples, words


def install(samples: Samples) -> None:
    after_import("llamafactory", lambda _: samples.allow_missing_tokenizer())
    after_import("llamafactory.data.loader", functools.partial(_patch_loader, samples))
    after_import("llamafactory.v1.config.arg_parser", functools.partial(_patch_v1, samples))


def _patch_loader(samples: Samples, loader: Any) -> None:
    get_dataset = loader.get_dataset

    @functools.wraps(get_dataset)
    def get_or_make(template: Any, model: Any, data: Any, training: Any, stage: str, **encoders: Any) -> Any:
        def load() -> Any:
            return get_dataset(template, model, data, training, stage, **encoders)

        def synthetic() -> Any:
            from datasets import Dataset

            row = _sample(samples, stage, data.cutoff_len, _image(samples, template, model, encoders))
            batch, accumulation = training.per_device_train_batch_size, training.gradient_accumulation_steps
            rows = {"train": samples.rows(batch, accumulation, length=data.cutoff_len)}
            rows["eval"] = training.per_device_eval_batch_size * training.world_size
            data.dataset = data.dataset and ["train"]
            data.eval_dataset = ["eval"] if data.val_size or data.eval_dataset else None
            data.val_size, data.streaming, data.eval_on_each_dataset = 0.0, False, False
            data.tokenized_path = None
            training.max_steps = training.max_steps if training.max_steps > 0 else STEPS
            loader._get_merged_dataset = lambda names, *_, **__: names and Dataset.from_list([row] * rows[names[0]])
            return load()

        return samples.real_or(load, synthetic)

    loader.get_dataset = get_or_make


def _image(samples: Samples, template: Any, model: Any, encoders: dict[str, Any]) -> str | None:
    """The path of the largest image that the config lets through, for a template that takes images."""
    if not (getattr(template.mm_plugin, "image_token", None) and encoders.get("processor")):
        return None
    side = math.isqrt(model.image_max_pixels)
    return samples.image(side, side)


def _sample(samples: Samples, stage: str, length: int, image: str | None) -> dict[str, Any]:
    text = words(length)
    question = text if stage in ("pt", "ppo") else "<image>A:" if image else "A:"
    # Pairs have a second answer. KTO leaves it empty when the first is the desirable one.
    answers = {"pt": [], "rm": [text, text], "kto": [text, ""]}.get(stage, [text])
    return {
        "_prompt": [{"role": "user", "content": question}],
        "_response": [{"role": "assistant", "content": answer} for answer in answers],
        "_system": "",
        "_tools": "",
        "_images": [image] if "<image>" in question else None,
        "_videos": None,
        "_audios": None,
    }


def _patch_v1(samples: Samples, parser: Any) -> None:
    get_args = parser.get_args

    @functools.wraps(get_args)
    def get_args_with_data(*given: Any) -> Any:
        from llamafactory.v1.core.data_engine import DataEngine
        from transformers import AutoTokenizer

        model, data, training, _ = parsed = get_args(*given)
        # The data is opened before the tokenizer, and without that its lengths would be wrong.
        AutoTokenizer.from_pretrained(model.model, trust_remote_code=model.trust_remote_code)
        if data.train_dataset and not samples.real_or(lambda: bool(DataEngine(data.train_dataset)), lambda: False):
            data.train_dataset = _v1_file(samples, training)
            training.max_steps = STEPS
        training.batching_workers = 0
        return parsed

    parser.get_args = get_args_with_data


def _v1_file(samples: Samples, training: Any) -> str:
    def turn(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": float(role != "user")}

    messages = [turn("user", "A:"), turn("assistant", words(training.cutoff_len))]
    # It drops a step that the samples do not fill.
    rows = max(samples.rows(training.micro_batch_size, 2, length=training.cutoff_len), training.global_batch_size or 0)
    with open(path := os.path.join(tempfile.mkdtemp(), "train.jsonl"), "w") as file:
        file.write((json.dumps({"messages": messages}) + "\n") * rows)
    return path
