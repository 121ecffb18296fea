"""HTTP/1.1 requests and responses. h11 reads and writes them; the limits on their size are ours."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple
from wsgiref.handlers import format_date_time

import h11

from gpuprobe.units import KIB, format_size

LARGEST_HEAD = 16 * KIB
LARGEST_BODY = 64 * KIB
MOST_HEADERS = 100
PLAIN = "text/plain; charset=utf-8"

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_TOO_LARGE = f"the headers are over the limit of {format_size(LARGEST_HEAD)} or {MOST_HEADERS} lines"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # names in lower case
    body: bytes = b""


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = PLAIN
    headers: tuple[tuple[str, str], ...] = ()


def plain(status: int, text: str, *headers: tuple[str, str]) -> Response:
    return Response(status, f"{text}\n".encode(), PLAIN, headers)


class RefusedError(Exception):
    """A request that we will not read further."""

    def __init__(self, status: int, problem: str) -> None:
        self.response = plain(status, problem)


class Exchange:
    """One request, and the response to it."""

    def __init__(self) -> None:
        self._http = h11.Connection(h11.SERVER)
        self._request: Request | None = None
        self._head = b""
        self._received = 0
        self.keep_alive = False

    def read(self, data: bytes) -> Request | None:
        """Take in bytes, and give the request once it is whole. Raises RefusedError."""
        if not self._received and data.startswith(b"\x16"):
            raise RefusedError(400, "this port speaks HTTP, not HTTPS")
        self._received += len(data)
        if self._request is None and not (data := self._from_whole_head(data)):
            return None
        self._http.receive_data(data)
        try:
            while (event := self._http.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._request = _accepted(event, self._received - len(self._http.trailing_data[0]))
                elif isinstance(event, h11.Data) and self._request:
                    self._request = self._request._replace(body=self._request.body + event.data)
                else:
                    # A client that pipelines requests gets one answer, and by the protocol sends the rest again.
                    self.keep_alive = not self._http.trailing_data[0].strip()
                    return self._request
        except h11.RemoteProtocolError as error:
            raise RefusedError(error.error_status_hint, f"the request cannot be read: {str(error)[:100]}") from None
        return None

    def _from_whole_head(self, data: bytes) -> bytes:
        """All that has come, once the head is whole. Hand-written probes often lack the Host that h11 demands."""
        self._head = (self._head + data).lstrip(b"\r\n")
        if (end := _END_OF_HEAD.search(self._head, max(0, len(self._head) - len(data) - 2))) is None:
            if self._received > LARGEST_HEAD:
                raise RefusedError(431, _TOO_LARGE)
            return b""
        has_host = b"\nhost:" in self._head[: end.start()].lower()
        return self._head if has_host else self._head.replace(b"\n", b"\nHost:\r\n", 1)

    def interim_response(self) -> bytes:
        """`100 Continue` if the client waits for it before it sends the body, and otherwise nothing."""
        go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
        return self._http.send(go_on) if self._http.they_are_waiting_for_100_continue else b""

    def write(self, response: Response, overrides: Mapping[str, str]) -> bytes:
        """The response's bytes, with the headers in `overrides` in place of any of the same name."""
        status, body = HTTPStatus(response.status), response.body
        headers = {"Date": format_date_time(time.time()), "Content-Type": response.content_type}
        headers |= {"Cache-Control": "no-store", "Content-Length": str(len(body))}
        headers |= {**dict(response.headers), **overrides}
        headers |= {} if self.keep_alive else {"Connection": "close"}
        head = self._http.send(h11.Response(status_code=status, headers=list(headers.items()), reason=status.phrase))
        self.keep_alive &= b"\r\nConnection: close\r\n" not in head
        return head if self._request and self._request.method == "HEAD" else head + body


def _accepted(head: h11.Request, size: int) -> Request:
    if size > LARGEST_HEAD or len(head.headers) > MOST_HEADERS:
        raise RefusedError(431, _TOO_LARGE)
    headers: dict[str, str] = {}
    for name, value in ((name.decode(), value.decode("latin-1")) for name, value in head.headers):
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    if "transfer-encoding" in headers:
        raise RefusedError(411, "send the body with a Content-Length, not in chunks")
    if int(headers.get("content-length", 0)) > LARGEST_BODY:
        raise RefusedError(413, f"the body is larger than the limit of {format_size(LARGEST_BODY)}")
    return Request(head.method.decode(), re.sub(r"^https?://[^/]*|\?.*", "", head.target.decode()), headers)


def preferences(header: str) -> list[str]:
    """What an Accept or Accept-Encoding header allows, the most wanted first."""
    weighted = []
    for item in header.lower().split(","):
        weight = re.search(r";\s*q\s*=\s*(\d(?:\.\d*)?)", item)
        weighted.append((float(weight[1]) if weight else 1.0, item.partition(";")[0].strip()))
    return [name for weight, name in sorted(weighted, key=lambda each: -each[0]) if weight > 0]
