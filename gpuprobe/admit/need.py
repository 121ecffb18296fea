"""From a job's own footprint to what it needs on one card: the context, and the pool that its framework takes."""

from __future__ import annotations

import math

from gpuprobe.admit.cards import CARDS
from gpuprobe.admit.context import context_bytes, context_error_bytes
from gpuprobe.backends.nvidia import compute_capability
from gpuprobe.footprint import Estimate, Footprint, Pool
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Runtime
from gpuprobe.units import GIB

UNUSED_POOL = "rest of the pool"
# The part by which a run that ran out of memory raised the need.
HISTORY = "history"
# What the loop's later steps will have kept by its end.
GROWTH = "growth over the loop"
_LARGEST_CARD = round(max(card.usable_gib for card in CARDS) * GIB)


def declared_footprint(job: Job) -> Footprint:
    assert job.memory is not None
    share = job.memory_fraction
    given = ("memory is taken as given, so the model was not sized",) if job.model else ()
    return Footprint(
        method="declared",
        framework=job.framework,
        breakdown={"declared": job.memory},
        pool=Pool(fraction=share, of="total") if share else None,
        largest_allocation_bytes=job.largest_allocation,
        assumptions=given,
    )


def inside_pool(footprint: Footprint) -> int:
    return sum(footprint.breakdown.values())


def pool_limit(footprint: Footprint, device: Device) -> int | None:
    """The most that the job's tensors may take, where a fixed share of the card caps them."""
    if footprint.pool and footprint.pool.of == "total" and device.runtime_total_bytes is not None:
        return int(footprint.pool.fraction * device.runtime_total_bytes)
    return None


def _projected_growth(footprint: Footprint) -> int:
    growth = footprint.growth
    return growth.bytes_per_step * max(0, growth.steps - growth.steps_seen) if growth and growth.steps else 0


def estimate_on(footprint: Footprint, device: Device, runtime: Runtime) -> Estimate:
    footprint = footprint.on(device)
    # An engine's footprint on a card has its context in it, since the engine's cache is what that leaves.
    context = {} if footprint.method == "serving" else context_bytes(footprint, device, runtime)
    doubt = footprint.allowance_error_bytes + (context_error_bytes(footprint, device, runtime) if context else 0)
    growth = _projected_growth(footprint)
    inside = inside_pool(footprint)
    libraries = sum(footprint.outside_pool.values())
    reserve = {"kept out of the pool": max(0, _reserve(footprint, device) - libraries)}
    beside = sum(context.values()) + libraries + sum(reserve.values())
    least_pool = max(inside, _least_pool(footprint, device))
    breakdown = dict(footprint.breakdown)
    for parts in ({UNUSED_POOL: least_pool - inside}, footprint.outside_pool, reserve, context, {GROWTH: growth}):
        for part, size in parts.items():
            breakdown[part] = breakdown.get(part, 0) + size

    # A caching allocator grows as far as it likes on an empty card, and gives way on a full one.
    pool_peak = footprint.pool_peak_bytes or inside
    if (available := device.available_bytes) is not None:
        if footprint.pool and footprint.pool.of == "free":
            pool_peak = int(footprint.pool.fraction * (available - sum(context.values())))
        pool_peak = min(pool_peak, available - beside)
    else:
        pool_peak = min(pool_peak, (device.total_bytes or _LARGEST_CARD) - beside)
    pool_peak = max(pool_peak, least_pool)

    return Estimate(
        parameters=footprint.parameters,
        trainable_parameters=footprint.trainable_parameters,
        tensor_peak_bytes=footprint.tensor_peak_bytes,
        pool_peak_bytes=None if footprint.pool_peak_bytes is None else pool_peak,
        expected_bytes=max(pool_peak, least_pool + growth) + beside,
        required_bytes=least_pool + beside + growth,
        likely_error_bytes=round(footprint.likely_error * (inside + beside - sum(context.values()))) + doubt,
        largest_allocation_bytes=footprint.largest_allocation_bytes,
        breakdown={part: size for part, size in breakdown.items() if size},
        method=footprint.method,
        assumptions=footprint.assumptions,
        unmodelled=footprint.unmodelled,
        lower_bound=bool(footprint.unmodelled) and not footprint.may_be_less,
        layers=footprint.layers or None,
        peak_at=footprint.peak_at,
        phases=footprint.phases or None,
        growth_bytes_per_step=_growth_per_step(footprint),
        host_bytes=footprint.host_bytes,
        serving=footprint.serving,
    )


def _growth_per_step(footprint: Footprint) -> int | None:
    if footprint.growth:
        return footprint.growth.bytes_per_step
    return 0 if footprint.method == "command" else None


def _reserve(footprint: Footprint, device: Device) -> int:
    if footprint.pool is None:
        return 0
    capability = compute_capability(device) or math.inf
    return max((size for least, size in footprint.pool.reserve.items() if least <= capability), default=0)


def _least_pool(footprint: Footprint, device: Device) -> int:
    pool = footprint.pool
    if pool is None or pool.of == "total":
        return pool_limit(footprint, device) or 0
    if pool.reserve:
        return 0
    # A share of what is free: the share must hold the model, and the rest must hold the libraries.
    libraries = sum(footprint.outside_pool.values())
    free = max(inside_pool(footprint) / pool.fraction, libraries / max(1 - pool.fraction, 1e-3))
    return math.ceil(free) - libraries
