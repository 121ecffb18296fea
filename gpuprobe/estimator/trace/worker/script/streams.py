"""CUDA's streams, events and graphs, for a device on which nothing takes time."""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .device import ScriptDevice

_numbers = itertools.count(1)


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class _Current(threading.local):
    stream: Stream | None = None


class Stream:
    """Each stream has its own cache in the allocator, so the ledger is told which one is current."""

    ledger: Any
    _current = _Current()

    def __init__(self, device: Any = None, priority: int = 0, **options: Any) -> None:
        self.stream_id = self.cuda_stream = options["stream_id"] if "stream_id" in options else next(_numbers)
        self.device_index = torch.cuda.current_device()
        self.device, self.device_type, self.priority = torch.device("cuda", self.device_index), 1, priority
        self._outer: list[Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return hash(self.stream_id)

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: Any) -> None:
        set_stream(self._outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Any = None) -> None:
        pass

    wait_stream = synchronize = wait_event


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return Stream._current.stream or default_stream()


def set_stream(stream: Stream) -> None:
    Stream._current.stream, Stream.ledger.here.stream = stream, stream.stream_id


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *_: Any) -> None:
        if self.stream is not None:
            self.stream.__exit__()


class Graph:
    """What is captured runs once, eagerly. A replay allocates nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._stream = Stream()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        # A graph has a pool of its own, as a stream has.
        self._stream.__enter__()

    def capture_end(self) -> None:
        self._stream.__exit__()

    def replay(self) -> None:
        pass

    reset = pool = replay


@contextmanager
def _capturing(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def functions(device: ScriptDevice) -> dict[str, Any]:
    """The names in `torch.cuda` that this module stands in for."""
    Stream.ledger = device.ledger
    # Before torch 2.6, the compiler checks these classes' bases when it is imported, as every optimizer makes it be.
    for name, own in (("_StreamBase", Stream), ("_EventBase", Event)):
        base: Any = getattr(sys.modules.get("torch._streambase"), name, None)
        if hasattr(base, "register"):
            base.register(own)
    return {
        "Stream": Stream,
        "Event": Event,
        "stream": StreamContext,
        "StreamContext": StreamContext,
        "current_stream": current_stream,
        "default_stream": default_stream,
        "set_stream": set_stream,
        "CUDAGraph": Graph,
        "graph": _capturing,
        "graph_pool_handle": lambda: (0, next(_numbers)),
        "is_current_stream_capturing": lambda: False,
        "make_graphed_callables": lambda callables, *_, **__: callables,
    }
