"""The vision and audio towers of a multimodal model: transformers whose output is projected into the decoder.

They are sized from their depth and widths alone, to within a few percent. A checkpoint's headers replace that.
"""

from __future__ import annotations

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.model.spec import Encoder, Weight

_DEPTH = "num_hidden_layers|depth|encoder_layers|vt_num_hidden_layers|num_layers"
_WIDTH = "embed_dim|d_model|vt_hidden_size|hidden_size|width"
_MLP_WIDTH = "intermediate_size|encoder_ffn_dim|vt_intermediate_size"
_GATED = ("pixtral", "qwen2_5", "glm4v", "gemma4")
# Llama 4's one released tower, for a config that leaves it out.
_LLAMA4_TOWER = {"hidden_size": 1408, "intermediate_size": 5632, "num_hidden_layers": 34, "image_size": 336}
# Qwen's processors allow 16,384 tokens an image, and vLLM profiles Qwen2's videos as seven such pairs of frames:
# https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/model_executor/models/qwen2_vl.py#L115
_LARGEST_IMAGE_TOKENS, _VIDEO_IMAGES = 16384, 7
# Tensors as wide as the tower that live beside its MLP's: the residual, its norm, queries, keys, values and output.
_LIVE_STATES = 6


def read_towers(config: Config, name: str, hidden: int) -> tuple[list[Weight], Encoder | None]:
    """The towers' weights, and what the vision tower handles at once. `hidden` is the decoder's width."""
    vision, audio = config.section("vision_config"), config.section("audio_config")
    if name == "llama4" and config.has("text_config"):
        vision.fields = _LLAMA4_TOWER | vision.fields
    weights, encoder = [], None
    if audio.size(_DEPTH, 0) and (width := audio.size(_WIDTH, 0)):
        layer = 4 * width * width + 2 * width * audio.size(_MLP_WIDTH, 4 * width)
        # A conformer's layer has two MLPs and a convolution.
        layer *= 2 if name.startswith("gemma") else 1
        weights.append(
            Weight(name="audio_tower", part="tower", elements=audio.size(_DEPTH, 0) * layer + width * hidden)
        )
    if vision.fields:
        elements, encoder = _vision_tower(vision, config, f"{name} {vision.word('model_type')}", hidden)
        weights.append(Weight(name="vision_tower", part="tower", elements=elements))
    return weights, encoder


def _vision_tower(vision: Config, whole: Config, kind: str, hidden: int) -> tuple[int, Encoder]:
    width = vision.size(_WIDTH, 1024)
    depth = vision.size(_DEPTH, 24) + vision.size("num_global_layers", 0, least=0)
    mlp = vision.size(_MLP_WIDTH, int(width * vision.number("mlp_ratio", 4, most=64)))
    mlp = vision.size("out_hidden_size", mlp) if "glm4v" in kind else mlp
    matrices = 3 if any(word in kind for word in _GATED) else 2
    patch = _side(vision, "patch_size", 14)
    pixels = 3 * patch * patch * vision.size("temporal_patch_size", 1)
    patches = max(1, _side(vision, "image_size", 224) // patch) ** 2
    merged = vision.size("spatial_merge_size|pooling_kernel_size", whole.size("spatial_merge_size", 1)) ** 2
    outputs = 1 + len(vision.items("deepstack_visual_indexes"))
    tokens = whole.size("mm_tokens_per_image|image_seq_length", max(1, patches // merged))
    if vision.has("temporal_patch_size"):  # Any resolution is taken, and each merged group passes an MLP of its width.
        tokens, projector = _LARGEST_IMAGE_TOKENS, outputs * merged * width * (merged * width + hidden)
    elif "gemma" in kind:
        tokens, projector = vision.size("default_output_length", tokens), width * (hidden + patches)
        merged = max(merged, patches // tokens)
    else:
        projector = hidden * (vision.size("vision_output_dim", width) + hidden) + merged * width * width
    encoder = Encoder(
        image_tokens=tokens,
        video_tokens=tokens * _VIDEO_IMAGES if kind.startswith("qwen2") else 0,
        working_elements=merged * (pixels + _LIVE_STATES * width + matrices * mlp),
        output_elements=outputs * hidden,
        depth=vision.size("num_hidden_layers", 0),
        width=vision.size("hidden_size", 0),
    )
    return depth * (4 * width * width + matrices * width * mlp) + pixels * width + projector, encoder


def _side(config: Config, name: str, default: int) -> int:
    """A length in pixels, which some configs give as a list of several."""
    value = config.raw(name)
    if isinstance(value, list):
        return max((each for each in value if isinstance(each, int) and 0 < each < 2**16), default=default)
    return config.size(name, default)
