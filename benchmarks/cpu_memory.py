"""What a real run holds on the CPU, as torch's own allocator reports it."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable
from itertools import accumulate

import torch


def tensor_peak(run: Callable[[], object], rounded: Callable[[int], int] = int) -> int:
    """The most bytes that tensors held at once during `run`, with each block's size `rounded`."""
    # Where a shuffle puts the longest sample decides whether it meets the optimizer's state.
    random.seed(0)
    torch.manual_seed(0)
    # An earlier run's garbage would be taken off this run's total when it is freed.
    gc.collect()
    # The profiler misses what other threads allocate.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            run()
    finally:
        torch.set_num_threads(threads)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(rounded(size) if size > 0 else -rounded(-size) for size in sizes))
