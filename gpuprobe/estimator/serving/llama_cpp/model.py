"""A GGUF model as llama.cpp loads it: the tensors of each layer, each layer's cache, and the widths of its graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.llama_cpp.architectures import ENCODERS, layer_caches
from gpuprobe.estimator.serving.llama_cpp.gguf import Header, Tensor
from gpuprobe.estimator.serving.llama_cpp.metadata import Metadata

# Tensors outside the blocks are placed by their role (src/llama-arch.cpp: LLM_TENSOR_INFOS).
_INPUTS = ("token_embd", "position_embd", "token_types", "per_layer_token_embd")
_OUTPUTS = ("output", "cls", "dense_", "altup_")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.", re.ASCII)
# Ollama keeps a model's projector, and its layers for predicting several tokens, in the model's own file.
PROJECTOR_PREFIXES = ("v.", "mm.", "a.")
_UNLOADED_PREFIXES = (*PROJECTOR_PREFIXES, "mtp.")
# These load their layers for predicting several tokens even when nothing uses them.
_LOAD_PREDICTION_LAYERS = ("qwen35", "qwen35moe")


class Model(Struct, frozen=True, kw_only=True, eq=False):
    """Compared by identity, so that it is a cheap key for caches."""

    architecture: str
    parameters: int
    # Looked up on the host, wherever the layers are.
    inputs: tuple[Tensor, ...]
    # The tensors of each block, and last those of the output, which llama.cpp counts as one more layer.
    layers: tuple[tuple[Tensor, ...], ...]
    # The embedding, where it is among the output's tensors too.
    tied: Tensor | None
    # Each distinct cache -> the blocks that have it. Searches size a model many times, and most blocks are alike.
    caches: dict[LayerCache, list[int]]
    trained_context: int
    width: int
    heads: tuple[int, ...]
    # 0 for a model that gives no logits.
    vocabulary: int
    has_experts: bool
    latent_rank: int
    # By block: the most values that its MLP, or its recurrent mixer, holds at once for one token.
    mlp_values: tuple[int, ...]
    # The last blocks, where they predict further tokens and are loaded in any case.
    prediction_layers: range = range(0)


def load_model(header: Header, adapters: Sequence[Header] = ()) -> Model:
    """The model in a header that lists the tensors of all its files. An adapter's tensors go beside the model's."""
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError("has no general.architecture", file=header.file)
    if architecture == "clip":
        raise InputError("is a projector, not a language model; give it with --mmproj", file=header.file)
    metadata = Metadata(header, architecture)
    caches: dict[LayerCache, list[int]] = {}
    for cache in layer_caches(architecture, metadata):
        caches.setdefault(replace(cache, layer=0), []).append(cache.layer)
    by_name = {tensor.name: tensor for tensor in header.tensors}
    if (embedding := by_name.get("token_embd.weight")) is None:
        raise InputError("has no tensor token_embd.weight, so it holds no model's weights", file=header.file)

    tensors = [tensor for each in (header, *adapters) for tensor in each.tensors]
    inputs, layers = _by_layer(tensors, metadata.layers, header.file)
    predicting = range(max(0, metadata.layers - metadata.number("nextn_predict_layers", 0)), metadata.layers)
    if architecture not in _LOAD_PREDICTION_LAYERS:
        for layer in predicting:
            layers[layer] = []
    tied = architecture not in ENCODERS and "output.weight" not in by_name
    if tied:
        layers[-1].append(embedding)
    return Model(
        architecture=architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
        inputs=tuple(inputs),
        layers=tuple(map(tuple, layers)),
        tied=embedding if tied else None,
        caches=caches,
        trained_context=metadata.positive("context_length"),
        width=metadata.positive("embedding_length"),
        heads=metadata.by_layer("attention.head_count"),
        vocabulary=0 if architecture in ENCODERS else embedding.shape[-1],
        has_experts=metadata.number("expert_count", 0) > 0,
        latent_rank=metadata.number("attention.kv_lora_rank", 0),
        mlp_values=tuple(map(_mlp_values, layers, metadata.by_layer("expert_used_count"))),
        prediction_layers=predicting if architecture in _LOAD_PREDICTION_LAYERS else range(0),
    )


@lru_cache(maxsize=8)
def prediction_model(model: Model) -> Model | None:
    """What multi-token prediction adds: a second context on the same weights, with a cache for its own layers."""
    attention = next((cache for cache in model.caches if cache.kind == "full"), None)
    if not model.prediction_layers or attention is None:
        return None
    caches = {attention: [*model.prediction_layers]}
    return replace(model, inputs=(), layers=((),) * len(model.layers), tied=None, caches=caches)


def _mlp_values(tensors: Iterable[Tensor], experts_used: int) -> int:
    most = 0
    for tensor in tensors:
        role = tensor.name.removesuffix(".weight").rpartition(".")[2]
        inner, outer = tensor.shape[0], tensor.shape[:2][-1]
        if role in ("ffn_down", "ffn_down_shexp", "channel_mix_value"):
            # The gate, the up projection and their product.
            most = max(most, 3 * inner)
        elif role == "ffn_down_exps":
            most = max(most, experts_used * max(3 * inner, inner + outer, 2 * outer))
        elif role in ("ssm_out", "time_mix_output", "out_proj"):
            # The input and its gate, the convolution's input and output, and the scan's result.
            most = max(most, 6 * inner)
    return most


def _by_layer(tensors: Iterable[Tensor], blocks: int, file: str) -> tuple[list[Tensor], list[list[Tensor]]]:
    inputs: list[Tensor] = []
    layers: list[list[Tensor]] = [[] for _ in range(blocks + 1)]
    for tensor in tensors:
        if block := _BLOCK.match(tensor.name):
            if int(block[1]) >= blocks:
                raise InputError(f"has the tensor {tensor.name}, but only {blocks} layers", file=file)
            layers[int(block[1])].append(tensor)
        elif tensor.name.partition(".")[0] in _INPUTS:
            inputs.append(tensor)
        elif not tensor.name.startswith(_UNLOADED_PREFIXES):
            layers[-1 if tensor.name.startswith(_OUTPUTS) else 0].append(tensor)
    return inputs, layers
