import re
import subprocess
import time
from types import SimpleNamespace

import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client.openmetrics import parser as openmetrics_parser

from gpuprobe.serve.dcgm import dcgm_metrics
from gpuprobe.serve.exposition import OPENMETRICS, TEXT, Exposition
from gpuprobe.serve.metrics import METRICS, PageData, process_metrics
from gpuprobe.serve.pages import Form, Pages, negotiate
from gpuprobe.snapshot import Device, Process
from gpuprobe.text import printable
from gpuprobe.units import GIB
from tests.serve.daemon import Scrape
from tests.serve.samples import AMD, HOST, NVIDIA, host_with
from tests.support import ROOT, need_program

OURS = (*METRICS, *process_metrics(2))


def written(snapshot, metrics=OURS, content_type=TEXT):
    return Exposition(metrics).write(PageData(snapshot, {"fits": 1}), content_type).decode()


def scraped(*devices, metrics=OURS):
    return Scrape(written(host_with(*devices), metrics))


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("memory_free_bytes", {}, 50 * GIB),
        ("memory_leased_bytes", {}, 20 * GIB),
        ("memory_available_bytes", {}, 40 * GIB),
        ("leases", {}, 1),
        ("compute_mode", {"mode": "default"}, 1),
        ("compute_mode", {"mode": "prohibited"}, 0),
        ("max_work_item_size", {"runtime": "cuda", "dimension": "2"}, 64),
        ("utilization_ratio", {}, 0.87),
        ("energy_joules_total", {}, 1234.567),
        ("throttle_active", {"reason": "power"}, 1),
        ("xid_errors_total", {"xid": "31"}, 2),
        ("processes", {}, 3),
        ("tenant_memory_bytes", {"user": "ada", "slurm_job": "77"}, 10 * GIB),
        ("tenant_memory_bytes", {"pod": "chat-0", "container": "0123456789ab"}, 20 * GIB),
    ],
)
def test_a_device_series_has_its_reading(name, labels, value):
    assert scraped(NVIDIA).value(name, uuid="GPU-a", gpu="0", **labels) == value


def test_what_is_unknown_has_no_series():
    bare = Device(uuid="GPU-c", index=0, name="card", vendor="nvidia", up=False)
    assert {sample.name for sample in scraped(bare).samples if "uuid" in sample.labels} == {
        "gpuprobe_device_info",
        "gpuprobe_device_up",
    }


def test_only_backends_with_hardware_have_series():
    ups = {sample.labels["backend"]: sample.value for sample in scraped().find("backend_up")}
    assert ups == {"nvml": 1, "rocm": 0}
    assert scraped().value("backend_last_success_timestamp_seconds") == 1_700_000_000.25


def test_nothing_is_called_available_when_the_leases_cannot_be_read():
    assert scraped(replace(NVIDIA, lease_problem="private")).value("memory_available_bytes") is None


def test_a_tenant_with_a_process_of_unknown_size_has_no_sum():
    device = replace(NVIDIA, processes=(*NVIDIA.processes, Process(pid=14, user="ada", slurm_job="77")))
    assert [sample.labels["user"] for sample in scraped(device).find("tenant_memory_bytes")] == ["root"]


def test_process_series_are_opt_in_and_keep_the_largest():
    assert not scraped(NVIDIA, metrics=METRICS).find("process_memory_bytes")
    scrape = scraped(NVIDIA)
    assert {sample.labels["pid"] for sample in scrape.find("process_memory_bytes")} == {"12", "13"}
    assert scrape.value("process_series_omitted") == 1


texts = st.text(st.characters(exclude_categories=()) | st.sampled_from('"\\\n%{},# \udcff'), min_size=1, max_size=8)


@given(texts)
def test_outside_text_stays_one_label_value(text):
    device = replace(NVIDIA, name=text, processes=(Process(pid=1, used_bytes=5, name=text, user=text),))
    page = written(host_with(device), content_type=OPENMETRICS)
    families = {family.name: family.samples for family in openmetrics_parser.text_string_to_metric_families(page)}
    [info], [process] = families["gpuprobe_device_info"], families["gpuprobe_process_memory_bytes"]
    assert info.labels["name"] == process.labels["name"] == process.labels["user"] == printable(text)
    assert process.value == 5


processes = st.builds(
    Process, pid=st.integers(1, 4), used_bytes=st.none() | st.integers(0, 3), user=st.sampled_from("ab")
)
devices = st.builds(
    replace,
    st.sampled_from([NVIDIA, AMD]),
    free_bytes=st.none() | st.integers(0, 2),
    processes=st.lists(processes, max_size=3).map(tuple),
)


@given(st.lists(st.lists(devices, max_size=2, unique_by=lambda device: device.uuid), max_size=6))
def test_a_page_owes_nothing_to_the_pages_before_it(history):
    exposition = Exposition(OURS)
    for present in history:
        snapshot = host_with(*present)
        page = exposition.write(PageData(snapshot, {"fits": 1}), TEXT).decode()
        assert sorted(page.splitlines()) == sorted(written(snapshot).splitlines())


def test_both_formats_say_what_the_client_library_would():
    families = list(openmetrics_parser.text_string_to_metric_families(written(HOST, content_type=OPENMETRICS)))
    theirs, ours = prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families)).decode(), written(HOST)
    assert Scrape(ours).samples == Scrape(theirs).samples
    assert re.findall("(?m)^#.*", ours) == re.findall("(?m)^#.*", theirs)
    assert len(families) == len(OURS)


def test_promtool_finds_no_fault_in_any_metric():
    promtool = need_program("promtool", "prometheus")
    done = subprocess.run([promtool, "check", "metrics"], input=written(HOST), capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_dcgm_names_have_dcgm_labels_and_units():
    scrape = scraped(
        NVIDIA,
        AMD,
        Device(uuid="CPU-c", index=2, name="cpu", vendor="amd", type="cpu", free_bytes=1),
        metrics=dcgm_metrics(),
    )
    values = {
        sample.name.removeprefix("DCGM_FI_DEV_"): sample.value
        for sample in scrape.samples
        if sample.labels["gpu"] == "0"
    }
    assert values == {
        "SM_CLOCK": 1410,
        "MEM_CLOCK": 1593,
        "GPU_TEMP": 61,
        "POWER_USAGE": 312.5,
        "TOTAL_ENERGY_CONSUMPTION": 1234567,
        "GPU_UTIL": 87,
        "MEM_COPY_UTIL": 7,
        "XID_ERRORS": 31,
        "FB_FREE": 50 * 1024,
        "FB_USED": 29 * 1024,
        "FB_RESERVED": 1024,
    }
    nvidia, amd = scrape.find("DCGM_FI_DEV_SM_CLOCK")
    assert nvidia.labels == {
        "gpu": "0",
        "UUID": "GPU-a",
        "pci_bus_id": "00000000:3B:00.0",
        "device": "nvidia0",
        "modelName": "NVIDIA A100-SXM4-80GB",
        "Hostname": "node-7",
        "DCGM_FI_DRIVER_VERSION": "550.54.15",
    }
    assert (amd.labels["device"], amd.value) == ("amd1", 1700)
    assert len(scrape.find("DCGM_FI_DEV_FB_FREE")) == 2


@pytest.mark.parametrize(
    ("accept", "encoding", "form"),
    [
        ("", "", (TEXT, False)),
        ("*/*", "deflate, GZIP", (TEXT, True)),
        ("application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5", "gzip", (OPENMETRICS, True)),
        ("application/openmetrics-text;q=0.2, text/plain", "gzip;q=0", (TEXT, False)),
        ("application/vnd.google.protobuf;q=0.6,application/openmetrics-text;q=0.5", "br", (OPENMETRICS, False)),
    ],
)
def test_the_form_follows_the_scrapers_preferences(accept, encoding, form):
    assert negotiate(accept, encoding) == form


def test_readings_that_nothing_replaces_are_withdrawn():
    pages = Pages(METRICS, HOST)
    pages.publish(HOST, expires=time.monotonic() + 3600)
    assert pages.metrics(Form(TEXT, False)) is pages.metrics(Form(TEXT, False))
    assert pages.snapshot is HOST

    pages.publish(HOST, expires=time.monotonic() - 1)
    scrape = Scrape(pages.metrics(Form(TEXT, False)).body.decode())
    assert scrape.value("backend_up", backend="nvml") == 0
    assert not [sample for sample in scrape.samples if "uuid" in sample.labels]


def test_the_reference_lists_every_metric_as_it_is():
    rows = re.findall(
        r"(?m)^\| `((?:gpuprobe|DCGM)_\w+)` \| (\w+) \|(.*?)\| (.*) \|$", (ROOT / "docs/metrics.md").read_text()
    )
    documented = {name: (kind, tuple(re.findall(r"`(\w+)`", labels))) for name, kind, labels, _ in rows}
    meanings = {name: meaning for name, _, _, meaning in rows}
    dcgm = dcgm_metrics()
    assert documented == {
        **{metric.name: (metric.kind, metric.labels) for metric in OURS},
        **{metric.name: (metric.kind.replace("unknown", "untyped"), ()) for metric in dcgm},
    }
    assert [metric.name for metric in (*OURS, *dcgm) if not meanings[metric.name].startswith(metric.help)] == []
