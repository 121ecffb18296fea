"""A multimodal projector: the encoder that turns images or sound into tokens (tools/mtmd/clip.cpp)."""

from __future__ import annotations

from gpuprobe.estimator.serving.llama_cpp.gguf import Header
from gpuprobe.estimator.serving.llama_cpp.metadata import Metadata
from gpuprobe.estimator.serving.llama_cpp.model import PROJECTOR_PREFIXES
from gpuprobe.estimator.serving.llama_cpp.tensor_types import F32
from gpuprobe.estimator.serving.llama_cpp.usage import Usage

# Allowances. An encoder that takes images of any size is taken to start as Qwen's does, with room for this many tokens,
# each merged from 2x2 patches. One for sound takes this many frames at once, as Whisper does.
_IMAGE_TOKENS = 46 * 46
_PATCHES_A_TOKEN = 4
_AUDIO_FRAMES = 1500
_ANY_SIZE = ("qwen", "pixtral", "glm4v", "kimi", "lightonocr", "paddleocr")


def projector_usage(header: Header, image_tokens: int | None, *, flash_attention: bool) -> Usage:
    """`header` is a projector's file, or a model's file that holds one. The compute buffer is an allowance."""
    architecture = str(header.metadata.get("general.architecture"))
    own_file = architecture in ("clip", "mmproj")
    weights = sum(each.size for each in header.tensors if own_file or each.name.startswith(PROJECTOR_PREFIXES))
    vision, audio = (Metadata(header, f"{architecture}.{kind}") for kind in ("vision", "audio"))
    patches = (vision.number("image_size", 0) // (vision.number("patch_size", 0) or 1)) ** 2
    kind = vision.get("projector_type") or header.metadata.get("clip.projector_type", architecture)
    if not patches or str(kind).startswith(_ANY_SIZE):
        patches = _PATCHES_A_TOKEN * (image_tokens or _IMAGE_TOKENS)
    steps = (_encoder_bytes(vision, patches, flash_attention), _encoder_bytes(audio, _AUDIO_FRAMES, flash_attention))
    return Usage(weights=weights, compute=max(steps))


def _encoder_bytes(encoder: Metadata, positions: int, flash_attention: bool) -> int:
    width = encoder.number("embedding_length", 0)
    mlp = 2 * (encoder.number("feed_forward_length", 0) or 4 * width)
    scores = 0 if flash_attention else encoder.number("attention.head_count", 0) * positions
    return F32.size(positions * (3 * width + max(mlp, scores)))
