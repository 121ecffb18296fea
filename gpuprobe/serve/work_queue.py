"""Slow work, kept off the thread that answers scrapes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gpuprobe.serve.messages import Response

MOST_WAITING = 64


class WorkQueue:
    """One thread, started when first needed. It serves clients in rotation, so a busy one delays only itself."""

    def __init__(self, name: str) -> None:
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._waiting: dict[str, deque[Callable[[], None]]] = {}
        self._arrived = threading.Condition()

    def submit(self, client: str, task: Callable[[], None]) -> bool:
        """False when the queue is full. A client with nothing waiting gets in until it is twice as full."""
        with self._arrived:
            room = MOST_WAITING if client in self._waiting else 2 * MOST_WAITING
            if sum(map(len, self._waiting.values())) >= room:
                return False
            self._waiting.setdefault(client, deque()).append(task)
            if self._thread.ident is None:
                self._thread.start()
            self._arrived.notify()
            return True

    def _work(self) -> None:
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: self._waiting)
                client = next(iter(self._waiting))
                tasks = self._waiting.pop(client)
                task = tasks.popleft()
                if tasks:
                    self._waiting[client] = tasks
            task()


class Deferred(NamedTuple):
    """An answer that has to be worked out in a queue."""

    queue: WorkQueue
    work: Callable[[], Response | Deferred]
