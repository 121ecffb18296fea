"""What a server's own folder supplies to the code that the servers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server.flags import Flags, Syntax
from gpuprobe.estimator.serving.server.setup import Allotment, Setup
from gpuprobe.estimator.serving.server.split import Split
from gpuprobe.snapshot import Device
from gpuprobe.versions import Version

MOST_GPUS = 4096


class Names(NamedTuple):
    """The server's flags for what every server can be told. The first six are job keys."""

    seq_len: str
    batch_size: str
    memory_fraction: str
    tensor_parallel: str
    pipeline_parallel: str
    kv_cache_dtype: str
    data_parallel: str
    model: str
    overrides: str
    adapter_slots: str
    # The variable that gives each pipeline stage its number of layers.
    partition_variable: str


class Draft(NamedTuple):
    """Speculative decoding."""

    tokens: int
    # Where its guesses come from: a model's name, True for the model's own extra layers, or False for the prompt.
    source: str | bool


class Dialect(ABC):
    title: str
    # The name of its package, and the release that is assumed when none is known.
    library: str
    current: str
    syntax: Syntax
    names: Names
    default_model: str | None = None
    default_adapter_slots: int
    # Its name for the 8-bit cache that every card can keep.
    small_cache: str

    @abstractmethod
    def split(self, flags: Flags) -> tuple[Split, int]:
        """How the model is divided, and the GPUs that the server takes in all."""

    @abstractmethod
    def gpus_named(self, flags: Flags) -> tuple[str, ...] | None: ...

    @abstractmethod
    def draft(self, flags: Flags) -> Draft | None: ...

    @abstractmethod
    def allot(self, setup: Setup, device: Device) -> Allotment: ...

    @abstractmethod
    def savings(self, setup: Setup) -> Iterator[tuple[dict[str, object], str]]:
        """Changes of its own flags that save memory, each with a summary."""

    def parallel_sizes(self, flags: Flags) -> tuple[int, int, int]:
        """The tensor-, pipeline- and data-parallel sizes."""
        names = (self.names.tensor_parallel, self.names.pipeline_parallel, self.names.data_parallel)
        tensor, stages, replicas = (flags.count(name, most=MOST_GPUS) or 1 for name in names)
        return tensor, stages, replicas

    @abstractmethod
    def quantizes_by_layer(self, release: Version) -> bool:
        """Whether it turns each layer to FP8 as it loads it, and so never holds the whole plain model."""

    @abstractmethod
    def adjust(self, model: Model, flags: Flags) -> Model:
        """The model without what this server will not load."""

    def context(self, flags: Flags) -> int | None:
        return flags.count(self.names.seq_len)

    @abstractmethod
    def unmodelled_variables(self, environ: Mapping[str, str]) -> Iterator[str]: ...
