"""The feed-forward half of a layer: plain, gated, or a mixture of experts."""

from __future__ import annotations

from gpuprobe.estimator.config.architecture import Experts
from gpuprobe.estimator.config.builder import WEIGHT_COPIES, Builder
from gpuprobe.estimator.config.linear import adapted, is_target, linear, product, stored_sizes
from gpuprobe.estimator.config.pointwise import activation
from gpuprobe.estimator.config.settings import BITSANDBYTES
from gpuprobe.estimator.core.autograd import Parameter, Value


def mlp(b: Builder, x: Value) -> Value:
    a = b.architecture
    width = -(-a.intermediate // b.settings.tensor_parallel)
    if a.fused_gate:
        both = linear(b, x, a.hidden, 2 * width, a.mlp_bias, "gate", "up")
        inner = _gate(b, both)
    elif a.gated:
        gate = activation(b, linear(b, x, a.hidden, width, a.mlp_bias, "gate"))
        inner = b.multiply(gate, linear(b, x, a.hidden, width, a.mlp_bias, "up"))
    else:
        inner = activation(b, linear(b, x, a.hidden, width, a.mlp_bias, "up"))
    # T5 overflows fp16 here, so transformers loads this weight in fp32.
    itemsize = 4 if a.norm == "t5" and not b.settings.bf16 else 0
    inner = b.dropout(inner, a.activation_dropout)
    output = linear(b, inner, width, a.hidden, a.mlp_bias, "down", itemsize=itemsize)
    if a.mlp_is_module:
        b.hold(x)
    return output


def _gate(b: Builder, both: Value) -> Value:
    gate, up = b.split(both, both.count // 2, both.count // 2)
    return b.multiply(activation(b, gate), up)


def mixture(b: Builder, x: Value, experts: Experts) -> Value:
    """Every token goes to the same number of experts, so the sizes do not depend on the routing."""
    hidden = b.architecture.hidden
    width = -(-experts.intermediate // b.settings.tensor_parallel)
    routed = x.count // hidden * experts.per_token
    scores = b.cast(_router(b, x, experts), 4)
    probabilities = b.op((scores,), scores.count, 4, saves_output=True)
    shares = b.op((probabilities,), routed, 4 if experts.fp32_shares else b.compute, keeps=(routed * 8,))
    rows = b.op((x,), routed * hidden, x.itemsize, keeps=(routed * 8, routed * 8))
    inner = _gate(b, _each_expert(b, rows, experts, hidden, 2 * width, "gate", "up"))
    by_expert = _each_expert(b, inner, experts, width, hidden, "down")
    outputs = b.op((by_expert,), by_expert.count, by_expert.itemsize, (by_expert,))
    weighted = (outputs.count * max(shares.itemsize, outputs.itemsize),)
    output = b.op((outputs, shares), x.count, x.itemsize, (outputs, shares), scratch=weighted, backward=weighted)
    b.hold(x, rows)
    return output


def _router(b: Builder, x: Value, experts: Experts) -> Value:
    hidden = b.architecture.hidden
    matrix = b.parameter(experts.count, hidden)
    if not is_target(b, "router"):
        return product(b, x, matrix)
    if not b.profile.stacks_experts:
        return adapted(b, x, product(b, x, matrix), hidden, experts.count)
    x, merged = b.cast(x, b.compute), b.cast(_merged(b, matrix, 1), b.compute)
    return b.op((x, merged), x.count // hidden * experts.count, b.compute, b.factors(x, merged))


def _merged(b: Builder, matrix: Parameter, joined: int) -> Value:
    """PEFT adds the adapters of `joined` fused layers into a copy of a bare weight, which the product then saves."""
    adapters = b.settings.adapters
    assert adapters is not None
    *stack, outputs, inputs = matrix.shape
    factors = tuple(
        b.cast(
            b.parameter(*stack, adapters.rank * joined, side, itemsize=adapters.itemsize, adapter=True), matrix.itemsize
        )
        for side in (inputs, outputs)
    )
    return b.op(factors, matrix.count, matrix.itemsize, factors, part=WEIGHT_COPIES)


def _each_expert(b: Builder, x: Value, experts: Experts, inputs: int, outputs: int, *roles: str) -> Value:
    quantization = b.settings.quantization
    if b.profile.stacks_experts and quantization in BITSANDBYTES:
        quantization = None
    stored = tuple(size * experts.count for size in stored_sizes(quantization, outputs, inputs)) if quantization else ()
    matrix = b.parameter(experts.count, outputs, inputs, stored=stored)
    if quantization or not b.profile.stacks_experts:
        result = product(b, x, matrix)
        return adapted(b, x, result, inputs, outputs, experts.count, len(roles)) if is_target(b, *roles) else result
    merged = _merged(b, matrix, len(roles)) if is_target(b, *roles) else matrix
    # Autocast leaves a grouped product in the weights' type.
    x = b.cast(x, matrix.itemsize)
    return b.op((x, merged), x.count // inputs * outputs, matrix.itemsize, b.factors(x, merged))
