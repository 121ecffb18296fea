"""axolotl. Synthetic samples go into a file that stands in the config's datasets, so its own packing runs on them.

https://github.com/axolotl-ai-cloud/axolotl/tree/v0.19.0/src/axolotl/utils/data
"""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any

from ..faults import Untraceable
from ..script.external.patching import replaces
from ..script.imports import after_import
from .samples import STEPS, Samples, constant_reward, text_within
from .tokenizer import has_files

# Room for the marks that a tokenizer puts round a sample, which would make axolotl drop it as too long.
_MARKS = 4
# The first is larger than the images that a processor with a fixed size or number of tiles lets through.
_IMAGE_SIDES = (2048, 1448, 1024, 724, 512, 362, 256)
# An allowance, since axolotl cuts no sample that has an image.
_UNCUT_ERROR = 0.15


def install(samples: Samples) -> None:
    after_import("axolotl", lambda _: _on_start(samples))
    after_import("axolotl.loaders.tokenizer", functools.partial(_patch_tokenizer, samples))
    for name in ("prepare_datasets", "prepare_dataset"):  # It was renamed in 0.10.
        after_import("axolotl.utils.data.sft", functools.partial(_patch, samples, name))
    after_import("axolotl.utils.data.rl", functools.partial(_patch, samples, "prepare_preference_datasets"))


def _on_start(samples: Samples) -> None:
    os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
    samples.allow_missing_tokenizer()


def _patch_tokenizer(samples: Samples, module: Any) -> None:
    load = module.load_tokenizer

    @functools.wraps(load)
    def load_tokenizer(cfg: Any) -> Any:
        # axolotl refuses an adapter beside special tokens that the tokenizer lacks.
        samples.special_tokens = [token for token in (cfg.special_tokens or {}).values() if isinstance(token, str)]
        if cfg.tokenizer_use_mistral_common and not has_files(cfg.tokenizer_config, cfg.revision_of_model):
            cfg.tokenizer_use_mistral_common = False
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
    from datasets import Dataset

    folder = tempfile.mkdtemp()
    if _generates(cfg):
        row, kind = _prompt(samples, cfg, tokenizer), None
        rows = cfg.micro_batch_size * cfg.gradient_accumulation_steps * samples.session.request["world_size"]
    else:
        row, kind = (_conversation(samples, cfg, processor), "chat_template") if processor else _sample(cfg, tokenizer)
        rows = samples.rows(cfg.micro_batch_size, cfg.gradient_accumulation_steps, length=cfg.sequence_len)

    def dataset(name: str, rows: int) -> list[Any]:
        Dataset.from_list([row] * rows).to_parquet(path := os.path.join(folder, f"{name}.parquet"))
        # Some chat templates refuse a system turn, which a reward model's samples must have.
        return [DictDefault(path=path, ds_type="parquet", split="train", type=kind, drop_system_message=True)]

    evaluates = cfg.val_set_size or cfg.test_datasets
    # Its packing sampler counts whole optimizer steps, and drops the last batches.
    cfg.datasets = dataset("train", rows * (STEPS if cfg.sample_packing else 1))
    eval_rows = 2 * (cfg.eval_batch_size or cfg.micro_batch_size) * samples.session.request["world_size"]
    cfg.test_datasets = dataset("test", eval_rows) if evaluates else None
    cfg.update(val_set_size=0, pretraining_dataset=None, streaming=False, dataset_exact_deduplication=False)
    cfg.update(dataset_prepared_path=os.path.join(folder, "prepared"), dataset_num_proc=1, dataset_processes=1)
    cfg.update(min_sample_len=None, max_steps=cfg.max_steps or STEPS, push_dataset_to_hub=None)


def _method(cfg: Any) -> str | None:
    return getattr(cfg.rl, "value", cfg.rl)  # type: ignore[no-any-return]


def _generates(cfg: Any) -> bool:
    """Whether the samples are prompts. EBFT's strided mode takes whole texts, and generates from places within them."""
    return _method(cfg) in ("grpo", "gdpo") or (_method(cfg) == "ebft" and (cfg.ebft or {}).get("mode") != "strided")


def _prompt(samples: Samples, cfg: Any, tokenizer: Any) -> dict[str, Any]:
    from axolotl.core.trainers.grpo import GRPOStrategy

    replaces(GRPOStrategy, "get_reward_func")(lambda find, *args: constant_reward(find(*args)))
    # EBFT compares each completion with a true one.
    answer = text_within(tokenizer, (cfg.trl or {}).get("max_completion_length") or cfg.sequence_len)
    return {"prompt": samples.prompt(tokenizer), "ground_truth": answer}


def _sample(cfg: Any, tokenizer: Any) -> tuple[dict[str, Any], str | None]:
    """A sample, and the dataset type that reads it."""
    length, method = cfg.sequence_len, _method(cfg)
    if method not in (None, "ebft") or cfg.reward_model:
        text = text_within(tokenizer, length - 2 * _MARKS)
        if cfg.reward_model:
            cfg.excess_length_strategy = "truncate"
            return {"system": "", "input": "A:", "chosen": text, "rejected": text}, "bradley_terry.chat_template"
        if method == "kto":
            return {"prompt": "A:", "completion": text, "label": True}, None
        if method in ("dpo", "ipo", "orpo", "simpo"):
            return {"prompt": "A:", "chosen": text, "rejected": text}, None
        raise Untraceable(None, f"the data is not at hand, and samples cannot be made for `rl: {method}`")
    cfg.skip_prepare_dataset = False
    # Token 1 is also a class, for a model that labels each token.
    return {"input_ids": [1] * length, "attention_mask": [1] * length, "labels": [1] * length}, None


def _conversation(samples: Samples, cfg: Any, processor: Any) -> dict[str, Any]:
    """A sample of `sequence_len` tokens, with the largest image that the config allows and that leaves room."""
    if not hasattr(processor, "image_processor"):
        raise Untraceable(None, "neither the data nor the files of the model's image processor are at hand")
    sizes = [cfg.image_size] if cfg.image_size else _IMAGE_SIDES
    for size in ((each, each) if isinstance(each, int) else tuple(each) for each in sizes):
        if (room := cfg.sequence_len - _image_tokens(processor, size)) > _MARKS:
            break
    samples.session.assume("axolotl cuts no sample that has an image, and a longer one needs more", error=_UNCUT_ERROR)
    question = [{"type": "image", "path": samples.image(*size)}, {"type": "text", "text": "A:"}]
    answer = [{"type": "text", "text": text_within(processor.tokenizer, room)}]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def _image_tokens(processor: Any, size: tuple[int, ...]) -> int:
    """The length of a turn that holds only an image. 0 where only axolotl has a chat template for the model."""
    from PIL import Image

    if not getattr(processor, "chat_template", None):
        return 0
    turn = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", size)}]}
    return len(processor.apply_chat_template([turn], tokenize=True, return_dict=True)["input_ids"][0])
