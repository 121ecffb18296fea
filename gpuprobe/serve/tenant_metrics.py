"""Who uses each device. A tenant is one combination of user, container, Kubernetes pod and Slurm job."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from gpuprobe.serve.metric import OF_DEVICE, Key, Metric, PageData, Series, label
from gpuprobe.snapshot import Device, Process

# What some of a device's processes use of it, or None when that is unknown.
_Measure = Callable[[Sequence[Process], Device], float | None]

_TENANT = ("user", "container", "pod", "slurm_job")
_PROCESS = (*OF_DEVICE, "pid", "name", "user")
_tenant_of = attrgetter(*_TENANT)


def _memory(processes: Sequence[Process], _: Device) -> float | None:
    """A sum that left a process out would look complete."""
    sizes = [process.used_bytes for process in processes]
    return None if None in sizes else sum(filter(None, sizes))


def _utilization(processes: Sequence[Process], device: Device) -> float | None:
    """Where the driver does not tell processes apart, the device's is theirs if they are alone or it is idle."""
    shares = [process.utilization_ratio for process in processes]
    if None not in shares:
        return min(1, sum(filter(None, shares)))
    alone = len(processes) == len(device.processes or ())
    return device.utilization_ratio if alone or device.utilization_ratio == 0 else None


def _gpus(processes: Sequence[Process], device: Device) -> float | None:
    share = device.card_share if device.parent_uuid else 1
    own, every = ([each for each in group if not each.graphics_only] for group in (processes, device.processes or ()))
    if share is None or not own:
        return None
    held, whole = _memory(own, device), _memory(every, device)
    return share * (held / whole if held is not None and whole else len(own) / len(every))


def _by_tenant(name: str, help: str, measure: _Measure) -> Metric:
    def read(data: PageData) -> Series:
        series: Series = {}
        for key, device in data.devices:
            tenants: dict[tuple[str | None, ...], list[Process]] = {}
            for process in device.processes or ():
                tenants.setdefault(_tenant_of(process), []).append(process)
            for tenant, processes in tenants.items():
                if (value := measure(processes, device)) is not None:
                    series[key + tuple(map(label, tenant))] = value
        return series

    return Metric(f"gpuprobe_tenant_{name}", help, (*OF_DEVICE, *_TENANT), read)


TENANT_METRICS = (
    Metric(
        "gpuprobe_processes",
        "Processes that use the device.",
        OF_DEVICE,
        lambda data: {key: len(device.processes) for key, device in data.devices if device.processes is not None},
    ),
    _by_tenant("memory_bytes", "Device memory that one tenant's processes hold.", _memory),
    _by_tenant("utilization_ratio", "The share of recent time in which its kernels ran.", _utilization),
    _by_tenant("gpus", "The part of a whole card that it holds. Tenants divide a device by their memory.", _gpus),
)


def _sized_processes(data: PageData) -> Iterator[tuple[Key, Process, Device]]:
    for key, device in data.devices:
        for process in device.processes or ():
            if process.used_bytes is not None:
                yield (*key, str(process.pid), label(process.name), label(process.user)), process, device


def process_metrics(most: int) -> tuple[Metric, ...]:
    """Series for the `most` processes that hold the most memory."""

    def by_process(name: str, help: str, measure: _Measure) -> Metric:
        def read(data: PageData) -> Series:
            largest = heapq.nlargest(most, _sized_processes(data), key=lambda each: each[1].used_bytes or 0)
            values = ((key, measure([process], device)) for key, process, device in largest)
            return dict(sorted((key, value) for key, value in values if value is not None))

        return Metric(f"gpuprobe_process_{name}", help, _PROCESS, read)

    return (
        by_process("memory_bytes", "Device memory that one process holds.", _memory),
        by_process("utilization_ratio", "The share of recent time in which its kernels ran.", _utilization),
        Metric(
            "gpuprobe_process_series_omitted",
            "Processes left out because of the cap.",
            (),
            lambda data: {(): max(0, sum(1 for _ in _sized_processes(data)) - most)},
        ),
    )
