"""A job's keys for one transformer, with every default applied and written down."""

from __future__ import annotations

from typing import TypeVar, get_args

from msgspec import Struct

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.fields import Config
from gpuprobe.estimator.config.profiles import Profile, release
from gpuprobe.estimator.core.lora_targets import DEFAULT_TARGETS, roles_of
from gpuprobe.estimator.core.precision import SHORT_NAMES, in_full
from gpuprobe.estimator.core.states import Placement, offloading_stage
from gpuprobe.job.spec import Attention, Job, Loss, Optimizer, Quantization, Sharding

T = TypeVar("T", bound=str)

_QUANTIZATION_METHODS: dict[str, Quantization] = {"gptq": "gptq-int4", "awq": "awq-int4", "fp8": "fp8"}


class Adapters(Struct, frozen=True, kw_only=True):
    rank: int
    roles: frozenset[str]
    dropout: bool
    itemsize: int


class Settings(Struct, frozen=True, kw_only=True):
    profile: Profile
    training: bool
    itemsize: int
    bf16: bool
    autocast: bool
    quantization: Quantization | None
    attention: Attention
    loss: Loss
    checkpointing: bool
    adapters: Adapters | None
    tensor_parallel: int
    placement: Placement
    # Such a card has no flash kernel, and no fused attention at all in bf16.
    before_ampere: bool = False

    def fuses_attention(self, shared_keys: bool) -> bool:
        """Whether sdpa has a kernel that keeps no scores."""
        if self.before_ampere and self.bf16:
            return False
        has_flash = (self.autocast or self.itemsize == 2) and not self.before_ampere
        return has_flash or not shared_keys or self.profile.always_fuses_shared_kv


class Resolver:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.assumptions: list[str] = []
        self.unmodelled: list[str] = []

    def default(self, key: str, given: T | None, value: T, why: str = "") -> T:
        if given is None:
            self.assumptions.append(f"{key} {value}" + (f", {why}" if why else ""))
        return given or value

    def settings(self, a: Architecture, config: Config, profile: Profile, versions: dict[str, str]) -> Settings:
        job = self.job
        training = self.default("task", job.task, "infer" if profile.name == "vllm" else "train") == "train"
        sharding = self._sharding(training)
        mode, _, half = self._precision(config, training, sharding).rpartition("-")
        itemsize = 4 if mode in ("", "amp") else 2
        optimizer: Optimizer = self.default("optimizer", job.optimizer, "adamw") if training else "none"
        master_weights = training and mode == "mixed" and optimizer != "none"
        # FSDP flattens adapters with the weights beside them, so they keep the weights' type.
        fp32_adapters = profile.fp32_adapters and not master_weights and sharding != "fsdp"
        tensor_parallel, stages = job.tensor_parallel or 1, job.pipeline_parallel or 1
        self._check_split(a, tensor_parallel, stages)
        return Settings(
            profile=profile,
            training=training,
            itemsize=itemsize,
            bf16=half == "bf16",
            autocast=mode == "amp",
            quantization=self._quantization(a, config, profile, training),
            attention=self._attention(a, config, profile, versions, sixteen_bit=half != "fp32"),
            loss=self._loss(a) if training else "none",
            checkpointing=bool(job.gradient_checkpointing),
            adapters=self._adapters(a, profile, 4 if fp32_adapters else itemsize),
            tensor_parallel=tensor_parallel,
            placement=Placement(
                optimizer=optimizer,
                master_weights=master_weights,
                accumulates=training and ((job.gradient_accumulation or 1) > 1 or stages > 1),
                sharding=sharding,
                replicas=job.world_size // (tensor_parallel * stages),
                offload=job.offload,
            ),
        )

    def _sharding(self, training: bool) -> Sharding | None:
        job = self.job
        if job.offload:
            return self.default("sharding", job.sharding, offloading_stage(job.offload), "to offload")
        if job.gpus is None:
            self.assumptions.append("gpus 1")
        if job.world_size == (job.tensor_parallel or 1) * (job.pipeline_parallel or 1):
            return None if job.sharding == "ddp" else job.sharding
        if not training and job.sharding not in ("zero3", "fsdp"):
            self.assumptions.append("each GPU, or each tensor- or pipeline-parallel group, holds a whole model")
            return None
        return self.default("sharding", job.sharding, "ddp")

    def _precision(self, config: Config, training: bool, sharding: Sharding | None) -> str:
        precision: str | None = self.job.precision
        if precision is None and training:
            precision = self.default("precision", None, "fp32")
        elif precision is None:
            stored = config.word("dtype") or config.word("torch_dtype")
            why = "as in the config" if stored in SHORT_NAMES else "since the config names no type"
            precision = self.default("precision", None, SHORT_NAMES.get(stored, "fp32"), why)
        return in_full(precision, self.job, training, sharding, self.assumptions)

    def _quantization(self, a: Architecture, config: Config, profile: Profile, training: bool) -> Quantization | None:
        quantization = self.job.quantization or self._stored_quantization(config.section("quantization_config"))
        if quantization == "fp8" and training and not self.job.lora:
            self.unmodelled.append("training in fp8")
            return None
        if quantization and training and not self.job.lora:
            raise self.job.error("model", f"its {quantization} weights cannot be trained; add `lora`, or `task: infer`")
        if quantization in ("int8", "nf4", "nf4-dq") and a.experts and profile.stacks_experts:
            self.assumptions.append("the experts stay unquantized: from transformers 5, bitsandbytes passes over them")
        return quantization

    def _stored_quantization(self, stored: Config) -> Quantization | None:
        method = stored.word("quant_method").lower()
        found = _QUANTIZATION_METHODS.get(method)
        if stored.flag("load_in_4bit"):
            found = "nf4-dq" if stored.flag("bnb_4bit_use_double_quant") else "nf4"
        elif stored.flag("load_in_8bit"):
            found = "int8"
        elif found in ("gptq-int4", "awq-int4") and (stored.size("bits", 4) != 4 or self._has_small_groups(stored)):
            found = None
        if found is None and (stored.fields or stored.overrides):
            self.unmodelled.append(f"the config's quantization_config ({method[:40] or 'no method'})")
        elif found and any(stored.items(key) for key in ("modules_to_not_convert", "llm_int8_skip_modules")):
            skipped = [*stored.items("modules_to_not_convert"), *stored.items("llm_int8_skip_modules")]
            if any("proj" in str(name) or "mlp" in str(name) for name in skipped):
                self.unmodelled.append("layers that the config's quantization_config leaves unquantized")
        return self.default("quantization", None, found, "as in the config") if found else None

    @staticmethod
    def _has_small_groups(stored: Config) -> bool:
        return 0 < stored.size("group_size", 128, least=-1) < 128

    def _attention(
        self, a: Architecture, config: Config, profile: Profile, versions: dict[str, str], sixteen_bit: bool
    ) -> Attention:
        job = self.job
        if profile.name == "vllm":
            if job.attention not in (None, "flash"):
                self.assumptions.append(f"attention {job.attention} is not used: vLLM has its own paged kernel")
            return "flash"
        has_sdpa = a.sdpa_since is not None and release(versions, "transformers") >= a.sdpa_since
        usual: Attention = "sdpa" if has_sdpa else "eager"
        named = config.word("attn_implementation|_attn_implementation")
        stored = next((kind for kind in get_args(Attention) if kind in named), None)
        if named and not stored and not job.attention:
            self.unmodelled.append(f"attn_implementation {named[:40]}")
        why = "as in the config" if stored else "this family's default"
        attention: Attention = self.default("attention", job.attention, stored or usual, why)
        if attention == "flash" and not sixteen_bit:
            self.assumptions.append("attention sdpa, since flash attention has no fp32 kernel")
            attention = "sdpa"
        if (attention == "flash" and not a.has_flash) or (attention == "sdpa" and a.sdpa_since is None):
            self.assumptions.append(f"attention eager, since transformers has no {attention} attention for this family")
            return "eager"
        return attention

    def _loss(self, a: Architecture) -> Loss:
        if a.head == "none":
            self.assumptions.append("the model has no head, so the loss is the sum of its output")
            return "none"
        return self.default("loss", self.job.loss, "full")

    def _adapters(self, a: Architecture, profile: Profile, itemsize: int) -> Adapters | None:
        lora = self.job.lora
        if lora is None:
            return None
        if lora.targets is None:
            self.assumptions.append("lora targets " + " and ".join(DEFAULT_TARGETS))
        if itemsize == 4 and profile.name == "transformers":
            self.assumptions.append("the adapters are in fp32, as PEFT makes them")
        roles = roles_of(self.job, a, lora.targets or DEFAULT_TARGETS, self.unmodelled)
        return Adapters(rank=lora.rank, roles=roles, dropout=bool(lora.dropout), itemsize=itemsize)

    def _check_split(self, a: Architecture, tensor_parallel: int, stages: int) -> None:
        if a.heads % tensor_parallel or (a.kv_heads % tensor_parallel and tensor_parallel % a.kv_heads):
            heads = f"{a.heads} attention heads and {a.kv_heads} key-value heads"
            raise self.job.error("tensor_parallel", f"{heads} cannot be split over {tensor_parallel} GPUs")
        if stages > a.layers:
            raise self.job.error("pipeline_parallel", f"{a.layers} layers cannot fill {stages} stages")
        if stages > 1 and a.body == "encoder-decoder":
            self.unmodelled.append("pipeline_parallel for an encoder-decoder model")
