import json
import subprocess

import psutil

from gpuprobe.probe.saved import parse_snapshot
from tests.support import GPUPROBE

GIB = 2**30
# Long enough that only a hang runs it out, however loaded the machine.
PATIENT = 60


def backend(snapshot, name):
    return next(each for each in snapshot.backends if each.name == name)


def workers(name=None, parent=None):
    """The worker processes of this process, or of another."""
    found = []
    for child in psutil.Process(parent).children():
        try:
            words = child.cmdline()
        except psutil.Error:
            continue
        if any("backends.main" in word for word in words) and (name is None or name in words):
            found.append(child)
    return found


def seen_in(rocm, *options):
    """What `devices` sees over a ROCm rig."""
    command = rocm.wrap([*GPUPROBE, "devices", "--json", "--timeout", PATIENT, *options])
    done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout)["origin"] == "live"
    assert not done.stderr
    return parse_snapshot(done.stdout, "devices")
