"""A job's allocations and frees, in order. Every estimate is read off one of these.

A stretch that repeats, such as a transformer's layer, is recorded once with a count, so depth costs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import add
from typing import NamedTuple

from gpuprobe.footprint import Phase

# The parts of a breakdown that every kind of model shares.
WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer state"
ACTIVATIONS = "activations"
CHECKPOINTS = "checkpoints"
KV_CACHE = "KV cache"
PROMPT_CACHE = "KV cache of the prompt"
LOGITS = "logits and loss"
TEMPORARIES = "temporaries"
WORKSPACES = "workspaces"


class Span(NamedTuple):
    """Events that happen `times` in a row. A block's number allocates it, and `~number` frees it."""

    events: list[int]
    times: int


class Peak(NamedTuple):
    size: int
    parts: dict[str, int]
    phase: Phase | None = None


class Timeline:
    def __init__(self) -> None:
        # Block -> its bytes, its part of the breakdown, and the stream whose cache it comes from.
        self.blocks: list[tuple[int, str, int]] = []
        self.spans: list[Span] = []
        # What the job is doing now, and what it was doing when each block was allocated.
        self.phase: Phase | None = None
        self._phases: list[Phase | None] = []
        self.repeat(1)

    def allocate(self, size: int, part: str, stream: int = 0) -> int:
        block = len(self.blocks)
        self.blocks.append((size, part, stream))
        self._phases.append(self.phase)
        self._events.append(block)
        return block

    def free(self, block: int) -> None:
        self._events.append(~block)

    def scratch(self, *sizes: int, part: str = TEMPORARIES) -> None:
        """Blocks that are held together, and freed at once."""
        for block in [self.allocate(size, part) for size in sizes]:
            self.free(block)

    def repeat(self, times: int) -> int:
        """What follows happens `times` in a row, until the next call. Returns a mark for `again`.

        Between spans, blocks of one size and part stand for each other: each round leaves its own, or frees its own.
        """
        self._events: list[int] = []
        self.spans.append(Span(self._events, times))
        return len(self.spans) - 1

    def again(self, start: int, stop: int, times: int = 1) -> None:
        """Everything between two marks happens `times` more."""
        self.spans += self.spans[start:stop] * times
        self.repeat(1)

    def peak(self, charge: Callable[[int], int] = int) -> Peak:
        """The most bytes alive at once, and whose they are. `charge` gives what a block of some size really takes."""
        charged = {size: charge(size) for size in {block[0] for block in self.blocks}}
        charges = [charged[block[0]] for block in self.blocks]
        size, index, rounds, position = self._highest(charges, None)
        change = _by_event(charges)
        names = [block[1] for block in self.blocks]
        names += names[::-1]
        last = self.spans[index].events
        parts: dict[str, int] = defaultdict(int)
        for events, times in (*self.spans[:index], (last, rounds), (last[:position], 1)):
            for event in events:
                parts[names[event]] += change[event] * times
        phase = self._phases[last[position - 1]] if size else None
        return Peak(size, {part: size for part, size in parts.items() if size}, phase)

    def highest(self, charges: list[int], spares: list[int] | None = None) -> int:
        """The peak when each block takes its charge, and its spare too at the moment when it is allocated."""
        return self._highest(charges, spares)[0]

    def _highest(self, charges: list[int], spares: list[int] | None) -> tuple[int, int, int, int]:
        """The peak, and its span, the rounds before it, and the events up to it."""
        change = _by_event(charges).__getitem__
        spare = (spares + [0] * len(spares)).__getitem__ if spares else None
        summaries: dict[int, tuple[int, int, int]] = {}
        level, highest = 0, (0, 0, 0, 0)
        for index, (events, times) in enumerate(self.spans):
            if not events:
                continue
            if id(events) not in summaries:
                levels = list(accumulate(map(change, events)))
                tops = list(map(add, levels, map(spare, events))) if spare else levels
                top = max(tops)
                summaries[id(events)] = levels[-1], top, tops.index(top) + 1
            growth, top, position = summaries[id(events)]
            rounds = times - 1 if growth > 0 else 0
            if level + rounds * growth + top > highest[0]:
                highest = level + rounds * growth + top, index, rounds, position
            level += times * growth
        return highest

    def shortened(self, most_events: int, fewest_rounds: int) -> Timeline:
        """The same job with its repeats cut in proportion, until it has about `most_events`."""
        repeated = sum(len(events) * times for events, times in self.spans if times > 1)
        deepest = max(times for _, times in self.spans)
        if repeated <= most_events or deepest <= fewest_rounds:
            return self
        share = max(most_events / repeated, fewest_rounds / deepest)
        short = Timeline()
        short.blocks, short._phases = self.blocks, self._phases
        short.spans = [Span(events, max(1, round(times * share))) for events, times in self.spans]
        return short

    def rounds(self) -> Iterator[list[int]]:
        for events, times in self.spans:
            if events:
                yield from (events for _ in range(times))


def _by_event(sizes: list[int]) -> list[int]:
    """What each event adds. A free is `~number`, which counts from the end."""
    return sizes + [-size for size in reversed(sizes)]
