"""How far a job can go on each kind of card: what `gpuprobe plan` answers."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class Limits(Struct, frozen=True, kw_only=True):
    """The largest values that fit with the rest of the job as it is. None where none fits, or it has no meaning."""

    max_batch_size: int | None = None
    max_seq_len: int | None = None
    # A server's full-length requests at once.
    max_concurrency: int | None = None


class CardPlan(Limits, frozen=True, kw_only=True):
    """One kind of card. Its limits are on as many of them as the job asks for."""

    name: str
    free_bytes: int | None
    min_gpus: int | None = None
    nodes: int | None = None
    # How the job is split over `min_gpus` cards: in words, as job keys, and as the command if the job is one.
    sharding: str | None = None
    set: dict[str, Any] = {}
    command: tuple[str, ...] | None = None
    # The limits there, for a job that needs more cards than it asks for.
    on_min_gpus: Limits | None = None


class CapacityPlan(Struct, frozen=True, kw_only=True):
    schema: int = 1
    cards: tuple[CardPlan, ...]
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
