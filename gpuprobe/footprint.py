"""A job's memory: its own Footprint, and the Estimate of that on one card. Sizes are per GPU, for the fullest rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from gpuprobe.snapshot import Device

# Called with a line of text about slow work.
Progress = Callable[[str], None]
Phase = Literal["load", "forward", "backward", "optimizer", "evaluation", "generation"]

# A current CUDA card of no particular size, for a job that is sized with no card in view.
GENERIC_CARD = Device(uuid="what-if-0", index=0, name="generic CUDA card", vendor="nvidia", architecture="sm_89")


class Layer(Struct, frozen=True, kw_only=True):
    name: str
    type: str
    shape: tuple[int, ...]
    parameters: int
    weight_bytes: int
    output_bytes: int


class Pool(Struct, frozen=True, kw_only=True):
    """The share of the card that a framework takes at start. The job's tensors must fit inside it."""

    fraction: float
    of: Literal["total", "free"]
    # Least compute capability -> bytes that a pool of all free memory leaves alone.
    reserve: dict[int, int] = {}


class PeakAt(Struct, frozen=True, kw_only=True):
    phase: Phase
    file: str | None = None
    line: int | None = None


class Growth(Struct, frozen=True, kw_only=True):
    """Memory that each step of a loop keeps for good."""

    bytes_per_step: int
    # The steps that the need already covers, and those of the whole loop. None when its length is unknown.
    steps_seen: int = 0
    steps: int | None = None
    # The line that keeps it.
    file: str | None = None
    line: int | None = None


class Serving(Struct, frozen=True, kw_only=True):
    """What a serving engine will log. Sizes are on the fullest GPU."""

    engine: str
    weights_bytes: int
    kv_cache_bytes: int | None
    working_bytes: int
    kv_cache_tokens: int | None
    # Full-length requests that the cache holds at once.
    max_concurrency: float | None
    max_context: int | None


class Colocated(Struct, frozen=True, kw_only=True):
    """A vLLM engine that a training script runs in its own process."""

    # The `vllm serve` command with the same settings.
    command: tuple[str, ...]
    version: str
    # What the training holds when the engine starts, and how far below its peak it stays while the engine is awake.
    start_bytes: int
    slack_bytes: int


class Refusal(Struct, frozen=True):
    """Why an engine would not start on a card, beyond its need being more than is free."""

    code: Literal["memory", "preallocation", "kv_cache", "gpu_count"]
    message: str


class Footprint(Struct, frozen=True, kw_only=True):
    """What the job needs whatever the card. `admit` adds the context and the pool's share."""

    method: Literal["declared", "config", "trace", "graph", "command", "serving"]
    framework: str | None = None
    versions: dict[str, str] = {}
    # The batch that was sized, which may come from the model file and not the job.
    batch_size: int | None = None
    # Likewise the sequence, or a server's context.
    seq_len: int | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    tensor_peak_bytes: int | None = None
    # What the allocator grows to on an empty card.
    pool_peak_bytes: int | None = None
    # Part -> bytes, summing to the least that the allocator can run in.
    breakdown: dict[str, int]
    # Part -> bytes that libraries take from the driver, beside the allocator.
    outside_pool: dict[str, int] = {}
    pool: Pool | None = None
    # The bytes that attention adds before Ampere, where sdpa may have no fused kernel. Only such a card asks.
    attention_fallback: Callable[[], int] | None = None
    largest_allocation_bytes: int | None = None
    # The likely error as a share of the need. A smaller margin is `tight`.
    likely_error: float = 0.0
    # Added to that: the doubt in parts that are allowances.
    allowance_error_bytes: int = 0
    assumptions: tuple[str, ...] = ()
    # Settings that change memory and are not modelled. Any of them rules out `fits`.
    unmodelled: tuple[str, ...] = ()
    # Those of them that can only add to the need, so that a job which is already too large is still rejected.
    only_adds: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    peak_at: PeakAt | None = None
    phases: tuple[Phase, ...] = ()
    growth: Growth | None = None
    # RAM on one host, for all of its ranks, where offload or loading makes it matter.
    host_bytes: int | None = None
    # The GPUs that the job turned out to use on one host, where its keys and its launcher do not say.
    gpus: int | None = None
    serving: Serving | None = None
    # An engine that the figures leave out. `admit` adds it.
    colocated: Colocated | None = None
    # How far the parts that share an engine's pool with its cache can grow before it refuses to start.
    spare_bytes: int | None = None
    refusals: tuple[Refusal, ...] = ()
    # An engine sizes itself to the card and to what is free on it. This gives its footprint there, context included.
    on_device: Callable[[Device], Footprint] | None = None

    @property
    def may_be_less(self) -> bool:
        """Whether a setting that is not modelled could lower the need, so that the figures bound nothing."""
        return not self.only_adds.issuperset(self.unmodelled)

    def on(self, device: Device) -> Footprint:
        return self.on_device(device) if self.on_device else self


class Estimate(Struct, frozen=True, kw_only=True):
    """A footprint on one card."""

    schema: int = 1
    parameters: int | None
    trainable_parameters: int | None
    tensor_peak_bytes: int | None
    pool_peak_bytes: int | None
    expected_bytes: int
    required_bytes: int
    likely_error_bytes: int
    largest_allocation_bytes: int | None
    breakdown: dict[str, int]
    method: str
    assumptions: tuple[str, ...]
    unmodelled: tuple[str, ...] = ()
    # With `unmodelled`: whether all of them can only add, so that the need is at least `required_bytes`.
    lower_bound: bool = False
    layers: tuple[Layer, ...] | None = None
    peak_at: PeakAt | None = None
    phases: tuple[Phase, ...] | None = None
    growth_bytes_per_step: int | None = None
    host_bytes: int | None = None
    serving: Serving | None = None
    # The catalogue cards that would hold the job when idle, smallest first. Only `estimate` works them out.
    cards: tuple[str, ...] | None = None
