"""The routes and options, on a replayed host."""

import gzip
import json
import socket
import time

import pytest
from msgspec.structs import replace
from prometheus_client.openmetrics import parser as openmetrics_parser

from gpuprobe.cli.serve import command
from gpuprobe.serve.messages import Request
from gpuprobe.serve.pages import Pages
from gpuprobe.serve.routes import Routes
from gpuprobe.serve.status_page import status_page
from gpuprobe.snapshot import Backend, Process
from gpuprobe.units import GIB
from tests.serve.daemon import Daemon
from tests.serve.samples import HOST, NVIDIA, host_with, saved
from tests.support import gpuprobe


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    environ = {
        "GPUPROBE_SNAPSHOT": str(saved(tmp_path_factory.mktemp("replay"), host_with(NVIDIA))),
        "GPUPROBE_HOST_NAME": "renamed",
        "GPUPROBE_COMPAT": "DCGM",
        "GPUPROBE_PROCESS_SERIES": "1",
    }
    with Daemon(env=environ) as daemon:
        yield daemon


def preflight(daemon, job):
    reply = daemon.request("/api/v1/preflight", job)
    return reply.status, json.loads(reply.body)


def test_options_come_from_variables(daemon):
    scrape = daemon.scrape()
    assert scrape.value("DCGM_FI_DEV_FB_FREE", Hostname="renamed") == 50 * 1024
    assert scrape.value("process_memory_bytes") == 20 * GIB
    assert [option.name for option in command.params if option.envvar != f"GPUPROBE_{option.name.upper()}"] == []


def test_a_replay_is_marked_everywhere(daemon):
    assert daemon.scrape().value("host_info", host="renamed", origin="replay") == 1
    assert json.loads(daemon.request("/api/v1/devices").body)["origin"] == "replay"
    assert preflight(daemon, b"memory: 1GiB")[1]["origin"] == "replay"
    assert b"not live readings" in daemon.request("/").body


def test_gzip_and_openmetrics(daemon):
    reply = daemon.request("/metrics", headers={"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"})
    assert reply.headers["Content-Encoding"] == "gzip"
    assert reply.headers.get_content_type() == "application/openmetrics-text"
    families = openmetrics_parser.text_string_to_metric_families(gzip.decompress(reply.body).decode())
    assert [sample for family in families for sample in family.samples] == daemon.scrape().samples


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/healthz", 200),
        ("HEAD", "/readyz", 200),
        ("GET", "/api/v1/preflight", 405),
        ("DELETE", "/metrics", 405),
        ("GET", "/../etc/passwd", 404),
    ],
)
def test_statuses(daemon, method, path, status):
    assert daemon.request(path, method=method).status == status


def test_the_api_judges_against_what_leases_leave_and_counts_its_verdicts(daemon):
    before = daemon.scrape().value("preflight_total", verdict="rejected")
    status, verdict = preflight(daemon, b'{"memory": "39GiB"}')
    assert (status, verdict["verdict"], verdict["margin_bytes"]) == (200, "fits", GIB)
    assert verdict["export"] == {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    status, verdict = preflight(daemon, "memory: 41GiB".encode("utf-16"))
    assert (status, verdict["verdict"], verdict["reasons"][0]["code"]) == (200, "rejected", "memory")
    assert daemon.scrape().value("preflight_total", verdict="rejected") == before + 1


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (b"", "is empty"),
        (b"memroy: 1GiB", "did you mean 'memory'"),
        (b"model: config.json", "declared figures only"),
        (b"memory: 1GiB\nfrom: [other.yaml]", "declared figures only"),
        (b"memory: 1GiB\nkernels: [{name: k, local_size: 8, source: k.cl}]", "builds no kernel"),
        (b"[" * 5000, "nest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_api_refuses_a_bad_job_with_its_cause(daemon, job, words):
    status, answer = preflight(daemon, job)
    assert (status, answer["schema"]) == (400, 1)
    assert words in answer["error"]


@pytest.mark.parametrize(("age", "verdict"), [(0, "fits"), (3600, "unknown")])
def test_the_api_does_not_judge_by_old_readings(age, verdict):
    read = Backend(name="nvml", state="up", last_success=time.time() - age)
    host = replace(HOST, time=time.time(), backends=(read,))
    answer = Routes(Pages((), host), lambda: host)(Request("POST", "/api/v1/preflight", {}, b"memory: 1GiB"))
    assert json.loads(answer.work().body)["verdict"] == verdict


def test_an_oversized_job_is_refused(daemon):
    assert daemon.request("/api/v1/preflight", b"memory: 1GiB\n#" + b"x" * 2_000_000).status == 413


def test_outside_text_stays_text_on_the_status_page():
    text = '<script>"\udcff'
    process = Process(pid=1, name=text, user=text)
    device = replace(NVIDIA, uuid=text, name=text, problems=(text,), processes=(process,))
    snapshot = replace(HOST, host=text, devices=(device,), backends=(Backend(name=text, state="down", detail=text),))
    page = status_page(snapshot).body.decode()
    assert "<script" not in page
    assert page.count("&lt;script&gt;&quot;") == 9


def test_the_status_page_shows_a_divided_cards_sensors():
    page = status_page(replace(HOST, cards=(replace(HOST.cards[0], temperature_celsius=83),))).body.decode()
    assert "83 °C" in page.partition("Divided cards")[2]
    assert "Divided cards" not in status_page(replace(HOST, cards=())).body.decode()


def test_a_port_that_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = gpuprobe("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", timeout=60)
    assert done.returncode == 2
    assert "cannot listen on 127.0.0.1" in done.stderr
