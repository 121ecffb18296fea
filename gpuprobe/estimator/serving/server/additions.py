"""What flags add to a model or change in it as it loads: quantization, LoRA slots, and a draft model."""

from __future__ import annotations

from msgspec.structs import replace

from gpuprobe.estimator.serving.model import quantization
from gpuprobe.estimator.serving.model.spec import Model, Weight

# The methods that quantize a plain checkpoint as it loads, and the job key's names for a quantized copy of it.
_AT_LOAD = {
    **dict.fromkeys(("fp8", "ptpc_fp8", "w8a8_fp8", "mxfp8", "int8"), quantization.everywhere(quantization.FP8)),
    **dict.fromkeys(("bitsandbytes", "nf4", "nf4-dq"), quantization.everywhere(quantization.NF4)),
    **dict.fromkeys(("gptq-int4", "awq-int4"), quantization.everywhere(quantization.INT4)),
    "experts_int8": quantization.everywhere(quantization.FP8, only="experts"),
}


def quantized_at_load(model: Model, method: str | None) -> Model:
    """For a checkpoint that is quantized already, the flag only chooses a kernel."""
    if method is None or model.quantization:
        return model
    if method not in _AT_LOAD:
        return replace(model, unmodelled=(*model.unmodelled, f"quantization {method[:40]} of a plain checkpoint"))
    return replace(model, weights=_AT_LOAD[method].apply(model.weights), quantization=method)


def with_adapters(model: Model, slots: int, rank: int) -> Model:
    """Each slot has room for an adapter on every linear layer."""
    adapters = [
        Weight(
            name=f"{weight.name}.lora",
            # One of an adapter's two matrices is repeated on every GPU, and an expert's goes with the expert.
            part="experts" if weight.part == "experts" else "repeated",
            layer=weight.layer,
            elements=slots * rank * sum(weight.matrix) * (weight.elements // (weight.matrix[0] * weight.matrix[1])),
        )
        for weight in model.decoder.weights
        if weight.matrix and weight.layer is not None
    ]
    return replace(model, weights=(*adapters, *model.weights))


def with_draft(model: Model, draft: Model | None) -> Model:
    """Adds a draft model to the last layer. With None, that is the model's own extra layers, each like its last."""
    last = model.decoder.layers - 1
    if draft is None:
        copies = max(1, min(model.draft_layers, last))
        weights = [weight for weight in model.weights if weight.layer == last] * copies
        caches = [cache for cache in model.decoder.caches if cache.kind != "recurrent"][-1:] * copies
    else:
        weights = [replace(weight, layer=last) for weight in draft.weights]
        caches = [*draft.decoder.caches]
    decoder = replace(model.decoder, caches=(*model.decoder.caches, *(replace(cache, layer=last) for cache in caches)))
    unmodelled = (*model.unmodelled, *(draft.unmodelled if draft else ()))
    return replace(model, decoder=decoder, weights=(*weights, *model.weights), unmodelled=unmodelled)


def without_head(model: Model) -> Model:
    """A model that pools its hidden states, and so samples nothing."""
    weights = tuple(weight for weight in model.weights if weight.part != "head")
    return replace(model, weights=weights, decoder=replace(model.decoder, generates=False))


def without_towers(model: Model) -> Model:
    return replace(model, weights=tuple(weight for weight in model.weights if weight.part != "tower"), encoder=None)
