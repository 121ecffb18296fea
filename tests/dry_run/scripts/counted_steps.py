"""An endless loop with a step counter, micro-batches, and a longer context from a late step on."""

import torch
from parts import adamw, language_model, next_token_loss

model = language_model()
optimizer = adamw(model)
step, length = 0, 32
while True:
    if step >= 50:
        length = 128
    for _ in range(4):
        loss = next_token_loss(model, torch.randint(512, (8, length))) / 4
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if loss.item() < 1e-6:
        break
    step += 1
    if step > 55:
        break
