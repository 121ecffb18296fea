"""A Hugging Face hub on loopback, and safetensors files to put in it."""

import contextlib
import hashlib
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
WIDTHS = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1}


def safetensors_header(tensors):
    """The start of a file that holds name -> (dtype, shape), and the whole file's size."""
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * WIDTHS[dtype]
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header, 8 + len(header) + end


def safetensors_bytes(tensors):
    header, size = safetensors_header(tensors)
    return header.ljust(size, b"\0")


def write_safetensors(path, tensors):
    """A sparse file, so that it may be as large as a real model."""
    header, size = safetensors_header(tensors)
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(size)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self._answer())

    def _answer(self):
        hub = self.server
        hub.asked.append((self.command, self.path, self.headers.get("Range")))
        status, headers, body = self._response(hub)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _response(self, hub):
        if hub.stalls:
            hub.closing.wait()
        if hub.status:
            return hub.status, {"Retry-After": "280", "RateLimit": '"api";r=0;t=280'}, b""
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/?]+).*", self.path)
        name, revision, *file = (listing or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", self.path)).groups()
        if name not in hub.models:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in ("main", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = hub.models[name]
        if listing:
            siblings = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
            return 200, {}, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        if file[0] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        data = files[file[0]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            return 206 if part else 416, headers, part
        return 200, headers, data

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def loopback_hub(cache):
    """A server whose `models` is repository -> file -> bytes, and whose `environ` points a client at it."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub.models, hub.asked, hub.closing = {}, [], threading.Event()
    hub.status, hub.token, hub.stalls, hub.ranges = None, None, False, True
    hub.environ = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(cache),
        "HF_HUB_CACHE": str(cache / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        yield hub
    finally:
        hub.closing.set()
        hub.shutdown()
        hub.server_close()
