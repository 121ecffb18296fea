"""Models that the tests trace, and also run for real."""

from collections import UserDict

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, source):
        return source + self.dropout(self.fc2(functional.gelu(self.fc1(self.norm(source)))))


def mlp(width=256, depth=4, dropout=0.0):
    return nn.Sequential(*[Residual(width, dropout) for _ in range(depth)], nn.Linear(width, 10))


class TiedLanguageModel(nn.Module):
    """Attention is written out, so the CPU and CUDA run the same operations."""

    def __init__(self, vocabulary=4000, width=128):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.block = Residual(width, 0.0)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        query, key, value = self.qkv(hidden).chunk(3, -1)
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
        scores = (query @ key.transpose(1, 2)).masked_fill(future, float("-inf"))
        return self.block(hidden + scores.softmax(-1) @ value) @ self.embedding.weight.T


def convolutional(channels_last=False):
    model = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10),
    )  # fmt: skip
    return model.to(memory_format=torch.channels_last) if channels_last else model


class Calling(nn.Module):
    """One trainable layer, then the function of this name."""

    def __init__(self, name, width=64):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.lstm = nn.LSTM(width, width, batch_first=True) if name == "recurrent" else None
        self.name = name

    def forward(self, source):
        return getattr(self, self.name)(self.linear(source))

    def nothing(self, hidden):
        return hidden

    def attention(self, hidden):
        heads = hidden.unsqueeze(1)
        return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)

    def dropout(self, hidden):
        return functional.dropout(hidden, 0.1)

    def exponential(self, hidden):
        return hidden.exp()

    def recurrent(self, hidden):
        return self.lstm(hidden)[0]

    def on_cuda(self, hidden):
        with torch.autocast("cuda"):
            assert self.linear(hidden).dtype == torch.float16
        torch.cuda.synchronize()
        return hidden.cuda().to("cuda:0") + torch.zeros(1, device="cuda")

    def guarded(self, hidden):
        assert torch.isfinite(hidden).all()
        assert not hidden.isnan().any()
        print(f"mean {hidden.mean().item() * 2:.3f}")
        print("right:", (hidden.argmax(1) == 0).sum().item())
        return hidden

    def counted_slice(self, hidden):
        return hidden[: (hidden[:, 0] > 0).sum()]

    def counted_range(self, hidden):
        return hidden * len(torch.arange((hidden > 0).sum().item()))

    def aligned(self, hidden):
        frames, batch, _ = hidden.shape
        targets = torch.ones(batch, 500, dtype=torch.long)
        return functional.ctc_loss(hidden, targets, [frames] * batch, [500] * batch)

    def fixed_mask(self, hidden):
        return hidden[torch.arange(len(hidden)) % 4 == 0]

    def routed(self, hidden):
        choice = hidden[:, :4].topk(1).indices[:, 0]
        return torch.cat([self.linear(hidden[choice == expert]) for expert in range(4)])

    def pairs(self, hidden):
        return hidden @ hidden.T

    def inference(self, hidden):
        with torch.inference_mode():
            return self.linear(hidden).softmax(-1)

    def branch(self, hidden):
        return hidden if hidden.sum() > 0 else -hidden

    def branch_on_item(self, hidden):
        return hidden if hidden.sum().item() * 2 > 0 else -hidden

    def selection(self, hidden):
        return hidden[hidden > 0]

    def positions(self, hidden):
        return hidden * len(hidden.nonzero())

    def swallowed(self, hidden):
        try:
            return hidden.unique()
        except Exception:
            return hidden

    def sparse_gradient(self, hidden):
        return functional.embedding(torch.arange(4), self.linear.weight, sparse=True)

    def mismatch(self, hidden):
        return hidden @ torch.ones(3, 3)


def around(layer, arguments=()):
    """A model whose peak is set by one layer of torch.nn."""
    return nn.Sequential(nn.Linear(64, 64), getattr(nn, layer)(*arguments), nn.Flatten(), nn.AdaptiveAvgPool1d(10))


def with_spares(checkpoint):
    model = nn.Linear(64, 64)
    model.load_state_dict(torch.load(checkpoint, map_location="cuda"))
    model.spares = [nn.Linear(1024, 1024, bias=False).cuda(), torch.zeros(2**20, device="cuda"), torch.zeros(2**24)]
    torch.zeros(2**24).cuda()
    return model.to("cuda")


def two_heads():
    return nn.ModuleList([nn.Linear(256, 1), nn.Linear(256, 2**16, bias=False)])


def two_losses(model, batch):
    return {name: head(batch["features"]).sum() for name, head in zip(("box", "class"), model, strict=True)}


def lazy():
    return nn.Sequential(nn.LazyLinear(32), nn.Linear(32, 4))


def not_a_module():
    return 7


def labelled(batch_size):
    return {"features": torch.randn(batch_size, 256), "labels": torch.randint(10, (batch_size,))}


def labelled_loss(model, batch):
    return functional.cross_entropy(model(batch["features"]), batch["labels"])


def clearing_loss(model, batch):
    model.zero_grad()
    return labelled_loss(model, batch)


def no_loss(model, batch):
    return model(batch["features"])


def as_tuple(batch_size):
    return (torch.randn(batch_size, 256),)


def as_dict(batch_size):
    return {"input": torch.randn(batch_size, 256)}


class WithLoss(nn.Module):
    """Returns its loss alone, or as nanoGPT does, after its logits."""

    def __init__(self, with_logits):
        super().__init__()
        self.with_logits, self.head = with_logits, nn.Linear(16, 4096)

    def forward(self, x):
        logits = self.head(x)
        loss = functional.cross_entropy(logits, torch.zeros(len(x), dtype=torch.long))
        return (logits, loss) if self.with_logits else loss


def as_user_dict(batch_size):
    return UserDict(as_dict(batch_size))
