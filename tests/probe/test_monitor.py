"""Faults cost only their own backend, and heal by themselves."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from gpuprobe.probe.monitor import Monitor
from tests.probe.helpers import GIB, PATIENT, backend, workers
from tests.rigs import nvml as rigs
from tests.rigs.nvml import NvmlRig, card
from tests.support import eventually

INTERVAL = 0.05


def until(monitor, check):
    """The first snapshot that passes."""
    return eventually(lambda: check(snapshot := monitor.snapshot) and snapshot)


def state_is(name, state):
    return lambda snapshot: backend(snapshot, name).state == state


def test_readings_follow_the_card_and_only_the_polling_worker_stays(tmp_path, use_env, pocl):
    rig = NvmlRig(tmp_path, libcuda=True)
    use_env(rig.env | pocl)
    with Monitor(None, INTERVAL, PATIENT) as monitor:
        first = until(monitor, lambda now: len(now.devices) == 3 and now.devices[0].limits["cuda"].source == "libcuda")
        eventually(lambda: workers() == workers("nvml"))
        rig.set(0, free=GIB)
        later = until(monitor, lambda now: now.devices[0].free_bytes == GIB)
        assert monitor.wait(later) is not later
        assert backend(monitor.snapshot, "opencl").last_success > backend(first, "opencl").last_success

        rig.cards.append(card(2))
        rig.save()
        until(monitor, lambda now: len(now.devices) == 4 and now.devices[2].limits["cuda"].source == "libcuda")
    assert not workers()


@pytest.mark.parametrize(
    "fault", [{"hang": True}, {"crash": True}, {"init_error": rigs.MISMATCH}, {"init_error": rigs.NOT_LOADED}]
)
def test_a_fault_costs_only_its_own_devices_and_heals(nvml, pocl, fault):
    with Monitor(None, INTERVAL, 1) as monitor:
        before = until(monitor, lambda now: len(now.devices) == 3)
        nvml.set_driver(**fault)
        during = until(monitor, lambda now: backend(now, "nvml").state == "down" and now.devices)
        assert [(device.uuid, device.index) for device in during.devices] == [(before.devices[2].uuid, 2)]
        assert backend(during, "nvml").last_success >= backend(before, "nvml").last_success
        nvml.set_driver()
        until(monitor, lambda now: len(now.devices) == 3)


def test_a_hung_worker_is_killed_before_another_starts(nvml):
    with Monitor(["nvml"], INTERVAL, 0.5) as monitor:
        until(monitor, state_is("nvml", "up"))
        nvml.set_driver(hang=True)
        seen = set()

        def a_second_has_started():
            now = workers("nvml")
            assert len(now) <= 1
            seen.update(worker.pid for worker in now)
            return len(seen) > 1

        eventually(a_second_has_started)
        assert monitor.snapshot.devices == ()
    assert not workers()


def test_a_driver_that_is_slower_to_start_than_the_timeout_still_comes_up(nvml):
    nvml.set_driver(init_seconds=1.6)
    with Monitor(["nvml"], INTERVAL, 0.4) as monitor:
        until(monitor, state_is("nvml", "down"))
        until(monitor, lambda now: len(now.devices) == 2)


def test_a_driver_that_arrives_late_is_found(tmp_path, use_env):
    rig = NvmlRig(tmp_path, installed=False)
    rig.set_driver(init_error=rigs.NOT_LOADED)
    use_env(rig.env)
    with Monitor(["nvml"], INTERVAL, PATIENT) as monitor:
        until(monitor, lambda now: backend(now, "nvml").state != "skipped")
        rig.install()
        until(monitor, lambda now: "not loaded" in (backend(now, "nvml").detail or ""))
        rig.set_driver()
        until(monitor, lambda now: [device.uuid for device in now.devices] == [each.uuid for each in rig.cards])


def test_a_backend_with_nothing_to_read_keeps_no_worker_and_makes_no_news(nvml):
    with Monitor(["opencl"], INTERVAL, PATIENT) as monitor:
        quiet = until(monitor, state_is("opencl", "absent"))
        eventually(lambda: not workers())
        assert monitor.wait(quiet, 10 * INTERVAL) is quiet
        assert not workers()


def test_a_lost_card_keeps_its_name_and_its_xids_even_across_workers(nvml):
    with Monitor(["nvml"], INTERVAL, PATIENT) as monitor:
        until(monitor, state_is("nvml", "up"))
        for code in (13, 13, 79):
            nvml.raise_xid(1, code)
        nvml.set(1, error=rigs.LOST)
        until(monitor, lambda now: now.devices[1].last_xid == 79 and not now.devices[1].up)
        nvml.set_driver(crash=True)
        until(monitor, state_is("nvml", "down"))
        nvml.set_driver()
        sound, lost = until(monitor, state_is("nvml", "up")).devices
        assert (lost.uuid, lost.healthy, lost.xid_errors) == (nvml.cards[1].uuid, False, {"13": 2, "79": 1})
        assert (sound.up, sound.xid_errors) == (True, {})
        nvml.set(1, error=0)
        until(monitor, lambda now: now.devices[1].healthy)


def test_restarts_leak_no_descriptors_or_zombies(nvml):
    us = psutil.Process()
    before = us.num_fds(), set(us.children())
    with Monitor(["nvml"], INTERVAL, PATIENT) as monitor:
        for fault, state in [({}, "up"), ({"crash": True}, "down")] * 3:
            nvml.set_driver(**fault)
            until(monitor, state_is("nvml", state))
    assert us.num_fds() <= before[0]
    assert set(us.children()) <= before[1]


def test_a_hung_worker_dies_with_a_parent_that_is_killed(nvml):
    script = (
        "from gpuprobe.probe.monitor import Monitor\n"
        "with Monitor(['nvml'], 0.05, 60) as monitor:\n"
        "    while not monitor.wait(timeout=0.1).devices: pass\n"
        "    print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = workers("nvml", parent.pid)
        nvml.set_driver(hang=True)
        idle = worker.num_ctx_switches().voluntary
        eventually(lambda: worker.num_ctx_switches().voluntary > idle + 10)
        os.kill(parent.pid, signal.SIGKILL)

    def gone():
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    assert eventually(gone)


def test_neither_side_imports_what_belongs_to_the_other():
    def imported(statement, *flags):
        script = f"import sys; sys.path += {sys.path}; {statement}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, *flags, "-c", script], text=True).split())

    assert not imported("import gpuprobe.probe.monitor") & {"pynvml", "pyopencl", "pyrsmi", "ctypes", "psutil"}
    worker = imported("import gpuprobe.backends.main, gpuprobe.backends.nvml", "-S")
    assert "pynvml" in worker
    assert not worker & {"typing", "msgspec", "subprocess", "click"}
