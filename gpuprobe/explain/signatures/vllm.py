"""vLLM."""

from __future__ import annotations

import re

from gpuprobe.explain.causes import MEMORY, NEIGHBOUR, POOL
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, says
from gpuprobe.explain.signatures.requests import LARGEST_OVERHEAD
from gpuprobe.units import GIB, format_size

_LARGER_POOL = "raise --gpu-memory-utilization, quantize the model, or add GPUs with --tensor-parallel-size."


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


SIGNATURES = (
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
            Weight.STATED,
            (MEMORY, POOL),
            "vLLM found its share of the card free and made its cache, and that left too little for warming up.",
            "Lower --max-num-seqs or --gpu-memory-utilization.",
        ),
        "out of memory occurred when warming up",
    ),
    says(
        Finding(Weight.POINTED, (NEIGHBOUR,), "Another process changed the card's free memory while vLLM measured it."),
        r"Error in memory profiling\. Initial free memory",
    ),
)
