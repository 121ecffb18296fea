"""A number from an unknown tensor is plausible, and a size from one is unknown."""

import pytest

SETUP = 'scores = nn.Linear(8, 8).cuda()(torch.randn(100, 8, device="cuda"))\n'


def test_logging_and_checks_go_on(dry):
    result = dry(
        SETUP
        + """
import json, math
loss = scores.square().mean()
assert not loss.isnan() and (scores.softmax(1) >= 0).all() and math.isfinite(loss)
if (scores > 1e6).any() or loss.item() > 100:
    raise SystemExit("diverged")
correct = int((scores.argmax(1) == 0).sum())
json.dumps({"perplexity": math.exp(loss.item()), "rows": scores.tolist(), "label": "abcdefgh"[scores[0].argmax()]})
print(loss.item() < float("inf"), correct / 100 > 0, f"{loss:.1f}", scores.detach().cpu().numpy().shape)
"""
    )
    assert result.printed == ["True True 0.5 (100, 8)"]
    assert any("plausible values" in each for each in result.footprint.assumptions)


@pytest.mark.parametrize(
    "line",
    [
        "kept = scores[scores > 0]",
        "kept = (scores > 0).nonzero()",
        "kept = scores[: (scores > 0).sum()]",
        "kept = torch.zeros((scores > 0).sum())",
        "kept = torch.zeros(2 * max(1, int(scores.sum().item())), 8, device='cuda')",
        "kept = [scores + 1 for _ in range(int((scores > 0).sum()))]",
    ],
)
def test_an_unknown_size_is_named_with_its_line(dry, line):
    result = dry(SETUP + line, fails=True)
    assert result.code_at(result.failure) == line
    assert "train.py:3" in result.footprint.unmodelled[0]


def test_a_script_cannot_swallow_an_unknown_size(dry):
    assert dry(SETUP + "try: scores.nonzero()\nexcept: pass", fails=True).failure.operation == "nonzero"


def test_without_gradients_a_selection_is_taken_at_its_largest(dry):
    result = dry(SETUP + "with torch.no_grad(): print(len(scores[scores > 0]), len(scores.argmax(1).unique()))")
    assert result.printed == ["800 100"]
    assert any("train.py:3 is taken to be the largest" in each for each in result.footprint.assumptions)


def test_sizes_from_the_data_are_real(dry):
    result = dry(SETUP + "labels = torch.arange(100).cuda() % 4\nprint(len(scores[labels == 1]), int(labels.max()))")
    assert result.printed == ["25 3"]


def test_a_crash_shows_the_scripts_own_error(dry):
    early, late = (dry(script, fails=True) for script in ("open('missing.txt')", SETUP + "scores @ scores"))
    assert early.run is None
    assert early.failure.problem.startswith("FileNotFoundError")
    assert late.code_at(late.failure) == "scores @ scores"
    assert late.footprint.only_adds == set(late.footprint.unmodelled) != set()
