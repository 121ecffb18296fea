"""A lock that orders processes, but that nobody can use to stop the others."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE_SECONDS = 3.0


@contextmanager
def file_lock(descriptor: int) -> Iterator[None]:
    """Hold the file's lock, or go on without it when its holder is stopped or hostile. The caller must survive that."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with suppress(OSError):  # Some file systems have no locks.
        while not _try_lock(descriptor) and time.monotonic() < deadline:
            time.sleep(0.01)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
