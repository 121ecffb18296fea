"""What the scripts here share. Their data is small, so that a real run holds little beside the GPU's tensors."""

import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mlp(*widths):
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def language_model(vocabulary=512, width=64):
    return nn.Sequential(nn.Embedding(vocabulary, width), mlp(width, 2 * width, vocabulary)).to(DEVICE)


def next_token_loss(model, tokens):
    tokens = tokens.to(DEVICE)
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def adamw(*models):
    """Stepping all weights at once is the default on a GPU only."""
    return torch.optim.AdamW([weight for model in models for weight in model.parameters()], foreach=True)
