"""Recomputed blocks, with gradients accumulated over eight batches."""

import torch
from parts import DEVICE, adamw, mlp
from torch.utils.checkpoint import checkpoint

blocks = [mlp(64, 512, 64) for _ in range(4)]
optimizer = adamw(*blocks)
for step in range(24):
    hidden = torch.randn(512, 64, device=DEVICE)
    for block in blocks:
        hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
    hidden.square().mean().backward()
    if (step + 1) % 8 == 0:
        optimizer.step()
        optimizer.zero_grad()
