"""What passes between gpuprobe and the worker that dry-runs a script. The worker's side is plain JSON, a line each."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from gpuprobe.estimator.core.convolution import Convolution
from gpuprobe.estimator.trace.messages import Dependencies, Failure, Stage
from gpuprobe.footprint import Growth, PeakAt, Phase
from gpuprobe.snapshot import Device


class Card(Struct, frozen=True, kw_only=True):
    """The GPU that the script is told it has."""

    name: str
    vendor: str
    # Such as sm_89 or gfx942.
    architecture: str | None
    # None for a card of no particular size.
    total_bytes: int | None

    @classmethod
    def of(cls, device: Device) -> Card:
        return cls(
            name=device.name,
            vendor=device.vendor,
            architecture=device.architecture,
            total_bytes=device.runtime_total_bytes,
        )


class Request(Struct, frozen=True, kw_only=True):
    # What follows the interpreter: a path, or what follows -m or -c, and then the script's arguments.
    kind: Literal["path", "module", "code"]
    target: str
    arguments: tuple[str, ...]
    card: Card
    # The GPUs that the script sees on its host, and the ranks on all hosts.
    gpus: int = 1
    world_size: int = 1
    seconds: float
    # Inherited descriptors. The worker writes replies to the first, and reads answers to questions from the second.
    reply_fd: int = -1
    answer_fd: int = -1
    # For the worker's modules that load checkpoints, reach the hub and stand in for other ranks.
    options: dict[str, Any] = {}


class Engine(Struct, frozen=True, kw_only=True):
    """A vLLM engine in the script's process. The other fields are those of `gpuprobe.footprint.Colocated`."""

    # What `vllm serve` would be given.
    arguments: tuple[str, ...]
    version: str
    start_bytes: int
    slack_bytes: int


class DryRun(Struct, frozen=True, kw_only=True):
    """What a script took on its fullest GPU."""

    # Block n has sizes[n] bytes and counts as parts[n]. It is taken at the event n, and given back at ~n.
    sizes: list[int]
    parts: list[str]
    events: list[int]
    # The blocks that are cuDNN's workspaces, each with its convolution.
    convolutions: list[tuple[int, Convolution]]
    # Block -> its stream, where that is not the default one.
    streams: dict[int, int]
    phases: tuple[Phase, ...]
    peak_at: PeakAt | None
    growth: Growth | None
    # What one rank holds in RAM at its peak.
    host_bytes: int
    gpus: int
    # The size of each process group that would have a communicator on the GPU.
    communicators: tuple[int, ...]
    engine: Engine | None = None
    batch_size: int | None
    parameters: int
    trainable_parameters: int
    versions: dict[str, str]
    expandable_segments: bool
    # The share of the card to which the script limits itself.
    memory_fraction: float | None
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    # Each thing that was not sized -> whether it can only add to the need.
    unmodelled: dict[str, bool]
    # Each reason for a wider error -> the share of the need that it adds.
    doubts: dict[str, float]
    # Set when the script failed after it had used the GPU. The rest is then what it had done so far.
    failure: Failure | None = None
    # The place of the evaluation loop that was shortened last, unless it is too long to run whole.
    last_evaluation: str | None = None


class Finished(Struct, tag=True):
    run: DryRun
    dependencies: Dependencies


class Question(Struct, tag=True):
    """The worker waits for one line of JSON in answer."""

    topic: str
    fields: dict[str, Any]


Reply = Stage | Question | Finished | Failure
