"""Linear layers: plain, quantized, and with LoRA adapters."""

from __future__ import annotations

from gpuprobe.estimator.config.builder import Builder, Sizes
from gpuprobe.estimator.config.settings import BITSANDBYTES, NF4
from gpuprobe.estimator.core.autograd import Parameter, Value
from gpuprobe.estimator.core.timeline import ACTIVATIONS
from gpuprobe.job.spec import Quantization

# Weights that share a scale. bitsandbytes' double quantization packs the scales in turn, 256 to a block.
# https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/functional.py
_NF4_BLOCK, _NF4_SCALE_BLOCK = 64, 256
_INT4_GROUP = 128
_FP8_BLOCK = 128 * 128


def stored_sizes(quantization: Quantization, outputs: int, inputs: int) -> Sizes:
    count = outputs * inputs
    if quantization == "int8":
        return count, outputs * 4
    if quantization == "fp8":
        return count, -(-count // _FP8_BLOCK) * 4
    packed, blocks = -(-count // 2), -(-count // _NF4_BLOCK)
    if quantization == "nf4":
        return packed, blocks * 4
    if quantization == "nf4-dq":
        return packed, blocks, -(-blocks // _NF4_SCALE_BLOCK) * 4
    # An fp16 scale and a 4-bit zero for each group. GPTQ also lists each input's group.
    groups = -(-inputs // _INT4_GROUP) * outputs
    return packed, groups * 2, -(-groups // 2), *((inputs * 4,) if quantization == "gptq-int4" else ())


def weight(b: Builder, outputs: int, inputs: int, quantizable: bool = True, itemsize: int = 0) -> Parameter:
    quantization = b.settings.quantization if quantizable else None
    stored = stored_sizes(quantization, outputs, inputs) if quantization else ()
    matrix = b.parameter(outputs, inputs, itemsize=itemsize, stored=stored)
    matrix.quantized_on_load = quantization in BITSANDBYTES
    return matrix


def is_quantized(matrix: Value) -> bool:
    return isinstance(matrix, Parameter) and len(matrix.stored) > 1


def unpacked(b: Builder, count: int) -> Sizes:
    """A quantized weight of `count` elements, as it is unpacked for one product."""
    if b.profile.unpacks_to_fp16 and b.settings.quantization in NF4 and (b.settings.bf16 or b.compute == 4):
        return count * 2, count * b.compute
    return (count * b.compute,)


def product(b: Builder, x: Value, matrix: Parameter, extra: tuple[Value, ...] = (), part: str = ACTIVATIONS) -> Value:
    """x times a weight, whose last two axes are outputs and inputs. `extra` is its bias."""
    outputs, inputs = matrix.shape[-2:]
    count = x.count // inputs * outputs
    if not is_quantized(matrix):
        itemsize = 2 if b.settings.autocast else matrix.itemsize
        x, cast = b.cast(x, itemsize), b.cast(matrix, itemsize)
        return b.op((x, cast, *extra), count, itemsize, b.factors(x, cast), part=part)
    x, quantization = b.cast(x, b.compute), b.settings.quantization
    # Experts are unpacked one at a time.
    scratch = backward = unpacked(b, outputs * inputs)
    if quantization == "int8":
        # The input is rounded to int8 by way of fp16, and the product is summed in int32.
        scratch = x.count * 2, x.count, count * 4
    elif quantization == "fp8":
        scratch = (x.count,)
    elif quantization == "gptq-int4":
        # GPTQ's kernels unpack into one buffer that stays.
        scratch = ()
    saves = (x,) if b.profile.keeps_4bit_inputs and quantization in NF4 else ()
    if saves and x.needs_gradient and b.settings.keeps_graph:
        b.keep_in_graph(x)
    return b.op((x, *extra), count, b.compute, saves, scratch=scratch, backward=backward, part=part)


def linear(
    b: Builder, x: Value, inputs: int, outputs: int, bias: bool = False, *roles: str, itemsize: int = 0
) -> Value:
    """`roles` are the names that LoRA knows it by. A layer with none is not quantized either."""
    matrix = weight(b, outputs, inputs, bool(roles), itemsize)
    result = product(b, x, matrix, (b.parameter(outputs),) if bias else ())
    return adapted(b, x, result, inputs, outputs) if is_target(b, *roles) else result


def is_target(b: Builder, *roles: str) -> bool:
    return b.settings.adapters is not None and not b.settings.adapters.roles.isdisjoint(roles)


def adapted(b: Builder, x: Value, result: Value, inputs: int, outputs: int, experts: int = 1, joined: int = 1) -> Value:
    """result + B(A(dropout(x))) * scaling, in the adapter's type. `joined` layers each have their own A."""
    adapters = b.settings.adapters
    assert adapters is not None
    down = b.parameter(experts, adapters.rank, inputs, itemsize=adapters.itemsize, adapter=True)
    up = b.parameter(experts, outputs, adapters.rank, itemsize=adapters.itemsize, adapter=True)
    for _ in range(joined - 1):
        other = b.parameter(*down.shape, itemsize=adapters.itemsize, adapter=True)
        narrow = product(b, b.dropout(b.cast(x, adapters.itemsize), adapters.dropout), other)
        result = b.op((result, narrow), result.count, result.itemsize, (narrow,), passes_gradient=True)
    x = b.cast(x, adapters.itemsize)
    change = b.scale(product(b, product(b, b.dropout(x, adapters.dropout), down), up))
    total = b.cast(b.add(result, change), result.itemsize)
    b.hold(x)
    return total


def adapted_qkv(b: Builder, x: Value, result: Value, widths: tuple[int, ...]) -> Value:
    """LitGPT adapts some of a fused layer's q, k and v, and scatters the change into zeros, which saves it."""
    adapters = b.settings.adapters
    assert adapters is not None
    hidden = b.architecture.hidden
    chosen = [width for role, width in zip("qkv", widths, strict=True) if role in adapters.roles]
    down = b.parameter(adapters.rank * len(chosen), hidden, adapter=True)
    up = b.parameter(sum(chosen), adapters.rank, adapter=True)
    narrow = product(b, b.dropout(x, adapters.dropout), down)
    change = b.op((narrow, up), x.count // hidden * sum(chosen), narrow.itemsize, (narrow,))
    if len(chosen) < len(widths):
        change = b.op((change,), result.count, change.itemsize, (change,), scratch=(result.nbytes,))
    return b.add(result, b.scale(change))
