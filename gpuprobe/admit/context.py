"""What a process holds on a card before its first tensor: the vendor's bare context, and what its libraries load.

A card also decides the size of the BLAS workspaces, and which attention kernels there are.
"""

from __future__ import annotations

from gpuprobe.backends.amd import GCN
from gpuprobe.backends.nvidia import GENERIC_CAPABILITY, compute_capability, latest_up_to
from gpuprobe.backends.registry import bare_context
from gpuprobe.backends.vendor import Allowance
from gpuprobe.footprint import Footprint
from gpuprobe.snapshot import Device, Runtime
from gpuprobe.units import GIB, KIB, MIB, round_up
from gpuprobe.versions import is_before

# What libraries load is not published, so these are allowances. Since CUDA 11.7 a kernel is loaded when it is first
# used, and a step takes the libraries' handles and a few kernels.
_LAZY_KERNELS = Allowance(80 * MIB, 80 * MIB)
# Libraries built for CUDA 11 load only part of their code lazily.
_CUDA_11_KERNELS = GIB
# Before that, every kernel was loaded, so the cost grew with each generation's code. PyTorch 1.6 and 1.7 held 0.6 GiB
# on Turing and 1.2 GiB on Ampere beyond the bare context, before cuDNN's and cuBLAS's.
_EAGER_KERNELS = {30: 200 * MIB, 60: 500 * MIB, 70: 900 * MIB, 80: 1500 * MIB}
# These frameworks predate lazy loading. Caffe and Darknet load cuBLAS, cuRAND and usually cuDNN, whose device code in
# CUDA 10.2 and cuDNN 7.6 is 133 MiB for Kepler, 245 for Pascal and 460 for Volta: about half of PyTorch's.
_SMALL_FRAMEWORKS = {"caffe": 0.5, "darknet": 0.5, "darknet-original": 0.5, "mxnet": 1.0}
# The first release of each library that loads lazily, and the first that is built for CUDA 12 by default.
_LAZY_SINCE = {"cuda": (11, 7), "torch": (1, 13), "tensorflow": (2, 12)}
_CUDA_12_SINCE = {"cuda": (12, 0), "torch": (2, 1), "tensorflow": (2, 15)}

# PyTorch's workspace for each BLAS handle. A footprint already holds the one that cards before Hopper get.
# https://github.com/pytorch/pytorch/blob/v2.9.0/aten/src/ATen/cuda/CublasHandlePool.cpp
_TORCH_FRAMEWORKS = ("pytorch", "transformers", "litgpt")
_COUNTED_WORKSPACE, _HOPPER_WORKSPACE = 8320 * KIB, 32 * MIB
_HIPBLAS_WORKSPACE, _MI300_HIPBLAS_WORKSPACE, _HIPBLASLT_WORKSPACE = 32 * MIB, 128 * MIB, 76 * MIB


def context_bytes(footprint: Footprint, device: Device, runtime: Runtime) -> dict[str, int]:
    """Part -> bytes that this card and stack add to a footprint. A declared figure is the whole need already."""
    if footprint.method == "declared" or device.type == "cpu":
        return {}
    # The backward pass runs on a thread of its own, which takes a second handle.
    handles = (2 if footprint.trainable_parameters else 1) * (footprint.framework in _TORCH_FRAMEWORKS)
    workspaces = handles * _hip_workspaces(device.architecture or "") if runtime == "hip" else 0
    parts = {"context": round_up(_context(footprint, device, runtime).size + workspaces, MIB)}
    if runtime == "cuda":
        capability = compute_capability(device) or GENERIC_CAPABILITY
        if capability < 80 and footprint.attention_fallback:
            parts["attention without a fused kernel"] = footprint.attention_fallback()
        if capability >= 90 and handles:
            parts["larger cuBLAS workspace"] = handles * (_HOPPER_WORKSPACE - _COUNTED_WORKSPACE)
    return parts


def context_error_bytes(footprint: Footprint, device: Device, runtime: Runtime) -> int:
    """The doubt in `context_bytes`, to add to an estimate's stated error."""
    return 0 if footprint.method == "declared" else _context(footprint, device, runtime).error


def _hip_workspaces(architecture: str) -> int:
    """What one handle takes beyond the workspace that is already counted. hipBLASLt does not run on GCN."""
    blas = _MI300_HIPBLAS_WORKSPACE if architecture.startswith(("gfx94", "gfx95")) else _HIPBLAS_WORKSPACE
    return blas + (0 if architecture.startswith(GCN) else _HIPBLASLT_WORKSPACE) - _COUNTED_WORKSPACE


def _context(footprint: Footprint, device: Device, runtime: Runtime) -> Allowance:
    bare = bare_context(device, runtime)
    if runtime != "cuda":
        return bare
    kernels = _loaded_kernels(footprint, compute_capability(device) or GENERIC_CAPABILITY)
    return Allowance(bare.size + kernels.size, bare.error + kernels.error)


def _loaded_kernels(footprint: Footprint, capability: int) -> Allowance:
    size, versions = _EAGER_KERNELS[latest_up_to(capability, list(_EAGER_KERNELS))], footprint.versions
    predates_lazy_loading = footprint.framework in _SMALL_FRAMEWORKS and "cuda" not in versions
    # Caffe and Darknet are compiled by their users, and for Ada or later that takes a CUDA that loads lazily.
    predates_lazy_loading &= capability < 89 or footprint.framework == "mxnet"
    # CUDA 12 dropped Kepler, so those cards run an old stack whatever the job says.
    if not (capability < 50 or predates_lazy_loading or _older(versions, _LAZY_SINCE)):
        if not _older(versions, _CUDA_12_SINCE):
            return _LAZY_KERNELS
        size = min(size, _CUDA_11_KERNELS)
    size = round(size * _SMALL_FRAMEWORKS.get(footprint.framework or "", 1.0))
    return Allowance(size, size // 4)


def _older(versions: dict[str, str], releases: dict[str, tuple[int, int]]) -> bool:
    """Whether any library that the job names predates its entry in `releases`."""
    return any(is_before(versions.get(library), release) for library, release in releases.items())
