"""The files of a vision model's processor, made from its config when they are missing.

The processor's own code then cuts up the images. If that disagrees with the model, the model raises an error.
https://github.com/huggingface/transformers/tree/v5.14.1/src/transformers/models
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from typing import Any, NamedTuple

# Qwen's checkpoints allow 13 to 17 million pixels, and the class's default is one million.
_QWEN_PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 2**24}


class Images(NamedTuple):
    """How a family of models takes images."""

    # The tokenizer's attribute -> the token's text. The config has its id, under the same name.
    tokens: dict[str, str]
    # What stands for an image in a prompt.
    placeholder: str
    image_processor: dict[str, Any]
    processor: dict[str, Any] = {}  # noqa: RUF012


def images_of(config: Any) -> Images | None:
    """None for a model of text alone, and for a family that is not known here."""
    if not (vision := getattr(config, "vision_config", None)):
        return None
    side = getattr(vision, "image_size", None)
    square = {"height": side, "width": side}
    if re.match(r"qwen[\d_]+(vl|moe|$)", config.model_type):
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        patches = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
        return Images(
            {f"{name}_token": f"<|{text}|>" for name, text in names.items()},
            "<|vision_start|><|image_pad|><|vision_end|>",
            {**patches, "merge_size": vision.spatial_merge_size, "size": _QWEN_PIXELS},
        )
    if config.model_type == "gemma3":
        tokens = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        return Images(tokens, tokens["boi_token"], {"size": square}, {"image_seq_length": config.mm_tokens_per_image})
    if config.model_type == "mllama":
        tiles = {"size": square, "max_image_tiles": vision.max_num_tiles}
        return Images({"image_token": "<|image|>"}, "<|image|>", tiles)
    if vision.model_type == "pixtral":
        tokens = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}
        merged = {"patch_size": vision.patch_size, "spatial_merge_size": getattr(config, "spatial_merge_size", 1)}
        patches = {"image_processor_type": "PixtralImageProcessor", "patch_size": vision.patch_size}
        sizes = {**patches, "size": {"longest_edge": side}}
        return Images(tokens, "[IMG]", sizes, {**merged, "processor_class": "PixtralProcessor"})
    if config.model_type == "llava":
        # CLIP puts a class token before the patches.
        features = {
            "patch_size": vision.patch_size,
            "vision_feature_select_strategy": config.vision_feature_select_strategy,
            "num_additional_image_tokens": int(vision.model_type == "clip_vision_model"),
        }
        return Images(
            {"image_token": "<image>"}, "<image>", {"size": {"shortest_edge": side}, "crop_size": square}, features
        )
    return None


def token_ids(config: Any, images: Images) -> dict[str, int]:
    """Text -> id, for the tokens that the model looks for."""
    ids = {
        text: getattr(config, f"{name}_id", None) or getattr(config, f"{name}_index", None)
        for name, text in images.tokens.items()
    }
    return {text: number for text, number in ids.items() if number}


def folder_with(config: Any, images: Images, tokenizer: Any) -> str:
    """A new folder that the processor loads from."""
    folder = tempfile.mkdtemp()
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, fields in (("preprocessor", images.image_processor), ("processor", images.processor)):
        with open(os.path.join(folder, f"{name}_config.json"), "w") as file:
            json.dump(fields, file)
    return folder
