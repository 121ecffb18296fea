"""vLLM and llama.cpp."""

from __future__ import annotations

import re

from gpuprobe.explain.causes import BUFFER, HOST, MEMORY, NEIGHBOUR, POOL
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, context, says
from gpuprobe.explain.signatures.requests import LARGEST_OVERHEAD, PLAUSIBLY_WHOLE, impossible, refused
from gpuprobe.units import GIB, format_size

# The least that Vulkan lets a driver give as its largest allocation.
SMALLEST_VULKAN_LIMIT = GIB

_LARGER_POOL = "raise --gpu-memory-utilization, quantize the model, or add GPUs with --tensor-parallel-size."
_SMALLER_LOAD = "Offload fewer layers (-ngl), shorten the context (-c), or use a smaller quantization."
_NO_RAM = Finding(
    Weight.STATED,
    (HOST,),
    "The host had too little RAM for the model.",
    "Shorten the context (-c), use a smaller quantization, or offload more layers to the GPU (-ngl).",
)

_FREE_AT_START = context(r"using device \w+ \(~\) - {free} free")


def _share_not_free(hit: Hit, log: Log) -> Finding | None:
    if not (sizes := re.search(r"\((\d+(?:\.\d+)?)/(\d+(?:\.\d+)?)gib", hit.squeezed.replace("\n", ""))):
        return None
    free, total = (round(float(size) * GIB) for size in sizes.groups())
    meaning = (
        f"vLLM takes {format_size(hit.figures['share'])} of {format_size(total)} at start, "
        f"but only {format_size(free)} was free."
    )
    lower = f"--gpu-memory-utilization to {max(0, 100 * free // max(total, 1) - 1) / 100:.2f} or less"
    if total - free <= LARGEST_OVERHEAD:
        return Finding(Weight.MEASURED, (POOL, NEIGHBOUR), meaning, f"Set {lower}.")
    meaning += f" Other processes held about {format_size(total - free)}."
    step = f"Find the holder with `gpuprobe devices`, or share the card: set {lower}."
    return Finding(Weight.DECISIVE if free < 0.75 * total else Weight.MEASURED, (NEIGHBOUR, POOL), meaning, step)


def _cache_too_small(hit: Hit, log: Log) -> Finding:
    found = hit.figures
    if "length" in found:
        meaning = f"vLLM's KV cache holds {found['fit']:,} tokens, and one sequence may have {found['length']:,}."
    else:
        meaning = (
            f"One sequence of full length needs {format_size(found['needed'])} of KV cache, "
            f"and the model leaves {format_size(found['left'])} of vLLM's share."
        )
    shorter = f"Set --max-model-len to {found['fit']} or less" if "fit" in found else "Lower --max-model-len"
    return Finding(Weight.STATED, (MEMORY, POOL, NEIGHBOUR), meaning, f"{shorter}; or {_LARGER_POOL}")


def _buffer_refused(hit: Hit, log: Log) -> Finding:
    request, start = hit.figures["request"], log.last(_FREE_AT_START)
    if not start:
        return refused("llama.cpp", request, _SMALLER_LOAD)
    meaning = f"llama.cpp was refused {format_size(request)}; {format_size(start.figures['free'])} was free at start."
    weight = Weight.STATED if start.figures["free"] >= PLAUSIBLY_WHOLE else Weight.POINTED
    return impossible(request) or Finding(weight, (MEMORY, NEIGHBOUR), meaning, _SMALLER_LOAD, (start,))


def _vulkan_refused(hit: Hit, log: Log) -> Finding:
    request = hit.figures["request"]
    if request < SMALLEST_VULKAN_LIMIT:
        return refused("Vulkan", request, _SMALLER_LOAD)
    meaning = f"Vulkan refused one buffer of {format_size(request)}. Drivers allow 1 to 4 GiB, whatever is free."
    return Finding(Weight.POINTED, (MEMORY, BUFFER, NEIGHBOUR), meaning, _SMALLER_LOAD)


SIGNATURES = (
    _FREE_AT_START,
    says(
        _share_not_free,
        r"Free memory on device [\w:]* \([\d./\n]{3,24} GiB\) on startup is less than desired GPU memory utilization "
        r"\([\d.\n]+, {share}\)",
    ),
    says(
        _cache_too_small,
        r"max seq len \({#length}\) is larger than the maximum number of tokens that can be stored in KV cache "
        r"\({#fit}\)",
        r"{needed} KV cache is needed, which is larger than the available KV cache memory \({left}\)"
        r"(?:\. Based on the available memory, the estimated maximum model length is {#fit})?",
    ),
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL, NEIGHBOUR),
            "The model's weights and activations fill vLLM's share of the card, and leave nothing for the KV cache.",
            f"Lower --max-num-seqs or --max-model-len; or {_LARGER_POOL}",
        ),
        "No available memory for the cache blocks",
    ),
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL),
            "vLLM's pool left too little of the card for warming up.",
            "Lower --max-num-seqs or --gpu-memory-utilization.",
        ),
        "out of memory occurred when warming up",
    ),
    says(
        Finding(Weight.POINTED, (NEIGHBOUR,), "Another process changed the card's free memory while vLLM measured it."),
        r"Error in memory profiling\. Initial free memory",
    ),
    says(_buffer_refused, r"allocating {request} on device [\d:]* (?:cuda|hip)Malloc failed"),
    says(_vulkan_refused, "Device memory allocation of size {#request} failed"),
    says(
        Finding(
            Weight.DECISIVE,
            (BUFFER,),
            "One buffer is larger than this Vulkan device allows, however much memory is free.",
            "Lower the micro-batch (-ub) or the context (-c), or turn on flash attention (-fa).",
        ),
        "Requested buffer size exceeds device (?:memory allocation|buffer size) limit",
    ),
    says(
        Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, BUFFER), "The device had no memory for a buffer.", _SMALLER_LOAD),
        r"(?:failed|unable) to allocate (?:CUDA|ROCm|Vulkan|SYCL|Metal)\d* buffer",
        "ErrorOutOfDeviceMemory",
        "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    ),
    says(
        _NO_RAM,
        r"(?:failed|unable) to allocate CPU\w{0,10} buffer",
        "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate",
    ),
    # Pinning can fail with RAM to spare, and Ollama's figure is its own forecast.
    says(
        _NO_RAM._replace(weight=Weight.POINTED),
        r"(?:failed|unable) to allocate \w{3,8}_Host buffer",
        "model requires more system memory",
    ),
)
