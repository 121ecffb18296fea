"""HTTP/1.1 requests and responses. h11 reads and writes them; the limits on their size are ours."""

from __future__ import annotations

import re
from collections.abc import Mapping
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple

import h11

from gpuprobe.units import KIB, format_size

LARGEST_HEAD = 16 * KIB
LARGEST_BODY = 64 * KIB
MOST_HEADERS = 100
PLAIN = "text/plain; charset=utf-8"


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
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=LARGEST_HEAD)
        self._request: Request | None = None
        self._received = 0
        self.keep_alive = False

    def read(self, data: bytes) -> Request | None:
        """Take in bytes, and give the request once it is whole. Raises RefusedError."""
        if not self._received and data.startswith(b"\x16"):
            raise RefusedError(400, "this port speaks HTTP, not HTTPS")
        self._received += len(data)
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

    def interim_response(self) -> bytes:
        """`100 Continue` if the client waits for it before it sends the body, and otherwise nothing."""
        go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
        return self._http.send(go_on) if self._http.they_are_waiting_for_100_continue else b""

    def write(self, response: Response, overrides: Mapping[str, str]) -> bytes:
        """The response's bytes, with the headers in `overrides` in place of any of the same name."""
        status, body = HTTPStatus(response.status), response.body
        headers = {"Date": formatdate(usegmt=True), "Content-Type": response.content_type, "Cache-Control": "no-store"}
        headers |= {"Content-Length": str(len(body)), **dict(response.headers), **overrides}
        headers |= {} if self.keep_alive else {"Connection": "close"}
        head = self._http.send(h11.Response(status_code=status, headers=list(headers.items()), reason=status.phrase))
        self.keep_alive &= b"\r\nConnection: close\r\n" not in head
        return head if self._request and self._request.method == "HEAD" else head + body


def _accepted(head: h11.Request, size: int) -> Request:
    if size > LARGEST_HEAD or len(head.headers) > MOST_HEADERS:
        raise RefusedError(
            431, f"the headers are over the limit of {format_size(LARGEST_HEAD)} or {MOST_HEADERS} lines"
        )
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
