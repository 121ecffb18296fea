"""The fewest cards of one kind on which a job fits, and the sharding that gets there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuprobe.admit.remedies import Settings, sharded
from gpuprobe.admit.search import Search
from gpuprobe.job.spec import Job

# What the usual server holds.
GPUS_PER_HOST = 8
_MOST_HOSTS_TRAINING, _MOST_HOSTS_SERVING = 512, 16
# Mildest first: each later one sends more between the cards.
_SHARDINGS = ("ddp", "zero1", "zero2", "fsdp", "zero3")
_NAMES = {"ddp": "DDP", "zero1": "ZeRO 1", "zero2": "ZeRO 2", "zero3": "ZeRO 3", "fsdp": "FSDP"}
# When twice the cards save less than this share of the need, more will not help.
_LEAST_GAIN = 0.002


class Layout(NamedTuple):
    gpus: int
    nodes: int
    settings: Settings
    # How the model is split, in words. None on one GPU, or where the command itself decides.
    split: str | None

    @property
    def total(self) -> int:
        return self.gpus * self.nodes

    @property
    def summary(self) -> str:
        hosts = f" on {self.nodes} hosts" if self.nodes > 1 else ""
        return f"use {self.total} GPUs{hosts}" + (f", with {self.split}" if self.split else "")


def fewest_gpus(
    search: Search,
    per_host: int,
    *,
    more_than: int = 0,
    at_most: float = math.inf,
    others: Settings | None = None,
    every_split: bool = False,
) -> Layout | None:
    """Counts go up by one GPU within a host, and then by whole hosts. None when no count fits.

    `others` are further changes to the job, which become part of the layout's settings. The count is found
    with one strong sharding, unless `every_split` is set: another may need fewer cards, as its buffers differ.
    """
    job = search.variants.job
    if "gpus" not in search.variants.keys:
        as_given = Layout(job.gpus or 1, job.nodes or 1, {}, None)
        return as_given if not more_than and search.fits({}) else None
    most_hosts = _MOST_HOSTS_TRAINING if job.trains and not search.variants.slow else _MOST_HOSTS_SERVING
    shapes = [(gpus, 1) for gpus in range(1, per_host + 1)] + [(per_host, n) for n in range(2, most_hosts + 1)]
    shapes = [(gpus, nodes) for gpus, nodes in shapes if more_than < gpus * nodes <= at_most]
    others = others or {}
    shape = _first_fitting(search, shapes, others, _NAMES["fsdp"])
    for split in _NAMES.values() if every_split and "sharding" in search.variants.keys else ():
        fewer = shapes[: shapes.index(shape)] if shape else shapes
        if fewer and search.fits(_layout(search, fewer[-1], others, split).settings):
            shape = _first_fitting(search, fewer, others, split) or fewer[-1]
    if shape is None:
        return None
    return next(layout for layout in _layouts(search, *shape, others) if search.fits(layout.settings))


def _first_fitting(
    search: Search, shapes: Sequence[tuple[int, int]], others: Settings, split: str
) -> tuple[int, int] | None:
    """Doubles until a shape fits, then halves the gap. A shape that the model cannot be split into is passed over."""
    left, found, last_need = list(shapes), None, None
    at = 0
    while left:
        at = len(left) // 2 if found else min(at, len(left) - 1)
        gpus, nodes = left[at]
        outcome = search.run(_layout(search, left[at], others, split).settings)
        if outcome is None or (outcome.verdict.verdict == "unknown" and gpus * nodes > 1):
            if search.variants.slow and not found:
                return None
            del left[at]
        elif outcome.verdict.fits:
            found, left = left[at], left[:at]
        elif any(reason.code == "gpu_count" for reason in outcome.verdict.reasons):
            del left[at]
        else:
            left = left[at + 1 :]
            need = outcome.verdict.estimate.required_bytes if outcome.verdict.estimate else None
            if not found and need and last_need and not outcome.footprint.on_device and need > last_need:
                return None
            last_need = round(need * (1 - _LEAST_GAIN)) if need and gpus * nodes > 1 else None
            at = sum(each * hosts < 2 * gpus * nodes for each, hosts in left)
    return found


def _layout(search: Search, shape: tuple[int, int], others: Settings, split: str) -> Layout:
    """The layout with this split, or where the job has none such, the strongest."""
    layouts = list(_layouts(search, *shape, others))
    return next((layout for layout in layouts if layout.split == split), layouts[-1])


def _layouts(search: Search, gpus: int, nodes: int, others: Settings) -> Iterator[Layout]:
    """The ways to run the job on these cards, mildest first."""
    job, keys = search.variants.job, search.variants.keys
    settings: Settings = others | {"gpus": gpus} | ({"nodes": nodes} if nodes > 1 or (job.nodes or 1) > 1 else {})
    if search.variants.footprint.method in ("command", "serving"):
        changed = search.variants.changed(settings) or job
        if not job.is_command:  # In a job file, more GPUs with no split would mean more replicas.
            split = {key: getattr(changed, key) for key in ("tensor_parallel", "pipeline_parallel")}
            settings |= {key: count for key, count in split.items() if (count or 1) != (getattr(job, key) or 1)}
        yield Layout(gpus, nodes, settings, _parallelism(changed.tensor_parallel, changed.pipeline_parallel))
    elif not job.trains and "tensor_parallel" in keys:
        stages = {"pipeline_parallel": nodes} if nodes > 1 or job.pipeline_parallel else {}
        yield Layout(gpus, nodes, settings | {"tensor_parallel": gpus} | stages, _parallelism(gpus, nodes))
    elif gpus * nodes == 1 or "sharding" not in keys or not job.trains:
        yield Layout(gpus, nodes, settings, None)
    else:
        for sharding in _shardings(job):
            own = sharding == (job.sharding or "ddp")
            yield Layout(gpus, nodes, settings | ({} if own else sharded(job, sharding)), _NAMES[sharding])


def _shardings(job: Job) -> Sequence[str]:
    """The job's own sharding and the stronger ones. A DeepSpeed job stays with DeepSpeed."""
    if job.sharding in ("zero3", "fsdp") or "parameters" in job.offload:
        return (job.sharding or "zero3",)
    if job.sharding in ("zero1", "zero2") or job.offload:
        return [each for each in _SHARDINGS[_SHARDINGS.index(job.sharding or "zero2") :] if each != "fsdp"]
    return _SHARDINGS


def _parallelism(tensor: int | None, pipeline: int | None) -> str | None:
    ways = {"tensor parallel": tensor or 1, "pipeline parallel": pipeline or 1}
    return ", ".join(f"{name} {count}" for name, count in ways.items() if count > 1) or None
