"""Every reason for which one device could not take one rank of a job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuprobe.admit.need import GROWTH, UNUSED_POOL, inside_pool, pool_limit
from gpuprobe.footprint import Estimate, Footprint, Growth
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Runtime, Snapshot
from gpuprobe.units import format_size
from gpuprobe.verdict import Reason

# A loop of unknown length is taken to end before this many steps.
_LONGEST_LOOP = 10**6


def headroom_on(job: Job, device: Device) -> int:
    return job.headroom.on(device.total_bytes) if job.headroom else 0


def margin_on(job: Job, estimate: Estimate, device: Device) -> int | None:
    if (available := device.available_bytes) is None or not device.up:
        return None
    return available - estimate.required_bytes - headroom_on(job, device)


def room_to_grow(footprint: Footprint, device: Device, margin: int | None) -> int | None:
    """Within a fixed pool the model can outgrow only the pool, however little the pool leaves of the card."""
    if footprint.spare_bytes is not None and margin is not None:
        return min(margin, footprint.spare_bytes)
    limit = pool_limit(footprint, device)
    return margin if limit is None else limit - inside_pool(footprint)


def state_reasons(job: Job, device: Device) -> Iterator[Reason]:
    problems = "; ".join(device.problems)
    if device.healthy is False:
        yield Reason("unhealthy", f"{device.label} cannot take work: {problems or 'its driver reports a fault'}")
    elif not device.up or device.free_bytes is None:
        yield Reason("free_unknown", f"{device.label} does not report its free memory{problems and ': ' + problems}")
    elif device.lease_problem:
        yield Reason("free_unknown", f"the leases on {device.label} are unknown: {device.lease_problem}")
    if device.compute_mode == "prohibited":
        yield Reason("compute_mode", f"{device.label} is in prohibited mode, which allows no process")
    elif device.compute_mode == "exclusive_process":
        yield from _exclusive_reasons(device)
    if (job.gpus or 1) > 1 and device.vendor == "nvidia" and device.parent_uuid:
        yield Reason("gpu_count", f"{device.label} is a MIG slice, which cannot be one of a job's {job.gpus} GPUs")


def _exclusive_reasons(device: Device) -> Iterator[Reason]:
    if device.exclusive_taken:
        yield Reason("compute_mode", f"{device.label} allows one process, and has one")
    elif device.exclusive_taken is None:
        yield Reason("limit_unknown", f"{device.label} allows one process, and does not say whether it has one")


def memory_reasons(job: Job, footprint: Footprint, estimate: Estimate, device: Device) -> Iterator[Reason]:
    headroom = headroom_on(job, device)
    available = device.available_bytes if device.up else None
    room = device.total_bytes if available is None else available
    if footprint.refusals:
        yield from (Reason(refusal.code, refusal.message) for refusal in footprint.refusals)
        return
    if room is None:
        return
    unused = estimate.breakdown.get(UNUSED_POOL, 0)
    steady = estimate.required_bytes - estimate.breakdown.get(GROWTH, 0)
    limit, inside = pool_limit(footprint, device), inside_pool(footprint)
    if steady - unused + headroom > room:
        plus = f" and {format_size(headroom)} of headroom" if headroom else ""
        has = "in all" if available is None else "that is free and not leased" if device.unclaimed_bytes else "free"
        needs = f"the job needs {'at least ' * estimate.lower_bound}{format_size(steady - unused)}{plus}"
        yield Reason("memory", f"{needs}, but {device.label} has {format_size(room)} {has}")
    elif limit is not None and inside > limit:
        needs = f"the job needs {format_size(inside)} inside its pool, but {_pool(footprint)} of {device.label}"
        yield Reason("preallocation", f"{needs} is {format_size(limit)}")
    elif steady + headroom > room:
        yield Reason("preallocation", _crowded_pool(footprint, estimate, device, room - headroom))
    elif footprint.growth and footprint.growth.bytes_per_step > 0:
        yield from _growth_reasons(footprint.growth, room - headroom - steady, device)


def _growth_reasons(growth: Growth, spare: int, device: Device) -> Iterator[Reason]:
    failing = growth.steps_seen + spare // growth.bytes_per_step + 1
    line = f" at {growth.file}:{growth.line}" if growth.file else ""
    fills = f"each step keeps {format_size(growth.bytes_per_step)} for good{line}, which fills {device.label}"
    if growth.steps is not None and failing <= growth.steps:
        yield Reason("growth", f"{fills} at about step {failing:,} of {growth.steps:,}")
    elif growth.steps is None and failing <= _LONGEST_LOOP:
        yield Reason("limit_unknown", f"{fills} at about step {failing:,}, and the loop's length is unknown")


def host_memory_reasons(estimate: Estimate, devices: Sequence[Device], snapshot: Snapshot) -> Iterator[Reason]:
    """`devices` are those that the job would take on this host."""
    if not estimate.host_bytes or snapshot.host_memory is None:
        return
    shared = estimate.required_bytes * sum(device.unified_memory for device in devices)
    needed, memory = estimate.host_bytes + shared, snapshot.host_memory
    if needed > memory.available_bytes:
        needs = f"the job needs {format_size(needed)} of host RAM" + (", its GPU's share included" if shared else "")
        yield Reason("host_memory", f"{needs}, but {memory.limited_by} has {format_size(memory.available_bytes)} left")


def _pool(footprint: Footprint) -> str:
    assert footprint.pool is not None
    return f"{footprint.framework or 'the framework'}'s {footprint.pool.fraction:.0%}"


def _crowded_pool(footprint: Footprint, estimate: Estimate, device: Device, room: int) -> str:
    if (limit := pool_limit(footprint, device)) is None:
        needs = f"needs {format_size(estimate.required_bytes)} free to hold the model and leave room for the libraries"
        return f"{_pool(footprint)} of free memory {needs}, but {device.label} has {format_size(room)}"
    takes = f"{_pool(footprint)} of {device.label}, taken at start, is {format_size(limit)}"
    if limit > room:
        return f"{takes}, but only {format_size(room)} is free"
    beside = format_size(estimate.required_bytes - limit)
    return f"{takes}; that leaves {format_size(room - limit)}, and the libraries need {beside} outside the pool"


def allocation_reasons(job: Job, estimate: Estimate, device: Device, runtime: Runtime) -> Iterator[Reason]:
    if (largest := estimate.largest_allocation_bytes) is None:
        return
    limit = device.limits[runtime].max_allocation_bytes if runtime in device.limits else None
    if limit is not None and largest > limit:
        allows = f"{runtime} on {device.label} allows {format_size(limit)} ({limit:,} bytes)"
        yield Reason("max_allocation", f"one buffer takes {format_size(largest)} ({largest:,} bytes), but {allows}")
    elif limit is None and runtime == "opencl":  # Under CUDA and HIP one buffer may take all that is free.
        yield Reason("limit_unknown", f"the largest allocation under opencl on {device.label} is unknown")
