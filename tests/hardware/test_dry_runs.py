"""Dry runs beside real runs of the same scripts on a real card: `pytest -m gpu`."""

import json
import subprocess
import sys

import pytest

import gpuprobe
from gpuprobe.units import MIB
from tests.dry_run.test_real_runs import PEAKS, SCRIPTS

pytestmark = pytest.mark.gpu

_MEASURE = """
import json, runpy, sys, torch
if not torch.cuda.is_available():
    sys.exit(77)
runpy.run_path(sys.argv[1], run_name="__main__")
reserved = torch.cuda.max_memory_reserved()
peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
torch._C._cuda_clearCublasWorkspaces()
print(json.dumps({"peak": peak, "reserved": reserved, "workspaces": held - torch.cuda.memory_allocated()}))
"""


@pytest.mark.parametrize("name", PEAKS)
def test_a_dry_run_matches_a_real_one(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS))
    script = str(SCRIPTS / f"{name}.py")
    ran = subprocess.run([sys.executable, "-c", _MEASURE, script], stdout=subprocess.PIPE, text=True, check=False)
    if ran.returncode == 77:
        pytest.skip("torch sees no GPU")
    ran.check_returncode()
    real = json.loads(ran.stdout.splitlines()[-1])
    estimate = gpuprobe.estimate({"command": [sys.executable, script]})
    # cuBLAS's workspaces differ between cards, and are larger than these scripts' tensors.
    tensors = estimate.tensor_peak_bytes - estimate.breakdown.get("workspaces", 0)
    assert tensors == pytest.approx(real["peak"] - real["workspaces"], rel=0.05, abs=MIB)
    assert estimate.pool_peak_bytes == pytest.approx(real["reserved"], rel=0.1, abs=real["workspaces"] + 22 * MIB)
