"""Where one rank keeps weights, gradients and optimizer state, under DDP, ZeRO, FSDP and offload."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from msgspec import Struct

from gpuprobe.estimator.core.autograd import Stage
from gpuprobe.estimator.core.optimizers import state_sizes, step_copies
from gpuprobe.estimator.core.timeline import CHECKPOINTS, GRADIENTS, OPTIMIZER, TEMPORARIES, WEIGHTS, Timeline
from gpuprobe.job.spec import Offload, Optimizer, Sharding
from gpuprobe.units import MIB

GATHERED = "gathered layers"
COMMUNICATION = "communication buffers"
BUFFERS = "buffers"
DEEPSPEED = ("zero1", "zero2", "zero3")

# DeepSpeed's defaults, in elements: reduce_bucket_size, sub_group_size and stage3_max_reuse_distance.
# https://github.com/deepspeedai/DeepSpeed/blob/v0.19.5/deepspeed/runtime/zero/config.py
_REDUCE_BUCKET = 5 * 10**8
_SUB_GROUP = 10**9
_REUSE_DISTANCE = 10**9
# FSDP gathers and reduces on streams of their own, and each stream has its own cache.
_GATHER_STREAM, _REDUCE_STREAM = 1, 2
# An allowance for one NCCL communicator's channels and kernels. No measurement backs it.
_COMMUNICATOR = 512 * MIB


class Placement(Struct, frozen=True, kw_only=True):
    optimizer: Optimizer = "none"
    # Whether the optimizer works on an fp32 copy of 16-bit weights.
    master_weights: bool = False
    # Whether the gradients of earlier passes are there when a pass starts.
    accumulates: bool = False
    sharding: Sharding | None = None
    replicas: int = 1
    offload: tuple[Offload, ...] = ()
    # Whether ZeRO 1 and 2 copy their shard of the weights on the card before they widen or offload it.
    clones_shard: bool = False
    # Whether the whole model is on the card before ZeRO-3 or FSDP shards it.
    loads_whole: bool = False
    # Whether layers are checkpointed with use_reentrant=True.
    reentrant: bool = False

    @property
    def deepspeed(self) -> bool:
        return self.sharding in DEEPSPEED

    @property
    def shards_optimizer(self) -> bool:
        return self.sharding not in (None, "ddp")

    @property
    def shards_gradients(self) -> bool:
        # Accumulating under no_sync, FSDP reduces nothing until the last pass.
        return self.sharding in ("zero2", "zero3") or (self.sharding == "fsdp" and not self.accumulates)

    @property
    def offloads_optimizer(self) -> bool:
        # FSDP steps where its parameters are.
        return "optimizer" in self.offload or (self.sharding == "fsdp" and bool(self.offload))

    @property
    def gathers_weights(self) -> bool:
        return self.sharding in ("zero3", "fsdp") and (self.replicas > 1 or "parameters" in self.offload)


def outside_pool(placement: Placement, *other_groups: int) -> dict[str, int]:
    """What NCCL takes from the driver. `other_groups` are the sizes of the tensor- and pipeline-parallel groups."""
    groups = sum(size > 1 for size in (placement.replicas if placement.sharding else 1, *other_groups))
    return {"NCCL buffers": groups * _COMMUNICATOR} if groups else {}


def _weight_bytes(stage: Stage) -> int:
    return sum(sum(parameter.stored) for parameter in stage.parameters)


class ModelStates:
    """Writes the states into a timeline, and serves as the hooks of its walks."""

    def __init__(self, timeline: Timeline, stages: list[Stage], placement: Placement) -> None:
        self._timeline = timeline
        self._stages = stages
        self._plan = placement
        self._trained = {stage: [each for each in stage.parameters if each.needs_gradient] for stage in stages}
        self._gradients: dict[Stage, list[int]] = {stage: [] for stage in stages}
        self._accumulated: dict[Stage, list[int]] = {stage: [] for stage in stages}
        self._gradients_stay = placement.accumulates or placement.sharding == "zero3"
        self._layer_inputs: dict[Stage, list[int]] = {stage: [] for stage in stages}
        self._around_stage: list[int] = []
        self._around_pass: list[int] = []
        self._unreduced: dict[bool, list[int]] = {True: [], False: []}
        self.training = False
        # Those that are only on their way into a sum or a shard are not the model's state.
        self.fresh_gradients = TEMPORARIES if self._gradients_stay or placement.shards_gradients else GRADIENTS

    def load(self) -> None:
        plan, allocate = self._plan, self._timeline.allocate
        self._timeline.phase = "load"
        whole: dict[Stage, list[int]] = {stage: [] for stage in self._stages}
        for stage in self._each_stage():
            for size in stage.buffers:
                allocate(size, BUFFERS)
            if not plan.gathers_weights or plan.loads_whole:
                for parameter in stage.parameters:
                    # A weight is quantized on the card, from its 16-bit original.
                    original = [allocate(parameter.count * 2, TEMPORARIES)] if parameter.quantized_on_load else []
                    whole[stage] += [allocate(size, WEIGHTS) for size in parameter.stored]
                    self._free(original)
        if plan.gathers_weights:
            for stage in self._each_stage():
                self._shard(stage)
                self._free(whole[stage])

    def _shard(self, stage: Stage) -> None:
        plan, allocate = self._plan, self._timeline.allocate
        # FSDP's shard is the master copy itself, cast down as it is gathered.
        cast_down = self._trained_bytes(stage) if plan.sharding == "fsdp" and plan.master_weights else 0
        if plan.sharding == "fsdp":
            # FSDP moves a unit to the card, in the type of its master copy, and flattens it there.
            pieces = [_weight_bytes(stage) + cast_down] * 2
        else:
            # zero.Init builds each weight whole, and then cuts it.
            pieces = [max((sum(each.stored) for each in stage.parameters), default=0)]
        whole = [allocate(size, GATHERED) for size in pieces]
        if "parameters" not in plan.offload:
            allocate(self._share(_weight_bytes(stage) - cast_down), WEIGHTS)
        self._free(whole)

    def prepare_training(self) -> None:
        plan, allocate = self._plan, self._timeline.allocate
        clones = plan.clones_shard and plan.sharding in ("zero1", "zero2")
        clone = [allocate(self._optimized_count() * self._gradient_itemsize(), TEMPORARIES)] if clones else []
        for stage in self._each_stage():
            if plan.master_weights and not plan.offloads_optimizer:
                for shape, _ in self._optimized(stage):
                    allocate(prod(shape) * 4, OPTIMIZER)
        self._free(clone)
        for stage in self._each_stage():
            if plan.sharding == "ddp" and not plan.master_weights:
                allocate(self._trained_bytes(stage), COMMUNICATION)
            if self._gradients_stay:
                self._accumulated[stage] = self._allocate_gradients(stage)
        if plan.sharding == "zero3":
            # The other stages hold their bucket only during the backward pass.
            allocate(_REDUCE_BUCKET * self._gradient_itemsize(), COMMUNICATION)

    def finish_training(self) -> None:
        """Frees the sum of accumulated gradients. Only ZeRO-3 keeps its buffer for them between steps."""
        self.training = False
        if self._plan.sharding != "zero3":
            self._free_each(self._accumulated)

    def create_optimizer_state(self) -> None:
        if self._plan.offloads_optimizer:
            return
        for stage in self._each_stage():
            for shape, itemsize in self._optimized(stage):
                for size in state_sizes(self._plan.optimizer, shape, itemsize):
                    self._timeline.allocate(size, OPTIMIZER)

    def step(self) -> None:
        plan = self._plan
        if plan.optimizer == "none" or self._plan.offloads_optimizer:
            return
        outside_torch = plan.deepspeed or (plan.master_weights and plan.sharding != "fsdp")
        # Master weights are stepped with an fp32 copy of the gradients.
        copies = step_copies(plan.optimizer, fused=outside_torch) + (plan.master_weights and outside_torch)
        if plan.deepspeed:
            # It flattens its share of the gradients, and only then widens them. ZeRO-3 takes a group at a time.
            count = min(self._optimized_count(), _SUB_GROUP) if plan.sharding == "zero3" else self._optimized_count()
            itemsize = self._gradient_itemsize()
            self._timeline.scratch(count * itemsize, *[count * (4 if plan.master_weights else itemsize)] * copies)
            return
        sizes = {stage: [prod(shape) * size for shape, size in self._optimized(stage)] for stage in self._stages}
        self._free_each(
            {
                stage: [self._timeline.allocate(size, TEMPORARIES) for size in sizes[stage] * copies]
                for stage in self._each_stage()
            }
        )

    def clear_gradients(self) -> None:
        self._free_each(self._gradients)

    def before(self, stage: Stage, backward: bool) -> None:
        plan, allocate = self._plan, self._timeline.allocate
        if plan.gathers_weights and stage.indices:
            # This layer, and the next one, which is fetched meanwhile. Under a reentrant checkpoint, FSDP has no
            # backward hook on the next one yet, and so does not fetch it.
            layers = 1 if backward and plan.reentrant and plan.sharding == "fsdp" else 2
            self._around_stage += [allocate(_weight_bytes(stage), GATHERED, _GATHER_STREAM) for _ in range(layers)]
        if plan.gathers_weights and stage is self._stages[0] and not backward:
            self._around_pass.append(allocate(self._gathered_throughout(), GATHERED, _GATHER_STREAM))
        reduces_in_buckets = plan.sharding in ("zero1", "zero2") or (plan.sharding == "ddp" and plan.master_weights)
        if reduces_in_buckets and backward and stage is self._stages[-1]:
            self._around_pass.append(allocate(_REDUCE_BUCKET * self._gradient_itemsize(), COMMUNICATION))

    def after(self, stage: Stage, backward: bool) -> None:
        plan = self._plan
        if backward and plan.shards_gradients:
            if plan.sharding == "fsdp" and (stage.indices or stage is self._stages[0]):
                self._reduce_scatter(self._unreduced[bool(stage.indices)])
            if plan.sharding == "fsdp":
                self._gradients[stage] += self._allocate_gradients(stage)
            elif stage is self._stages[-1] and not self._gradients_stay:
                # ZeRO-2 allocates its whole shard when the first bucket is reduced, and frees it after the step.
                for each in self._each_stage():
                    self._gradients[each] += self._allocate_gradients(each)
        self._free(self._around_stage)
        if backward and plan.reentrant and plan.sharding == "fsdp":
            self._keep_layer_input(stage)
        if stage is self._stages[0] if backward else stage is self._stages[-1] and not self.training:
            self._free(self._around_pass)

    def gradient_ready(self, stage: Stage, block: int) -> None:
        if self._plan.sharding == "fsdp" and self._plan.shards_gradients:
            self._unreduced[bool(stage.indices)].append(block)
        elif self._gradients_stay or self._plan.shards_gradients:
            self._timeline.free(block)
        else:
            self._gradients[stage].append(block)

    def _keep_layer_input(self, stage: Stage) -> None:
        """To reshard frozen weights, FSDP hooks a layer's input until the backward pass ends. A reentrant checkpoint
        makes that input a leaf, so the hook keeps it and its gradient alive.

        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_runtime_utils.py
        (_register_post_backward_reshard_only_hook)
        """
        if stage is self._stages[0]:
            self._free_each(self._layer_inputs)
        elif stage.indices and stage.output and len(self._trained[stage]) < len(stage.parameters):
            size = stage.output.nbytes
            self._layer_inputs[stage] = [self._timeline.allocate(size, part) for part in (CHECKPOINTS, TEMPORARIES)]

    def _reduce_scatter(self, gradients: list[int]) -> None:
        """A unit's gradients are copied into one flat buffer, which is in flight while the next unit works."""
        size = sum(self._timeline.blocks[block][0] for block in gradients)
        self._around_stage.append(self._timeline.allocate(size, COMMUNICATION, _REDUCE_STREAM))
        self._free(gradients)

    def _gathered_throughout(self) -> int:
        """Bytes gathered for a whole pass: FSDP's root unit, or the weights that ZeRO-3 keeps for reuse."""
        outside = sum(_weight_bytes(stage) for stage in self._stages if not stage.indices)
        if self._plan.sharding == "fsdp":
            return outside
        size = sum(_weight_bytes(stage) * stage.times for stage in self._stages)
        count = sum(each.count * stage.times for stage in self._stages for each in stage.parameters)
        largest = max(sum(each.stored) for stage in self._stages for each in stage.parameters)
        return max(largest, size * min(count, _REUSE_DISTANCE // 2) // count if self.training else 0)

    def _allocate_gradients(self, stage: Stage) -> list[int]:
        plan = self._plan
        if not plan.shards_gradients:
            sizes = [each.nbytes for each in self._trained[stage]]
        elif "parameters" in plan.offload or (plan.deepspeed and "optimizer" in plan.offload):
            sizes = []
        elif plan.sharding == "fsdp":
            sizes = [prod(shape) * itemsize for shape, itemsize in self._optimized(stage)]
        else:
            sizes = [self._share(self._trained_bytes(stage))]
        return [self._timeline.allocate(size, GRADIENTS) for size in sizes]

    def _optimized(self, stage: Stage) -> list[tuple[tuple[int, ...], int]]:
        """The shape and itemsize of each tensor that this rank's optimizer sees. A shard is flat."""
        trained = self._trained[stage]
        tensors = [(each.shape, 4 if self._plan.master_weights else each.itemsize) for each in trained]
        if not self._plan.shards_optimizer or not trained:
            return tensors
        return [((self._share(sum(each.count for each in trained)),), max(itemsize for _, itemsize in tensors))]

    def _optimized_count(self) -> int:
        return sum(prod(shape) * stage.times for stage in self._stages for shape, _ in self._optimized(stage))

    def _gradient_itemsize(self) -> int:
        return max((each.itemsize for trained in self._trained.values() for each in trained), default=0)

    def _trained_bytes(self, stage: Stage) -> int:
        return sum(each.nbytes for each in self._trained[stage])

    def _share(self, size: int) -> int:
        return -(-size // self._plan.replicas)

    def _each_stage(self) -> Iterator[Stage]:
        for stage in self._stages:
            self._timeline.repeat(stage.times)
            yield stage
        self._timeline.repeat(1)

    def _free_each(self, blocks: dict[Stage, list[int]]) -> None:
        for stage in self._each_stage():
            self._free(blocks[stage])

    def _free(self, blocks: list[int]) -> None:
        for block in blocks:
            self._timeline.free(block)
        blocks.clear()
