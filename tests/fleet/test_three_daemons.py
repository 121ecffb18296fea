"""The shipped scrape config, alerts and dashboards in a real Prometheus, over daemons on NVML, ROCm and PoCL."""

import os
import re
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import yaml

from gpuprobe.leases.records import take_lease
from gpuprobe.probe.access import Access
from gpuprobe.probe.fleet import fleet_snapshots
from gpuprobe.units import GIB
from tests.deploy.shipped import DEPLOY, alert_rules, dashboard, panels, rule_groups
from tests.fleet.prometheus import prometheus
from tests.rigs import nvml, rocm
from tests.rigs.pocl import pocl_env
from tests.serve.daemon import Daemon
from tests.support import eventually, gpuprobe, gpuprobe_json

HOT = 0x40


def nvidia_cards():
    """Eight that take work, with 70, 50, 40, 30, 20, 10, 5 and 2 GiB available, then three roomier ones that don't."""
    free = (70, 60, 40, 30, 20, 10, 5, 2)
    cards = [nvml.card(index, free=size * GIB, reserved=GIB, utilization=90) for index, size in enumerate(free)]
    cards[7] = nvml.card(7, free=2 * GIB, processes={os.getpid(): 78 * GIB}, throttle=HOT, gpm=0)
    closed = ({"remap_failed": 1}, {"compute_mode": nvml.PROHIBITED}, {})
    return cards + [nvml.card(index, **state) for index, state in enumerate(closed, 8)]


@contextmanager
def running_fleet(folder):
    green = nvml.NvmlRig(folder / "nvml", nvidia_cards())
    red = rocm.RocmRig(folder / "rocm", [rocm.card(0, used=GIB), rocm.card(1, used=9 * GIB)])
    with ExitStack() as stack:
        os.mkdir(leases := str(folder / "leases"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUPROBE_STATE_DIR", leases)
            stack.callback(take_lease("train", {green.cards[1].uuid: 10 * GIB}).withdraw)

        def start(name, backends, env, prefix=()):
            flags = (f"--host-name={name}", f"--backends={backends}", "--process-series=5", "--timeout=60s")
            return stack.enter_context(Daemon(*flags, env=env | {"GPUPROBE_STATE_DIR": leases}, prefix=prefix))

        daemons = {
            "green": start("green", "nvml", green.env),
            "red": start("red", "rocm", red.env, red.wrap([])),
            "cpu": start("cpu", "opencl", pocl_env()),
        }
        instances = {name: f"127.0.0.1:{daemon.wait_until_ready().port}" for name, daemon in daemons.items()}
        green.raise_xid(8, 64)
        green.set(10, error=nvml.LOST)
        daemons["green"].scrape_when(
            lambda page: page.find("xid_errors_total") and page.value("device_up", gpu="10") == 0
        )

        config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "3s", "evaluation_interval": "1s"}
        (folder / "alerts.yml").write_text(
            yaml.safe_dump({"groups": [each | {"interval": "1s"} for each in rule_groups()]})
        )
        (folder / "targets.yml").write_text(yaml.safe_dump([{"targets": list(instances.values())}]))
        server = stack.enter_context(prometheus(folder, config))
        eventually(lambda: server.values("up") == [1, 1, 1] and server.values('ALERTS{alertstate="firing"}'))
        eventually(lambda: server.values("rate(gpuprobe_interconnect_bytes_total[1m])"))
        eventually(lambda: server.values("tenant:gpuprobe_gpus_idle:sum") and server.values("gpuprobe_activity_ratio"))
        yield SimpleNamespace(server=server, daemons=daemons, instances=instances, green=green)


@pytest.fixture(scope="module")
def started():
    with ExitStack() as stack:
        yield SimpleNamespace(stack=stack, fleet=None)


@pytest.fixture
def fleet(started, tmp_path_factory):
    """Slow to start, so tests share it until one of them stops a daemon."""
    if started.fleet is None or started.fleet.daemons["green"].process.poll() is not None:
        started.stack.close()
        started.fleet = started.stack.enter_context(running_fleet(tmp_path_factory.mktemp("fleet")))
    return started.fleet


def filled(expression, **variables):
    """With Grafana's variables set: to All, unless given."""
    return re.sub(r"\$([a-z]+)", lambda name: variables.get(name[1], ".*"), expression)


def ask(fleet, target, **variables):
    """The labels of each series that Grafana would get."""
    query, now = filled(target["expr"], **variables), time.time()
    if target["instant"]:
        return [labels for labels, _ in fleet.server.query(query)]
    answer = fleet.server.get("query_range", query=query, start=now - 60, end=now, step=1)
    return [each["metric"] for each in answer["result"]]


def figures(fleet, title, **variables):
    (panel,) = (panel for panel in panels("fleet") if panel["title"] == title)
    return [fleet.server.values(filled(target["expr"], **variables)) for target in panel["targets"]]


def preflight(fleet, tmp_path, job):
    (tmp_path / "job.yaml").write_text(job)
    return gpuprobe_json("preflight", tmp_path / "job.yaml", "--prometheus", fleet.server.url, "--timeout=60s")


def chosen(verdict):
    return [(device["host"], device["index"]) for device in verdict["devices"]]


@pytest.mark.parametrize(("name", "host"), [("fleet", None), ("host", "green")])
def test_every_query_of_every_panel_gets_data(fleet, name, host):
    variables = {"host": fleet.instances[host]} if host else {}
    for panel in panels(name):
        for target in panel["targets"]:
            found = ask(fleet, target, **variables)
            assert found, f"{panel['title']}: {target['expr']}"
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0].keys()
            for layout in panel.get("transformations", ())[1:]:
                placed = {*layout["options"]["renameByName"], *layout["options"]["excludeByName"]}
                assert set().union(*found) <= placed, panel["title"]


@pytest.mark.parametrize(
    ("host", "titles"),
    [
        ("red", {"Devices", "Used", "Available", "Utilisation", "Temperature", "Power", "Clocks", "Limits"}),
        ("cpu", {"Devices", "Available", "Limits", "Backends"}),
    ],
)
def test_the_host_dashboard_serves_the_other_vendors(fleet, host, titles):
    variables = {"host": fleet.instances[host]}
    full = {panel["title"] for panel in panels("host") if ask(fleet, panel["targets"][0], **variables)}
    assert titles <= full


@pytest.mark.parametrize("name", ["fleet", "host"])
def test_every_variable_has_choices(fleet, name):
    for variable in dashboard(name)["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert fleet.server.get(f"label/{label}/values", **{"match[]": filled(series, host=fleet.instances["green"])})


def test_the_fleet_dashboards_figures_are_right(fleet):
    assert figures(fleet, "Largest job that fits now") == [[70 * GIB], [55 * GIB], [30 * GIB], [2 * GIB]]
    assert figures(fleet, "Largest job that fits now", model="AMD.*") == [[63 * GIB], [55 * GIB], [], []]
    assert figures(fleet, "Available") == [[(227 + 118) * GIB]]
    assert figures(fleet, "Leased") == [[10 * GIB]]
    assert figures(fleet, "Held by idle processes") == [[78 * GIB]]
    assert figures(fleet, "Held by idle processes", model="AMD.*") == [[0]]
    assert figures(fleet, "GPUs") == [[13]]
    assert figures(fleet, "Faulty GPUs") == [[2]]


def test_every_alert_runs_and_notices_its_fault(fleet):
    for rule in alert_rules():
        fleet.server.query(rule["expr"])
    fleet.green.set(8, ecc_uncorrected=1)
    expected = {
        ("GpuLost", "10"),
        ("GpuUnhealthy", "8"),
        ("GpuXidError", "8"),
        ("GpuUncorrectedEcc", "8"),
        ("GpuThrottled", "7"),
        ("GpuMemoryNearlyFull", "7"),
        ("GpuIdleButHeld", "7"),
    }

    def on_devices():
        alerts = fleet.server.query(f'ALERTS{{gpu!="", instance="{fleet.instances["green"]}"}}')
        return {(labels["alertname"], labels["gpu"]) for labels, _ in alerts}

    assert eventually(lambda: expected <= (active := on_devices()) and active) == expected
    # One scrape alone cannot show that the readings change.
    eventually(lambda: not fleet.server.query('ALERTS{gpu=""}'))


@pytest.mark.parametrize(
    ("job", "status", "devices"),
    [
        ("memory: 65GiB", 0, [("green", 0)]),
        ("memory: 52GiB\ngpus: 2", 0, [("red", 0), ("red", 1)]),  # On green, a lease takes the room.
        ("memory: 30GiB\nruntime: hip", 0, [("red", 0)]),
        ("memory: 60GiB\nnodes: 2", 1, None),  # Each has room, but no job spans two vendors.
        ("memory: 75GiB", 1, None),
    ],
)
def test_fleet_preflight_picks_the_right_host(fleet, tmp_path, job, status, devices):
    code, verdict = preflight(fleet, tmp_path, job)
    assert code == status, verdict["reasons"]
    assert devices in (None, chosen(verdict))


def test_only_an_opencl_job_is_offered_the_cpu(fleet, tmp_path):
    for runtime, offered in (("", False), ("runtime: opencl", True)):
        _, verdict = preflight(fleet, tmp_path, f"memory: 1MiB\n{runtime}")
        assert ("cpu" in [place["host"] for place in verdict["placements"]]) == offered


def test_one_daemon_gives_the_same_answer(fleet, tmp_path):
    _, of_fleet = preflight(fleet, tmp_path, "memory: 45GiB\ngpus: 2\nruntime: cuda")
    url = fleet.daemons["green"].url
    status, of_daemon = gpuprobe_json("preflight", tmp_path / "job.yaml", "--server", url, "--any", "--timeout=60s")
    assert (status, of_daemon["margin_bytes"], of_daemon["export"]) == (0, of_fleet["margin_bytes"], of_fleet["export"])
    assert of_fleet["margin_bytes"] == 5 * GIB


def test_a_fleet_has_each_hosts_memory_and_names_a_cards_fault(fleet):
    hosts = {host.host: host for host in fleet_snapshots(fleet.server.url, Access(timeout=60))}
    assert hosts["red"].host_memory.total_bytes == psutil.virtual_memory().total
    assert hosts["green"].devices[0].reserved_bytes == GIB
    assert hosts["green"].devices[8].problems[0] == "it has failed to remap a bad memory row"


def test_a_stopped_host_is_dropped_and_named(fleet, tmp_path):
    assert chosen(preflight(fleet, tmp_path, "memory: 60GiB")[1]) == [("green", 0)]
    fleet.daemons["green"].stop()
    eventually(lambda: fleet.server.query('ALERTS{alertname="GpuprobeDown"}'))
    done = gpuprobe("preflight", tmp_path / "job.yaml", "--prometheus", fleet.server.url, "--timeout=60s")
    assert done.returncode == 0
    assert "red GPU 0" in done.stdout
    assert "green" not in done.stdout
    status, verdict = preflight(fleet, tmp_path, "memory: 65GiB")
    assert (status, verdict["warnings"]) == (1, [f"left out, being down or stale: 1 host ({fleet.instances['green']})"])
    assert figures(fleet, "Hosts down") == [[1]]
