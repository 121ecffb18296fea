"""`torch.cuda` and `torch.accelerator`, answering as the judged card would."""

from __future__ import annotations

import re
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from . import legacy, streams
from .session import Session

# What a script is told of a card of no particular size, or by a build of torch that has no such library.
_GENERIC_BYTES = 80 * 2**30
_GENERIC_CAPABILITY = (8, 9)
_CUDA_VERSION, _HIP_VERSION, _CUDNN_VERSION, _NCCL_VERSION = "12.8", "6.4.0", 91002, (2, 27, 3)
# An A100's. Kernels' launch sizes follow it, and tensors' sizes hardly do.
_MULTIPROCESSORS = 108
_ACCELERATOR_NAMES = {
    "current_device_index": "current_device",
    "current_device_idx": "current_device",
    "set_device_index": "set_device",
    "set_device_idx": "set_device",
    "device_index": "device",
    "get_memory_info": "mem_get_info",
}
_WITHOUT_EFFECT = (
    "init", "_lazy_init", "_lazy_call", "synchronize", "empty_cache", "empty_host_cache", "ipc_collect", "manual_seed",
    "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all", "reset_accumulated_memory_stats",
    "set_sync_debug_mode", "_sleep", "_record_memory_history", "_dump_snapshot",
)  # fmt: skip
_NVTX = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
_SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate", "current_blas_handle")
# A multiprocessor's shared memory on NVIDIA's data-centre cards, by compute capability. Libraries choose kernels by it.
_SHARED_KIB = {(8, 0): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _replace(module: Any, name: str, function: Any) -> None:
    """Each name gets a function of its own, because torch's compiler refuses to load when two share one."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    replacement.__name__ = replacement.__qualname__ = name
    setattr(module, name, function if isinstance(function, type) else replacement)


def _capability(architecture: str) -> tuple[int, int]:
    """As torch gives it: (8, 9) for sm_89, (9, 4) for gfx942 and (11, 0) for gfx1100."""
    match = re.fullmatch(r"sm_(\d+)(\d)[a-z]?|gfx(\d+)(\d)[\da-f]", architecture.partition(":")[0])
    return (int(match[1] or match[3]), int(match[2] or match[4])) if match else _GENERIC_CAPABILITY


class _Cuda:
    """Each public method stands in for the function of that name."""

    def __init__(self, session: Session) -> None:
        card = session.request["card"]
        self._session, self._call, self._ledger = session, session.device.call, session.device.ledger
        self._is_amd = card["vendor"] == "amd"
        self._total = card["total_bytes"] or _GENERIC_BYTES
        major, minor = _capability(card["architecture"] or "")
        shared_kib = (not self._is_amd and _SHARED_KIB.get((major, minor))) or 100
        self._properties = SimpleNamespace(
            name=card["name"],
            major=major,
            minor=minor,
            total_memory=self._total,
            gcnArchName=card["architecture"] if self._is_amd else card["name"],
            multi_processor_count=_MULTIPROCESSORS,
            max_threads_per_multi_processor=2048,
            max_threads_per_block=1024,
            regs_per_multiprocessor=2**16,
            shared_memory_per_block=48 * 2**10,
            shared_memory_per_block_optin=(shared_kib - 1) * 2**10,
            shared_memory_per_multiprocessor=shared_kib * 2**10,
            L2_cache_size=40 * 2**20,
            warp_size=64 if self._is_amd and major < 10 else 32,
            # An A100's, in kHz and bits. Libraries choose kernels by the bandwidth.
            memory_clock_rate=1_593_000,
            memory_bus_width=5120,
            clock_rate=1_410_000,
            is_integrated=0,
            is_multi_gpu_board=0,
            uuid="00000000-0000-0000-0000-000000000000",
            pci_bus_id=0,
            pci_device_id=0,
            pci_domain_id=0,
        )

    def _index(self, device: Any) -> int:
        if isinstance(device, str):
            device = torch.device(device)
        index = getattr(device, "index", device)
        return self._call.current_gpu if index is None else int(index)

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def device_count(self) -> int:
        return self._session.gpus

    def current_device(self) -> int:
        return self._call.current_gpu

    def set_device(self, device: Any) -> None:
        self._exchange_device(self._index(device))

    def _exchange_device(self, index: int) -> int:
        if index < 0:
            return -1
        before, self._call.current_gpu = self._call.current_gpu, index
        self._ledger.here.gpu = index
        return before

    def get_device_properties(self, device: Any = None) -> Any:
        return self._properties

    def get_device_name(self, device: Any = None) -> str:
        return str(self._properties.name)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._properties.major, self._properties.minor

    def get_arch_list(self) -> list[str]:
        return [self._properties.gcnArchName if self._is_amd else "sm_{}{}".format(*self.get_device_capability())]

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return bool(including_emulation or self._is_amd or self._properties.major >= 8)

    def can_device_access_peer(self, device: Any, peer_device: Any) -> bool:
        return True

    def memory_allocated(self, device: Any = None) -> int:
        return self._ledger.used[self._index(device)]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._ledger.peak[self._index(device)]

    memory_reserved = memory_cached = device_memory_used = memory_allocated
    max_memory_reserved = max_memory_cached = max_memory_allocated

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._ledger.peak[self._index(device)] = self.memory_allocated(device)

    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        return max(0, self._total - self.memory_allocated(device)), self._total

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        statistics: dict[str, int] = defaultdict(int)
        for kind in ("allocated", "reserved", "active", "requested"):
            statistics[f"{kind}_bytes.all.current"] = self.memory_allocated(device)
            statistics[f"{kind}_bytes.all.peak"] = self.max_memory_allocated(device)
        return statistics

    def memory_summary(self, device: Any = None, abbreviated: bool = False) -> str:
        return f"{self.memory_allocated(device)} bytes allocated"

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        self._session.memory_fraction = fraction

    def get_per_process_memory_fraction(self, device: Any = None) -> float:
        return self._session.memory_fraction or 1.0

    def _set_allocator_settings(self, settings: str) -> None:
        self._session.allocator_settings += f",{settings}"

    def get_allocator_backend(self) -> str:
        return "native"

    def get_rng_state(self, device: Any = None) -> Any:
        # A seed and an offset.
        return torch.zeros(16, dtype=torch.uint8, device="cpu")

    def get_rng_state_all(self) -> list[Any]:
        return [self.get_rng_state() for _ in range(self.device_count())]

    def initial_seed(self) -> int:
        return int(torch.initial_seed())


def install(session: Session) -> None:
    cuda = _Cuda(session)
    functions = {name: getattr(cuda, name) for name in dir(_Cuda) if not name.startswith("_")}
    functions.update(dict.fromkeys(_WITHOUT_EFFECT, _nothing))
    functions.update(dict.fromkeys(_SENSORS, lambda device=None: 0))
    functions.update(streams.functions(session.device))
    functions["_exchange_device"] = functions["_maybe_exchange_device"] = cuda._exchange_device
    functions["_set_allocator_settings"] = cuda._set_allocator_settings
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs):
        for name in functions.keys() & vars(module).keys():
            _replace(module, name, functions[name])
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(session.gpus))
    torch.cuda.nccl.version = lambda: _NCCL_VERSION
    torch.cuda.nvtx._nvtx = SimpleNamespace(**dict.fromkeys(_NVTX, _nothing))
    for name in ("start", "stop"):
        _replace(torch.cuda.profiler, name, _nothing)
    _install_accelerator({**functions, "device": torch.cuda.device})
    _install_build(cuda._is_amd)
    _install_bindings(cuda)
    legacy.install()


def _install_accelerator(functions: dict[str, Any]) -> None:
    torch._C._get_accelerator = lambda *_, **__: torch.device("cuda")
    torch.Stream, torch.Event = streams.Stream, streams.Event
    if not hasattr(torch, "accelerator"):
        return
    for module in (torch.accelerator, getattr(torch.accelerator, "memory", torch.accelerator)):
        for name in list(vars(module)):
            # The accelerator's function of this name lists data types.
            if name != "get_device_capability" and (function := functions.get(_ACCELERATOR_NAMES.get(name, name))):
                _replace(module, name, function)
    _replace(torch.accelerator, "current_accelerator", torch._C._get_accelerator)


def _install_build(is_amd: bool) -> None:
    """Makes any build of torch look like one for this vendor."""
    version, cudnn = torch.version, torch.backends.cudnn
    version.cuda, version.hip = (None, version.hip or _HIP_VERSION) if is_amd else (version.cuda or _CUDA_VERSION, None)
    torch.backends.cuda.is_built = lambda: True
    for name, value in (("is_available", True), ("version", _CUDNN_VERSION)):
        # This module is an object that passes names on to the real one.
        setattr(getattr(cudnn, "m", cudnn), name, lambda value=value: value)
    # cuDNN's own layout for the weights is as large as they are.
    torch.nn.RNNBase.flatten_parameters = _nothing


def _install_bindings(cuda: _Cuda) -> None:
    """The bindings that libraries call directly."""
    bindings = {
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_getDevice": cuda.current_device,
        "_cuda_setDevice": cuda.set_device,
        "_cuda_getDeviceCount": cuda.device_count,
        "_cuda_clearCublasWorkspaces": _nothing,
        "_cuda_attach_out_of_memory_observer": _nothing,
        "_host_emptyCache": _nothing,
        "_accelerator_setAllocatorSettings": cuda._set_allocator_settings,
    }
    for name, function in bindings.items():
        _replace(torch._C, name, function)
