"""What every backend shares: its interface, its two ways to fail, and reading small kernel files."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    Reading = dict[str, Any]
    Request = dict[str, Any]

    class Reader(Protocol):
        """A backend's module has a class `Reader`, built from the first request and asked for every one."""

        def answer(self, request: Request) -> Reading:
            """`devices`, and optionally `cards`, `detail`, and `memory` for the next worker's first request."""


class AbsentError(Exception):
    """There is nothing here for this backend to read."""

    def __init__(self, detail: str, *, may_arrive: bool = False) -> None:
        super().__init__(detail)
        self.may_arrive = may_arrive


class DownError(Exception):
    """This backend's hardware is, or may be, present, and cannot be read."""


class SlowReading:
    """Values that seldom change or are slow to read. A watcher reads them every tenth poll, or after 15 s."""

    POLLS, SECONDS = 10, 15

    def __init__(self, offset: int) -> None:
        """Cards with different offsets are read in different polls."""
        self._polls, self._expires = offset, 0.0
        self._reading: Reading = {}

    def get(self, request: Request, read: Callable[[Request], Reading]) -> Reading:
        self._polls += 1
        if not request.get("watch") or not self._polls % self.POLLS or time.monotonic() >= self._expires:
            self._reading, self._expires = read(request), time.monotonic() + self.SECONDS
        return self._reading


def read_bytes(path: str) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        return os.read(descriptor, 16384)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def read_text(path: str) -> str | None:
    try:
        return (read_bytes(path) or b"").decode().strip() or None
    except UnicodeDecodeError:
        return None


def read_number(path: str, base: int = 10) -> int | None:
    try:
        return int(read_bytes(path) or b"", base)
    except ValueError:
        return None


def first_number(folder: str, *names: str) -> int | None:
    """From the first of these files that can be read."""
    return next((value for name in names if (value := read_number(f"{folder}/{name}")) is not None), None)


def read_numbers(path: str) -> dict[str, int]:
    """A file of `NAME NUMBER` or `NAME: NUMBER` lines."""
    pairs = (line.split() for line in (read_text(path) or "").split("\n"))
    return {pair[0].removesuffix(":"): int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def scaled(value: int | None, divisor: int) -> float | None:
    return None if value is None else value / divisor


def known(**values: Any) -> Reading:
    return {name: value for name, value in values.items() if value is not None}


def meminfo() -> tuple[int | None, int | None]:
    """MemTotal and MemAvailable, in bytes."""
    lines = (line.split() for line in (read_text("/proc/meminfo") or "").split("\n")[:3])
    sizes = {line[0]: int(line[1]) * 1024 for line in lines if len(line) == 3}
    return sizes.get("MemTotal:"), sizes.get("MemAvailable:")
