"""The memory that a server works in, beside weights and cache: activations, graphs and communication buffers."""

from __future__ import annotations

from gpuprobe.backends.nvidia import compute_capability
from gpuprobe.backends.vendor import Allowance
from gpuprobe.estimator.serving.model.spec import Decoder, Model
from gpuprobe.estimator.serving.server.split import Split, Stage
from gpuprobe.snapshot import Device
from gpuprobe.units import KIB, MIB, round_up

# The residual stream, a block's normed input, its output, and the compiled graph's input.
_LIVE_STATES = 4
# Allowances, from what vLLM logs after capture: what a graph holds, and what each layer's kernels add to that.
_GRAPH, _GRAPH_LAYER, _GRAPH_EXPERT_LAYER = 4 * MIB, 128 * KIB, 256 * KIB
_GRAPH_ERROR = 0.4
# Allowances: NCCL's few channels over PCIe, its many over NVLink, and RCCL's for each peer on an Infinity Fabric.
_PCIE_COMMUNICATOR, _COMMUNICATOR, _RCCL_PEER = 192 * MIB, 512 * MIB, 440 * MIB
# An allowance, from vLLM's logs: the workspace of FlashInfer's all-reduce that is fused with the norm.
FUSED_ALL_REDUCE = 1450 * MIB
_NVLINK_CAPABILITIES = (70, 80, 90, 100, 103)
# The share of the weights that padding and the allocator's rounding leave in doubt, and of a tower sized from a config.
_WEIGHTS_ERROR, _TOWER_ERROR = 0.005, 0.05
ACTIVATIONS_ERROR = 0.1
FULL_PRECISION = ("float32", "float")
DTYPES = ("auto", "half", "float16", "bfloat16", *FULL_PRECISION)


def is_instinct(device: Device) -> bool:
    return (device.architecture or "").startswith("gfx9")


def has_fast_links(device: Device) -> bool:
    """Whether cards of this kind are usually joined by NVLink or Infinity Fabric."""
    return is_instinct(device) or compute_capability(device) in _NVLINK_CAPABILITIES


def lacks_bfloat16(device: Device) -> bool:
    return (compute_capability(device) or 80) < 80


def forward_bytes(decoder: Decoder, split: Split, tokens: int, itemsize: int) -> int:
    """The peak of a pass over `tokens` tokens, without the experts' workspace."""
    return tokens * itemsize * (_LIVE_STATES * decoder.hidden + decoder.widest_block // split.attention)


def expert_workspace(decoder: Decoder, split: Split, tokens: int, itemsize: int) -> int:
    """The two buffers that a fused mixture of experts alternates between.

    https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/model_executor/layers/fused_moe/fused_moe.py#L1976
    """
    if decoder.experts is None:
        return 0
    width = decoder.experts.width // (1 if split.whole_experts else split.experts)
    widths = max(width, decoder.hidden) + max(width * (2 if decoder.gated else 1), decoder.hidden)
    # With data parallelism, the experts see every replica's tokens.
    replicas = max(1, split.experts // split.attention)
    return tokens * replicas * decoder.experts.per_token * widths * itemsize


def graph_bytes(decoder: Decoder, stage: Stage, graphs: int) -> Allowance:
    with_experts = len(decoder.experts.layers.intersection(stage.layers)) if decoder.experts else 0
    size = graphs * (_GRAPH + with_experts * _GRAPH_EXPERT_LAYER + (len(stage.layers) - with_experts) * _GRAPH_LAYER)
    return Allowance(size, round(size * _GRAPH_ERROR))


def communicator_bytes(split: Split, device: Device) -> Allowance:
    ranks = max(split.tensor, split.experts)
    if ranks * split.stages == 1:
        return Allowance(0, 0)
    size = max(_COMMUNICATOR, _RCCL_PEER * (min(ranks, 8) - 1) * is_instinct(device))
    size = size if has_fast_links(device) else _PCIE_COMMUNICATOR
    return Allowance(size, max(size, _COMMUNICATOR) // 2)


def weights_error(model: Model, stage: Stage) -> int:
    return round(_WEIGHTS_ERROR * stage.weight_bytes + _TOWER_ERROR * stage.tower_bytes * (not model.from_headers))


def expert_padding(decoder: Decoder, split: Split, stage: Stage, hidden_tile: int, width_tile: int) -> int:
    """The bytes that the experts grow by when their kernel wants whole tiles."""
    if decoder.experts is None:
        return 0
    width = max(1, decoder.experts.width // (1 if split.whole_experts else split.experts))
    growth = round_up(decoder.hidden, hidden_tile) * round_up(width, width_tile) / (decoder.hidden * width)
    return round(stage.expert_bytes * (growth - 1))


def absorbed_projections(model: Model, split: Split, stage: Stage, itemsize: int) -> int:
    """Latent attention keeps a second copy of each layer's key and value projection, arranged by head."""
    vectors = sum(cache.key_size * layers for cache, layers in stage.caches.items() if cache.kind == "latent")
    return vectors * model.decoder.expanded_latent * itemsize // split.attention
