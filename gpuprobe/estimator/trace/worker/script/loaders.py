"""Data loaders, run in this process, with their largest batch brought forward."""

from __future__ import annotations

import linecache
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from ..faults import calling_frame, calling_line
from .imports import after_import
from .lookahead import length_of
from .loop import Loop
from .loops import Loops
from .scanning import UNSCANNED_ERROR, Scan, fresh

# A batch of even samples that takes longer than this to read is made once, from a few samples.
_SLOW_BATCH_SECONDS = 0.05
_MOST_BY_HAND = 32


class Loaders:
    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        # While a library whose loop is not rewritten is evaluating: the iterators that must end by themselves.
        self.ending: list[_Batches] | None = None
        self._scans: dict[tuple[int, Any], tuple[Any, Scan]] = {}
        self._made: dict[tuple[int, int], Any] = {}

    def install(self) -> None:
        DataLoader.__iter__ = lambda loader: _Batches(self, loader)
        after_import("torchdata.stateful_dataloader", _as_plain_loader)

    @contextmanager
    def ending_early(self) -> Iterator[None]:
        before = self.ending
        iterators: list[_Batches] = []
        self.ending = iterators
        try:
            yield
        finally:
            self.ending = before
            for iterator in iterators:
                iterator.close()

    @contextmanager
    def reading(self, loader: Any) -> Iterator[None]:
        """Around a dataset's code. What would run in worker processes cannot use the GPU, and is not watched."""
        device = self.loops.session.device
        before, device.call.in_dataset = device.call.in_dataset, True
        try:
            with device.real() if loader.num_workers else nullcontext():
                yield
        finally:
            device.call.in_dataset = before

    def scan(self, loader: Any) -> Scan:
        key = id(loader.dataset), getattr(loader.batch_sampler, "batch_size", None)
        if key not in self._scans:
            self.loops.session.enter("looking for the largest batch")
            try:
                scan = Scan(loader).of_dataset()
            except Exception as error:  # The loader itself may read its dataset in a way that works.
                scan = Scan(loader)
                text = f"the dataset could not be scanned for its largest batch ({type(error).__name__}: {error})"
                self.loops.session.warn(text[:300], error=UNSCANNED_ERROR)
            else:
                self.report(loader, scan)
            self._scans[key] = loader.dataset, scan
        return self._scans[key][1]

    def report(self, loader: Any, scan: Scan) -> None:
        session = self.loops.session
        total = f" of {length:,}" if (length := length_of(loader.dataset)) else ""
        if scan.is_ragged and scan.is_whole:
            session.assume(
                "the samples of the dataset vary in size, so the largest batch that its loader can give was run"
            )
        elif scan.is_ragged:
            text = (
                f"the samples of the dataset vary in size, and only {scan.seen:,}{total} were scanned for the largest"
            )
            session.warn(text, error=UNSCANNED_ERROR)
        elif not scan.is_whole:
            session.assume(
                "only part of the dataset was scanned, and its other samples are taken to be of the same size"
            )

    def repeated(self, loader: Any, scan: Scan, size: int) -> Any:
        """A batch made of the scan's first samples."""
        key = id(scan), size
        if key not in self._made:
            self._made[key] = loader.collate_fn([fresh(scan.examples[at % len(scan.examples)]) for at in range(size)])
        return fresh(self._made[key])


def _as_plain_loader(module: Any) -> None:
    """torchdata's loader has iterators of its own, so that its place can be saved."""
    loader_class = module.StatefulDataLoader
    loader_class.__iter__ = DataLoader.__iter__
    loader_class.state_dict = lambda loader: {}
    loader_class.load_state_dict = lambda loader, state: None


class _Batches:
    """A loader's iterator. Every second batch is the largest, so that it meets each state that a step can be in."""

    def __init__(self, loaders: Loaders, loader: Any) -> None:
        self._loaders, self._loops, self._loader = loaders, loaders.loops, loader
        self._is_batched = loader.batch_sampler is not None
        self._length = length_of(loader)
        self._position = 0
        self._items: Iterator[Any] | None = None
        self._own_loop: Loop | None = None
        self._ends_early = loaders.ending is not None
        if loaders.ending is not None:
            loaders.ending.append(self)
        # The batches in a row that a model has taken with no loop's iteration ending, and the counts at the last.
        self._unwatched = 0
        self._counts = (-1, -1)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loops = self._loops
        if loops.session.device.call.in_dataset:
            # A loader inside a dataset only feeds the one outside.
            return self._next()[0]
        if loops.fetching:
            loops.fetching.has_loader = True
            if not loops.fetching.iterations:
                loops.fetching.length = self._length
        elif loops.active:
            loops.active[-1].has_loader = True
        try:
            if self._own_loop and not self._own_loop.advance():
                self._items = iter(())
            with self._loaders.reading(self._loader):
                batch, size = self._next()
        except StopIteration:
            self.close()
            raise
        if not self._own_loop and (self._ends_early or self._is_unwatched()):
            line = calling_line()
            self._own_loop = loops.begin("{}:{}".format(*line) if line else "a library", self._length)
            self._own_loop.has_loader = True
        loops.activity.took_batch(size)
        return batch

    next = __next__

    def _is_unwatched(self) -> bool:
        """Whether the batches are taken by no loop that can be shortened, as in `sum(map(test, loader))`."""
        counts = self._loops.iterations, len(self._loops.activity.passes)
        is_unwatched = counts[0] == self._counts[0] and counts[1] > self._counts[1]
        self._unwatched, self._counts = self._unwatched + 1 if is_unwatched else 0, counts
        if self._unwatched < 2 or threading.current_thread() is not threading.main_thread():
            return False
        # Code that calls `next` may not be ready for the end, so it gets more batches than a short list would take.
        frame = calling_frame()
        return self._unwatched > _MOST_BY_HAND or "next(" not in linecache.getline(
            frame.f_code.co_filename, frame.f_lineno
        )

    def close(self) -> None:
        if loop := self._own_loop:
            self._own_loop, self._ends_early = None, False
            loop.close()

    __del__ = close

    def _next(self) -> tuple[Any, int | None]:
        loader = self._loader
        is_stream = isinstance(loader.dataset, IterableDataset)
        with self._as_worker() if is_stream else nullcontext():
            if self._items is None:
                self._items = self._open_stream() if is_stream else self._open_dataset()
            item = next(self._items)
        scan, position = self._scan, self._position
        self._position += 1
        size = len(item) if self._is_batched else None
        if scan.largest and position % 2 and self._position != self._length:
            samples = fresh(scan.largest)
        elif is_stream:
            samples = item
        elif size and not scan.is_ragged and scan.examples and scan.seconds_each * size > _SLOW_BATCH_SECONDS:
            return self._loaders.repeated(loader, scan, size), size
        elif not self._is_batched:
            samples = [loader.dataset[item]]
        elif size and isinstance(item[0], list):  # Packed rows.
            samples = [[loader.dataset[index] for index in row] for row in item]
        elif getattr(loader.dataset, "__getitems__", None):
            samples = loader.dataset.__getitems__(item)
        else:
            samples = [loader.dataset[index] for index in item]
        return loader.collate_fn(samples if self._is_batched else samples[0]), size

    def _open_dataset(self) -> Iterator[Any]:
        loader = self._loader
        with self._as_worker():
            self._start_worker()
        self._scan = self._loaders.scan(loader)
        sampler: Iterable[Any] = loader.batch_sampler if self._is_batched else loader.sampler
        return iter(sampler)

    def _open_stream(self) -> Iterator[list[Any]]:
        loader = self._loader
        self._start_worker()
        samples, size = iter(loader.dataset), loader.batch_size or 1
        batches: Iterator[list[Any]] = iter(lambda: list(islice(samples, size)), [])
        if loader.drop_last:
            batches = (batch for batch in batches if len(batch) == size)
        taken: list[list[Any]] = []
        self._scan = Scan(loader).of_stream(batches, taken)
        self._loaders.report(loader, self._scan)
        return chain(taken, batches)

    def _start_worker(self) -> None:
        if self._loader.num_workers and self._loader.worker_init_fn:
            self._loader.worker_init_fn(0)

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        """Makes `get_worker_info` answer as it would in the only worker."""
        if self._loader.num_workers:
            worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=self._loader.dataset)
        try:
            yield
        finally:
            worker._worker_info = None
