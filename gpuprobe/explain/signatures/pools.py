"""TensorFlow, JAX and ONNX Runtime, which serve tensors from a pool that they take from the card."""

from __future__ import annotations

from gpuprobe.explain.causes import BUG, FRAGMENTS, HOST, MEMORY, NEIGHBOUR, POOL
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, context, present, says
from gpuprobe.explain.signatures.requests import LARGEST_OVERHEAD, NO_HOLDER_SHOWN, PLAUSIBLY_WHOLE, impossible, refused
from gpuprobe.units import GIB, format_size

# No card in use is this small, so a smaller pool was capped, or got what someone else had left.
SMALLEST_WHOLE_POOL = GIB

CARD_AT_START = context(r"total Memory: {total} .{0,100}? free Memory: {free}")
POOL_SIZE = context(
    r"device:GPU:\d+ with {pool} memory",
    r"XLA backend (?:allocating|will use up to) {pool} on device",
)
_POOL_STATE = context(r"Limit: {#pool} ~ InUse: {#used}")
_TENSORFLOW_OR_JAX = context(
    r"tensorflow[/\\.](?:core|stream_executor|compiler|python|tsl)",
    "external/(?:local_)?xla",
    "(?:Xla|Jax)RuntimeError",
    "jaxlib",
    r"jax[/.]_src",
)


def pool_user(log: Log) -> Hit | None:
    """A line that shows TensorFlow or JAX at work."""
    return log.last(POOL_SIZE) or log.last(_TENSORFLOW_OR_JAX)


def taken_at_start(log: Log) -> Finding | None:
    """The finding when TensorFlow reported a card that was mostly taken before it began."""
    if not (card := log.last(CARD_AT_START)):
        return None
    total, free = card.figures["total"], card.figures["free"]
    if free > total / 2 or total - free < LARGEST_OVERHEAD:
        return None
    meaning = f"Only {format_size(free)} of {format_size(total)} was free when TensorFlow started."
    return Finding(
        Weight.DECISIVE if free < total / 4 else Weight.MEASURED, (NEIGHBOUR, MEMORY), meaning, None, (card,)
    )


def _pool_exhausted(hit: Hit, log: Log) -> Finding:
    request = hit.figures.get("request")
    if finding := impossible(request or 0) or taken_at_start(log):
        return finding
    asked = f"a request for {format_size(request)}" if request else "a tensor"
    state = log.last(_POOL_STATE) or log.last(POOL_SIZE)
    if not state and hit.squeezed.startswith(("oomwhen", "allocator(gpu", "]ranout", "ranout")):
        return Finding(
            Weight.POINTED, (MEMORY, NEIGHBOUR, POOL), f"The GPU pool had no room for {asked}. {NO_HOLDER_SHOWN}"
        )
    if not state:
        meaning = f"The framework had no room for {asked}. The log does not say how large its pool was."
        step = "Lower the batch size. JAX takes 75% of the card unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."
        return Finding(Weight.POINTED, (MEMORY, POOL, FRAGMENTS, NEIGHBOUR), meaning, step)
    pool, used = state.figures["pool"], state.figures.get("used")
    meaning = f"The framework's pool of {format_size(pool)} had no room for {asked}"
    meaning += "." if used is None else f", with {format_size(used)} in use."
    if pool < SMALLEST_WHOLE_POOL:
        meaning += " A pool that small was capped, or got what another process had left."
        return Finding(Weight.MEASURED, (NEIGHBOUR, POOL, MEMORY), meaning, support=(state,))
    if request and used is not None and pool - used > max(request, pool / 5):
        step = "Set TF_GPU_ALLOCATOR=cuda_malloc_async (JAX: XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async)."
        meaning += " The rest was in smaller pieces, or the pool could not grow to its limit."
        return Finding(Weight.MEASURED, (FRAGMENTS, NEIGHBOUR, MEMORY), meaning, step, (state,))
    card = log.last(CARD_AT_START)
    if card and pool < card.figures["free"] / 2:
        meaning += f" It was capped: {format_size(card.figures['free'])} was free."
        step = "Raise per_process_gpu_memory_fraction or memory_limit, or lower the batch size."
        return Finding(Weight.MEASURED, (POOL, MEMORY), meaning, step, (state, card))
    weight = Weight.STATED if card or pool >= PLAUSIBLY_WHOLE else Weight.MEASURED
    return Finding(weight, (MEMORY, NEIGHBOUR, POOL), meaning, support=present(state, card))


def _pool_not_granted(hit: Hit, log: Log) -> Finding:
    meaning = (
        f"The driver refused {format_size(hit.figures['request'])} for the framework's pool. "
        "The framework then tries for less, so this alone need not end a job."
    )
    return taken_at_start(log) or Finding(Weight.VAGUE, (NEIGHBOUR, POOL, MEMORY), meaning)


def _arena_refused(hit: Hit, log: Log) -> Finding:
    finding = refused("ONNX Runtime's arena", hit.figures["request"])
    if finding.weight > Weight.POINTED:
        return finding
    step = (
        "Lower the batch or input size, and set arena_extend_strategy to kSameAsRequested so that the arena grows less."
    )
    meaning = f"{finding.meaning} The CPU provider's arena fails in the same words."
    return Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, FRAGMENTS, HOST), meaning, step)


def _arena_capped(hit: Hit, log: Log) -> Finding:
    left, request = hit.figures["left"], hit.figures["request"]
    meaning = f"ONNX Runtime's arena had {format_size(left)} left under its cap, and {format_size(request)} was asked."
    step = "Raise gpu_mem_limit (the arena's max_mem), or lower the batch or input size."
    return impossible(request) or Finding(Weight.MEASURED, (POOL, MEMORY, FRAGMENTS), meaning, step)


SIGNATURES = (
    CARD_AT_START,
    POOL_SIZE,
    _POOL_STATE,
    _TENSORFLOW_OR_JAX,
    says(
        _pool_exhausted,
        # A size followed by "with freed_by_count" or "The caller" is a workspace that the caller can do without.
        r"Allocator \(GPU_?\d+_bfc\) ran out of memory trying to allocate {request}(?!with freed|\. The caller)",
        r"\] Ran out of memory trying to allocate {request}\. See logs",
        r"^Ran out of memory trying to allocate {request}\. See logs",
        r"Out of memory while trying to allocate {request}",
        r"Failed to allocate request for {request} ~ on device ordinal",
        r"OOM when allocating tensor (?:with|of) shape(?!.{0,200}device:CPU)",
        r"ResourceExhaustedError: ~ failed to allocate memory",
        r"RESOURCE_EXHAUSTED: Out of memory",
        "Dst tensor is not initialized",
    ),
    says(
        Finding(Weight.ECHO, (MEMORY,), "TensorFlow found no room for a workspace, and went on with a slower method."),
        "The caller indicates that this is not a failure",
    ),
    says(
        Finding(Weight.DECISIVE, (HOST,), "TensorFlow could not allocate a tensor in the host's RAM."),
        r"OOM when allocating tensor with shape ~ device:CPU:\d+ by allocator",
    ),
    says(
        Finding(Weight.POINTED, (HOST, BUG), "TensorFlow could not get RAM, or pinned RAM, from the host."),
        r"Allocator \((?:cpu|mklcpu|(?:cuda|gpu)_host_bfc)\) ran out of memory",
        "could not allocate pinned host memory",
        "bytes on host: CUDA_ERROR_OUT_OF_MEMORY",
    ),
    says(
        _pool_not_granted,
        r"failed to allocate [\d.]+[KMGT]?(?:i?B)? \({request}\) from device",
    ),
    says(_arena_refused, "Failed to allocate memory for requested buffer of size {#request}"),
    says(_arena_capped, "Available memory of {#left} is smaller than requested bytes of {#request}"),
)
