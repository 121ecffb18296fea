"""What one model takes on each device, under given settings."""

from __future__ import annotations

from msgspec import Struct

from gpuprobe.estimator.serving.llama_cpp.compute import compute_bytes
from gpuprobe.estimator.serving.llama_cpp.model import Model
from gpuprobe.estimator.serving.llama_cpp.placement import cache_bytes, place
from gpuprobe.estimator.serving.llama_cpp.settings import Settings


class Usage(Struct, frozen=True):
    """The three buffers that llama.cpp logs for a device."""

    weights: int = 0
    cache: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


def usage(model: Model, settings: Settings) -> list[Usage]:
    """By device, with the host last."""
    placement = place(model, settings)
    caches = cache_bytes(model, settings, placement.layers)
    return list(map(Usage, placement.weights, caches, compute_bytes(model, settings, placement)))
