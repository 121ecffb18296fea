"""What each optimizer keeps for a tensor, and what its step holds for a moment."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from gpuprobe.job.spec import Optimizer


class Rules(NamedTuple):
    # Tensors as large as the weight: those kept, and those held during a step. On CUDA, torch.optim steps all weights
    # at once (foreach), so every weight's temporaries are alive together.
    states: int
    temporaries: int = 0
    # Its class in torch.optim and that class's arguments, if a trace can run it.
    in_torch: tuple[str, dict[str, Any]] | None = None


OPTIMIZERS: dict[Optimizer, Rules] = {
    "none": Rules(0),
    "sgd": Rules(0, 0, ("SGD", {})),
    "sgd-momentum": Rules(1, 0, ("SGD", {"momentum": 0.9})),
    "adam": Rules(2, 1, ("Adam", {})),
    "adamw": Rules(2, 1, ("AdamW", {})),
    "adamw-8bit": Rules(2),
    "paged-adamw": Rules(2),
    "adafactor": Rules(1, 1),
    "adagrad": Rules(1, 2, ("Adagrad", {})),
    "rmsprop": Rules(1, 1, ("RMSprop", {})),
}
# bitsandbytes keeps one fp32 scale for each block of 8-bit state, and plain fp32 state for small tensors.
# https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/optim/optimizer.py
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
    return [count * itemsize] * OPTIMIZERS[optimizer].states


def step_copies(optimizer: Optimizer, *, fused: bool) -> int:
    """Temporaries as large as the parameters. DeepSpeed and Apex replace Adam with a fused kernel that has none."""
    return 0 if fused and optimizer in ("adam", "adamw") else OPTIMIZERS[optimizer].temporaries
