"""Cards that answer, and still should get no job or need attention."""

import json
import signal
import subprocess

import psutil
import pytest

from gpuprobe.probe.health import fixes
from gpuprobe.probe.host import HostProbe, probe_host
from gpuprobe.probe.monitor import Monitor
from tests.probe.helpers import PATIENT, seen_in
from tests.rigs import rocm as amd
from tests.rigs.nvml import NOT_SUPPORTED, UNKNOWN, NvmlRig, card, mig_slice
from tests.support import GPUPROBE, eventually, gpuprobe_json

INVALID_ARGUMENT, COMPLETED = 2, 3
# A card's state -> the conditions that hold, and whether it can take work.
STATES = [
    ({"fabric_state": 1}, ["fabric_not_registered"], False),
    ({"fabric_state": 2}, ["fabric_not_registered"], False),
    ({"fabric_state": COMPLETED, "fabric_status": 10}, ["fabric_not_registered"], False),
    ({"fabric_state": COMPLETED, "fabric_mask": 0x1AA}, [], True),
    ({"fabric_state": COMPLETED, "fabric_mask": 0x19A}, ["fabric_unhealthy"], False),
    ({"fabric_state": COMPLETED, "fabric_mask": 0x4AA}, ["fabric_unhealthy"], False),
    ({"fabric_state": COMPLETED, "fabric_mask": 0x1A9}, ["fabric_degraded"], True),
    ({"fabric_state": COMPLETED, "fabric_summary": 1}, [], True),
    ({"fabric_state": COMPLETED, "fabric_summary": 2}, ["fabric_unhealthy"], False),
    ({"fabric_state": COMPLETED, "fabric_summary": 3}, ["fabric_degraded"], True),
    ({"remap_pending": 1}, ["row_remap_pending"], True),
    ({"remap_failed": 1, "slices": [mig_slice(0)]}, ["row_remap_failed"], False),
    ({"retirement_pending": 1, "ecc_corrected": None, "ecc_uncorrected": None}, ["page_retirement_pending"], False),
    ({"sram_exceeded": 1}, ["sram_threshold_exceeded"], False),
    ({"sensor_error": UNKNOWN}, ["sensors_failed"], False),
    ({"sensor_error": NOT_SUPPORTED}, [], True),
    ({"sensor_error": INVALID_ARGUMENT}, [], True),
    ({"recovery_action": 2}, ["reboot_required"], False),
]


def active(device):
    return [name for name, holds in device.conditions.items() if holds]


@pytest.fixture
def job(tmp_path, use_env):
    use_env({"GPUPROBE_TIMEOUT": str(PATIENT)})
    (tmp_path / "job.yaml").write_text("memory: 1GiB")
    return tmp_path / "job.yaml"


def test_each_nvidia_state_is_a_fault_a_warning_or_nothing(tmp_path, use_env):
    use_env(NvmlRig(tmp_path, [card(index, **state) for index, (state, *_) in enumerate(STATES)]).env)
    devices = {device.index: device for device in probe_host(["nvml"], PATIENT).devices}
    assert [(active(devices[index]), devices[index].healthy) for index in range(len(STATES))] == [
        (conditions, healthy) for _, conditions, healthy in STATES
    ]
    for device in devices.values():
        assert bool(device.warnings or (device.problems and fixes(device))) == bool(active(device))


def test_a_pending_remap_fails_doctor_and_not_the_job(nvml, job):
    nvml.set(0, remap_pending=1)
    status, report = gpuprobe_json("doctor", "--backends", "nvml")
    assert (status, "reset the card" in report["findings"][1]["fix"]) == (3, True)
    assert gpuprobe_json("preflight", job)[0] == 0


@pytest.mark.parametrize(("error", "fix"), [(802, "nvidia-fabricmanager"), (999, "nvidia_uvm")])
def test_no_job_fits_while_cuda_cannot_start(tmp_path, use_env, job, error, fix):
    rig = NvmlRig(tmp_path, libcuda=True)
    rig.set_driver(cuda_error=error)
    use_env(rig.env)
    status, verdict = gpuprobe_json("preflight", job)
    assert (status, verdict["reasons"][0]["code"]) == (1, "unhealthy")
    assert fix in gpuprobe_json("doctor", "--backends", "nvml")[1]["findings"][1]["fix"]


@pytest.mark.parametrize(("error", "source"), [(0, "libcuda"), (-signal.SIGKILL, "documented for sm_80")])
def test_libcuda_leaves_nvmls_worker_as_it_was(tmp_path, use_env, error, source):
    rig = NvmlRig(tmp_path, 1, libcuda=True)
    rig.set_driver(cuda_error=error)
    use_env(rig.env)
    others = set(psutil.Process().children())
    with HostProbe(["nvml"], PATIENT) as probe:
        probe.prefetch()
        workers = set(psutil.Process().children()) - others
        for _ in range(2):
            (device,) = probe.snapshot().devices
            assert (device.healthy, device.limits["cuda"].source) == (True, source)
        assert workers & set(psutil.Process().children())


def test_a_libcuda_that_hangs_costs_only_its_limits(tmp_path, use_env):
    rig = NvmlRig(tmp_path, 1, libcuda=True)
    rig.set_driver(cuda_error=-signal.SIGSTOP)
    use_env(rig.env)
    with HostProbe(["nvml"], 2) as probe:
        eventually(lambda: probe.snapshot().devices)
        rig.set(0, free=1)
        eventually(lambda: [(each.healthy, each.free_bytes) for each in probe.snapshot().devices] == [(True, 1)])


def test_a_monitor_sees_the_fabric_manager_come_back(tmp_path, use_env):
    rig = NvmlRig(tmp_path, libcuda=True)
    rig.set_driver(cuda_error=802)
    use_env(rig.env)
    with Monitor(["nvml"], 0.05, PATIENT) as monitor:
        eventually(lambda: [device.healthy for device in monitor.snapshot.devices] == [False, False])
        rig.set_driver()
        eventually(lambda: [device.healthy for device in monitor.snapshot.devices] == [True, True])


@pytest.mark.parametrize("backend", ["rocm", "amdgpu"])
def test_an_uncorrected_error_in_any_block_is_a_fault_of_every_partition(tmp_path, backend):
    cards = [
        amd.card(0, partitions=2, files={"ras/gfx_err_count": "ue: 1\nce: 0"}),
        amd.card(1, ecc_uncorrected=2),
        amd.card(2, ecc_corrected=900),
        amd.card(3, temperature="", power=""),
    ]
    snapshot = seen_in(amd.RocmRig(tmp_path, cards), "--backends", backend)
    assert list(map(active, snapshot.devices)) == [*[["uncorrected_errors"]] * 3, [], ["sensors_failed"]]
    assert [device.healthy for device in snapshot.devices] == [False, False, False, True, False]
    assert snapshot.cards[0].ecc_errors == {"corrected": 0, "uncorrected": 1}


def test_without_dev_kfd_a_card_is_listed_and_gets_no_job(rocm, job):
    def run(*words):
        done = subprocess.run(rocm.wrap([*GPUPROBE, *words, "--json"]), capture_output=True)
        return done.returncode, json.loads(done.stdout)

    assert run("preflight", job)[0] == 0
    (rocm.dev / "kfd").unlink()
    status, verdict = run("preflight", job)
    assert (status, "/dev/kfd" in verdict["reasons"][0]["message"]) == (1, True)
    status, report = run("doctor")
    assert (status, sum("render" in (each["fix"] or "") for each in report["findings"])) == (3, 2)
