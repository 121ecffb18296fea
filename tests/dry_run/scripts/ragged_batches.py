"""Padded batches, with one long sample far into the data."""

import torch
from parts import adamw, language_model, next_token_loss
from torch.utils.data import DataLoader


def pad(samples):
    longest = max(map(len, samples))
    return torch.tensor([sample + [0] * (longest - len(sample)) for sample in samples])


samples = [[1] * (8 + index % 23) for index in range(800)]
samples[611] = [1] * 300
model = language_model()
optimizer = adamw(model)
for tokens in DataLoader(samples, batch_size=8, shuffle=True, collate_fn=pad):
    loss = next_token_loss(model, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
