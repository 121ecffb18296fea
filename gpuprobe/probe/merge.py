"""One list of devices from every backend's, in which a card appears once however many backends see it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuprobe.backends.base import meminfo
from gpuprobe.backends.registry import BACKENDS, VENDOR_OF_BACKEND
from gpuprobe.probe.health import with_conditions
from gpuprobe.probe.limits import documented_limits
from gpuprobe.probe.source import Source
from gpuprobe.snapshot import Device, HostMemory, Snapshot

# Not a backend: it only says whether CUDA starts, and replaces the documented limits of NVML's devices.
LIBCUDA = "cuda"


def snapshot_of(sources: Mapping[str, Source], memory: HostMemory | None) -> Snapshot:
    devices = merged(sources)
    return Snapshot(
        host=os.uname().nodename.encode(errors="replace").decode(),
        time=time.time(),
        devices=tuple(devices),
        cards=_cards(sources, devices),
        backends=tuple(sources[name].backend for name in BACKENDS),
        host_memory=memory,
    )


def merged(sources: Mapping[str, Source]) -> list[Device]:
    """Each vendor's devices in its own order, and then those that only OpenCL sees.

    The devices of a backend that is down are left out. They keep their numbers, so that no other's changes.
    """
    devices = _native(sources)
    if sources[LIBCUDA].state == "up":
        _add_libcuda(devices, sources[LIBCUDA])
    if sources["opencl"].state == "up":
        _add_opencl(devices, sources["opencl"].devices, polled=sources["opencl"].polled)
    return [device for device in devices.values() if device.backends]


def _cards(sources: Mapping[str, Source], devices: Sequence[Device]) -> tuple[Device, ...]:
    """The divided cards, each once, under the index of its first device."""
    indices = {device.parent_uuid: device.index for device in reversed(devices)}
    found = (card for source in reversed(list(sources.values())) if source.state == "up" for card in source.cards)
    return tuple(
        {card.uuid: replace(card, index=indices[card.uuid]) for card in found if card.uuid in indices}.values()
    )


def cuda_fails(libcuda: Source) -> bool:
    return any(libcuda.reply.get("conditions", {}).values())


def _add_libcuda(devices: dict[str, Device], libcuda: Source) -> None:
    seen = {each.uuid: each.limits for each in libcuda.devices}
    for uuid, device in devices.items():
        if device.native_runtime == "cuda" and device.up:
            if limits := seen.get(_digits(uuid)):
                device = replace(device, limits=device.limits | limits)
                # An old driver does not say what it reserves, which is what CUDA's total lacks.
                cuda_total = limits["cuda"].max_allocation_bytes
                if device.reserved_bytes is None and cuda_total and device.total_bytes and not device.unified_memory:
                    device = replace(device, reserved_bytes=max(0, device.total_bytes - cuda_total))
            devices[uuid] = with_conditions(device, libcuda.reply["conditions"])


def only_opencl_knows_free(sources: Mapping[str, Source]) -> bool:
    """Whether the OpenCL worker has to stay."""
    giving_free = [device for device in sources["opencl"].devices if device.free_bytes is not None]
    if not giving_free:
        return False
    devices = _native(sources)
    _add_opencl(devices, giving_free, polled=True)
    return any(device.backends == ("opencl",) for device in devices.values())


def _native(sources: Mapping[str, Source]) -> dict[str, Device]:
    """By UUID. A device that no backend vouches for just now has no `backends`."""
    devices: dict[str, Device] = {}
    first = 0
    for name, vendor in VENDOR_OF_BACKEND.items():
        source = sources[name]
        first = _next_index(devices) if name == vendor.backends[0] else first
        current = (name,) if source.state == "up" else ()
        for device in source.devices:
            if (twin := devices.get(device.uuid)) and twin.backends:
                devices[device.uuid] = replace(twin, backends=tuple(dict.fromkeys(twin.backends + current)))
                continue
            computes = device.up and device.uuid not in source.reply.get("display_only", ())
            documented = documented_limits(device.vendor, device.architecture, device.total_bytes) if computes else {}
            limits = {vendor.runtime: documented[vendor.runtime]} if documented else {}
            devices[device.uuid] = replace(device, index=first + device.index, backends=current, limits=limits)
    return devices


def _add_opencl(devices: dict[str, Device], opencl: Iterable[Device], *, polled: bool) -> None:
    by_digits = {_digits(uuid): uuid for uuid in devices}
    by_slot: dict[str, list[str]] = {}
    by_vendor: dict[str, list[str]] = {}
    for device in devices.values():
        by_slot.setdefault(_slot(device), []).append(device.uuid)
        by_vendor.setdefault(device.vendor, []).append(device.uuid)

    for seen in opencl:
        if not polled:
            seen = replace(seen, free_bytes=None, used_bytes=None)
        relatives = by_vendor.get(seen.vendor, []) if seen.type == "gpu" else []
        if seen.pci_bus_id:
            twins = by_slot.get(_slot(seen), [])
            twins = [uuid for uuid in twins if devices[uuid].pci_bus_id == seen.pci_bus_id and len(twins) > 1] or twins
        else:
            twins = relatives if len(relatives) == 1 else []
        if same := by_digits.get(_digits(seen.uuid)):
            twins = [same]
        for uuid in twins:
            devices[uuid] = _with_opencl(devices[uuid], seen, alone=len(twins) == 1)
        # With no address, it is surely one of its vendor's cards, though we cannot say which.
        if not twins and (seen.pci_bus_id or not relatives):
            device = replace(seen, index=_next_index(devices), backends=("opencl",))
            devices[seen.uuid] = _with_host_memory(device) if seen.type == "cpu" else device


def _with_opencl(device: Device, seen: Device, *, alone: bool) -> Device:
    # Slices of one card differ in size, so one's limits are not another's.
    limits = seen.limits
    if not alone and device.vendor == "nvidia":
        limits = {"opencl": documented_limits(device.vendor, device.architecture, device.total_bytes)["opencl"]}
    if device.backends:
        backends = tuple(dict.fromkeys((*device.backends, "opencl")))
        return replace(device, backends=backends, limits=device.limits | limits if device.up else {})
    if seen.free_bytes is None or not alone:
        return device
    # Its own backend is down, and OpenCL stands in under the same name.
    names = ("uuid", "index", "name", "pci_bus_id", "architecture", "driver_version", "parent_uuid")
    identity = {name: getattr(device, name) for name in names}
    return replace(seen, backends=("opencl",), limits=device.limits | limits, **identity)


def _with_host_memory(device: Device) -> Device:
    available = meminfo()[1]
    if available is None or device.total_bytes is None:
        return device
    free = min(available, device.total_bytes)
    return replace(device, free_bytes=free, used_bytes=device.total_bytes - free)


def _next_index(devices: Mapping[str, Device]) -> int:
    return max((device.index for device in devices.values()), default=-1) + 1


def _digits(uuid: str) -> str:
    """A UUID's hexadecimal digits. Jetson's has no prefix."""
    return re.sub(r"^[A-Z]+-|-", "", uuid).lower()


def _slot(device: Device) -> str:
    """The address without its function, where AMD's runtimes put a partition's number."""
    return (device.pci_bus_id or "").partition(".")[0]


def native_uuids(sources: Mapping[str, Source]) -> Sequence[str]:
    return sorted({device.uuid for name in VENDOR_OF_BACKEND for device in sources[name].devices})
