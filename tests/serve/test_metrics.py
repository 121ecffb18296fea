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

from gpuprobe.serve.dcgm import DCGM_METRICS
from gpuprobe.serve.exposition import OPENMETRICS, TEXT, Exposition
from gpuprobe.serve.metric import PageData
from gpuprobe.serve.metrics import METRICS
from gpuprobe.serve.pages import Form, Pages, negotiate
from gpuprobe.serve.reference import updated
from gpuprobe.serve.tenant_metrics import process_metrics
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
        ("pcie_replays_total", {}, 9),
        ("pcie_link_width", {}, 8),
        ("interconnect_links", {"kind": "nvlink", "state": "down"}, 1),
        ("device_condition", {"condition": "row_remap_failed", "level": "fault"}, 0),
        ("tenant_utilization_ratio", {"user": "ada"}, 0.75),
        ("tenant_gpus", {"user": "ada"}, pytest.approx(1 / 3)),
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
        metrics=DCGM_METRICS,
    )
    values = {sample.name.split("_", 3)[3]: sample.value for sample in scrape.samples if sample.labels["gpu"] == "0"}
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
        "MEMORY_TEMP": 70,
        "ENC_UTIL": 5,
        "DEC_UTIL": 6,
        "PCIE_REPLAY_COUNTER": 9,
        "NVLINK_BANDWIDTH_TOTAL": 3000,
        "CORRECTABLE_REMAPPED_ROWS": 2,
        "UNCORRECTABLE_REMAPPED_ROWS": 1,
        "ROW_REMAP_FAILURE": 0,
        "GR_ENGINE_ACTIVE": 0.87,
        "PIPE_TENSOR_ACTIVE": 0.4,
        "PCIE_TX_BYTES": 1000,
        "PCIE_RX_BYTES": 2000,
    }
    nvidia, amd = scrape.find("DCGM_FI_DEV_SM_CLOCK")
    assert nvidia.labels == {
        "gpu": "0",
        "UUID": "GPU-a",
        "pci_bus_id": "00000000:3B:00.0",
        "device": "nvidia0",
        "modelName": "NVIDIA A100-SXM4-80GB",
        "Hostname": "node-7",
        "hostname": "node-7",
        "pod": "chat-0",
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


def test_the_reference_is_what_the_code_writes():
    page = (ROOT / "docs/metrics.md").read_text()
    assert page == updated(page), "run `make docs`"
    assert [metric.name for metric in (*OURS, *DCGM_METRICS) if f"`{metric.name}" not in page] == []


@pytest.mark.parametrize(
    ("users", "busy", "known"), [("aa", 0.5, {"a": 0.5}), ("ab", 0.5, {}), ("ab", 0, {"a": 0, "b": 0})]
)
def test_a_devices_utilisation_is_a_tenants_only_when_it_can_be_no_others(users, busy, known):
    device = replace(AMD, utilization_ratio=busy, processes=tuple(Process(pid=1, user=user) for user in users))
    assert {each.labels["user"]: each.value for each in scraped(device).find("tenant_utilization_ratio")} == known


def test_a_tenant_holds_only_its_slices_part_of_the_card_and_a_display_holds_none():
    processes = (Process(pid=1, user="ada"), Process(pid=2, user="gdm", graphics_only=True))
    device = replace(NVIDIA, parent_uuid="GPU-c", card_share=0.25, processes=processes)
    assert [(each.labels["user"], each.value) for each in scraped(device).find("tenant_gpus")] == [("ada", 0.25)]


def test_dcgm_names_carry_a_pod_only_while_it_is_the_only_one():
    def pod_labels(*pods):
        processes = tuple(Process(pid=1, pod=pod, container_name="main") for pod in pods)
        (sample,) = scraped(replace(NVIDIA, processes=processes), metrics=DCGM_METRICS).find("DCGM_FI_DEV_GPU_UTIL")
        return [sample.labels.get(name) for name in ("namespace", "pod", "container")]

    assert pod_labels("ml/train-0", "ml/train-0", None) == ["ml", "train-0", "main"]
    assert pod_labels("ml/train-0", "ml/train-1") == [None] * 3
