"""cuBLAS, cuDNN, MIOpen and NCCL, also as MXNet, Caffe and Darknet report them. Most lines have several causes."""

from __future__ import annotations

from collections.abc import Callable

from gpuprobe.explain.causes import BUFFER, BUG, DRIVER, HARDWARE, HOST, MEMORY, NEIGHBOUR, POOL, UNKNOWN, Cause
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, context, present, says
from gpuprobe.explain.signatures.pools import CARD_AT_START, POOL_SIZE, pool_user, taken_at_start
from gpuprobe.explain.signatures.requests import impossible
from gpuprobe.units import MIB, format_size

# Less than a library needs for its kernels and its handle.
STARVED = 256 * MIB

_MORE_SHM = "Enlarge /dev/shm: `docker run --shm-size 8g`, or a memory-backed emptyDir in Kubernetes."

_FREE_AT_FAILURE = context("Memory usage: {free} free, {total} total")


def _outside_the_pool(meaning: str, *causes: Cause) -> Callable[[Hit, Log], Finding]:
    """For a library that allocates by itself, and so starves when TensorFlow or JAX has taken the card."""

    def verdict(hit: Hit, log: Log) -> Finding:
        if crowded := taken_at_start(log):
            return crowded._replace(weight=Weight.MEASURED, meaning=f"{meaning} {crowded.meaning}")
        pool, card = pool_user(log), log.last(_FREE_AT_FAILURE)
        if card and card.figures["free"] > 4 * STARVED:
            room = f"{meaning} {format_size(card.figures['free'])} was free, so memory was not lacking."
            return Finding(Weight.POINTED, (DRIVER, BUG), room, support=(card,))
        if pool:
            left = f" Only {format_size(card.figures['free'])} was free." if card else ""
            starved = f"{meaning} It allocates outside the pool, which takes most of the card at start.{left}"
            return Finding(Weight.VAGUE, (POOL, NEIGHBOUR, DRIVER, *causes), starved, support=present(pool, card))
        return Finding(Weight.VAGUE, causes, meaning)

    return verdict


def _miopen_refused(hit: Hit, log: Log) -> Finding:
    request, card, pool = hit.figures["request"], log.last(CARD_AT_START), log.last(POOL_SIZE)
    meaning = f"MIOpen was refused {format_size(request)} for a buffer of its own."
    if finding := impossible(request) or taken_at_start(log):
        return finding
    if card and pool and 0 <= (left := card.figures["free"] - pool.figures["pool"]) < request < card.figures["free"]:
        meaning += (
            f" TensorFlow's pool had taken {format_size(pool.figures['pool'])} of the "
            f"{format_size(card.figures['free'])} that was free, which left {format_size(left)}."
        )
        return Finding(Weight.DECISIVE, (POOL,), meaning, support=(card, pool))
    if user := card or pool_user(log):
        meaning += " It allocates outside TensorFlow's pool, which takes most of the card at start."
        return Finding(Weight.POINTED, (POOL, MEMORY, NEIGHBOUR, BUFFER), meaning, support=(user,))
    return Finding(Weight.POINTED, (MEMORY, POOL, NEIGHBOUR, BUFFER), meaning)


SIGNATURES = (
    _FREE_AT_FAILURE,
    says(
        _outside_the_pool(
            "cuBLAS could not start. It says this when the card is full, and also after an earlier kernel has failed.",
            MEMORY,
            BUG,
            NEIGHBOUR,
            DRIVER,
        ),
        "BLAS_STATUS_(?:ALLOC_FAILED|NOT_INITIALIZED)",
        "rocblas_status_memory_error",
        "cublas runtime error : (?:resource allocation failed|library not initialized)",
        "failed to create cublas handle",
        r"Blas x?\w{0,2}GEMM\w{0,20} launch failed",
        "Attempting to perform BLAS operation using StreamExecutor without BLAS support",
    ),
    says(
        _outside_the_pool("cuDNN could not start, or failed inside.", MEMORY, DRIVER, NEIGHBOUR, BUG),
        "CUDNN_STATUS_(?:INTERNAL_ERROR|NOT_INITIALIZED)",
        "Could not create cudnn handle",
        "Failed to get convolution algorithm",
        "DNN library (?:initialization failed|is not found)",
    ),
    says(
        _outside_the_pool("A CUDA library could not allocate, or failed inside.", MEMORY, NEIGHBOUR, DRIVER, BUG),
        "CUDNN_STATUS_ALLOC_FAILED",
        "CUFFT_(?:ALLOC_FAILED|INTERNAL_ERROR)",
        "CUSOLVER_STATUS_(?:ALLOC_FAILED|INTERNAL_ERROR)",
        "CUSPARSE_STATUS_ALLOC_FAILED",
        "CURAND_STATUS_ALLOCATION_FAILED",
        "cuSolver internal error",
        r"gpusolverDnCreate\(&handle\) failed",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (BUG, DRIVER, MEMORY, HARDWARE),
            "A library's kernel failed: on bad input, on a card that it was not built for, or for want of memory.",
        ),
        "BLAS_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)",
        "CUDNN_STATUS_(?:EXECUTION_FAILED|MAPPING_ERROR)",
        "CURAND_STATUS_LAUNCH_FAILURE",
        "cuDNN launch failure",
        "cublas runtime error : the GPU program failed to execute",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (BUG, DRIVER, MEMORY, BUFFER),
            "A library refused its arguments: a shape, type or layout that this version does not take, or a tensor "
            "of more than 2^31 elements.",
        ),
        "BLAS_STATUS_(?:INVALID_VALUE|NOT_SUPPORTED)",
        "CUDNN_STATUS_(?:BAD_PARAM|NOT_SUPPORTED)",
        "miopenStatusBadParm",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (MEMORY, DRIVER, NEIGHBOUR, BUG),
            "cuDNN tried every convolution algorithm and none ran. Most often no workspace fits; a cuDNN that does "
            "not suit the card, or a shape that it does not take, ends the same way.",
            "Halve the batch size. If that does not help, check the cuDNN version against the framework's.",
        ),
        r"Failed to find any (?:forward|backward ?\w{0,6}) (?:de)?convolution algorithm",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "no valid convolution algorithms available",
        "was unable to find an engine to execute this computation",
        "No algorithm worked",
        "Failed to determine best cudnn convolution algorithm",
        "cuDNN isn't found FWD algo for convolution",
    ),
    says(
        Finding(Weight.DECISIVE, (DRIVER,), "The GPU library that was loaded does not suit the framework or the card."),
        r"Loaded runtime CuDNN library: ~ but source was compiled with",
        "cuDNN version incompatibility",
        "_STATUS_(?:ARCH_MISMATCH|(?:SUBLIBRARY_)?VERSION_MISMATCH)",
        r"rocBLAS error: Cannot read ~ TensileLibrary",
    ),
    says(
        Finding(
            Weight.POINTED,
            (BUFFER, BUG),
            "One tensor has more than the 2^31 elements that this framework can index.",
            "Lower the batch size or the input size.",
        ),
        "blob size exceeds INT_MAX",
        "tensor must fit into 32-bit index math",
    ),
    says(_miopen_refused, "Memory not available to allocate buffer: {#request}"),
    says(
        _outside_the_pool("MIOpen failed without saying why.", DRIVER, MEMORY, BUG, NEIGHBOUR),
        "miopenStatus(?:UnknownError|InternalError|NotInitialized)",
    ),
    says(
        Finding(Weight.POINTED, (DRIVER, BUG), "MIOpen could not compile one of its kernels for this card."),
        "Code object build failed",
    ),
    says(_outside_the_pool("MIOpen could not allocate.", MEMORY, NEIGHBOUR, POOL), "miopenStatusAllocFailed"),
    says(
        Finding(
            Weight.DECISIVE,
            (BUG,),
            "Two ranks were given the same GPU.",
            "Start no more ranks than there are visible GPUs, and have each select the device of its LOCAL_RANK.",
        ),
        "Duplicate GPU detected",
    ),
    says(
        Finding(
            Weight.POINTED,
            (HOST, DRIVER),
            "NCCL could not get shared memory on the host. Containers have 64 MB of it unless told otherwise.",
            _MORE_SHM,
        ),
        "Error while creating shared memory segment",
    ),
    says(
        Finding(
            Weight.MEASURED,
            (UNKNOWN,),
            "NCCL was not allowed to use the host's shared memory. Nothing ran out.",
            "Let the job's user write to /dev/shm, whose usual mode is 1777.",
        ),
        "shm_open failed : Permission denied",
    ),
    says(
        Finding(Weight.STATED, (HOST,), "/dev/shm on the host had no room for NCCL's buffers.", _MORE_SHM),
        "failed to extend /dev/shm/nccl",
        "/dev/shm/nccl ~ No space left on device",
        "posix_fallocate failed : No space left on device",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (MEMORY, DRIVER, BUG, HARDWARE),
            "A CUDA call failed inside NCCL, which does not say which.",
            "Run again with NCCL_DEBUG=WARN: NCCL then prints the call and its error.",
        ),
        "ncclUnhandledCudaError",
        "NCCL ~ unhandled cuda error",
    ),
    says(
        Finding(
            Weight.ECHO,
            (UNKNOWN, BUG, HARDWARE, HOST),
            "This rank lost, or waited in vain for, another one. The cause is on that rank or in the network.",
            "Explain the log of the rank that stopped first. NCCL_DEBUG=INFO shows the network's part.",
        ),
        "Watchdog caught collective operation timeout",
        "nccl(?:Remote|System|Internal)Error",
        "NCCL ~ unhandled system error",
        "NCCL communicator was aborted",
    ),
)
