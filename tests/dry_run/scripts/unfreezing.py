"""A head is trained alone, and the body with it from the seventh epoch."""

import torch
from parts import DEVICE, adamw, mlp

body, head = mlp(64, 512, 512, 64).requires_grad_(False), mlp(64, 10)
optimizer = adamw(body, head)
for epoch in range(9):
    if epoch == 6:
        body.requires_grad_(True)
    for _ in range(5):
        head(body(torch.randn(64, 64, device=DEVICE))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
