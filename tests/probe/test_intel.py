"""The Intel backend over made-up xe and i915 drivers, and Level Zero's mask."""

import json
import subprocess

import pytest

from gpuprobe.backends.intel import MASK
from gpuprobe.probe.visible import export_variables, visible_devices
from gpuprobe.snapshot import Device, Limits
from tests.probe.helpers import GIB, PATIENT, backend, seen_in
from tests.rigs.intel import A770, B580, MAX_1550, IntelRig
from tests.support import GPUPROBE


@pytest.fixture
def intel(tmp_path, use_env):
    rig = IntelRig(tmp_path)
    use_env(rig.env | {"GPUPROBE_BACKENDS": "intel", "GPUPROBE_TIMEOUT": str(PATIENT)})
    return rig


def test_both_drivers_give_memory_limits_and_sensors_in_the_order_of_the_bus(intel):
    sensors = {"hwmon/hwmon3/temp2_input": 51000, "hwmon/hwmon3/energy1_input": 7 * 10**6}
    intel.add("0000:08:00.0", B580, "xe", [(20 * GIB, GIB)], sensors | {"tile0/gt0/freq0/act_freq": 2850})
    intel.add("0000:03:00.0", A770, "i915", [(20 * GIB, 4 * GIB)])
    intel.add("0000:00:02.0", 0xA780, "i915", [])
    old, new = seen_in(intel).devices
    assert [(each.index, each.name, each.native_runtime) for each in (old, new)] == [
        (0, "Intel Arc A770", "xpu"),
        (1, "Intel Arc B580", "xpu"),
    ]
    assert (old.free_bytes, new.free_bytes, new.runtime_total_bytes) == (15 * GIB, 18 * GIB, 19 * GIB)
    assert [each.limits["xpu"].max_allocation_bytes for each in (old, new)] == [4 * GIB - 8192, 20 * GIB]
    assert (new.temperature_celsius, new.energy_joules, new.clocks_hertz) == (51, 7, {"graphics": 2850e6})


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_hidden_use_is_unknown_a_failed_driver_is_a_fault_and_a_closed_card_is_left_out(intel, driver):
    for bus, tiles in enumerate([[(16 * GIB, 0)], [], [(16 * GIB, GIB)]], 1):
        intel.add(f"0000:0{bus}:00.0", A770, driver, tiles)
    intel.nodes[2].unlink()
    snapshot = seen_in(intel)
    assert [(each.free_bytes, each.healthy) for each in snapshot.devices] == [(None, True), (None, False)]
    assert backend(snapshot, "intel").detail == "no permission to use 1 of 3 cards"


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_a_driver_without_the_query_loses_only_the_memory(intel, driver):
    intel.add("0000:03:00.0", A770, driver, [], {"hwmon/hwmon3/energy1_input": 10**6})
    intel.nodes[0].write_bytes(b"0")
    (device,) = seen_in(intel).devices
    assert (device.up, device.healthy, device.free_bytes, device.energy_joules) == (True, None, None, 1)


def test_a_job_is_placed_on_a_tile_through_the_mask(intel, tmp_path):
    intel.add("0000:3a:00.0", MAX_1550, "i915", [(64 * GIB, 60 * GIB), (64 * GIB, GIB)])
    (tmp_path / "job.yaml").write_text("memory: 30GiB")
    done = subprocess.run(
        intel.wrap([*GPUPROBE, "preflight", tmp_path / "job.yaml", "--any", "--json"]), capture_output=True
    )
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["export"] == {MASK: "1", "ZE_FLAT_DEVICE_HIERARCHY": "FLAT"}


def test_doctor_gives_intels_own_fix(intel):
    intel.add("0000:03:00.0", B580, "xe", [(12 * GIB, GIB)])
    (intel.root / "bus/pci/devices/0000:03:00.0/driver").unlink()
    done = subprocess.run(intel.wrap([*GPUPROBE, "doctor", "--json"]), capture_output=True)
    assert "modprobe xe" in json.loads(done.stdout)["findings"][0]["fix"]


CARDS = [
    Device(uuid=f"INTEL-{n}", index=n, name="Arc", vendor="intel", limits={"xpu": Limits(source="")}) for n in (0, 1, 2)
]


@pytest.mark.parametrize(("mask", "shown"), [("", [0, 1, 2]), ("2,0", [0, 2]), ("7,1", [1]), ("0.1", [])])
def test_the_mask_filters_and_does_not_reorder(mask, shown):
    assert [each.index for each in visible_devices(CARDS, "xpu", {MASK: mask}).devices] == shown


def test_graphics_that_only_opencl_sees_stay_opencls():
    graphics = Device(uuid="GPU-1", index=0, name="UHD", vendor="intel", limits={"opencl": Limits(source="")})
    assert (graphics.native_runtime, visible_devices([graphics], "xpu", {}).devices) == ("opencl", ())
    assert visible_devices([graphics], "opencl", export_variables([graphics], [graphics], "opencl")).devices
