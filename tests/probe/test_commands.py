"""`devices` and `doctor`, as a user runs them."""

import fcntl
import json
import os
import signal
import struct
import subprocess
import termios

import pytest

from tests.probe.helpers import GIB, PATIENT, workers
from tests.rigs import nvml as rigs
from tests.rigs.nvml import NvmlRig, mig_slice
from tests.rigs.rocm import RocmRig
from tests.support import GPUPROBE, gpuprobe, gpuprobe_json

PROBE = ("--backends", "nvml", "--timeout", str(PATIENT))


def test_the_table_fits_80_columns_and_shows_a_drivers_text_as_text(nvml):
    nvml.set(0, name="Evil\x1b[2J\n" + "x" * 70, free=20 * GIB, processes={2**22 + n: GIB for n in range(20)})
    nvml.set(1, slices=[mig_slice(0), mig_slice(1, processes={2**22: GIB})])
    nvml.cards.append(rigs.card(2, name="A\x1b[2J", error=0, power=None))
    nvml.cards.append(rigs.card(3, error=rigs.LOST))
    nvml.save()
    done = gpuprobe("devices", *PROBE)
    assert (done.returncode, done.stderr) == (0, "")
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "\x1b" not in done.stdout
    for words in (
        "20.0   80.0",
        "MIG 1g.10gb",
        "and 12 more",
        "1.1  4194304",
        "cuda limits on 1.0-1.1 ",
        "3: cannot take work; lost",
        "work-group 1024",
        "nvml    up",
    ):
        assert words in done.stdout


def test_what_json_prints_replays_and_is_marked_so(nvml, tmp_path):
    _, live = gpuprobe_json("devices", *PROBE)
    assert (live["schema"], live["origin"], live["devices"][0]["leased_bytes"]) == (1, "live", 0)
    (tmp_path / "host.json").write_text(json.dumps(live))
    assert gpuprobe_json("devices", "--snapshot", tmp_path / "host.json") == (0, live | {"origin": "replay"})
    assert "replay, not live" in gpuprobe("devices", "--snapshot", tmp_path / "host.json").stdout


def test_watch_and_json_cannot_both_be_had():
    status, report = gpuprobe_json("devices", "--watch")
    assert (status, report["error"]) == (2, "--watch cannot be used with --json")


@pytest.mark.parametrize("ending", ["ctrl-c", "closed pipe"])
def test_watch_follows_the_card_until_it_is_ended(nvml, ending):
    with subprocess.Popen(
        [*GPUPROBE, "devices", "--watch", "--interval", "50ms", *PROBE],
        stdout=subprocess.PIPE,
        text=True,
        # A shell ignores Ctrl-C for what it runs in the background, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watch:
        assert any("80.0   80.0" in line for line in watch.stdout)
        nvml.set(0, free=7 * GIB)
        assert any("7.0   80.0" in line for line in watch.stdout)
        (worker,) = workers("nvml", watch.pid)
        if ending == "ctrl-c":
            watch.send_signal(signal.SIGINT)
            watch.stdout.read()
        else:
            watch.stdout.close()
        assert watch.wait() == 0
    assert not worker.is_running()


def test_watch_keeps_to_a_small_terminal_and_says_what_is_cut(nvml):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 8, 80, 0, 0))
    with subprocess.Popen([*GPUPROBE, "devices", "--watch", *PROBE], stdout=terminal) as watch, open(screen) as shown:
        os.close(terminal)
        lines = [shown.readline() for _ in range(7)]
        watch.terminate()
    assert "2 devices" in lines[0]
    assert "more lines" in lines[6]


def test_doctor_passes_a_sound_host_and_notes_what_the_variables_hide(nvml):
    done = gpuprobe("doctor", *PROBE, env={"CUDA_VISIBLE_DEVICES": "1,5"})
    assert done.returncode == 0
    assert "nvml: sees 2 devices" in done.stdout
    assert "CUDA_VISIBLE_DEVICES=1,5 ends at '5'" in done.stdout


def test_doctor_gives_the_fix_for_a_version_mismatch(nvml):
    nvml.set_driver(init_error=rigs.MISMATCH)
    status, report = gpuprobe_json("doctor", *PROBE)
    (finding,) = report["findings"]
    assert (status, finding["subject"], finding["level"]) == (3, "nvml", "problem")
    assert "Reboot" in finding["fix"]


@pytest.mark.parametrize(
    ("driver", "status", "words"), [(None, 3, "modprobe nvidia"), ("nouveau", 0, "blacklist nouveau")]
)
def test_a_card_on_the_bus_tells_a_missing_driver_from_missing_hardware(tmp_path, use_env, driver, status, words):
    tree, nvml = RocmRig(tmp_path, 0), NvmlRig(tmp_path / "nvml")
    nvml.set_driver(init_error=rigs.NOT_LOADED)
    use_env(nvml.env)
    card = tree.root / "bus/pci/devices/0000:10:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    if driver:
        (card / "driver").symlink_to(f"../../drivers/{driver}")
    done = subprocess.run(tree.wrap([*GPUPROBE, "doctor", "--json", *PROBE]), capture_output=True)
    assert done.returncode == status
    assert words in json.loads(done.stdout)["findings"][0]["fix"]


@pytest.mark.parametrize("words", [["devices"], ["devices", "--json"], ["doctor"]], ids=" ".join)
def test_a_name_that_the_terminal_cannot_encode_is_escaped(nvml, words):
    nvml.set(0, name="显卡", remap_pending=1)
    done = gpuprobe(*words, *PROBE, env={"PYTHONIOENCODING": "latin-1"})
    assert ("\\u663e" in done.stdout, done.stderr) == (True, "")


def test_a_divided_card_has_a_row_for_its_sensors(nvml):
    nvml.set(0, slices=[mig_slice(0), mig_slice(1)])
    (row,) = (line for line in gpuprobe("devices", *PROBE).stdout.splitlines() if "whole card" in line)
    assert (row.split()[0], row.split()[-4:]) == ("0*", ["34", "C", "62", "W"])
