"""Every message that gpuprobe knows, one file to a family of programs."""

from gpuprobe.explain.signatures import (
    host,
    libraries,
    llama_cpp,
    opencl,
    pools,
    pytorch,
    runtime,
    sglang,
    vllm,
    xid,
    xpu,
)

SIGNATURES = tuple(
    signature
    for family in (pytorch, xpu, pools, vllm, sglang, llama_cpp, libraries, runtime, opencl, xid, host)
    for signature in family.SIGNATURES
)
