"""Looks through a dataset, within a time budget, for the largest batch that its loader can give."""

from __future__ import annotations

import copy
import heapq
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import takewhile, zip_longest
from math import gcd, prod
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler, TensorDataset, default_collate, default_convert

# Seconds of CPU time: for samples that vary in size, for those that have not so far, and for such pictures or sounds,
# which a transform has brought to one size.
RAGGED_SECONDS, EVEN_SECONDS, _TRANSFORMED_SECONDS = 15.0, 2.0, 0.2
# Allowance for a larger sample among those that were not looked at.
UNSCANNED_ERROR = 0.10
_FEWEST_SAMPLES = 8
_MOST_DEPTH = 4
_LEAST_SHARED_BYTES = 2**20


def field_sizes(sample: Any, depth: int = 0) -> list[int]:
    """The elements in each field of a sample."""
    if isinstance(sample, (str, bytes)):
        return [len(sample)]
    if isinstance(shape := getattr(sample, "shape", None), tuple):
        return [prod(shape)]
    if depth < _MOST_DEPTH:
        if isinstance(sample, Mapping):
            return [size for item in sample.values() for size in field_sizes(item, depth + 1)]
        if isinstance(sample, (list, tuple)):
            if not sample or all(isinstance(each, (int, float)) for each in (sample[0], sample[-1])):
                return [len(sample)]
            sizes = [size for item in sample for size in field_sizes(item, depth + 1)]
            return sizes if not depth else [sum(sizes)]
        if hasattr(sample, "getbands"):  # A PIL image.
            return [prod(sample.size)]
        if hasattr(sample, "to_dict") and hasattr(sample, "edge_index"):  # A PyTorch Geometric graph.
            return field_sizes(sample.to_dict(), depth)
        if hasattr(sample, "__dataclass_fields__"):
            return field_sizes({name: getattr(sample, name) for name in sample.__dataclass_fields__}, depth)
    return [1]


def total_size(sample: Any) -> int:
    return sum(field_sizes(sample))


def _holds_picture(sample: Any) -> bool:
    fields = sample.values() if isinstance(sample, Mapping) else sample if type(sample) in (list, tuple) else [sample]
    return any(len(getattr(each, "shape", ())) >= 3 for each in fields)


def fresh(value: Any) -> Any:
    """A copy that the script may change. Large tensors are shared."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.numel() * value.element_size() >= _LEAST_SHARED_BYTES else value.clone()
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for name, item in value.items():
            result[name] = fresh(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(fresh, value))
    return copy.copy(value)


class Scan:
    """`largest` is the largest batch's samples, or None when all batches are alike."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._start = time.process_time()
        self._budget = EVEN_SECONDS
        self._first: list[int] | None = None
        self.largest: list[Any] | None = None
        self.is_ragged = self.is_whole = self._skipped_batches = False
        self.seen = 0
        # The first few samples, and the time that one takes.
        self.examples: list[Any] = []
        self.seconds_each = 0.0

    def _has_time(self) -> bool:
        spent = time.process_time() - self._start
        self.seconds_each = spent / max(1, self.seen)
        return self.seen < _FEWEST_SAMPLES or spent < (RAGGED_SECONDS if self.is_ragged else self._budget)

    def _measure(self, sample: Any) -> list[int]:
        sizes = field_sizes(sample)
        if self._first is None:
            self._first = sizes
            if _holds_picture(sample):
                self._budget = _TRANSFORMED_SECONDS
        self.is_ragged = self.is_ragged or sizes != self._first
        self.seen += 1
        if len(self.examples) < _FEWEST_SAMPLES:
            self.examples.append(sample)
        return sizes

    def of_dataset(self) -> Scan:
        loader, dataset = self._loader, self._loader.dataset
        stacks = loader.collate_fn is default_collate
        if stacks and isinstance(getattr(dataset, "dataset", dataset), TensorDataset):
            self.is_whole = True
            return self
        batcher = loader.batch_sampler
        # accelerate wraps the one that deals the batches of all ranks.
        batcher = getattr(batcher, "batch_sampler", batcher)
        if batcher is None:
            self._of_batches([dataset[index]] for index in self._spread(loader.sampler))
        elif type(batcher) is not BatchSampler or isinstance(batcher.sampler, SequentialSampler):
            self._of_batches(map(self._sample, indices) for indices in self._spread(batcher))
        else:
            indices = getattr(batcher.sampler, "indices", None)
            self._of_samples(range(len(dataset)) if indices is None else indices, batcher.batch_size)
            if not (self.is_ragged or stacks) and sum(self._first or ()) <= _FEWEST_SAMPLES:
                # The samples are keys, and the collate function makes the data.
                self._start = time.process_time()
                self._of_batches(map(self._sample, indices) for indices in self._spread(batcher))
        return self

    def _sample(self, index: Any) -> Any:
        """A sampler that packs, as axolotl's does, gives a list of indices for each row."""
        dataset = self._loader.dataset
        return [dataset[each] for each in index] if isinstance(index, list) else dataset[index]

    def of_stream(self, batches: Iterator[list[Any]], taken: list[list[Any]]) -> Scan:
        """A stream cannot be read twice, so the batches that are looked at go into `taken`."""

        def kept() -> Iterator[list[Any]]:
            for batch in batches:
                taken.append(batch)
                yield batch

        self._of_batches(kept())
        return self

    def _of_samples(self, indices: Any, batch_size: int) -> None:
        """Shuffling can put any samples together: the largest ones, and the largest in each field."""
        largest: list[tuple[int, int, Any]] = []
        widest: dict[int, tuple[int, int, Any]] = {}
        for position in _scattered(len(indices)):
            if not self._has_time():
                break
            sample = self._loader.dataset[indices[position]]
            sizes = self._measure(sample)
            (heapq.heappush if len(largest) < batch_size else heapq.heappushpop)(
                largest, (sum(sizes), position, sample)
            )
            for field, size in enumerate(sizes[:_FEWEST_SAMPLES]):
                if size > widest.get(field, (-1,))[0]:
                    widest[field] = size, position, sample
        else:
            self.is_whole = True
        if self.is_ragged:
            chosen = {position: sample for _, position, sample in (*widest.values(), *sorted(largest, reverse=True))}
            count = min(batch_size, len(indices))
            self.largest = (list(chosen.values()) * count)[:count]

    def _of_batches(self, batches: Iterable[Iterable[Any]]) -> None:
        """The loader's batches are fixed, and each is padded to its longest sample."""
        best, collated_sizes = (-1, -1), set()
        self.is_whole = False
        for batch in batches:
            samples, sizes = [], []
            for sample in batch:
                samples.append(sample)
                sizes.append(self._measure(sample))
                if not self._has_time():
                    return
            width = sum(map(max, zip_longest(*sizes, fillvalue=0)))
            are_keys = width <= _FEWEST_SAMPLES and all(each == self._first for each in sizes)
            if are_keys and self._loader.collate_fn not in (default_collate, default_convert):
                width = total_size(self._loader.collate_fn(fresh(samples))) // len(samples)
                collated_sizes.add(width)
                self.is_ragged = self.is_ragged or len(collated_sizes) > 1
            if (width * len(samples), width) > best:
                best, chosen = (width * len(samples), width), samples
            if self.is_ragged:
                self.largest = chosen
        self.is_whole = not self._skipped_batches

    def _spread(self, sampler: Any) -> Iterator[Any]:
        """What a sampler gives, in an order that covers all parts of the data early."""
        if type(sampler) is BatchSampler and type(sampler.sampler) is SequentialSampler:
            rows, size = range(len(sampler.sampler)), sampler.batch_size
            return (rows[at * size : (at + 1) * size] for at in _scattered(len(sampler)))
        deadline = time.process_time() + EVEN_SECONDS / 4
        items = list(takewhile(lambda _: time.process_time() < deadline, sampler))
        self._skipped_batches = time.process_time() >= deadline
        self._start = time.process_time()
        return (items[at] for at in _scattered(len(items)))


def _scattered(count: int) -> Iterator[int]:
    """Every position below `count`: both ends first, as data is often sorted, and then in long strides."""
    stride = next(each for each in range(int(count * 0.618) + 1, 2 * count + 2) if gcd(each, count) == 1)
    if count > 1:
        yield count - 1
    yield from (position for step in range(count) if (position := step * stride % count) != count - 1 or count == 1)
