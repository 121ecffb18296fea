"""What each optimizer keeps for a tensor, and what its step holds for a moment."""

from __future__ import annotations

from math import prod

from gpuprobe.job.spec import Optimizer

# Optimizer -> (states, temporaries), each as large as the tensor. On CUDA, torch.optim steps all tensors at once
# (foreach), so every tensor's temporaries are alive together.
_COPIES: dict[Optimizer, tuple[int, int]] = {
    "none": (0, 0),
    "sgd": (0, 0),
    "sgd-momentum": (1, 0),
    "adam": (2, 1),
    "adamw": (2, 1),
    "adamw-8bit": (2, 0),
    "paged-adamw": (2, 0),
    "adafactor": (1, 1),
    "adagrad": (1, 2),
    "rmsprop": (1, 1),
}
# bitsandbytes keeps one fp32 scale for each block of 8-bit state, and plain fp32 state for small tensors.
_STATE_BLOCK = 256
_LEAST_QUANTIZED = 4096
# Its paged state is unified memory, which moves to the host when the card is full.
_LEAST_PAGED = 100_000


def state_sizes(optimizer: Optimizer, shape: tuple[int, ...], itemsize: int) -> list[int]:
    count = prod(shape)
    if optimizer == "adafactor" and len(shape) > 1:
        return [count // shape[-1] * itemsize, count // shape[-2] * itemsize]
    if optimizer == "adamw-8bit":
        return 2 * ([count, -(-count // _STATE_BLOCK) * 4] if count >= _LEAST_QUANTIZED else [count * 4])
    if optimizer == "paged-adamw":
        return [] if count >= _LEAST_PAGED else [count * 4] * 2
    return [count * itemsize] * _COPIES[optimizer][0]


def step_copies(optimizer: Optimizer, *, fused: bool) -> int:
    """Temporaries as large as the parameters. DeepSpeed and Apex replace Adam with a fused kernel that has none."""
    return 0 if fused and optimizer in ("adam", "adamw") else _COPIES[optimizer][1]
