"""Logs made up for these tests, in each program's wording, with the cause that their figures were chosen to show."""

import io
from typing import NamedTuple

from gpuprobe.explain.diagnose import explain_stream


def explain(log, state=None):
    return explain_stream(io.BytesIO(log if isinstance(log, bytes) else log.encode()), state)


def torch_oom(request, total, free, tensors, slack, processes="", runtime="CUDA"):
    return (
        f"torch.OutOfMemoryError: {runtime} out of memory. Tried to allocate {request}. GPU 0 has a total capacity of "
        f"{total} of which {free} is free. {processes}Of the allocated memory {tensors} is allocated by PyTorch, and "
        f"{slack} is reserved by PyTorch but unallocated."
    )


def old_torch_oom(request, total, tensors, free, rest):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {request} (GPU 1; {total} total capacity; "
        f"{tensors} already allocated; {free} free; {rest})"
    )


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use. "


def other(pid, size):
    return f"Process {pid} has {size} memory in use. "


def tensorflow_start(total, free, pool):
    where = "2019-03-01 10:00:00.1: I tensorflow/core/common_runtime/gpu/gpu_device.cc:1432]"
    return (
        f"{where} Found device 0 with properties:\ntotalMemory: {total} freeMemory: {free}\n"
        f"{where} Created TensorFlow device (/job:localhost/replica:0/task:0/device:GPU:0 with {pool} memory)\n"
    )


def pool_dump(request, limit, used):
    return (
        f"W bfc_allocator.cc:485] Allocator (GPU_0_bfc) ran out of memory trying to allocate {request} (rounded to 1)\n"
        f"I bfc_allocator.cc:1109] Stats:\nLimit:   {limit}\nInUse:   {used}\nMaxInUse:   {used}\n"
    )


def vllm_start(free, total, share):
    return (
        f"ValueError: Free memory on device cuda:0 ({free}/{total} GiB) on startup is less than desired GPU memory "
        f"utilization (0.98, {share} GiB). Decrease GPU memory utilization."
    )


FULL = torch_oom("896.00 MiB", "39.39 GiB", "310.00 MiB", "38.41 GiB", "120.50 MiB", own("39.07 GiB"))
SPLINTERED = torch_oom("3.00 GiB", "39.39 GiB", "1.10 GiB", "24.00 GiB", "13.70 GiB", own("38.28 GiB"))
CROWDED = torch_oom("64.00 MiB", "39.39 GiB", "9.00 MiB", "5.00 GiB", "80 MiB", other(41, "33.7 GiB") + own("5.6 GiB"))
UNACCOUNTED = old_torch_oom("48.00 MiB", "15.78 GiB", "900.00 MiB", "11.00 MiB", "950.00 MiB reserved in total")
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
CAFFE = "F0101 10:00:00.000001  77 syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)  out of memory"
MIOPEN = "MIOpen Error: /src/hip/handlehip.cpp:70: Memory not available to allocate buffer: 900000000"
KERNEL_ASSERT = "Indexing.cu:1289: indexSelect: block: [4,0,0], thread: [9,0,0] Assertion `srcIndex < size` failed."
OOM_KILL = "[ 91.5] Memory cgroup out of memory: Killed process 4242 (python3) total-vm:9000000kB"
LLAMA = "alloc_buffer: allocating 9000.00 MiB on device 0: cudaMalloc failed: out of memory"
TF_TENSOR = "OOM when allocating tensor with shape[64,256,56,56] and type float on /job:a/device:{0}:0 by allocator"


class Case(NamedTuple):
    name: str
    log: str
    cause: str
    certain: bool


def sure(name, log, cause):
    return Case(name, log, cause, True)


def likely(name, log, cause):
    return Case(name, log, cause, False)


CASES = [
    sure("torch-full", FULL, "out_of_memory"),
    sure("torch-misspelt", FULL.replace("capacity", "capacty"), "out_of_memory"),
    sure("torch-gpu-as-character", FULL.replace("GPU 0", "GPU \x01"), "out_of_memory"),
    sure(
        "torch-graphs",
        FULL.replace("PyTorch, and", "PyTorch, with 24.00 MiB allocated in private pools (e.g., CUDA Graphs), and"),
        "out_of_memory",
    ),
    sure("torch-hip", torch_oom("1.00 GiB", "15.98 GiB", "0 bytes", "15.2 GiB", "90 MiB", "", "HIP"), "out_of_memory"),
    sure("torch-splintered", SPLINTERED, "fragmentation"),
    sure("torch-crowded", CROWDED, "other_process"),
    sure(
        "torch-alone-in-a-container",
        torch_oom("512.00 MiB", "22.00 GiB", "60.00 MiB", "21.20 GiB", "200.00 MiB", other(90210, "21.93 GiB")),
        "out_of_memory",
    ),
    sure(
        "torch-crowded-in-a-container",
        torch_oom("20 MiB", "22.00 GiB", "6 MiB", "2.00 GiB", "30 MiB", other(7, "19.50 GiB") + other(8, "2.48 GiB")),
        "other_process",
    ),
    sure(
        "torch-too-large-even-alone",
        torch_oom("30.00 GiB", "39.39 GiB", "4.00 GiB", "15.00 GiB", "9 MiB", other(4, "19.8 GiB") + own("15.5 GiB")),
        "out_of_memory",
    ),
    likely(
        "torch-near-miss",
        torch_oom("1.50 GiB", "47.50 GiB", "900.00 MiB", "45.00 GiB", "1.10 GiB", own("46.60 GiB")),
        "out_of_memory",
    ),
    likely(
        "torch-beside-a-pool",
        torch_oom("40.00 MiB", "23.60 GiB", "12.00 MiB", "1.00 GiB", "20.00 MiB", own("23.55 GiB")),
        "framework_preallocation",
    ),
    likely("torch-unaccounted", UNACCOUNTED, "other_process"),
    likely("torch-with-room", torch_oom("20 MiB", "12.00 GiB", "7.00 GiB", "3.50 GiB", "60 MiB"), "host_memory"),
    likely(
        "torch-capped",
        old_torch_oom("200 MiB", "24.00 GiB", "5.80 GiB", "17.00 GiB", "6.00 GiB allowed; 5.90 GiB reserved in total"),
        "framework_preallocation",
    ),
    likely("torch-absurd", torch_oom("131072.00 GiB", "24.00 GiB", "20.00 GiB", "3.00 GiB", "9 MiB"), "program_bug"),
    likely("torch-cut-short", "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU", "out_of_memory"),
    sure(
        "torch-cached",
        old_torch_oom("2.00 GiB", "11.00 GiB", "4.00 GiB", "300 MiB", "6.00 GiB cached"),
        "fragmentation",
    ),
    sure(
        "torch-reserved",
        old_torch_oom("400.00 MiB", "11.00 GiB", "9.90 GiB", "200.00 MiB", "10.00 GiB reserved in total by PyTorch"),
        "out_of_memory",
    ),
    sure(
        "torch-async",
        "Currently allocated     : 7.10 GiB\nRequested               : 2.00 GiB\nDevice limit            : 8.00 GiB",
        "out_of_memory",
    ),
    sure("torch-assert-behind-cublas", f"{KERNEL_ASSERT}\n{CUBLAS}", "program_bug"),
    likely("cuda-bare", "RuntimeError: CUDA error: out of memory", "out_of_memory"),
    likely("cuda-no-context", "failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY", "other_process"),
    likely("cuda-illegal", "CUDA error: an illegal memory access was encountered", "program_bug"),
    likely("cuda-exclusive", "CUDA error: CUDA-capable device(s) is/are busy or unavailable", "other_process"),
    sure("cuda-registers", "CUDA error: too many resources requested for launch", "work_group"),
    sure("cuda-old-driver", "CUDA driver version is insufficient for CUDA runtime version", "driver"),
    likely("cuda-warning", "UserWarning: CUDA initialization: Found no NVIDIA driver on your system.", "driver"),
    sure("cuda-ecc", "CUDA error: uncorrectable ECC error encountered", "hardware"),
    sure("triton", "out of resource: shared memory, Required: 147456, Hardware limit: 101376. Reducing", "work_group"),
    likely("cupy", "OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes (allocated so far", "out_of_memory"),
    likely("tf-tensor", TF_TENSOR.format("GPU"), "out_of_memory"),
    sure("tf-host-tensor", TF_TENSOR.format("CPU"), "host_memory"),
    sure("tf-full", pool_dump("1.00GiB", 15 * 10**9, 149 * 10**8), "out_of_memory"),
    likely("tf-splintered", pool_dump("1.00GiB", 15 * 10**9, 6 * 10**9), "fragmentation"),
    likely("tf-small-pool", pool_dump("1.00GiB", 2 * 10**9, 19 * 10**8), "out_of_memory"),
    likely("tf-tiny-pool", pool_dump("9.00MiB", 2 * 10**8, 199 * 10**6), "other_process"),
    sure("tf-crowded", tensorflow_start("15.75GiB", "410.00MiB", "120 MB") + TF_TENSOR.format("GPU"), "other_process"),
    likely(
        "tf-capped",
        tensorflow_start("15.75GiB", "15.40GiB", "3100 MB") + TF_TENSOR.format("GPU"),
        "framework_preallocation",
    ),
    likely(
        "tf-workspace-warning",
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.10GiB with freed_by_count=0. The caller "
        "indicates that this is not a failure, but this may mean that there could be performance gains",
        "out_of_memory",
    ),
    likely(
        "tf-cudnn",
        "E tensorflow/stream_executor/cuda/cuda_dnn.cc:329] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR",
        "framework_preallocation",
    ),
    likely(
        "jax-cudnn-with-room",
        "E external/xla/cuda_dnn.cc:536] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
        "E external/xla/cuda_dnn.cc:540] Memory usage: 9000000000 bytes free, 42000000000 bytes total.",
        "driver",
    ),
    likely("jax", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9000000000 bytes.", "out_of_memory"),
    likely("onnx", "Failed to allocate memory for requested buffer of size 734003200", "out_of_memory"),
    likely("onnx-absurd", "Failed to allocate memory for requested buffer of size 9000000000000000", "program_bug"),
    likely(
        "onnx-capped", "Available memory of 1024 is smaller than requested bytes of 4194304", "framework_preallocation"
    ),
    sure("vllm-crowded", vllm_start("20.1", "79.2", "77.62"), "other_process"),
    likely("vllm-greedy", vllm_start("22.9", "23.6", "23.13"), "framework_preallocation"),
    sure(
        "vllm-tokens",
        "The model's max seq len (8192) is larger than the maximum number of tokens that can be stored in KV cache "
        "(5120).",
        "out_of_memory",
    ),
    sure(
        "vllm-bytes",
        "(16.00 GiB KV cache is needed, which is larger than the available KV cache memory (5.50 GiB). Based on the "
        "available memory, the estimated maximum model length is 45056.",
        "out_of_memory",
    ),
    likely("vllm-no-blocks", "ValueError: No available memory for the cache blocks.", "out_of_memory"),
    likely("llama-cuda", LLAMA, "out_of_memory"),
    sure("llama-with-room-at-start", f"using device CUDA0 (A10) - 22000 MiB free\n{LLAMA}", "out_of_memory"),
    likely("llama-with-little-at-start", f"using device CUDA0 (A10) - 2200 MiB free\n{LLAMA}", "out_of_memory"),
    likely("llama-vulkan", "ggml_vulkan: Device memory allocation of size 3000000000 failed.", "out_of_memory"),
    sure(
        "llama-limit",
        "Requested buffer size exceeds device buffer size limit: ErrorOutOfDeviceMemory",
        "max_allocation",
    ),
    sure("llama-host", "llama_model_load: error loading model: unable to allocate CPU buffer", "host_memory"),
    likely("cublas", CUBLAS, "out_of_memory"),
    sure("cudnn-version", "Loaded runtime CuDNN library: 8.1.0 but source was compiled with: 8.6.0.", "driver"),
    likely("miopen", MIOPEN, "out_of_memory"),
    sure(
        "miopen-beside-pool", tensorflow_start("15.98GiB", "15.73GiB", "15306 MB") + MIOPEN, "framework_preallocation"
    ),
    likely("amd-fault", "Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f00.", "program_bug"),
    likely("nccl-memory", "n1:7:9 [0] include/alloc.h:100 NCCL WARN Cuda failure 2 'out of memory'", "out_of_memory"),
    sure("nccl-shm", "NCCL WARN failed to extend /dev/shm/nccl-a to 99 bytes: No space left on device", "host_memory"),
    sure("nccl-shm-old", "NCCL WARN Error: failed to extend /dev/shm/nccl-a to 99 bytes", "host_memory"),
    likely("nccl-no-start", "init.cc:9 NCCL WARN Cuda failure 3 'initialization error'", "driver"),
    likely("caffe-misaligned", "Check failed: error == cudaSuccess (716 vs. 0)  misaligned address", "program_bug"),
    likely("cudnn-no-algorithm", "RuntimeError: no valid convolution algorithms available in CuDNN", "out_of_memory"),
    likely(
        "nccl-shm-forbidden",
        "NCCL WARN Call to shm_open failed : Permission denied\nNCCL WARN Error while creating shared memory segment",
        "unknown",
    ),
    likely("miopen-build", "MIOpen Error: hipoc_program.cpp:9: Code object build failed. Source: a.cl", "driver"),
    sure("nccl-same-gpu", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "program_bug"),
    likely("nccl-timeout", "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", "unknown"),
    sure("nccl-timeout-after-oom", f"{FULL}\n[Rank 3] Watchdog caught collective operation timeout", "out_of_memory"),
    likely(
        "mxnet", "src/storage/./pooled_storage_manager.h:161: cudaMalloc retry failed: out of memory", "out_of_memory"
    ),
    likely("mxnet-algorithm", "Failed to find any forward convolution algorithm.", "out_of_memory"),
    likely("caffe", CAFFE, "out_of_memory"),
    likely("darknet", "CUDA Error: out of memory\ndarknet: ./src/cuda.c:36: check_error: Assertion", "out_of_memory"),
    likely("opencl-resources", "opencl error: CL_OUT_OF_RESOURCES", "program_bug"),
    sure("opencl-group", "clEnqueueNDRangeKernel returned -54", "work_group"),
    sure("opencl-code-below", "clEnqueueNDRangeKernel failed.\nError: -55", "work_group"),
    sure("opencl-buffer", "LogicError: create_buffer failed: INVALID_BUFFER_SIZE", "max_allocation"),
    likely(
        "opencl-empty-buffer", "CL_INVALID_BUFFER_SIZE when calling clCreateBuffer with buffer size 0", "program_bug"
    ),
    likely("opencl-stray-code", "OpenCL platform: Clover\nsetting up 3 kernels\nlaunch: err = -54", "work_group"),
    sure("opencl-code-twice", "opencl execution error, code -55 -55", "work_group"),
    sure("opencl-in-brackets", "[FATAL][CL_INVALID_WORK_ITEM_SIZE] could not launch", "work_group"),
    likely("tf-pinned", "failed to alloc 1024 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory", "host_memory"),
    likely("amd-page-fault", "amdgpu 0000:0c:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0)", "program_bug"),
    likely("caffe-blob", "Check failed: shape[i] <= 2147483647 / count_ blob size exceeds INT_MAX", "max_allocation"),
    likely(
        "torch-beside-a-desktop",
        old_torch_oom("30 MiB", "8.00 GiB", "5.50 GiB", "0 bytes", "5.60 GiB reserved in total"),
        "out_of_memory",
    ),
    likely("opencl-date", "calling clCreateBuffer\nsaved run-54-2.bin", "unknown"),
    sure("xid-ecc", "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, An uncorrectable double bit error", "hardware"),
    likely("xid-mmu", "NVRM: Xid (PCI:0000:3b:00): 31, pid=9, Ch 00000008, MMU Fault", "program_bug"),
    likely("xid-firmware", "NVRM: Xid (PCI:0000:3b:00): 119, pid=9, Timeout waiting for RPC from GSP0!", "driver"),
    likely("xid-aftermath", "NVRM: Xid (PCI:0000:3b:00): 45, pid=9, Ch 02 caused by previous Xid 146", "hardware"),
    likely("xid-unlisted", "NVRM: Xid (PCI:0000:3b:00): 999, something new", "driver"),
    sure("bus", "NVRM: Xid (PCI:0000:3b:00): 79, pid=0\nCUDA error: unspecified launch failure", "hardware"),
    sure("oom-killer", OOM_KILL, "host_memory"),
    sure("slurm", "slurmstepd: error: Detected 1 oom_kill event in StepId=77.batch.", "host_memory"),
    sure("cpu-allocator", "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", "host_memory"),
    likely("killed", "loading shards\nKilled\n", "host_memory"),
    likely("not-killed", 'Killed the old server\n"OOMKilled": false\n', "unknown"),
    likely("python", "Traceback (most recent call last):\n  File 'a.py', line 3\nKeyError: 'text'", "program_bug"),
    likely("healthy", "step 10: loss 2.1, 20.1 GiB allocated\nsaved the model", "unknown"),
]
