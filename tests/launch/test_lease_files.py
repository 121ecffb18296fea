"""What may lie in the shared folder."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuprobe.leases.folder import HeldFile, make_lease_folder
from gpuprobe.leases.queue import Place
from gpuprobe.leases.records import with_leases
from gpuprobe.snapshot import Device, Snapshot
from tests.launch.stage import GIB, one_line
from tests.rigs.nvml import card
from tests.support import GPUPROBE, gpuprobe, need_program

# Written by the first release. Never edit them: a job may hold such a lease across an upgrade.
VERSION_1 = Path(__file__).parent / "formats" / "v1"
LEASE = (VERSION_1 / "job.lease").read_bytes()
CARD = Device(uuid=card(0).uuid, index=0, name="A100", vendor="nvidia", total_bytes=80 * GIB, free_bytes=80 * GIB)
HOST = Snapshot(host="here", time=0, devices=(CARD,))


@contextmanager
def held(suffix, content):
    make_lease_folder()
    file = HeldFile(suffix, content)
    try:
        yield Path(file.path)
    finally:
        file.withdraw()


def test_a_version_1_lease_counts_while_it_is_held():
    with held(".lease", LEASE) as path:
        snapshot = with_leases(HOST)
    assert snapshot.devices[0].available_bytes == 50 * GIB
    assert [(lease.name, lease.leased_bytes) for lease in snapshot.leases] == [("train", 30 * GIB)]
    path.write_bytes(LEASE)
    assert with_leases(HOST).devices[0].available_bytes == 80 * GIB


def test_a_version_1_ticket_holds_its_place():
    with held(".ticket", (VERSION_1 / "job.ticket").read_bytes()):
        assert [holding.terms.sizes for holding in Place().ahead()] == [{CARD.uuid: 30 * GIB}]


def test_a_held_lease_of_a_newer_format_makes_the_verdict_unknown(stage):
    with held(".lease", LEASE.replace(b'"version":1', b'"version":2')) as path:
        done = gpuprobe("preflight", "job.yaml")
    assert done.returncode == 3
    assert path.name in one_line(done.stdout)


def test_other_things_in_the_folder_count_for_nothing():
    with held(".lease", LEASE) as path:
        os.mkfifo(path.with_name("gpuprobe-pipe.lease"))
        path.with_name("gpuprobe-folder.lease").mkdir()
        path.with_name("gpuprobe-link.lease").symlink_to(path)
        path.with_name("gpuprobe-litter.lease").write_bytes(b"\xff" * 100_000)
        device = with_leases(HOST).devices[0]
    assert (device.leased_bytes, device.lease_problem) == (30 * GIB, None)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.integers(0, len(LEASE)), st.integers(0, 20), st.binary(max_size=8) | st.sampled_from([b"\n", b"-", b"9" * 30])
)
def test_a_damaged_lease_is_counted_or_doubted(start, length, insert):
    with held(".lease", LEASE[:start] + insert + LEASE[start + length :]):
        device = with_leases(HOST).devices[0]
    assert device.lease_problem or 0 <= device.unclaimed_bytes == device.leased_bytes


DEFAULT_FOLDERS = """
mount -t tmpfs none /run && mkdir -m 1777 /run/lock || exit 99
unset GPUPROBE_STATE_DIR
"$@" run job.yaml -- sh -c '
    mkdir -m 1777 /run/gpuprobe
    "$@" run job.yaml -- sh -c "ls /run/lock/*.lease /run/gpuprobe/*.lease; \\"\\$@\\" preflight job.yaml" sh "$@"
' sh "$@"
"""


def test_leases_in_run_lock_still_count_once_the_daemons_folder_appears(stage):
    private = [need_program("unshare", "util-linux"), "-Urm", "sh", "-c", DEFAULT_FOLDERS, "sh"]
    done = subprocess.run([*private, *GPUPROBE], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "/run/gpuprobe/gpuprobe-" in done.stdout
    assert "/run/lock/gpuprobe-" in done.stdout
    assert "20.00 GiB that is free and not leased" in one_line(done.stdout)


def test_a_lease_from_another_pid_namespace_stands_whole_and_ends_with_it(stage):
    container = [need_program("unshare", "util-linux"), "-Urpf", "--mount-proc", "--kill-child"]
    run = stage.launch(before=container)
    assert run.stdout.readline()
    assert [(lease.pid, lease.unclaimed_bytes) for lease in with_leases(HOST).leases] == [(None, 30 * GIB)]
    run.finish()
    assert not with_leases(HOST).leases


@pytest.mark.parametrize("module", ["gpuprobe.leases.records", "gpuprobe.launch.learning"])
def test_what_every_preflight_imports_is_light(module):
    program = f"import sys, msgspec; before = set(sys.modules); import {module}; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert module in loaded
    assert not {"psutil", "ctypes", "subprocess", "hashlib", "threading", "click", "gpuprobe.launch.history"} & set(
        loaded
    )
