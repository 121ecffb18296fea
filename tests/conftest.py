import os
import signal

import pytest
from hypothesis import Phase, settings

pytest_plugins = ["tests.rigs.fixtures"]

# Shrinking an example that sizes models takes minutes.
_PHASES = [Phase.explicit, Phase.generate]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None, phases=_PHASES)
settings.load_profile("seeded")

# A run that a shell started in the background ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_STEERING = ("GPUPROBE_", "CUDA_VISIBLE", "CUDA_DEVICE", "HIP_VISIBLE", "ROCR_VISIBLE", "GPU_DEVICE", "PYTORCH_")


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    """Keep every test away from the real leases, history and cache, and from the caller's choice of devices."""
    for name in [name for name in os.environ if name.startswith(_STEERING)]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GPUPROBE_STATE_DIR", str(home / "leases"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr[-1]}"
    return report
