"""What a host's devices looked like at one moment. Unknown is None, never 0."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpuprobe.backends.registry import VENDORS

Runtime = Literal["cuda", "hip", "xpu", "opencl"]
ComputeMode = Literal["default", "exclusive_process", "prohibited"]
Origin = Literal["live", "what-if", "replay", "server", "prometheus"]

# The most that a driver is taken to count as used on an idle card.
_DRIVER_RESERVE = 2**30


class Limits(Struct, frozen=True, kw_only=True):
    """What one runtime allows on one device."""

    max_allocation_bytes: int | None = None
    max_work_group_size: int | None = None
    max_work_item_sizes: tuple[int, ...] | None = None
    local_memory_bytes: int | None = None
    # Whether a global size must be a multiple of the local size.
    uniform_work_groups: bool | None = None
    source: str


class Process(Struct, frozen=True, kw_only=True):
    """A holder of device memory. Command lines hold secrets, so only the executable's name is kept."""

    pid: int
    used_bytes: int | None = None
    name: str | None = None
    user: str | None = None
    container: str | None = None
    pod: str | None = None
    container_name: str | None = None  # in its pod
    slurm_job: str | None = None
    utilization_ratio: float | None = None
    # It draws and does not compute, so it does not take up an exclusive card.
    graphics_only: bool = False


class Device(Struct, frozen=True, kw_only=True):
    uuid: str
    index: int
    name: str
    vendor: str  # lower case: nvidia, amd, intel, ...
    type: Literal["gpu", "cpu", "accelerator"] = "gpu"
    pci_bus_id: str | None = None
    architecture: str | None = None
    driver_version: str | None = None
    # The whole card, when this device is a MIG slice or a partition of it.
    parent_uuid: str | None = None
    # The part of that card's compute that it has, and a MIG slice's GPU instance.
    card_share: float | None = None
    gpu_instance: int | None = None
    backends: tuple[str, ...] = ()

    total_bytes: int | None = None
    free_bytes: int | None = None
    used_bytes: int | None = None
    # The part of the total that the driver keeps, and that CUDA leaves out of its own total.
    reserved_bytes: int | None = None
    # Devices with the same group draw on the same memory, as the compute instances of one MIG GPU instance do.
    memory_group: str | None = None
    unified_memory: bool = False
    leased_bytes: int | None = None
    # The part of the leases that their jobs have not allocated yet.
    unclaimed_bytes: int | None = None
    # Why the leases could not be read. What is available is then unknown.
    lease_problem: str | None = None

    up: bool = True
    healthy: bool | None = None
    problems: tuple[str, ...] = ()
    # What needs attention, but lets it take work.
    warnings: tuple[str, ...] = ()
    conditions: dict[str, bool] = {}  # each health condition that could be checked -> whether it holds
    compute_mode: ComputeMode | None = None
    limits: dict[Runtime, Limits] = {}
    processes: tuple[Process, ...] | None = None
    # Stands in for `processes` in `exclusive_taken`, from a source that does not list them.
    reported_taken: bool | None = None

    utilization_ratio: float | None = None
    memory_utilization_ratio: float | None = None
    encoder_utilization_ratio: float | None = None
    decoder_utilization_ratio: float | None = None
    activity_ratio: dict[str, float] = {}  # graphics, sm, sm_occupancy, tensor, memory
    temperature_celsius: float | None = None
    memory_temperature_celsius: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    clocks_hertz: dict[str, int] = {}  # graphics, sm, memory
    throttle: dict[str, bool] = {}  # reason -> active now
    ecc_errors: dict[str, int] = {}  # corrected, uncorrected
    xid_errors: dict[str, int] = {}  # code -> count since watching began
    xid_times: dict[str, float] = {}  # code -> Unix time of its last error
    last_xid: int | None = None
    # The last XID until the card has recovered from it, and then 0.
    active_xid: int | None = None
    remapped_rows: dict[str, int] = {}  # correctable, uncorrectable
    vgpu_licensed: bool | None = None

    pcie_link_width: int | None = None
    pcie_max_link_width: int | None = None
    pcie_generation: int | None = None
    pcie_replays: int | None = None
    pcie_bytes_per_second: dict[str, float] = {}  # transmit, receive
    interconnect: str | None = None  # nvlink, xgmi
    interconnect_links: dict[str, int] = {}  # up, down
    interconnect_errors: dict[str, int] = {}
    interconnect_bytes: dict[str, int] = {}  # transmit, receive
    interconnect_bytes_per_second: dict[str, float] = {}

    @property
    def label(self) -> str:
        return f"{'device' if self.type != 'gpu' else 'GPU'} {self.index} ({self.name})"

    @property
    def runtime_total_bytes(self) -> int | None:
        """The total that a framework sees, and takes its share of."""
        return None if self.total_bytes is None else self.total_bytes - (self.reserved_bytes or 0)

    @property
    def available_bytes(self) -> int | None:
        """Free memory, less what leases have yet to claim."""
        if self.free_bytes is None or self.lease_problem:
            return None
        return max(0, self.free_bytes - (self.unclaimed_bytes or 0))

    @property
    def exclusive_taken(self) -> bool | None:
        """Whether a device that allows one process has it, or is leased. None if unknown, or in another mode."""
        if self.compute_mode != "exclusive_process":
            return None
        if self.processes is None:
            return True if self.reported_taken is None and self.leased_bytes else self.reported_taken
        # The MPS server is the one process, and it shares the card among its clients.
        if any((process.name or "").startswith("nvidia-cuda-mps") for process in self.processes):
            return False
        if self.leased_bytes or any(not process.graphics_only for process in self.processes):
            return True
        # Inside a container, the driver may list no process from outside it.
        unlisted = (self.used_bytes or 0) - sum(process.used_bytes or 0 for process in self.processes)
        return None if unlisted > _DRIVER_RESERVE and not self.unified_memory else False

    @property
    def native_runtime(self) -> Runtime:
        return VENDORS[self.vendor].runtime_of(self) if self.type == "gpu" and self.vendor in VENDORS else "opencl"


class Backend(Struct, frozen=True, kw_only=True):
    """`absent` (no such hardware here) and `skipped` (not asked) are no failure; `down` is."""

    name: str
    state: Literal["up", "down", "absent", "skipped"]
    detail: str | None = None
    last_success: float | None = None
    poll_seconds: float | None = None


class Lease(Struct, frozen=True, kw_only=True):
    """Memory on one device that is promised to a running job."""

    uuid: str
    leased_bytes: int
    unclaimed_bytes: int
    pid: int | None = None
    user: str | None = None
    name: str | None = None


class HostMemory(Struct, frozen=True, kw_only=True):
    """The RAM that a job started here could take."""

    available_bytes: int
    # The most that there could ever be: the host's RAM, or the lowest limit.
    total_bytes: int | None = None
    # What sets `available_bytes`, as a message would name it: "the host", "its cgroup", "its Slurm job".
    limited_by: str = "the host"


class Snapshot(Struct, frozen=True, kw_only=True):
    schema: int = 1
    host: str
    time: float  # Unix seconds
    origin: Origin = "live"
    devices: tuple[Device, ...]
    # The cards that are divided into some of those devices, with the sensors that belong to a whole card.
    cards: tuple[Device, ...] = ()
    backends: tuple[Backend, ...] = ()
    leases: tuple[Lease, ...] = ()
    host_memory: HostMemory | None = None

    @property
    def oldest_reading(self) -> float:
        """When its least recent figures were read. A daemon keeps a slow backend's beside the others' new ones."""
        return min(
            [self.time, *(each.last_success for each in self.backends if each.state == "up" and each.last_success)]
        )
