"""A GAN with an averaged generator, whose gradient penalty comes every 16th step."""

import copy

import torch
from parts import DEVICE, adamw, mlp

generator, critic = mlp(16, 256, 128), mlp(128, 512, 1)
average = copy.deepcopy(generator).requires_grad_(False)
optimizers = adamw(generator), adamw(critic)
for step in range(1, 40):
    real = torch.randn(512, 128, device=DEVICE, requires_grad=True)
    fake = generator(torch.randn(512, 16, device=DEVICE))
    loss = critic(fake.detach()).mean() - critic(real).mean()
    if step % 16 == 0:
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        loss = loss + slope.square().mean()
    optimizers[1].zero_grad()
    loss.backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    (-critic(fake).mean()).backward()
    optimizers[0].step()
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), generator.parameters(), strict=True):
            mean.lerp_(weight, 0.01)
