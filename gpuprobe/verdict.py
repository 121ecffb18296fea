"""Whether a job fits, why not, and what would."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from gpuprobe.footprint import Estimate
from gpuprobe.snapshot import Lease, Origin, Process, Runtime

Outcome = Literal["fits", "rejected", "unknown"]
Code = Literal[
    "memory",
    "max_allocation",
    "work_group",
    "local_memory",
    "preallocation",
    "gpu_count",
    "unhealthy",
    "compute_mode",
    "no_device",
    "free_unknown",
    "limit_unknown",
    "unmodelled",
    "growth",
    "host_memory",
    "kv_cache",
]

EXIT_STATUS: dict[Outcome, int] = {"fits": 0, "rejected": 1, "unknown": 3}
# These say that we cannot tell. Every other code says that the job would fail.
DOUBTS: frozenset[Code] = frozenset({"no_device", "free_unknown", "limit_unknown", "unmodelled"})
# These say that the job is too large.
ABOUT_SIZE: frozenset[Code] = frozenset(
    {"memory", "preallocation", "max_allocation", "growth", "host_memory", "kv_cache"}
)


class Reason(Struct, frozen=True):
    code: Code
    message: str


class Suggestion(Struct, frozen=True, kw_only=True):
    """A change to the job that has been estimated, and fits."""

    set: dict[str, Any]
    required_bytes: int
    tight: bool
    summary: str
    # The whole changed command, when the job is a command.
    command: tuple[str, ...] | None = None
    # The same change in the keys of the job's own training files: file -> key -> value.
    files: dict[str, dict[str, Any]] | None = None


class JudgedDevice(Struct, frozen=True, kw_only=True):
    host: str
    uuid: str
    index: int
    name: str
    runtime: Runtime
    total_bytes: int | None
    free_bytes: int | None
    available_bytes: int | None
    required_bytes: int
    margin_bytes: int | None
    processes: tuple[Process, ...] | None
    leases: tuple[Lease, ...]


class Placement(Struct, frozen=True, kw_only=True):
    """The devices of one host that could each take a rank of the job now."""

    host: str
    uuids: tuple[str, ...]
    indices: tuple[int, ...]


class Verdict(Struct, frozen=True, kw_only=True):
    schema: int = 1
    verdict: Outcome
    margin_bytes: int | None = None
    tight: bool = False
    estimate: Estimate | None = None
    origin: Origin | None = None
    devices: tuple[JudgedDevice, ...] = ()
    reasons: tuple[Reason, ...] = ()
    warnings: tuple[str, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()
    placements: tuple[Placement, ...] = ()
    # The variables that put the job on devices that can take it.
    export: dict[str, str] = {}

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def __bool__(self) -> bool:
        """So that `if preflight(job):` cannot pass a job that was rejected."""
        return self.fits
