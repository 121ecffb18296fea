"""Ninety epochs of ResNet-50 in mixed precision, with validation."""

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


def pictures(count):
    return DataLoader(datasets.FakeData(count, num_classes=1000, transform=transforms.ToTensor()), batch_size=64)


def main():
    model = models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(90):
        model.train()
        for images, labels in pictures(1_281_167):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(images.cuda()).argmax(1).cpu() == labels).sum() for images, labels in pictures(50_000))
        print(f"accuracy {right / 50_000:.3f}")


if __name__ == "__main__":
    main()
