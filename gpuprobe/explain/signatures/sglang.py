"""SGLang."""

from __future__ import annotations

from gpuprobe.explain.causes import HOST, MEMORY, NEIGHBOUR, POOL
from gpuprobe.explain.findings import Finding, Weight, says

_LARGER_POOL = "Raise --mem-fraction-static, quantize the model, or add GPUs with --tp-size."

SIGNATURES = (
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL, NEIGHBOUR),
            "The model's weights fill SGLang's share of the free memory, and leave nothing for the KV cache.",
            _LARGER_POOL,
        ),
        r"Not enough memory\. Please try to increase --mem-fraction-static",
        "Loaded weights leave no GPU memory for the KV cache",
        "max_running_request is zero",
    ),
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL, NEIGHBOUR),
            "The model's weights leave too little of SGLang's share for the state of its recurrent layers.",
            f"Lower --max-running-requests. Otherwise: {_LARGER_POOL}",
        ),
        r"Not enough GPU memory for hybrid \(mamba/linear-attention\) state cache",
        r"\(mamba/linear-attention\) state cache is too small",
    ),
    says(
        Finding(
            Weight.STATED,
            (NEIGHBOUR,),
            "SGLang found at least a tenth less memory free on one of its GPUs than on another.",
        ),
        "The memory capacity is unbalanced",
    ),
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL),
            "SGLang's pool left too little of the card for its CUDA graphs.",
            "Lower --mem-fraction-static or --cuda-graph-max-bs, or add --disable-cuda-graph.",
        ),
        r"Capture cuda graph failed: ~ out of memory",
    ),
    says(
        Finding(
            Weight.POINTED,
            (MEMORY, POOL),
            "SGLang's KV cache had no room for the running requests.",
            "Lower --max-running-requests or --chunked-prefill-size, or raise --mem-fraction-static.",
        ),
        r"(?:Prefill|Decode) out of memory\. Try to lower your batch size",
    ),
    says(
        Finding(
            Weight.STATED,
            (HOST,),
            "The host has too little RAM for SGLang's hierarchical cache.",
            "Lower --hicache-ratio or --hicache-size.",
        ),
        r"Not enough host memory ~ Requesting",
    ),
)
