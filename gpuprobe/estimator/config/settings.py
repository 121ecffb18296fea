"""A plan applied to one transformer: its quantization, attention, loss and adapters."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.lora_targets import roles_of
from gpuprobe.estimator.config.profiles import Profile
from gpuprobe.estimator.core.attention import choose_attention
from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.estimator.core.states import Placement
from gpuprobe.job.spec import Attention, Loss, Quantization

NF4 = ("nf4", "nf4-dq")
BITSANDBYTES = ("int8", *NF4)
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
    # Whether a full-sized step's autograd graph is alive during the next forward pass.
    keeps_graph: bool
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


def settings_of(plan: Plan, a: Architecture, config: Config, profile: Profile) -> Settings:
    itemsize = 4 if plan.scheme in ("", "amp") else 2
    _check_split(plan, a)
    quantization, checkpointing = _quantization(plan, a, config, profile), bool(plan.job.gradient_checkpointing)
    placement = replace(
        plan.placement,
        loads_whole=bool(quantization) and _loads_whole(plan, profile),
        reentrant=checkpointing and profile.name == "transformers" and plan.before("transformers", (5,)),
    )
    # A checkpoint's graph goes with its recomputation, and a pipeline's with its pass.
    keeps_graph = not (checkpointing or profile.early_litgpt) and (plan.job.pipeline_parallel or 1) == 1
    return Settings(
        profile=profile,
        training=plan.training,
        itemsize=itemsize,
        bf16=plan.width == "bf16",
        autocast=plan.scheme == "amp",
        quantization=quantization,
        attention=_attention(plan, a, config),
        loss=_loss(plan, a) if plan.training else "none",
        checkpointing=checkpointing,
        keeps_graph=keeps_graph,
        adapters=_adapters(plan, a, profile, itemsize),
        tensor_parallel=plan.job.tensor_parallel or 1,
        placement=placement,
    )


def _loads_whole(plan: Plan, profile: Profile) -> bool:
    """Whether a quantized model is whole on each card before it is sharded.

    transformers does not build one under zero.Init. For FSDP, it moved each weight back to the host until release 5.
    https://github.com/huggingface/transformers/blob/v4.57.1/src/transformers/modeling_utils.py#L779
    """
    recipe = plan.job.recipe
    if plan.placement.sharding != "fsdp":
        return plan.placement.sharding == "zero3"
    if profile.name != "transformers" or plan.before("transformers", (5,)) or (recipe and recipe.loads_on_host):
        return False
    if recipe or "transformers" in plan.versions:
        return True
    plan.notes.assumptions.append(
        "the model is sharded as it loads; transformers 5 first puts it whole on each GPU, so give `versions` for that"
    )
    return False


def _quantization(plan: Plan, a: Architecture, config: Config, profile: Profile) -> Quantization | None:
    job = plan.job
    quantization = job.quantization or _stored_quantization(plan, config.section("quantization_config"))
    if quantization == "fp8" and plan.training and not job.lora:
        plan.notes.unmodelled.append("training in fp8")
        return None
    if quantization and plan.training and not job.lora:
        raise job.error("model", f"its {quantization} weights cannot be trained; add `lora`, or `task: infer`")
    if quantization in BITSANDBYTES and a.experts and profile.stacks_experts:
        plan.notes.assumptions.append(
            "the experts stay unquantized: from transformers 5, bitsandbytes passes over them"
        )
    return quantization


def _stored_quantization(plan: Plan, stored: Config) -> Quantization | None:
    method = stored.word("quant_method").lower()
    found = _QUANTIZATION_METHODS.get(method)
    if stored.flag("load_in_4bit"):
        found = "nf4-dq" if stored.flag("bnb_4bit_use_double_quant") else "nf4"
    elif stored.flag("load_in_8bit"):
        found = "int8"
    elif found in ("gptq-int4", "awq-int4"):
        has_small_groups = 0 < stored.size("group_size", 128, least=-1) < 128
        found = None if stored.size("bits", 4) != 4 or has_small_groups else found
    if found is None:
        if stored.fields or stored.overrides:
            plan.notes.unmodelled.append(f"the config's quantization_config ({method[:40] or 'no method'})")
        return None
    skipped = [*stored.items("modules_to_not_convert"), *stored.items("llm_int8_skip_modules")]
    if any("proj" in str(name) or "mlp" in str(name) for name in skipped):
        plan.notes.left_out("layers that the config's quantization_config leaves unquantized")
    return plan.notes.default("quantization", None, found, "as in the config")


def _attention(plan: Plan, a: Architecture, config: Config) -> Attention:
    usual: Attention = "eager" if a.sdpa_since is None or plan.before("transformers", a.sdpa_since) else "sdpa"
    chosen = choose_attention(plan, config.word("attn_implementation|_attn_implementation"), usual) or usual
    if (chosen == "flash" and not a.has_flash) or (chosen == "sdpa" and a.sdpa_since is None):
        plan.notes.assumptions.append(f"attention {usual}, since transformers has no {chosen} for this family")
        return usual
    return chosen


def _loss(plan: Plan, a: Architecture) -> Loss:
    if a.head == "none":
        plan.notes.assumptions.append("the model has no head, so the loss is the sum of its output")
        return "none"
    return plan.notes.default("loss", plan.job.loss, "full")


def _adapters(plan: Plan, a: Architecture, profile: Profile, itemsize: int) -> Adapters | None:
    if (lora := plan.job.lora) is None:
        return None
    if profile.fp32_adapters:
        itemsize = 4
        plan.notes.assumptions.append("the adapters are in fp32, as PEFT makes them")
    roles = roles_of(plan, a)
    return Adapters(rank=lora.rank, roles=roles, dropout=bool(lora.dropout), itemsize=itemsize)


def _check_split(plan: Plan, a: Architecture) -> None:
    job = plan.job
    tensor_parallel, stages = job.tensor_parallel or 1, job.pipeline_parallel or 1
    if a.heads % tensor_parallel or (a.kv_heads % tensor_parallel and tensor_parallel % a.kv_heads):
        heads = f"{a.heads} attention heads and {a.kv_heads} key-value heads"
        raise job.error("tensor_parallel", f"{heads} cannot be split over {tensor_parallel} GPUs")
    if stages > a.layers:
        raise job.error("pipeline_parallel", f"{a.layers} layers cannot fill {stages} stages")
    if stages > 1 and a.body == "encoder-decoder":
        plan.notes.unmodelled.append("pipeline_parallel for an encoder-decoder model")
