"""Collects a model's weights and caches as its blocks are described."""

from __future__ import annotations

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.model.families import Family
from gpuprobe.estimator.serving.model.spec import Experts, Part, Weight


class Builder:
    def __init__(self, config: Config, name: str, family: Family, layers: int) -> None:
        self.config, self.name, self.family, self.layers = config, name, family, layers
        self.hidden = self.required("hidden_size|n_embd|d_model|n_embed")
        self.norm_size = self.hidden * (2 if family.norm_bias else 1)
        # The layer being described, or None for what lies outside the layers.
        self.layer: int | None = None
        self.weights: list[Weight] = []
        self.caches: list[LayerCache] = []
        self.heads = self.widest_block = self.mlp_width = self.expanded_latent = 0
        self.experts: Experts | None = None

    @property
    def index(self) -> int:
        assert self.layer is not None
        return self.layer

    def required(self, names: str) -> int:
        if not (size := self.config.size(names, 0)):
            raise self.config.error(names, "is missing")
        return size

    def linear(self, name: str, part: Part, outputs: int, inputs: int, *, bias: bool = False, copies: int = 1) -> None:
        elements, matrix = copies * outputs * inputs, (outputs, inputs)
        self.weights.append(
            Weight(name=self._named(name), part=part, layer=self.layer, elements=elements, matrix=matrix)
        )
        self.vector(f"{name}.bias", copies * outputs * bias, part)

    def vector(self, name: str, elements: int, part: Part = "repeated") -> None:
        """A weight that is never quantized."""
        if elements:
            self.weights.append(Weight(name=self._named(name), part=part, layer=self.layer, elements=elements))

    def holds(self, elements: int) -> None:
        """Notes a block's activations for each token."""
        self.widest_block = max(self.widest_block, elements)

    def _named(self, name: str) -> str:
        return name if self.layer is None else f"layers.{self.layer}.{name}"
