"""Dry runs of small jobs, beside the same scripts run for real on the CPU."""

import pytest

from tests.stacks.conftest import SCRIPTS
from tests.trace.support import tensors

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize("name", ["dpo", "grpo", "dora", "vision_language", "diffusion"])
def test_the_tensor_peak_is_that_of_a_real_run(name, dry, real_peak):
    script = SCRIPTS / f"{name}.py"
    footprint = dry(script).footprint
    ours, real = tensors(footprint), real_peak(script)
    print(f"{name}: {ours / real - 1:+.2%}")
    assert not footprint.unmodelled
    assert ours == pytest.approx(real, rel=0.05)
