"""The real pynvml, over the stand-in library."""

import getpass
import json
import os
import subprocess
import time

import psutil
import pytest

from gpuprobe.probe.host import HostProbe, probe_host
from tests.probe.helpers import GIB, PATIENT, backend, workers
from tests.rigs import nvml as rigs
from tests.rigs.nvml import NvmlRig, card, mig_slice
from tests.support import GPUPROBE, eventually


def probe():
    return probe_host(["nvml"], PATIENT)


def test_every_reading_arrives_in_base_units(nvml):
    nvml.set(1, free=30 * GIB, reserved=GIB, utilization=87, memory_utilization=40, throttle=0x45, ecc_corrected=3)
    device = probe().devices[1]
    assert (device.uuid, device.index, device.name) == (nvml.cards[1].uuid, 1, "NVIDIA A100-SXM4-80GB")
    assert (device.pci_bus_id, device.architecture, device.driver_version) == ("0000:11:00.0", "sm_80", "570.86.15")
    assert (device.total_bytes, device.free_bytes, device.used_bytes) == (80 * GIB, 30 * GIB, 49 * GIB)
    assert (device.utilization_ratio, device.memory_utilization_ratio, device.temperature_celsius) == (0.87, 0.4, 34)
    assert (device.power_watts, device.power_limit_watts, device.energy_joules) == (62, 400, 5000)
    assert device.clocks_hertz == {"graphics": 1410e6, "sm": 1410e6, "memory": 1593e6}
    assert [reason for reason, active in device.throttle.items() if active] == ["sw_power_cap", "hw_thermal"]
    assert device.ecc_errors == {"corrected": 3, "uncorrected": 0}
    assert (device.healthy, device.compute_mode, device.processes) == (True, "default", ())
    assert list(device.limits) == ["cuda"]
    assert device.limits["cuda"].source == "documented for sm_80"


def test_processes_have_their_user_and_an_unknown_size_stays_unknown(nvml):
    nobody = 2**22 + 5
    nvml.set(0, processes={os.getpid(): 3 * GIB, nobody: None}, graphics_processes={os.getpid(): 3 * GIB, 1: GIB})
    found = {process.pid: process for process in probe().devices[0].processes}
    assert {pid: (each.used_bytes, each.graphics_only) for pid, each in found.items()} == {
        os.getpid(): (3 * GIB, False),
        nobody: (None, False),
        1: (GIB, True),
    }
    assert found[nobody].user is None
    on_the_host = os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    assert found[os.getpid()].user == (getpass.getuser() if on_the_host else None)


def test_an_old_driver_loses_fields_and_not_the_device(tmp_path, use_env):
    use_env(NvmlRig(tmp_path, [card(0, free=GIB, reserved=GIB, throttle=4, processes={7: 5})], old_driver=True).env)
    (device,) = probe().devices
    assert (device.free_bytes, device.used_bytes, device.healthy) == (GIB, 79 * GIB, True)
    assert device.throttle["sw_power_cap"]
    assert [process.pid for process in device.processes] == [7]


def test_libcuda_gives_the_limits_matched_by_uuid_whatever_is_visible(tmp_path, use_env):
    cards = [card(0, reserved=GIB), card(1, total=40 * GIB, free=GIB, reserved=GIB)]
    use_env(NvmlRig(tmp_path, cards, libcuda=True).env | {"CUDA_VISIBLE_DEVICES": "1"})
    limits = [device.limits["cuda"] for device in probe().devices]
    assert [(each.source, each.max_allocation_bytes) for each in limits] == [
        ("libcuda", 79 * GIB),
        ("libcuda", 39 * GIB),
    ]
    assert (limits[0].max_work_item_sizes, limits[0].local_memory_bytes) == ((1024, 1024, 64), 49152)


def test_missing_sensors_and_nonsense_are_unknown(nvml):
    nvml.set(0, utilization=None, temperature=None, power=None, clock=None, throttle=None, compute_mode=None)
    all_ones = 2**32 - 1
    nvml.set(1, name=b"caf\xe9", free=81 * GIB, utilization=all_ones, temperature=all_ones, power=all_ones)
    nvml.set(1, clock=all_ones, energy=2**64 - 2, ecc_uncorrected=2**64 - 2, throttle=2**64 - 2, processes={7: 2**63})
    missing, nonsense = probe().devices
    for device in (missing, nonsense):
        assert (device.utilization_ratio, device.temperature_celsius, device.power_watts) == (None, None, None)
        assert (list(device.clocks_hertz), device.throttle) == (["memory"], {})
    assert (missing.free_bytes, missing.compute_mode) == (80 * GIB, None)
    assert (nonsense.name, nonsense.free_bytes, nonsense.used_bytes, nonsense.energy_joules) == (
        "unknown",
        None,
        None,
        None,
    )
    assert (nonsense.ecc_errors, nonsense.processes[0].used_bytes) == ({"corrected": 0}, None)


def test_only_an_integrated_part_is_credited_with_the_hosts_memory(nvml):
    nvml.set(0, name="NVIDIA GB10", major=12, minor=1, memory_error=rigs.NOT_SUPPORTED)
    nvml.set(1, memory_error=rigs.NOT_SUPPORTED)
    unified, discrete = probe().devices
    assert unified.unified_memory
    assert 0 < unified.free_bytes < unified.total_bytes == psutil.virtual_memory().total
    assert (discrete.unified_memory, discrete.free_bytes, discrete.total_bytes) == (False, None, None)


def test_mig_slices_are_the_devices_and_repeat_nothing_of_their_card(nvml):
    nvml.set(0, slices=[mig_slice(0, 40, free=GIB, processes={7: 39 * GIB}), mig_slice(1)])
    with HostProbe(["nvml"], PATIENT) as host:
        large, small, whole = host.full_snapshot().devices
        assert [(each.index, each.parent_uuid) for each in (large, small)] == [(0, nvml.cards[0].uuid)] * 2
        assert (large.free_bytes, small.free_bytes, whole.index) == (GIB, 10 * GIB, 1)
        assert (len(large.processes), small.processes) == (1, ())
        assert small.limits["cuda"].max_allocation_bytes == 10 * GIB
        assert (small.power_watts, small.utilization_ratio, small.ecc_errors) == (None, None, {})

        nvml.set(0, slices=[mig_slice(5, 20)])
        assert [(each.uuid, each.total_bytes) for each in host.snapshot().devices][:-1] == [
            (mig_slice(5).uuid, 20 * GIB)
        ]
        nvml.set(0, slices=[])
        assert (host.snapshot().devices[0].healthy, host.snapshot().devices[0].free_bytes) == (False, None)


@pytest.mark.parametrize(
    ("error", "words"), [(rigs.LOST, "lost"), (rigs.RESET_REQUIRED, "reset"), (rigs.UNKNOWN, "open")]
)
def test_one_faulty_card_hides_no_other(nvml, error, words):
    nvml.set(0, error=error)
    faulty, sound = probe().devices
    assert (faulty.up, faulty.healthy, faulty.free_bytes, faulty.limits) == (False, False, None, {})
    assert words in faulty.problems[0]
    assert (sound.index, sound.free_bytes) == (1, 80 * GIB)


def test_health_follows_the_drivers_own_word(nvml):
    nvml.cards = [
        card(0, ecc_uncorrected=2),
        card(1, ecc_uncorrected=2, recovery_action=0),
        card(2, recovery_action=1),
        card(3, remap_failed=1),
        card(4, ecc_corrected=900, compute_mode=rigs.PROHIBITED),
        card(5, compute_mode=rigs.EXCLUSIVE_PROCESS),
    ]
    nvml.save()
    devices = probe().devices
    assert [device.healthy for device in devices] == [False, True, False, False, True, True]
    assert [device.compute_mode for device in devices[4:]] == ["prohibited", "exclusive_process"]


def test_a_card_that_we_may_not_use_is_left_out(nvml):
    nvml.set(0, error=rigs.NO_PERMISSION)
    snapshot = probe()
    assert [device.index for device in snapshot.devices] == [1]
    assert backend(snapshot, "nvml").detail == "no permission to use 1 of 2 cards"
    nvml.set(1, error=rigs.NO_PERMISSION)
    assert backend(probe(), "nvml").state == "down"


@pytest.mark.parametrize(
    ("fault", "timeout", "words"),
    [
        ({"init_error": rigs.MISMATCH}, PATIENT, "different versions"),
        ({"crash": True}, PATIENT, "crashed (Segmentation fault)"),
        ({"hang": True}, 0.5, "no answer in 0.5 s"),
    ],
)
def test_a_failed_driver_is_down_and_leaves_no_worker(nvml, fault, timeout, words):
    nvml.set_driver(**fault)
    snapshot = probe_host(["nvml"], timeout)
    assert (snapshot.devices, backend(snapshot, "nvml").state) == ((), "down")
    assert words in backend(snapshot, "nvml").detail
    assert not workers()


def test_a_verdict_does_not_wait_for_opencl_when_a_native_backend_has_the_devices(nvml, pocl):
    with HostProbe(timeout=PATIENT) as host:
        assert backend(host.snapshot("opencl"), "opencl").state == "up"
        for runtime in (None, "cuda"):
            snapshot = host.snapshot(runtime)
            assert (len(snapshot.devices), backend(snapshot, "opencl").state) == (2, "skipped")


def test_a_kept_probe_reads_afresh_with_the_same_worker(nvml):
    with HostProbe(["nvml"], PATIENT) as host:
        host.prefetch()
        assert host.snapshot().devices[0].free_bytes == 80 * GIB
        first = workers()
        host.prefetch()
        time.sleep(0.6)
        nvml.set(0, free=GIB)
        assert host.snapshot().devices[0].free_bytes == GIB
        assert workers() == first != []


def test_64_cards_and_1000_processes(nvml):
    nvml.cards = [card(index, processes={2**22 + pid: pid for pid in range(index, 1000, 64)}) for index in range(64)]
    nvml.save()
    assert sorted(each.used_bytes for device in probe().devices for each in device.processes) == list(range(1000))


def test_an_absent_backend_is_not_started_again_until_its_library_appears(tmp_path, use_env):
    rig = NvmlRig(tmp_path, installed=False)
    use_env(rig.env)
    with HostProbe(["nvml"], PATIENT) as host:
        assert backend(host.snapshot(), "nvml").state == "absent"
        eventually(lambda: not workers("nvml"))
        before = set(psutil.Process().children())
        for _ in range(3):
            host.prefetch()
            assert set(psutil.Process().children()) <= before
        rig.install()
        assert eventually(lambda: host.snapshot().devices)


def test_the_drivers_reserve_is_not_part_of_cudas_total(nvml):
    nvml.set(0, free=GIB, reserved=GIB)
    device = probe().devices[0]
    assert (device.reserved_bytes, device.runtime_total_bytes) == (GIB, 79 * GIB)


def test_compute_instances_of_one_gpu_instance_are_one_memory_group(nvml):
    nvml.set(0, slices=[mig_slice(0, gpu_instance=1), mig_slice(1, gpu_instance=1), mig_slice(2, gpu_instance=2)])
    nvml.set(1, slices=[mig_slice(3, gpu_instance=1)])
    groups = [device.memory_group for device in probe().devices]
    assert groups[0] == groups[1]
    assert len(set(groups) - {None}) == 3


def test_a_divided_card_has_its_sensors_once_and_each_slice_its_share(nvml):
    nvml.set(0, slices=[mig_slice(0, 30), mig_slice(1)], throttle=0x40, ecc_corrected=3, remapped_correctable=2)
    snapshot = probe()
    (whole,) = snapshot.cards
    assert (whole.uuid, whole.power_watts, whole.temperature_celsius) == (nvml.cards[0].uuid, 62, 34)
    assert (whole.throttle["hw_thermal"], whole.ecc_errors["corrected"], whole.remapped_rows["correctable"]) == (
        True,
        3,
        2,
    )
    assert [device.card_share for device in snapshot.devices] == [3 / 7, 1 / 7, None]


def test_links_and_each_processs_utilisation_are_read(nvml):
    nvml.set(0, nvlinks_down=2, nvlink_errors=1, nvlink_kib=2**33, pcie_width=8, pcie_replays=5, encoder=20)
    nvml.set(0, processes={7: GIB, 8: GIB}, process_utilization=60)
    nvml.set(1, nvlinks=0, processes={9: GIB}, process_utilization=None)
    linked, alone = probe().devices
    assert (linked.interconnect_links, linked.interconnect_errors["crc"]) == ({"up": 10, "down": 2}, 12)
    assert (linked.interconnect_bytes["transmit"], linked.pcie_link_width, linked.pcie_replays) == (2**43, 8, 5)
    assert (linked.memory_temperature_celsius, linked.encoder_utilization_ratio) == (40, 0.2)
    assert (alone.interconnect, alone.interconnect_links, alone.interconnect_bytes) == (None, {}, {})
    assert [each.utilization_ratio for each in (*linked.processes, *alone.processes)] == [0.6, 0, None]


def test_the_wider_process_records_of_early_535_drivers(tmp_path, use_env):
    use_env(NvmlRig(tmp_path, [card(0, processes={7: GIB, 8: 2 * GIB, 9: 3 * GIB})], wide_records=True).env)
    assert {each.pid: each.used_bytes // GIB for each in probe().devices[0].processes} == {7: 1, 8: 2, 9: 3}


def test_on_an_integrated_part_used_is_what_its_processes_hold(nvml):
    nvml.set(0, name="NVIDIA GB10", major=12, minor=1, memory_error=rigs.NOT_SUPPORTED, processes={7: 4096, 8: 4096})
    nvml.set(1, name="NVIDIA GB100", major=None, memory_error=rigs.NOT_SUPPORTED)
    unified, discrete = probe().devices
    assert (unified.used_bytes, discrete.free_bytes) == (8192, None)


def test_cached_files_on_a_cards_own_numa_node_count_as_free(nvml, rocm):
    for index, cpus in enumerate(["", "0-71"]):
        nvml.set(index, free=10 * GIB, numa_node=index)
        sizes = {"MemFree": 10, "Active(file)": 20, "Inactive(file)": 12, "Dirty": 2}
        (node := rocm.root / f"nodes/node{index}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        (node / "meminfo").write_text("".join(f"Node {index} {name}: {gib << 20} kB\n" for name, gib in sizes.items()))
    script = 'mount --bind /sys/nodes /sys/devices/system/node && exec "$@"'
    command = ["sh", "-c", script, "sh", *GPUPROBE, "devices", "--json", "--backends", "nvml", "--timeout", PATIENT]
    devices = json.loads(subprocess.check_output(rocm.wrap(command)))["devices"]
    assert [(each["free_bytes"] // GIB, each["used_bytes"] // GIB) for each in devices] == [(40, 40), (10, 70)]


def test_an_old_drivers_reserve_is_what_cudas_total_lacks(tmp_path, use_env):
    use_env(NvmlRig(tmp_path, [card(0, free=GIB, reserved=GIB)], old_driver=True, libcuda=True).env)
    assert probe().devices[0].reserved_bytes == GIB
