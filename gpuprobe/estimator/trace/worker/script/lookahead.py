"""Finds the items of a shortened loop that are still worth running: the largest, and the last."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from .scanning import EVEN_SECONDS, RAGGED_SECONDS, total_size

_ENDLESS = re.compile(r"cycle|infinite|repeat|forever|endless", re.IGNORECASE)


class Rest(NamedTuple):
    # Position -> item, in order.
    items: dict[int, Any]
    # None unless the end was reached.
    length: int | None
    # The items that were looked at, when they vary in size and time ran out before the end.
    scanned: int | None = None


def length_of(iterable: Any) -> int | None:
    if isinstance(iterable, Sized):
        with suppress(TypeError, ValueError, NotImplementedError, OverflowError):
            return len(iterable)
    return None


def seems_endless(iterable: Any) -> bool:
    """Whether it is named like something that goes through a loader again and again."""
    return bool(_ENDLESS.search(getattr(iterable, "__name__", type(iterable).__name__)))


def rest_of(iterable: Any, items: Iterator[Any], position: int, seen_sizes: set[int]) -> Rest:
    """Reads on in `items`, whose next is at `position`, without running the loop's body."""
    if isinstance(iterable, range):
        return Rest({len(iterable) - 1: iterable[-1]} if position < len(iterable) else {}, len(iterable))
    largest, last = {}, {}
    most, is_ragged = max(seen_sizes), len(seen_sizes) > 1
    start = time.process_time()
    for at, item in enumerate(items, position):
        size = total_size(item)
        is_ragged = is_ragged or size != most
        if size > most:
            largest, most = {at: item}, size
        last = {at: item}
        if time.process_time() - start > (RAGGED_SECONDS if is_ragged else EVEN_SECONDS / 2):
            return Rest(largest, None, at + 1 if is_ragged else None)
    return Rest(largest | last, max(last, default=position - 1) + 1)
