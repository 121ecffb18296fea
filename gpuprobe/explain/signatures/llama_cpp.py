"""llama.cpp, and Ollama, which passes on its messages but has settings of its own."""

from __future__ import annotations

from collections.abc import Callable

from gpuprobe.explain.causes import BUFFER, HOST, MEMORY, NEIGHBOUR
from gpuprobe.explain.findings import Finding, Hit, Log, Signature, Weight, context, says
from gpuprobe.explain.signatures.requests import PLAUSIBLY_WHOLE, impossible, refused
from gpuprobe.units import GIB, format_size

# The least that Vulkan lets a driver give as its largest allocation.
SMALLEST_VULKAN_LIMIT = GIB

_SMALLER_LOAD = "Offload fewer layers (-ngl), shorten the context (-c), or use a smaller quantization."
_LESS_ON_THE_HOST = "Shorten the context (-c), use a smaller quantization, or offload more layers to the GPU (-ngl)."
_SMALLER_BUFFERS = "Lower the micro-batch (-ub) or the context (-c), or turn on flash attention (-fa)."
_IN_OLLAMA = {
    _SMALLER_LOAD: "Lower the model's num_ctx (or OLLAMA_CONTEXT_LENGTH), num_gpu or OLLAMA_NUM_PARALLEL, or pull a "
    "smaller quantization. `ollama ps` shows what else is loaded.",
    _LESS_ON_THE_HOST: "Lower the model's num_ctx (or OLLAMA_CONTEXT_LENGTH) or OLLAMA_NUM_PARALLEL, or pull a smaller "
    "quantization.",
    _SMALLER_BUFFERS: "Lower the model's num_batch or num_ctx, or set OLLAMA_FLASH_ATTENTION=1.",
}
_NO_RAM = Finding(Weight.STATED, (HOST,), "The host had too little RAM for the model.", _LESS_ON_THE_HOST)

_FREE_AT_START = context(r"using device \w+ \(~\) - {free} free")
_OLLAMA = context("ollama", "llama runner", r"source=\w+\.go", "model requires more (?:system )?memory")


def _says(verdict: Finding | Callable[[Hit, Log], Finding], *wordings: str) -> Signature:
    """A signature whose advice is in Ollama's settings when the log is Ollama's."""

    def in_own_settings(hit: Hit, log: Log) -> Finding:
        finding = verdict(hit, log) if callable(verdict) else verdict
        return finding._replace(step=_IN_OLLAMA.get(finding.step or "", finding.step)) if log.last(_OLLAMA) else finding

    return says(in_own_settings, *wordings)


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
    _OLLAMA,
    _says(_buffer_refused, r"allocating {request} on device [\d:]* (?:cuda|hip)Malloc failed"),
    _says(_vulkan_refused, "Device memory allocation of size {#request} failed"),
    _says(
        Finding(
            Weight.DECISIVE,
            (BUFFER,),
            "One buffer is larger than this Vulkan device allows, however much memory is free.",
            _SMALLER_BUFFERS,
        ),
        "Requested buffer size exceeds device (?:memory allocation|buffer size) limit",
    ),
    _says(
        Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, BUFFER), "The device had no memory for a buffer.", _SMALLER_LOAD),
        r"(?:failed|unable) to allocate (?:CUDA|ROCm|Vulkan|SYCL|Metal)\d* buffer",
        r"llama runner process has terminated: (?:cudaMalloc failed|(?:CUDA|ROCm) error): out of memory",
        "memory layout cannot be allocated",
        "ErrorOutOfDeviceMemory",
        "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    ),
    _says(
        _NO_RAM,
        r"(?:failed|unable) to allocate CPU\w{0,10} buffer",
        "ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate",
    ),
    # Pinning can fail with RAM to spare, and Ollama's figure is its own forecast.
    _says(
        _NO_RAM._replace(weight=Weight.POINTED),
        r"(?:failed|unable) to allocate \w{3,8}_Host buffer",
        "model requires more system memory",
    ),
)
