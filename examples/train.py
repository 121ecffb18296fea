"""An ordinary training script, which knows nothing of gpuprobe. Its images are random, so it needs no data.

gpuprobe preflight --gpu "RTX 4090" -- python train.py --batch-size 256
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class RandomImages(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 224, 224), index % 10


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=90)
args = parser.parse_args()

stages = [stage(3, 64), stage(64, 128), stage(128, 256), stage(256, 512)]
model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
training = DataLoader(RandomImages(50_000), args.batch_size, shuffle=True)
validation = DataLoader(RandomImages(5_000), args.batch_size)

best = 0
for epoch in range(args.epochs):
    model.train()
    for images, labels in training:
        loss = nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(images.cuda()).argmax(1) == labels.cuda()).sum().item() for images, labels in validation)
    print(f"epoch {epoch}: {right} right")
    if right > best:
        best = right
        torch.save(model.state_dict(), "best.pt")
