"""Inference that keeps every batch's output on the GPU, and joins them at the end."""

import torch
from parts import DEVICE, mlp
from torch.utils.data import DataLoader

model = mlp(2, 64, 256).eval()
outputs = []
with torch.no_grad():
    for inputs in DataLoader(torch.randn(12800, 2), batch_size=64):
        outputs.append(model(inputs.to(DEVICE)))
predictions = torch.cat(outputs)
