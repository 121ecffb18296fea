"""The daemon over real bindings: what it serves while drivers work, hang, crash and come back."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from gpuprobe.leases.records import take_lease
from gpuprobe.units import GIB
from tests.fleet.prometheus import prometheus
from tests.rigs.nvml import LOST, NOT_LOADED
from tests.serve.daemon import Daemon
from tests.support import eventually, need_program

QUICK = ("--interval", "50ms")


def free_bytes(scrape):
    return [sample.value for sample in scrape.find("memory_free_bytes")]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_prometheus_scrapes_the_stand_ins_free_memory(nvml, tmp_path):
    nvml.set(1, free=12_345_678_901)
    with Daemon(*QUICK, "--compat", "dcgm") as daemon:
        targets = [{"targets": [f"127.0.0.1:{daemon.port}"]}]
        config = {"scrape_configs": [{"job_name": "gpuprobe", "scrape_interval": "1s", "static_configs": targets}]}
        with prometheus(tmp_path, config) as server:
            free = f'gpuprobe_memory_free_bytes{{uuid="{nvml.cards[1].uuid}",gpu="1"}}'
            eventually(lambda: server.values(free) == [12_345_678_901])
            assert server.values('DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{gpu="1"}') == [nvml.cards[1].energy]
            nvml.set(1, free=7)
            eventually(lambda: server.values(free) == [7])


def test_promtool_passes_a_live_scrape(nvml, pocl):
    with Daemon("--process-series", "10", "--timeout", "60s") as daemon:
        scrape = daemon.scrape_when(lambda scrape: len(scrape.find("device_info")) == 3)
    command = [need_program("promtool", "prometheus"), "check", "metrics"]
    done = subprocess.run(command, input=scrape.text, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_a_faulty_backend_costs_only_its_own_series_and_recovers(nvml, rocm, fault):
    with Daemon(*QUICK, "--timeout", "1s", prefix=rocm.wrap([])) as daemon:
        daemon.scrape_when(lambda scrape: free_bytes(scrape) == [80 * GIB] * 2 + [64 * GIB] * 2)
        nvml.set_driver(**{fault: True})
        rocm.set(0, used=GIB)
        scrape = daemon.scrape_when(lambda scrape: free_bytes(scrape) == [63 * GIB, 64 * GIB])
        assert scrape.value("backend_up", backend="nvml") == 0
        assert nvml.cards[0].uuid not in scrape.text
        assert [sample.labels["gpu"] for sample in scrape.find("device_up")] == ["2", "3"]
        verdict = json.loads(daemon.request("/api/v1/preflight", b"{memory: 1GiB, runtime: cuda}").body)
        assert verdict["verdict"] == "unknown"

        nvml.set_driver()
        daemon.scrape_when(lambda scrape: scrape.value("backend_up", backend="nvml") == 1)
        eventually(lambda: "nvml is up" in daemon.log.partition("nvml is down")[2])


def test_it_is_alive_but_not_ready_until_a_driver_arrives(nvml):
    nvml.set_driver(init_error=NOT_LOADED)
    with Daemon(*QUICK, "--backends", "nvml") as daemon:
        assert (daemon.request("/healthz").status, daemon.request("/readyz").status) == (200, 503)
        assert not daemon.scrape().find("device_info")
        nvml.set_driver()
        assert len(daemon.wait_until_ready().scrape().find("device_info")) == 2


def test_a_lost_card_keeps_only_its_name_and_state(nvml):
    with Daemon(*QUICK, "--backends", "nvml") as daemon:
        daemon.wait_until_ready()
        nvml.set(0, error=LOST)
        scrape = daemon.scrape_when(lambda scrape: scrape.value("device_up", gpu="0") == 0)
    lost = {sample.name: sample.value for sample in scrape.samples if sample.labels.get("gpu") == "0"}
    assert not [name for name in lost if "free" in name or "available" in name or "temperature" in name]
    assert (lost["gpuprobe_device_healthy"], free_bytes(scrape)) == (0, [80 * GIB])


def test_a_process_has_series_while_it_runs_and_its_command_line_never_shows(nvml, tmp_path):
    # In a container, only a process that maps a GPU library is taken for the one that the driver names.
    library = shutil.copy(nvml.folder / "libnvidia-ml.so.1", tmp_path / "libcuda.so.1")
    environ = os.environ | {"LD_PRELOAD": str(library)}
    with (
        subprocess.Popen(["cat", "-", "token=hunter2"], stdin=subprocess.PIPE, env=environ) as holder,
        Daemon(*QUICK, "--backends", "nvml", "--process-series", "5") as daemon,
    ):
        before = daemon.wait_until_ready().scrape()
        nvml.set(0, processes={holder.pid: 3 * GIB})
        scrape = daemon.scrape_when(lambda scrape: scrape.find("process_memory_bytes"))
        user = psutil.Process().username()
        assert scrape.value("process_memory_bytes", pid=str(holder.pid), name="cat", user=user) == 3 * GIB
        assert scrape.value("tenant_memory_bytes", user=user, gpu="0") == 3 * GIB
        assert scrape.find("memory_free_bytes") == before.find("memory_free_bytes")
        for path in ("/metrics", "/", "/api/v1/devices"):
            assert b"hunter2" not in daemon.request(path).body

        nvml.set(0, processes={})
        assert not daemon.scrape_when(lambda scrape: not scrape.find("process_memory_bytes")).find(
            "tenant_memory_bytes"
        )


def test_leases_count_and_the_api_needs_no_poll_to_see_one_end(nvml):
    os.mkdir(os.environ["GPUPROBE_STATE_DIR"])
    lease = take_lease("job", {nvml.cards[0].uuid: 30 * GIB})
    with Daemon("--interval", "1h", "--timeout", "60s", "--backends", "nvml") as daemon:
        job = b"{memory: 60GiB, gpus: 2}"
        assert daemon.wait_until_ready().scrape().value("memory_available_bytes", gpu="0") == 50 * GIB
        assert json.loads(daemon.request("/api/v1/preflight", job).body)["verdict"] == "rejected"
        lease.withdraw()
        assert json.loads(daemon.request("/api/v1/preflight", job).body)["verdict"] == "fits"
        assert json.loads(daemon.request("/api/v1/devices").body)["leases"] == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_even_a_hung_worker_does_not_outlive_the_daemon(nvml, number, status):
    with Daemon(*QUICK, "--timeout", "60s", "--backends", "nvml") as daemon:
        daemon.wait_until_ready()
        nvml.set_driver(hang=True)
        eventually(lambda: daemon.scrape().text == (time.sleep(0.15) or daemon.scrape().text))
        workers = psutil.Process(daemon.process.pid).children()
        daemon.process.send_signal(number)
        assert daemon.process.wait(60) == status
        assert workers
        eventually(lambda: all(map(has_ended, workers)))
        assert "Traceback" not in daemon.log


def test_the_daemon_loads_no_vendor_library_and_nothing_heavy(nvml):
    with Daemon("--backends", "nvml") as daemon:
        daemon.wait_until_ready().scrape()
        mapped = {os.path.basename(each.path) for each in psutil.Process(daemon.process.pid).memory_maps()}
    assert not [name for name in mapped if name.startswith(("stand-in", "_yaml", "_psutil", "_bcrypt"))]


def test_sighup_is_logged_and_does_not_end_it(nvml):
    with Daemon("--backends", "nvml") as daemon:
        daemon.wait_until_ready().process.send_signal(signal.SIGHUP)
        eventually(lambda: "SIGHUP" in daemon.log)
        assert daemon.scrape().find("device_info")


def test_it_reports_the_hosts_memory_and_not_its_own_limit(nvml):
    with Daemon("--backends", "nvml", env={"SLURM_MEM_PER_NODE": "1"}) as daemon:
        assert daemon.wait_until_ready().scrape().value("host_memory_total_bytes") == psutil.virtual_memory().total
        assert json.loads(daemon.request("/api/v1/devices").body)["host_memory"]["limited_by"] == "the host"


def test_a_small_body_cannot_expand_through_aliases(nvml):
    body = "memory: 1GiB\nkernels: [&k {name: " + "x" * 32_000 + ", local_size: 4096}" + ",*k" * 11_000 + "]"
    with Daemon("--backends", "nvml") as daemon:
        reply = daemon.wait_until_ready().request("/api/v1/preflight", body.encode())
    assert (reply.status, len(reply.body) < 1000) == (400, True)


def test_it_loads_no_compressor_but_gzips(nvml):
    with Daemon("--backends", "nvml") as daemon:
        daemon.wait_until_ready().scrape()
        loaded = " ".join(each.path for each in psutil.Process(daemon.process.pid).memory_maps())
    assert ("bz2" in loaded, "lzma" in loaded) == (False, False)


def test_it_can_be_found_by_its_name_and_arguments(nvml):
    with Daemon("--backends", "nvml") as daemon:
        process = psutil.Process(daemon.process.pid)
        assert (process.name(), process.cmdline()[-4:]) == ("gpuprobe", ["gpuprobe", "serve", "--backends", "nvml"])
