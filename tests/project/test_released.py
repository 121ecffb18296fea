"""All that a release offered is still there, and all that it stored still opens."""

import json
import shutil
from pathlib import Path

import pytest

import gpuprobe
from gpuprobe.job.load import job_from_mapping
from gpuprobe.launch.history import read_history
from gpuprobe.launch.history_file import history_path
from gpuprobe.launch.identity import command_digest, job_digest
from gpuprobe.leases.folder import HeldFile, make_lease_folder
from gpuprobe.leases.queue import Place
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.saved import read_snapshot
from gpuprobe.serve.dcgm import DCGM_METRICS
from tests.admit.hosts import card, host
from tests.project.interface import interface
from tests.serve.daemon import Daemon, Scrape
from tests.serve.samples import HOST
from tests.serve.test_metrics import OURS, written
from tests.support import ROOT

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
VERSION_1 = ROOT / "tests/launch/formats/v1"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_is_still_there(release):
    samples = Scrape(written(HOST, (*OURS, *DCGM_METRICS))).samples
    today = interface() | {"metrics": [f"{each.name}{{{label}}}" for each in samples for label in ("", *each.labels)]}
    lost = {part: sorted(set(names) - set(today[part])) for part, names in json.loads(release.read_text()).items()}
    assert lost == {part: [] for part in today}


def test_the_released_routes_answer(nvml):
    with Daemon("--timeout", "60s", env=nvml.env) as daemon:
        daemon.wait_until_ready()
        statuses = [daemon.request(path).status for path in ("/", "/metrics", "/healthz", "/api/v1/devices")]
        assert statuses == [200] * 4
        assert json.loads(daemon.request("/api/v1/preflight", b"memory: 1GiB").body)["verdict"] == "fits"


def test_a_version_1_snapshot_opens_whole():
    path = ROOT / "tests/probe/formats/v1/devices.json"
    stored, snapshot = json.loads(path.read_text()), read_snapshot(path)
    assert [(each.uuid, each.free_bytes) for each in snapshot.devices] == [
        (each["uuid"], each["free_bytes"]) for each in stored["devices"]
    ]
    assert gpuprobe.preflight({"memory": "1GiB"}, snapshot=path, choose_any=True).fits


def test_a_version_1_history_opens_whole():
    Path(history_path()).parent.mkdir(parents=True)
    shutil.copy(VERSION_1 / "history.jsonl", history_path())
    history = read_history()
    assert (history.skipped, len(history.runs) > 0) == (0, True)


def test_version_1_leases_and_tickets_count():
    make_lease_folder()
    lease, ticket = ((VERSION_1 / f"job.{kind}").read_bytes() for kind in ("lease", "ticket"))
    held = HeldFile(".lease", lease), HeldFile(".ticket", json.dumps(json.loads(ticket) | {"arrival": 1}).encode())
    uuid, size = next(iter(json.loads(lease.splitlines()[0])["sizes"].items()))
    assert with_leases(host(card(0, 70, uuid=uuid), origin="live")).devices[0].leased_bytes == size
    assert [each.terms.sizes for each in Place().ahead()] == [json.loads(ticket)["terms"]["sizes"]]
    for file in held:
        file.withdraw()


def test_runs_that_version_1_recorded_are_still_found(monkeypatch):
    """These are the digests that 0.1.0 gives."""
    monkeypatch.chdir("/")
    job = job_from_mapping({"name": "train", "memory": "30GiB", "gpus": 2, "lora": {"rank": 8}, "headroom": "1GiB"})
    assert (job_digest(job), command_digest(["python", "train.py", "--fast"])) == (
        "d6cc3b5cf6c2c776",
        "4621916e02e8b8ef",
    )
