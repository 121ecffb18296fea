"""A dry run's tensor peak is that of the same script run whole, for real, on the CPU."""

from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
# Script -> the phase of its peak.
PEAKS = {
    "late_evaluation": "evaluation",
    "two_optimizers": "backward",
    "ragged_batches": "backward",
    "counted_steps": "backward",
    "checkpointed": "backward",
    "kept_predictions": "forward",
    "unfreezing": "optimizer",
    "data_parallel": "optimizer",
    "trainer": "evaluation",
    "generation": "generation",
}


@pytest.mark.parametrize("name", PEAKS)
def test_the_tensor_peak_is_within_three_percent(dry, real_peak, name):
    footprint = dry(SCRIPTS / f"{name}.py").footprint
    # The CPU has no cuBLAS.
    tensors = footprint.tensor_peak_bytes - footprint.breakdown.get("workspaces", 0)
    # The profiler misses a bucket that gloo's own thread happens to free, which can only raise its figure.
    real = min(real_peak(SCRIPTS / f"{name}.py") for _ in range(4 if name == "data_parallel" else 1))
    assert tensors == pytest.approx(real, rel=0.03)
    assert footprint.peak_at.phase == PEAKS[name]
    assert footprint.growth is None
    assert not footprint.unmodelled
