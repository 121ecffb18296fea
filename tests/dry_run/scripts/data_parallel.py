"""DistributedDataParallel, as the only rank."""

import torch
from parts import DEVICE, adamw, mlp
from torch import distributed

backend = "nccl" if DEVICE.type == "cuda" else "gloo"
distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(mlp(256, 512, 512, 10))
optimizer = adamw(model)
for _ in range(6):
    model(torch.randn(256, 256, device=DEVICE)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
distributed.destroy_process_group()
