"""`make demo`: a host's devices, a training config, a serving command, a plan and a scrape. Needs no GPU or torch."""

import contextlib
import http.client
import json
import os
import shlex
import socket
import subprocess
import sys
import time

GPUPROBE = [sys.executable, "-m", "gpuprobe"]
MADE_UP_HOST = "host-8gpu.json"
SHOWN_SERIES = ("gpuprobe_host_info", "gpuprobe_memory_free_bytes", "gpuprobe_utilization_ratio")


def announce(*words: str) -> None:
    print(f"\n$ {shlex.join(words)}", flush=True)


def show(*arguments: str) -> None:
    announce("gpuprobe", *arguments)
    # A rejection is an answer too, and so is a host whose cards cannot be judged.
    if (status := subprocess.run([*GPUPROBE, *arguments]).returncode) not in (0, 1, 3):
        sys.exit(f"that exited with {status}")


def has_gpus() -> bool:
    listed = subprocess.run([*GPUPROBE, "devices", "--json"], capture_output=True).stdout
    return any(device["type"] == "gpu" for device in json.loads(listed).get("devices", ()))


def get(port: int, path: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def wait_until_ready(port: int, daemon: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 30
    while daemon.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if get(port, "/readyz")[0] == 200:
                return
        time.sleep(0.2)
    sys.exit("the daemon did not answer")


def show_scrape(*host: str) -> None:
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    arguments = ["serve", "--listen", f"127.0.0.1:{port}", *host]
    announce("gpuprobe", *arguments)
    with subprocess.Popen([*GPUPROBE, *arguments]) as daemon:
        try:
            wait_until_ready(port, daemon)
            series = [line for line in get(port, "/metrics")[1].splitlines() if not line.startswith("#")]
            announce("curl", f"http://127.0.0.1:{port}/metrics")
            shown = [line for line in series if line.startswith(SHOWN_SERIES)]
            print(*shown, f"({len(series)} series in all)", sep="\n", flush=True)
        finally:
            daemon.terminate()


if __name__ == "__main__":
    os.chdir(os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "examples"))
    host = () if has_gpus() else ("--snapshot", MADE_UP_HOST)
    if host:
        print(
            f"This machine has no GPU, so the demo replays a MADE-UP host with eight of them: examples/{MADE_UP_HOST}"
        )
    show("devices", *host)
    show("preflight", *host, "sft-8b.yaml")
    show("preflight", *host, "--", "vllm", "serve", "llama-8b", "--max-model-len", "32768")
    show("plan", "sft-8b.yaml")
    show_scrape(*host)
