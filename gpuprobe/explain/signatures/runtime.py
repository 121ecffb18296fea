"""Errors of the CUDA and HIP runtimes and drivers, in the words of whichever framework passes them on."""

from __future__ import annotations

from gpuprobe.explain.causes import BUG, DRIVER, HARDWARE, HOST, LAUNCH, MEMORY, NEIGHBOUR, POOL
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, context, says
from gpuprobe.explain.signatures.pools import taken_at_start
from gpuprobe.explain.signatures.requests import NO_HOLDER_SHOWN, refused
from gpuprobe.units import format_size

_POOL_RETRY = context(r"bytes\) from device: ~ _?OUT_?OF_?MEMORY", r"bytes on host: CUDA_ERROR_OUT_OF_MEMORY")
_MAKING_A_CONTEXT = context(
    r"cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY",
    r"cuCtxCreate ~ out_?of_?memory",
    r"CUDA runtime implicit initialization on GPU:\d+ failed",
    r"out of memory at [^:]{0,200} THCGeneral\.cpp",
    r"MemGetInfo\(device\) ~ out of memory",
    r"_cuda_setDevice\(device\) ~ out of memory",
)
# Frameworks that ask the runtime for each of their own buffers.
_TENSOR_ALLOCATION = context(r"syncedmem\.cpp", r"storage_manager\.h", r"gpu_device_storage\.h", r"THCStorage\.c")
_DARKNET = context(r"darknet: \./src/", r"dark_cuda\.c", "Try to set subdivisions")


def _reported(text: str) -> tuple[str, ...]:
    """The ways in which programs pass on one of the runtime's texts that is too plain to look for alone."""
    return (
        rf"(?:CUDA|HIP|ROCm) (?:runtime |driver )?(?:error|failure)[^a-z]{{0,12}} {text}",
        rf"CUDA error \d* at ~: {text}",
        rf"\(\d+ vs\. 0\) :? {text}",
        rf"(?:CUDA|GPUassert): {text}",
    )


def _out_of_memory(hit: Hit, log: Log) -> Finding | None:
    if any(retry.line == hit.line for retry in log.hits.get(_POOL_RETRY, ())):
        return None
    if crowded := taken_at_start(log):
        return crowded
    if start := log.last(_MAKING_A_CONTEXT):
        meaning = "The card had no room even for a context, before the job had allocated anything."
        return Finding(Weight.MEASURED, (NEIGHBOUR, POOL, DRIVER), meaning, support=(start,))
    if allocation := log.last(_TENSOR_ALLOCATION):
        meaning = f"The GPU had no memory for one of the network's buffers. {NO_HOLDER_SHOWN}"
        return Finding(Weight.POINTED, (MEMORY, NEIGHBOUR), meaning, support=(allocation,))
    if darknet := log.last(_DARKNET):
        meaning = f"Darknet was refused GPU memory. {NO_HOLDER_SHOWN}"
        step = "Raise `subdivisions` in the .cfg, lower its width and height, or set random=0."
        return Finding(Weight.POINTED, (MEMORY, NEIGHBOUR), meaning, step, (darknet,))
    meaning = "The GPU runtime had no memory for a request. The line does not say what filled the card."
    return Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, POOL, HOST), meaning)


def _shared_memory(hit: Hit, log: Log) -> Finding:
    needed, limit = (format_size(hit.figures[name]) for name in ("needed", "limit"))
    meaning = f"A kernel needs {needed} of shared memory for each block, and this card allows {limit}."
    return Finding(
        Weight.DECISIVE, (LAUNCH,), meaning, "Use smaller blocks or fewer stages (num_stages) in that kernel."
    )


SIGNATURES = (
    _POOL_RETRY,
    _MAKING_A_CONTEXT,
    _TENSOR_ALLOCATION,
    _DARKNET,
    says(
        _out_of_memory,
        *_reported("out of memory"),
        r"(?:cuda|hip)Malloc\w{0,8} (?:retry )?failed: out of memory",
        r"(?:Status|Prev): out of memory",
        "Memory allocation failed out of memory",
        r"Cuda Runtime \(out of memory\)",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "(?:cuda|hip)Error(?:MemoryAllocation|OutOfMemory)",
        r"Failed to CUDA (?:calloc|malloc)",
        r"Check failed: error == hipSuccess \((?:2|1002) vs",
    ),
    says(
        lambda hit, log: refused("CuPy", int("".join(filter(str.isdigit, hit.squeezed)) or 0)),
        r"Out of memory allocating [\d,\n]{1,26} bytes",
    ),
    says(
        Finding(
            Weight.POINTED,
            (BUG, DRIVER, HARDWARE, MEMORY),
            "A kernel touched memory that was not its own. The error shows at a later call than the one at fault.",
            "Run with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the kernel.",
        ),
        "an illegal memory access was encountered",
        "CUDA_ERROR_(?:ILLEGAL|MISALIGNED)_ADDRESS",
        "(?:cuda|hip)ErrorIllegalAddress",
        *_reported("misaligned address"),
    ),
    says(
        Finding(
            Weight.POINTED,
            (BUG, DRIVER, MEMORY, HARDWARE),
            "A kernel touched memory that was not mapped. Code built for another AMD architecture does this too.",
            "Run with AMD_SERIALIZE_KERNEL=3 to find the kernel, and check HSA_OVERRIDE_GFX_VERSION against the card.",
        ),
        "Memory access fault by GPU node",
        r"hub\d?\] (?:no-retry |retry )?page fault",
        "HSA_STATUS_ERROR_(?:MEMORY_APERTURE_VIOLATION|MEMORY_FAULT|EXCEPTION)",
    ),
    says(
        Finding(Weight.VAGUE, (BUG, HARDWARE, DRIVER), "A kernel was stopped, and the runtime does not say why."),
        "unspecified launch failure",
        "CUDA_ERROR_(?:LAUNCH_FAILED|ILLEGAL_INSTRUCTION)",
        "an illegal instruction was encountered",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (DRIVER, BUG, HARDWARE),
            "A kernel ran until the driver's watchdog stopped it, or the GPU hung.",
            "Use a card that drives no display, or split the work into shorter kernels.",
        ),
        "the launch timed out and was terminated",
        "CUDA_ERROR_LAUNCH_TIMEOUT",
        r"HW Exception by GPU node ~ GPU Hang",
        r"ring (?:gfx|comp|sdma)[\w.]{0,10} timeout",
        "ErrorDeviceLost",
    ),
    says(
        Finding(Weight.VAGUE, (MEMORY, DRIVER, HOST, NEIGHBOUR), "ROCm could not get memory, a queue or an event."),
        "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (LAUNCH,),
            "A block has more threads than this kernel's use of registers allows on this card.",
            "Launch fewer threads to a block, or build the kernel with __launch_bounds__.",
        ),
        "too many resources requested for launch",
        "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
        "(?:cuda|hip)ErrorLaunchOutOfResources",
    ),
    says(
        Finding(
            Weight.POINTED,
            (LAUNCH, BUG),
            "A launch's block or grid is over the device's limits, or is empty.",
            "Look for an empty tensor, or a batch dimension above 65,535, at the failing call.",
        ),
        "invalid configuration argument",
        "(?:cuda|hip)ErrorInvalidConfiguration",
    ),
    says(
        Finding(Weight.DECISIVE, (LAUNCH,), "A kernel declares more shared (local) memory than this card has."),
        "uses too much shared data",
        r"local memory \(\d+\) exceeds limit",
    ),
    says(
        _shared_memory,
        r"out of resource: shared memory, Required: {#needed}, Hardware limit: {#limit}",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (DRIVER,),
            "The NVIDIA libraries and the loaded kernel module are of different versions, as after an upgrade.",
            "Reboot, or reload the nvidia modules. In a container, use the host's driver libraries.",
        ),
        "Driver/library version mismatch",
        "NVRM: API mismatch",
        "system has unsupported display driver / cuda driver combination",
        "CUDA_ERROR_(?:SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE)",
        "forward compatibility was attempted on non supported HW",
        r"kernel version [\d.]+ does not match DSO version",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (DRIVER,),
            "The driver is older than the CUDA that the program was built with, or is not there.",
            "Update the driver, or install a build of the framework for an older CUDA.",
        ),
        "CUDA driver version is insufficient for CUDA runtime version",
        "cudaErrorInsufficientDriver",
        "The NVIDIA driver on your system is too old",
        "the provided PTX was compiled with an unsupported toolchain",
        "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (DRIVER,),
            "The program holds no code for this card's architecture.",
            "Install or build the framework for the architecture that `gpuprobe devices` shows.",
        ),
        "no kernel image is available for execution",
        "ErrorNoBinaryForGpu",
        "CUDA_ERROR_NO_BINARY_FOR_GPU",
    ),
    says(
        Finding(Weight.POINTED, (DRIVER, BUG), "The program seems to hold no code for this card's architecture."),
        "invalid device function",
        "ErrorInvalidDeviceFunction",
    ),
    says(
        Finding(Weight.DECISIVE, (DRIVER,), "A GPU library that the program needs is missing, or of another version."),
        r"(?:Import|OS)Error: lib(?:cu|nv|nccl|amdhip|hip|roc|MIOpen)[\w.-]{0,30}: cannot open shared object file",
        r"error while loading shared libraries: lib(?:cu|nv|nccl|amdhip|hip|roc|MIOpen|OpenCL)",
        "Found no NVIDIA driver on your system",
        "Torch not compiled with CUDA enabled",
    ),
    says(
        Finding(Weight.POINTED, (DRIVER, HARDWARE), "The program could not reach the driver, or saw no GPU."),
        "communicate with the NVIDIA driver",
        "Failed to initialize NVML",
        "no (?:CUDA|ROCm)-capable device is detected",
        "No (?:CUDA|HIP) GPUs are available",
        "hipErrorNoDevice",
        "CUDA driver initialization failed",
        "system not yet initialized",
        r"Could not load library libcudnn",
        r"Unable to load any of \{libcudnn",
    ),
    says(
        Finding(Weight.VAGUE, (BUG, LAUNCH, DRIVER), "The runtime refused a call's arguments, or a kernel's launch."),
        *_reported("invalid argument"),
    ),
    says(
        Finding(Weight.VAGUE, (DRIVER, HARDWARE, BUG), "CUDA failed without saying why, as it does after a suspend."),
        "CUDA unknown error",
        *_reported("unknown error"),
        *_reported("initialization error"),
        "CUDA_ERROR_(?:UNKNOWN|NO_DEVICE|NOT_INITIALIZED)",
    ),
    says(
        Finding(
            Weight.POINTED,
            (NEIGHBOUR, DRIVER, HARDWARE),
            "The card gave no context. In exclusive mode it takes one process; a full or failed card says the same.",
        ),
        r"CUDA-capable device(?:s are|\(s\) is/are) busy or unavailable",
        "cudaErrorDevicesUnavailable",
        "CUDA_ERROR_DEVICE_UNAVAILABLE",
    ),
    says(
        Finding(
            Weight.POINTED,
            (BUG, DRIVER),
            "The program asked for a GPU number that it cannot see.",
            "Visible devices are numbered from 0, whatever CUDA_VISIBLE_DEVICES lists. Start no more ranks than those.",
        ),
        "invalid device ordinal",
    ),
    says(
        Finding(
            Weight.DECISIVE, (HARDWARE,), "The card's memory or its NVLink returned data that cannot be corrected."
        ),
        "uncorrectable (?:ECC|NVLink) error (?:encountered|detected)",
        "CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE",
        "cudaErrorECCUncorrectable",
        "uncorrectable hardware error",
    ),
    says(
        Finding(Weight.POINTED, (HARDWARE, DRIVER), "The driver has lost contact with a card."),
        "GPU is lost",
        "Unable to determine the device handle for GPU",
        "RmInitAdapter failed",
    ),
)
