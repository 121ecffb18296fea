"""Settings that cannot hold together."""

from __future__ import annotations

from collections.abc import Iterator

from gpuprobe.job.spec import ENGINES, Job
from gpuprobe.units import format_size

# Key -> the values with which it asks for no training.
TRAINING_KEYS: dict[str, tuple[object, ...]] = {
    "optimizer": (None, "none"),
    "gradient_checkpointing": (None, False),
    "gradient_accumulation": (None, 1),
    "eval_batch_size": (None,),
}
_POOLED_FRAMEWORKS = ("tensorflow", "jax", *ENGINES)


def conflicts(job: Job) -> Iterator[tuple[str, str]]:
    """Each key at fault, with its problem."""
    if job.memory is None and job.model is None and job.command is None:
        yield "memory", "the job needs `memory` (as in `memory: 12GiB`), `model` or `command`"
    if job.memory and job.largest_allocation and job.largest_allocation > job.memory:
        yield "largest_allocation", f"is more than the job's whole memory, {format_size(job.memory)}"
    if job.memory_fraction and job.framework not in (None, *_POOLED_FRAMEWORKS):
        yield "memory_fraction", f"{job.framework} takes no share of the card at start"
    if job.framework == "hipcaffe" and job.runtime not in (None, "hip"):
        yield "runtime", "hipcaffe runs on hip"
    if job.runtime in ("cuda", "hip") and any(kernel.source for kernel in job.kernels):
        yield "kernels", f"`source` is OpenCL, but the runtime is {job.runtime}"
    yield from _task_conflicts(job)
    yield from _parallel_conflicts(job)


def _task_conflicts(job: Job) -> Iterator[tuple[str, str]]:
    if job.framework in ENGINES and job.task == "train":
        yield "task", f"{job.framework} does not train"
    if not job.trains:
        for key, idle in TRAINING_KEYS.items():
            if getattr(job, key) not in idle:
                yield key, "is for training, but the task is infer"
        if "optimizer" in job.offload:
            yield "offload", "there is no optimizer to offload, since the task is infer"
        return
    if job.new_tokens:
        yield "new_tokens", "is for generation, but the task is train; add `task: infer`"
    if job.quantization not in (None, "fp8") and job.lora is None and job.memory is None:
        yield "quantization", "quantized weights cannot be trained; add `lora`, or `task: infer`"


def _parallel_conflicts(job: Job) -> Iterator[tuple[str, str]]:
    replica = (job.tensor_parallel or 1) * (job.pipeline_parallel or 1)
    if job.world_size % replica:
        key = "tensor_parallel" if (job.tensor_parallel or 1) > 1 else "pipeline_parallel"
        yield key, f"one copy of the model takes {replica} GPUs, but gpus × nodes is {job.world_size}, not a multiple"
    if "parameters" in job.offload and job.sharding in ("ddp", "zero1", "zero2"):
        yield "offload", f"parameters can be offloaded under zero3 or fsdp, not {job.sharding}"
    if "optimizer" in job.offload and job.sharding == "ddp":
        yield "offload", "the optimizer can be offloaded under ZeRO or fsdp, not ddp"
