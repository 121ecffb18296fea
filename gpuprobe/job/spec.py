"""A checked job. None means that the job is silent, so whoever applies a default can list it as an assumption."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.kernel import Kernel
from gpuprobe.snapshot import Runtime

Framework = Literal[
    "transformers", "litgpt", "pytorch", "tensorflow", "jax", "vllm", "sglang", "llama.cpp",
    "caffe", "hipcaffe", "darknet", "darknet-original", "mxnet", "onnxruntime"
]  # fmt: skip
Task = Literal["train", "infer"]
Precision = Literal[
    "fp32", "fp16", "bf16", "pure-fp16", "pure-bf16", "amp-fp16", "amp-bf16", "mixed-fp16", "mixed-bf16"
]
Quantization = Literal["int8", "nf4", "nf4-dq", "gptq-int4", "awq-int4", "fp8"]
Optimizer = Literal[
    "none", "sgd", "sgd-momentum", "adam", "adamw", "adamw-8bit", "paged-adamw", "adafactor", "adagrad", "rmsprop"
]
Attention = Literal["eager", "sdpa", "flash"]
Loss = Literal["full", "chunked", "fused", "none"]
Sharding = Literal["ddp", "zero1", "zero2", "zero3", "fsdp"]
Offload = Literal["optimizer", "parameters"]
Allocator = Literal["default", "expandable"]
Library = Literal[
    "torch",
    "cuda",
    "transformers",
    "bitsandbytes",
    "tensorflow",
    "miopen",
    "peft",
    "trl",
    "deepspeed",
    "vllm",
    "sglang",
    "llama.cpp",
]
Tool = Literal["trl", "axolotl", "llama-factory", "llama-factory-v1"]
# The frameworks that only serve.
ENGINES: tuple[Framework, ...] = ("vllm", "sglang", "llama.cpp")


class Place(Struct, frozen=True):
    """Where a setting was written."""

    file: str
    line: int | None = None


class Lora(Struct, frozen=True, kw_only=True):
    rank: int
    targets: tuple[str, ...] | None = None
    dropout: float | None = None


class Headroom(Struct, frozen=True, kw_only=True):
    size: int = 0
    share: float = 0.0

    def on(self, total_bytes: int | None) -> int:
        return self.size + round(self.share * (total_bytes or 0))


class TrainingConfigs(Struct, frozen=True, kw_only=True):
    """The training configs that a job was read from."""

    files: tuple[str, ...]
    # The keys that the job gave beside them.
    own: dict[str, Any]
    # The tool whose own command trains from one of the files. None for a script of the user's.
    tool: Tool | None = None
    # That file, and Accelerate's.
    file: str | None = None
    launcher_file: str | None = None
    # TRL has a script for each method, such as `sft` or `dpo`.
    method: str = "sft"
    # Their settings that only a dry run can size.
    unmodelled: tuple[str, ...] = ()
    # Whether the tool keeps a quantized model on the host until FSDP shards it.
    loads_on_host: bool = False
    # Where the model is loaded in its checkpoint's type: that type (fp32, fp16, bf16) -> the job's precision.
    precisions: dict[str, Precision] = {}
    # The checkpoint's type, once the model's config has been read and names one.
    checkpoint_type: str | None = None


class Job(Struct, frozen=True, kw_only=True):
    name: str | None = None
    memory: int | None = None
    largest_allocation: int | None = None
    # As written. A path in it is relative to `folder`.
    model: str | None = None
    model_args: dict[str, Any] = {}
    inputs: str | None = None
    step: str | None = None
    versions: dict[str, str] = {}
    framework: Framework | None = None
    task: Task | None = None
    batch_size: int | None = None
    eval_batch_size: int | None = None
    gradient_accumulation: int | None = None
    seq_len: int | None = None
    new_tokens: int | None = None
    input_shape: tuple[int, ...] | None = None
    precision: Precision | None = None
    quantization: Quantization | None = None
    optimizer: Optimizer | None = None
    attention: Attention | None = None
    loss: Loss | None = None
    gradient_checkpointing: bool | None = None
    lora: Lora | None = None
    gpus: int | None = None
    nodes: int | None = None
    sharding: Sharding | None = None
    offload: tuple[Offload, ...] = ()
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    allocator: Allocator | None = None
    memory_fraction: float | None = None
    kv_cache_dtype: str | None = None
    runtime: Runtime | None = None
    kernels: tuple[Kernel, ...] = ()
    headroom: Headroom | None = None
    python: str | None = None
    command: tuple[str, ...] | None = None

    # What follows is about the job's files; none of it is a key.
    file: str | None = None
    folder: str = "."
    places: dict[str, Place] = {}
    recipe: TrainingConfigs | None = None
    assumptions: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
    # The unmodelled settings that can only add to the need.
    only_adds: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    # For a dry run.
    allow_network: bool = False
    sandbox: bool = True

    @property
    def is_command(self) -> bool:
        """Whether the command is all that describes the job, and so is what gets sized."""
        return self.command is not None and self.memory is None and self.model is None

    @property
    def world_size(self) -> int:
        return (self.gpus or 1) * (self.nodes or 1)

    @property
    def trains(self) -> bool:
        return self.task != "infer" and self.framework not in ENGINES

    def error(self, key: str, problem: str) -> InputError:
        """An error that points at where `key` was written, or at the job file when it was not."""
        place = self.places.get(key)
        return InputError(problem, file=place.file if place else self.file, line=place.line if place else None, key=key)
