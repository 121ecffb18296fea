"""Prints what the GPU's allocator says about a piece of a script, for a test to read."""

import gc
import json
from contextlib import contextmanager

import torch


def report(name, value):
    print(f"\nmeasured {json.dumps([name, value])}", flush=True)


@contextmanager
def memory(name):
    """Reports the bytes that the block keeps, and the most that it holds."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield
    report(name, {"kept": torch.cuda.memory_allocated() - before, "peak": torch.cuda.max_memory_allocated() - before})


def half(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def open_cublas():
    """The first product in each pass takes a workspace for good."""
    (half(8, 8) @ half(8, 8)).sum().backward()
