"""The weights of a feed-forward block: one MLP, or a mixture of experts."""

from __future__ import annotations

from gpuprobe.estimator.serving.model.builder import Builder
from gpuprobe.estimator.serving.model.layout import EXPERT_COUNT, uniform_size
from gpuprobe.estimator.serving.model.spec import Experts, Part
from gpuprobe.units import round_up

_WIDTH = "intermediate_size|n_inner|ffn_dim|ffn_hidden_size"
_SHARED_WIDTH = "moe_shared_expert_intermediate_size|shared_expert_intermediate_size|shared_intermediate_size"
_SHARED_COUNT = "n_shared_experts|num_shared_experts|moe_num_shared_experts|num_shared_expert"
_PER_TOKEN = "num_experts_per_tok|num_experts_per_token|experts_per_token|top_k_experts|moe_k|moe_topk|moe_top_k"


def add_mlp(build: Builder) -> None:
    config = build.config
    width = uniform_size(config, f"intermediate_size_mlp|shared_intermediate_size|block_ff_dim|{_WIDTH}", 0)
    if not width and build.family.gated:
        raise config.error(_WIDTH, "is missing")
    width = width or 4 * build.hidden
    if config.flag("block_auto_adjust_ff_dim"):
        scaled = 2 * width // 3 * (config.number("block_ffn_dim_multiplier", 1.0, most=64) or 1)
        width = round_up(max(1, int(scaled)), config.size("block_multiple_of", 256))
    if config.flag("use_double_wide_mlp") and build.index >= build.layers - config.size("num_kv_shared_layers", 0, 0):
        width *= 2
    build.mlp_width = width
    _add_projections(build, build.family.mlp_name, "mlp", width, build.hidden)


def add_experts(build: Builder) -> None:
    config, block = build.config, build.family.mlp_name
    count = uniform_size(config, EXPERT_COUNT, 0)
    width = uniform_size(config, "moe_intermediate_size|expert_intermediate_size", 0) or build.required(_WIDTH)
    build.experts = Experts(count=count, per_token=min(count, uniform_size(config, _PER_TOKEN, 2)), width=width)
    build.vector(f"{block}.gate", count * (build.hidden + build.family.mlp_bias))
    if latent := config.size("moe_latent_size", 0, least=0):
        build.linear(f"{block}.fc1_latent_proj", "repeated", latent, build.hidden)
        build.linear(f"{block}.fc2_latent_proj", "repeated", build.hidden, latent)
    _add_projections(build, f"{block}.experts.0", "experts", width, latent or build.hidden, count)

    always_one = build.name in ("llama4", "hunyuan_v1_moe")
    shared = config.size(_SHARED_WIDTH, width * uniform_size(config, _SHARED_COUNT, always_one), least=0)
    if shared:
        name = "shared_expert" if build.name.startswith(("qwen", "llama4")) else "shared_experts"
        _add_projections(build, f"{block}.{name}", "mlp", shared, build.hidden)
        build.vector(f"{block}.shared_expert_gate", build.hidden * build.name.startswith("qwen"))
    if config.flag("enable_moe_block"):  # Gemma's experts stand beside its MLP.
        add_mlp(build)


def _add_projections(build: Builder, block: str, part: Part, width: int, hidden: int, copies: int = 1) -> None:
    bias = build.config.flag("mlp_bias|use_bias", build.family.mlp_bias)
    inputs = ("gate_proj", "up_proj") if build.family.gated else ("up_proj",)
    for name in inputs:
        build.linear(f"{block}.{name}", part, width, hidden, bias=bias, copies=copies)
    build.linear(f"{block}.down_proj", part, hidden, width, bias=bias, copies=copies)
    if part == "mlp":
        build.holds((len(inputs) + 1) * width)
