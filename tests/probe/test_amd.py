"""The real pyrsmi and librocm_smi64, and the sysfs reader, over a made-up /sys."""

import shutil
import struct
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from gpuprobe.probe.saved import parse_snapshot
from tests.probe.helpers import GIB, backend, seen_in
from tests.rigs.rocm import RocmRig, card

both = pytest.mark.parametrize("name", ["rocm", "amdgpu"])


def gpu_metrics(hotspot, throttlers):
    """Version 1.3 of the kernel's table, with 2,000 J on its energy counter."""
    return struct.pack("<H2B2xH16xQ80xQ", 120, 1, 3, hotspot, 2000 * 2**16, throttlers)


@both
def test_every_reading_arrives_in_base_units(rocm, name):
    rocm.set(0, gpu_metrics=gpu_metrics(hotspot=41, throttlers=1 << 36 | 1), processes={4242: 2 * GIB})
    metrics = gpu_metrics(hotspot=109, throttlers=1 << 36)
    rocm.set(1, used=9 * GIB, utilization=80, ecc_corrected=4, gpu_metrics=metrics, processes={4242: 8 * GIB})
    first, device = seen_in(rocm, "--backends", name).devices
    assert (device.uuid, device.index, device.name) == (rocm.cards[1].uuid, 1, "AMD Instinct MI210")
    assert (device.pci_bus_id, device.architecture, device.backends) == ("0000:c2:00.0", "gfx90a", (name,))
    assert (device.total_bytes, device.free_bytes, device.used_bytes) == (64 * GIB, 55 * GIB, 9 * GIB)
    assert (device.utilization_ratio, device.memory_utilization_ratio, device.temperature_celsius) == (0.8, 0.4, 41)
    assert (device.power_watts, device.power_limit_watts, device.energy_joules) == (43, 300, 2000)
    assert device.clocks_hertz == {"graphics": 800e6, "memory": 1600e6}
    assert device.ecc_errors == {"corrected": 4, "uncorrected": 0}
    assert device.throttle == {"power": False, "current": False, "thermal": True}
    assert first.throttle == {"power": True, "current": False, "thermal": False}
    assert device.limits["hip"].max_allocation_bytes == 64 * GIB
    assert [(each.pid, each.used_bytes) for each in (*first.processes, *device.processes)] == [
        (4242, 2 * GIB),
        (4242, 8 * GIB),
    ]


def test_a_card_that_both_backends_see_is_one_device_and_rocm_smi_is_really_asked(rocm):
    assert [device.backends for device in seen_in(rocm).devices] == [("rocm", "amdgpu")] * 2
    script = "from gpuprobe.backends.rocm import Reader; r = Reader({}); r.answer({}); print(r._numbers)"
    printed = subprocess.check_output(rocm.wrap([sys.executable, "-c", script]), text=True)
    assert printed.splitlines()[-1] == str({"0000:c1:00.0": 0, "0000:c2:00.0": 1})


@both
def test_unreadable_or_impossible_memory_is_unknown(tmp_path, name):
    rig = RocmRig(tmp_path, [card(0, used=None), card(1, used=""), card(2, used=65 * GIB), card(3, name=b"\xff\n")])
    devices = seen_in(rig, "--backends", name).devices
    assert [(device.free_bytes, device.used_bytes) for device in devices] == [(None, None)] * 3 + [(64 * GIB, 0)]
    assert devices[3].name == "AMD gfx90a"


@both
def test_a_gap_in_the_card_numbers_drops_no_card(tmp_path, name):
    rig = RocmRig(tmp_path, [card(0, used=GIB), card(1, number=5, used=2 * GIB), card(2, used=3 * GIB)])
    assert [device.used_bytes for device in seen_in(rig, "--backends", name).devices] == [GIB, 2 * GIB, 3 * GIB]


@both
def test_partitions_are_devices_and_repeat_nothing_of_their_card(tmp_path, name):
    split = card(0, target=90402, total=192 * GIB, partitions=4, used=41 * GIB, processes={7: 40 * GIB})
    devices = seen_in(RocmRig(tmp_path, [split, card(1)]), "--backends", name).devices
    assert [device.uuid for device in devices] == [*(f"{split.uuid}-p{part}" for part in range(4)), card(1).uuid]
    assert [device.free_bytes // GIB for device in devices] == [8, 48, 48, 48, 64]
    assert {(each.parent_uuid, each.pci_bus_id, each.power_watts) for each in devices[:4]} == {
        (split.uuid, split.address, None)
    }


def test_cards_with_no_serial_number_or_the_same_one_stay_apart(tmp_path):
    serials = (0, 0, None, 9, 9)
    rig = RocmRig(tmp_path, [card(index, unique_id=serial) for index, serial in enumerate(serials)])
    assert [device.uuid for device in seen_in(rig, "--backends", "rocm,amdgpu").devices] == [
        f"AMD-{each.address}" for each in rig.cards
    ]


@both
def test_an_apu_has_the_memory_that_kfd_offers(tmp_path, name):
    apu = {"total": GIB // 2, "used": GIB // 4, "gtt_total": 110 * GIB, "bank": 110 * GIB, "target": 110501}
    rig = RocmRig(
        tmp_path, [card(0, gtt_used=110 * GIB - 4096, **apu), card(1, **apu | {"total": 0, "used": 0, "bank": 2**45})]
    )
    nearly_full, idle = seen_in(rig, "--backends", name).devices
    assert (nearly_full.total_bytes, nearly_full.free_bytes, nearly_full.unified_memory) == (110 * GIB, 4096, True)
    assert nearly_full.architecture == "gfx1151"
    assert 0 < idle.free_bytes < psutil.virtual_memory().total


def test_a_card_that_only_draws_comes_last_and_has_no_hip(tmp_path):
    rig = RocmRig(tmp_path, [card(0, computes=False), card(1)])
    devices = seen_in(rig, "--backends", "amdgpu").devices
    assert [(device.uuid, list(device.limits)) for device in devices] == [(card(1).uuid, ["hip"]), (card(0).uuid, [])]


def test_a_card_that_the_cgroup_withholds_is_left_out(rocm):
    whole = seen_in(rocm, "--backends", "amdgpu").devices
    (rocm.root / "class/kfd/kfd/topology/nodes/1/properties").unlink()
    assert seen_in(rocm, "--backends", "amdgpu").devices == (replace(whole[1], index=0),)


WATCH = """
import sys, msgspec
from gpuprobe.probe.monitor import Monitor
with Monitor(None, 0.05, 60) as monitor:
    for wanted in sys.stdin:
        while not eval(wanted, {"devices": (snapshot := monitor.wait(timeout=1)).devices}):
            pass
        print(msgspec.json.encode(snapshot).decode(), flush=True)
"""


@pytest.fixture
def watch(rocm):
    """Waits, in a monitor that runs over the rig, until an expression of `devices` holds."""
    with subprocess.Popen(
        rocm.wrap([sys.executable, "-c", WATCH]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:

        def until(expression):
            child.stdin.write(f"{expression}\n".encode())
            child.stdin.flush()
            return parse_snapshot(child.stdout.readline(), "monitor")

        yield until
        child.kill()


def test_sleeping_cards_are_not_woken_and_lost_ones_are_reported(nvml, rocm, watch):
    assert watch("len(devices) == 4 and devices[2].power_watts")
    rocm.set(0, runtime_status="suspended", used=GIB)
    asleep = watch(f"devices[2].used_bytes == {GIB} and not devices[2].power_watts").devices[2]
    assert (asleep.healthy, asleep.temperature_celsius) == (True, None)

    (rocm.device_folder(1) / "vendor").unlink()
    snapshot = watch("not devices[3].up")
    assert (snapshot.devices[3].healthy, snapshot.devices[3].free_bytes) == (False, None)

    nvml.set_driver(crash=True)
    snapshot = watch("len(devices) == 2")
    assert [device.index for device in snapshot.devices] == [2, 3]
    assert backend(snapshot, "nvml").state == "down"


def test_a_sleeping_nvidia_card_is_not_asked(nvml, rocm, request):
    power = rocm.root / "bus/pci/devices/0000:10:00.0/power"
    shutil.copytree(rocm.device_folder(0) / "power", power)
    watch = request.getfixturevalue("watch")
    watch("len(devices) == 4")
    (power / "runtime_status").write_text("suspended\n")
    watch("devices[0].free_bytes is None")
    nvml.set(0, error=15)
    nvml.set(1, free=GIB)
    assert watch(f"devices[1].free_bytes == {GIB}").devices[0].up


def test_a_uuid_is_the_one_that_rocm_takes_from_kfd(tmp_path):
    cards = [card(0, kfd_ids=(0xAB,)), card(1, kfd_ids=(0,)), card(2, partitions=2, kfd_ids=(0xC1, 0xC2))]
    devices = seen_in(RocmRig(tmp_path, cards), "--backends", "amdgpu").devices
    by_kfd = [f"GPU-{serial:016x}" for serial in (0xAB, 0xC1, 0xC2)]
    assert [device.uuid for device in devices] == [by_kfd[0], f"AMD-{cards[1].address}", *by_kfd[1:]]
    assert devices[3].parent_uuid == cards[2].uuid


@both
def test_kfd_caps_the_memory_and_stands_in_where_the_kernel_shows_no_vram(tmp_path, name):
    cards = [
        card(0, target=110501, total=96 * GIB, bank=GIB // 2, gtt_total=GIB // 2, gtt_used=GIB // 2 - 4096),
        card(1, target=90402, total=None, used=None, bank=128 * GIB, gtt_used=128 * GIB - 4096),
        card(2, bank=60 * GIB, used=GIB),
    ]
    devices = seen_in(RocmRig(tmp_path, cards), "--backends", name).devices
    assert [(each.total_bytes, each.free_bytes, each.unified_memory) for each in devices] == [
        (GIB // 2, 4096, True),
        (128 * GIB, 4096, True),
        (60 * GIB, 59 * GIB, False),
    ]


def test_a_partitioned_card_has_its_sensors_and_links_once(tmp_path):
    files = {"pcie_replay_count": 3, "current_link_width": 8, "current_link_speed": "16.0 GT/s PCIe"}
    split = card(1, partitions=4, files=files | {"ras/xgmi_wafl_err_count": "ue: 0\nce: 2"})
    snapshot = seen_in(RocmRig(tmp_path, [card(0), split]), "--backends", "rocm,amdgpu")
    (whole,) = snapshot.cards
    assert (whole.uuid, whole.index, whole.power_watts, whole.temperature_celsius) == (split.uuid, 1, 43, 41)
    assert (whole.pcie_replays, whole.pcie_link_width, whole.pcie_generation) == (3, 8, 4)
    assert (whole.interconnect, whole.interconnect_errors["corrected"]) == ("xgmi", 2)
    assert [device.card_share for device in snapshot.devices] == [None, *[0.25] * 4]


def test_a_daemon_that_may_open_no_card_still_reads_them_and_holds_that_against_none(rocm, request):
    rocm.set(1, partitions=2)
    for node in (1, 2, 3):
        (rocm.root / f"class/kfd/kfd/topology/nodes/{node}/properties").unlink()
    (rocm.dev / "kfd").unlink()
    whole, split = request.getfixturevalue("watch")("devices").devices
    assert (whole.free_bytes, whole.power_watts, whole.healthy, whole.processes) == (64 * GIB, 43, True, None)
    assert (whole.conditions["kfd_hidden"], list(whole.limits), split.free_bytes) == (True, ["hip"], None)
