"""A job with its defaults resolved: task, precision, optimizer, sharding and versions. Every way of sizing reads it."""

from __future__ import annotations

from typing import TypeVar

from msgspec import Struct

from gpuprobe.estimator.core.states import DEEPSPEED, Placement
from gpuprobe.job.spec import Job, Optimizer, Sharding
from gpuprobe.versions import Version, installed_versions, is_before

T = TypeVar("T", bound=str)

# A job's name for a type -> torch's, which a config gives too.
TORCH_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SHORT_TYPES = {name: short for short, name in TORCH_TYPES.items()}
_SCHEMES = {"amp": "autocast over fp32 weights", "mixed": "16-bit weights with an fp32 master copy"}
_LORA_TARGETS = ("q_proj", "v_proj")
_LIBRARIES = ("torch", "transformers", "bitsandbytes", "peft", "deepspeed")


class Notes:
    """What an estimate assumed, and the settings that it could not model."""

    def __init__(self) -> None:
        self.assumptions: list[str] = []
        self.unmodelled: list[str] = []
        # The unmodelled settings that cannot lower the need.
        self.only_adds: set[str] = set()
        # The keys that took a default.
        self.defaulted: set[str] = set()

    def left_out(self, what: str) -> None:
        """Lists something that is not modelled, and that can only add to the need."""
        self.unmodelled.append(what)
        self.only_adds.add(what)

    def default(self, key: str, given: T | None, value: T, why: str = "") -> T:
        """Returns `given`, or else `value`, which is then listed as an assumption."""
        if given is None:
            self.defaulted.add(key)
            self.assumptions.append(f"{key} {value}" + (f", {why}" if why else ""))
        return given or value


class Plan(Struct, frozen=True, kw_only=True):
    job: Job
    notes: Notes
    versions: dict[str, str]
    training: bool
    # How 16 bits are used: pure, amp or mixed. Empty for fp32.
    scheme: str
    # fp32, fp16 or bf16. Empty when the model keeps the types that its code or its file gives it.
    width: str
    placement: Placement
    lora_targets: tuple[str, ...]

    @property
    def fp32_adapters(self) -> bool:
        """PEFT widens 16-bit adapters since 0.12, unless master weights stand for them.

        https://github.com/huggingface/peft/blob/v0.12.0/src/peft/mapping.py (autocast_adapter_dtype)
        """
        return not self.placement.master_weights and not self.before("peft", (0, 12))

    def before(self, library: str, release: Version) -> bool:
        """Whether the job's `library` is older than `release`. An unknown version is taken to be current."""
        return is_before(self.versions.get(library), release)


def resolve(job: Job, *, stored_type: str | None = None, optimizer: tuple[Optimizer, str] = ("adamw", "")) -> Plan:
    """`stored_type` is the type that a config names: empty if it names none, and None if there is no config.

    `optimizer` is the default one, with the reason for it.
    """
    notes = Notes()
    training = notes.default("task", job.task, "train") == "train"
    sharding = _sharding(job, training, notes)
    scheme, _, width = _precision(job, stored_type, training, sharding, notes).rpartition("-")
    versions = _versions(job, notes)
    chosen = notes.default("optimizer", job.optimizer, *optimizer) if training else "none"
    stages = job.pipeline_parallel or 1
    placement = Placement(
        optimizer=chosen,
        master_weights=scheme == "mixed" and chosen != "none",
        accumulates=training and ((job.gradient_accumulation or 1) > 1 or stages > 1),
        sharding=sharding,
        replicas=job.world_size // ((job.tensor_parallel or 1) * stages),
        offload=job.offload,
        # https://github.com/deepspeedai/DeepSpeed/blob/v0.18.3/deepspeed/runtime/zero/stage_1_and_2.py
        clones_shard=not is_before(versions.get("deepspeed"), (0, 18, 3)),
    )
    if job.lora and not job.lora.targets:
        notes.assumptions.append("lora targets " + " and ".join(_LORA_TARGETS))
    return Plan(
        job=job,
        notes=notes,
        versions=versions,
        training=training,
        scheme=scheme,
        width=width,
        placement=placement,
        lora_targets=(job.lora.targets or _LORA_TARGETS) if job.lora else (),
    )


def _sharding(job: Job, training: bool, notes: Notes) -> Sharding | None:
    if job.offload:
        return notes.default(
            "sharding", job.sharding, "zero3" if "parameters" in job.offload else "zero2", "to offload"
        )
    if job.gpus is None:
        notes.assumptions.append("gpus 1")
    if job.world_size == (job.tensor_parallel or 1) * (job.pipeline_parallel or 1):
        # Trainer and Accelerate do not wrap a lone process in DDP.
        return None if job.sharding == "ddp" else job.sharding
    if not training and job.sharding not in ("zero3", "fsdp"):
        notes.assumptions.append("each GPU, or each tensor- or pipeline-parallel group, holds a whole model")
        return None
    return notes.default("sharding", job.sharding, "ddp")


def _precision(job: Job, stored_type: str | None, training: bool, sharding: Sharding | None, notes: Notes) -> str:
    """Returns `fp32`, a scheme with a 16-bit type such as `amp-bf16`, or nothing to leave the model's own types."""
    stored = _SHORT_TYPES.get(stored_type or "")
    precision: str | None = job.precision
    if precision is None and stored_type is None:
        notes.assumptions.append("precision as the model's code or file gives it")
        return ""
    if precision is None:
        why = "" if training else "as in the config" if stored else "since the config names no type"
        precision = notes.default("precision", None, "fp32" if training else stored or "fp32", why)
    scheme, _, width = precision.rpartition("-")
    # DeepSpeed casts adapters to the model's type, and treats them like any weight.
    trains_weights = training and (not job.lora or sharding in DEEPSPEED)
    if scheme == "pure" and trains_weights and sharding in DEEPSPEED:
        notes.assumptions.append(
            f"precision {precision} is taken as mixed-{width}: DeepSpeed keeps an fp32 master copy"
        )
        return f"mixed-{width}"
    if scheme or width == "fp32":
        return precision
    if not trains_weights:
        return f"pure-{width}"
    scheme = "amp" if sharding in (None, "ddp") else "mixed"
    notes.assumptions.append(f"precision {precision} is taken as {scheme}-{width}: {_SCHEMES[scheme]}")
    return f"{scheme}-{width}"


def _versions(job: Job, notes: Notes) -> dict[str, str]:
    wanted = [name for name in _LIBRARIES if name not in job.versions]
    found = {**installed_versions(job.python, wanted)} if job.python else {}
    if found := {name: version for name, version in found.items() if name not in job.versions}:
        notes.assumptions.append(f"versions from {job.python}: " + ", ".join(map(" ".join, found.items())))
    return found | job.versions
