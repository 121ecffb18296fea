"""A loader runs in the dry run's process, and gives its largest batch early."""

import pytest

SCRIPT = """
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, get_worker_info
class Ragged(Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, index): return torch.ones(900 if index == 1234 else 5 + index % 7, dtype=torch.long)
class Stream(IterableDataset):
    def __iter__(self):
        assert get_worker_info().num_workers
        return map(Ragged(0).__getitem__, range(2000))
model = nn.Embedding(2, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in {loader}:
    print(len(batch))
    model(batch.cuda()).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(Ragged(2000), 4, collate_fn=pad_sequence)",
        "DataLoader(Ragged(2000), 4, shuffle=True, collate_fn=pad_sequence, num_workers=2, pin_memory=True)",
        "DataLoader(Ragged(2000), batch_size=None)",
        "DataLoader(Stream(), 4, collate_fn=pad_sequence, num_workers=1)",
        "DataLoader(range(2000), 4, collate_fn=lambda keys: pad_sequence([Ragged(0)[key] for key in keys]))",
    ],
)
def test_the_longest_sample_is_found(dry, loader):
    result = dry(SCRIPT.format(loader=loader))
    assert "900" in result.printed
    assert len(result.printed) < 40
    assert not result.footprint.warnings


def test_a_partial_scan_is_said_and_widens_the_error(dry):
    # The script's clock runs fast, which uses the budget up.
    hurry = "import itertools, time; time.process_time = itertools.count(step=0.01).__next__\n"
    loader = "DataLoader(Ragged(10**6), 4, shuffle=True, collate_fn=pad_sequence)"
    footprint = dry(hurry + SCRIPT.format(loader=loader)).footprint
    assert "of 1,000,000 were scanned" in footprint.warnings[0]
    assert footprint.likely_error > 0.1
