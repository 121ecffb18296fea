"""Every tenth epoch ends with an evaluation at a larger batch."""

import torch
from parts import DEVICE, adamw, mlp
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(2048, 4), torch.randint(10, (2048,)))
model = mlp(4, 1024, 64, 10)
optimizer = adamw(model)
best = 0.0
for epoch in range(10):
    model.train()
    for inputs, labels in DataLoader(data, batch_size=128, shuffle=True):
        loss = torch.nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if (epoch + 1) % 10 == 0:
        model.eval()
        correct = 0
        with torch.no_grad():
            for inputs, labels in DataLoader(data, batch_size=1024):
                correct += int((model(inputs.to(DEVICE)).argmax(1) == labels.to(DEVICE)).sum())
        if correct / len(data) > best:
            best = correct / len(data)
