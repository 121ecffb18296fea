"""What is looked for in a log, what was found there, and what it means."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpuprobe.explain.causes import Cause


class Weight(IntEnum):
    """How much a line says. The heaviest finding in a log leads."""

    ECHO = 0  # A warning, or what any failure leaves behind it.
    VAGUE = 1  # A failure with several causes.
    POINTED = 2  # A failure that names what was lacking.
    STATED = 3  # A failure that names its cause. It is believed unless figures say otherwise.
    MEASURED = 4  # Figures that allow more than one reading.
    DECISIVE = 5  # Leaves no doubt.


class Hit(NamedTuple):
    """One place where a signature's wording stands."""

    line: int
    quote: str
    # Sizes are in bytes.
    figures: Mapping[str, int]
    # The matched text, in lower case and without spaces.
    squeezed: str


class Finding(NamedTuple):
    weight: Weight
    # Likeliest first.
    causes: tuple[Cause, ...]
    meaning: str
    # Replaces the first cause's usual next step.
    step: str | None = None
    # Lines that the reasoning rests on, besides the one that was found.
    support: tuple[Hit, ...] = ()


class Signature(NamedTuple):
    """One message in all its wordings (see `wording`). With no verdict it is only context for others."""

    wordings: tuple[str, ...]
    verdict: Finding | Callable[[Hit, Log], Finding | None] | None = None


class Log(NamedTuple):
    """The little that is kept of a log."""

    # Each signature's last few hits, in order.
    hits: Mapping[Signature, Sequence[Hit]]
    # The job was still making progress after any error above this line.
    survived_to: int = 0

    def last(self, signature: Signature) -> Hit | None:
        hits = self.hits.get(signature)
        return hits[-1] if hits else None


def says(verdict: Finding | Callable[[Hit, Log], Finding | None] | None, *wordings: str) -> Signature:
    return Signature(wordings, verdict)


def context(*wordings: str) -> Signature:
    return Signature(wordings)


def present(*hits: Hit | None) -> tuple[Hit, ...]:
    return tuple(hit for hit in hits if hit)
