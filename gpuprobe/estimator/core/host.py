"""The RAM that all of a host's ranks need for offloaded states and for loading the model."""

from __future__ import annotations

from gpuprobe.estimator.core.autograd import Stage
from gpuprobe.estimator.core.optimizers import OPTIMIZERS
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.estimator.core.states import Placement

_FLOAT = 4


def host_bytes(plan: Plan, stages: list[Stage], *, copies_on_load: bool) -> int | None:
    """Returns None where neither offload nor loading matters. The interpreter and the data loader are not counted.

    `stages` are one rank's. `copies_on_load` says that loading builds the weights in RAM, and does not map their files.
    """
    placement, ranks = plan.placement, plan.job.gpus or 1
    offloaded = ranks * sum(_offloaded(stage, placement) * stage.times for stage in stages)
    loading = _loading(plan, stages) if copies_on_load else 0
    if loading > offloaded:
        who = "one rank of each host builds" if placement.sharding == "fsdp" else "every rank builds"
        plan.notes.assumptions.append(f"{who} the whole model in host RAM before it goes to the GPU")
    return max(offloaded, loading) or None


def _loading(plan: Plan, stages: list[Stage]) -> int:
    placement = plan.placement
    # A lone process may load straight to the card, and zero.Init always does.
    if placement.sharding in (None, "zero3"):
        return 0
    parameters = [(each, stage.times) for stage in stages for each in stage.parameters]
    if placement.sharding != "fsdp":
        return (plan.job.gpus or 1) * sum(each.nbytes * times for each, times in parameters)
    # With cpu_ram_efficient_loading the other ranks hold no weights. FSDP's master weights are the model as loaded.
    return sum(
        each.count * (_FLOAT if placement.master_weights else each.itemsize) * times for each, times in parameters
    )


def _offloaded(stage: Stage, placement: Placement) -> int:
    """The bytes of one stage that one rank keeps on the host."""
    shards = placement.replicas if placement.shards_optimizer else 1
    trained = [each for each in stage.parameters if each.needs_gradient]
    count, own = sum(each.count for each in trained) // shards, sum(each.nbytes for each in trained) // shards
    weights = sum(sum(each.stored) for each in stage.parameters) // shards
    states = OPTIMIZERS[placement.optimizer].states
    if placement.sharding == "fsdp" and placement.offload:
        gradients = count * _FLOAT if placement.master_weights else own
        return _pinned(weights - own + gradients) + _pinned(gradients) + states * gradients
    size = weights if "parameters" in placement.offload else 0
    if placement.offloads_optimizer:
        # DeepSpeed keeps fp32 weights, gradients and states, and a buffer in the model's type to pass them through.
        # ZeRO 1 and 2 have another for accumulated gradients.
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.19.5/deepspeed/runtime/zero/stage_1_and_2.py
        buffers = 1 + (placement.accumulates and placement.sharding != "zero3")
        return size + count * _FLOAT * (2 + states) + buffers * own
    return size + (count * _FLOAT * states if placement.optimizer == "paged-adamw" else 0)


def _pinned(size: int) -> int:
    """FSDP pins its shards, and PyTorch's host allocator rounds a pinned block up to a power of two.

    https://github.com/pytorch/pytorch/blob/v2.13.0/aten/src/ATen/core/CachingHostAllocator.h
    """
    return 1 << (size - 1).bit_length() if size else 0
