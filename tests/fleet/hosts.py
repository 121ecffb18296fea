"""Made-up hosts for a Prometheus to scrape, as the daemon's own code would present them."""

import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from msgspec.structs import replace

from gpuprobe.serve.exposition import TEXT, Exposition
from gpuprobe.serve.metric import PageData
from gpuprobe.serve.metrics import METRICS
from gpuprobe.snapshot import Backend, Device, Limits, Snapshot
from gpuprobe.units import GIB

_WORK_GROUPS = Limits(
    max_work_group_size=1024,
    max_work_item_sizes=(1024, 1024, 64),
    local_memory_bytes=48 * 1024,
    uniform_work_groups=True,
    source="prometheus",
)


def card(host, index, free=70 * GIB, **changes):
    """An A100 with both of its runtimes' limits."""
    device = Device(
        uuid=f"GPU-{host}-{index}",
        index=index,
        name="NVIDIA A100-SXM4-80GB",
        vendor="nvidia",
        pci_bus_id=f"0000:{index + 1:02x}:00.0",
        architecture="sm_80",
        driver_version="570.86.15",
        total_bytes=80 * GIB,
        free_bytes=free,
        used_bytes=None if free is None else 80 * GIB - free,
        reserved_bytes=GIB // 2,
        leased_bytes=0,
        unclaimed_bytes=0,
        healthy=True,
        compute_mode="default",
        limits={
            "cuda": replace(_WORK_GROUPS, max_allocation_bytes=80 * GIB),
            "opencl": replace(_WORK_GROUPS, max_allocation_bytes=20 * GIB),
        },
        processes=(),
    )
    return replace(device, **changes)


def page(host, *devices, polled=None, state="up", origin="live"):
    """What /metrics says of a host that was last polled at `polled`, or just now."""
    polled = polled or time.time()
    backend = Backend(name="nvml", state=state, last_success=polled)
    snapshot = Snapshot(host=host, time=polled, origin=origin, devices=devices, backends=(backend,))
    return Exposition(METRICS).write(PageData(snapshot, {}), TEXT)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.answer(self)

    def reply(self, body, status=200, **headers):
        self.send_response_only(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Clients here hang up on purpose."""


@contextmanager
def http_server(answer):
    """The address of a loopback server that calls `answer(handler)` for each GET."""
    with _Server(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serving_pages(page_of):
    """A server that answers /NAME with `page_of(NAME)`, or with an error when that is None."""

    def answer(handler):
        body = page_of(handler.path[1:])
        handler.reply(body or b"", 200 if body else 503, Content_Type=TEXT)

    return http_server(answer)


def target(address, name, /, **labels):
    return {"targets": [address], "labels": {"__metrics_path__": f"/{name}", "instance": f"{name}:9840", **labels}}
