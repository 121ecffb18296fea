"""The HTTP server against clients that are slow, idle, greedy or wrong."""

import contextlib
import http.client
import select
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprobe.serve.listener import Address, listen, parse_address
from gpuprobe.serve.messages import LARGEST_BODY, Exchange, RefusedError, Response, plain
from gpuprobe.serve.server import Limits, Server
from gpuprobe.serve.work_queue import MOST_WAITING, Deferred, WorkQueue
from gpuprobe.units import MIB
from tests.support import eventually

PATIENT = Limits(request_seconds=120, linger_seconds=120)
LARGE = bytes(range(256)) * (32 * MIB // 256)


class Site:
    def __init__(self, limits):
        self.logged = []
        self.gate = threading.Event()
        self.queue = WorkQueue("test")
        self.sockets = []
        self.listener = listen(Address("127.0.0.1", 0))
        self.server = Server(self.answer, self.logged.append, limits)
        self.thread = threading.Thread(target=self.server.run, args=[self.listener])

    def answer(self, request):
        if request.path == "/slow":
            return Deferred(self.queue, lambda: plain(200, str(self.gate.wait(120))))
        if request.path == "/broken":
            raise KeyError("secret")
        return Response(200, LARGE if request.path == "/large" else request.path.encode() + request.body)

    def connect(self, sending=b"", source="127.0.0.1"):
        client = socket.create_connection(self.listener.getsockname(), timeout=60, source_address=(source, 0))
        self.sockets.append(client)
        client.sendall(sending)
        return client

    def get(self, path):
        return reply(self.connect(get(path)))


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


def reply(client, method="GET"):
    response = http.client.HTTPResponse(client, method=method)
    response.begin()
    return response.status, response.read()


def is_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.fixture
def start():
    sites = []

    def start(limits=PATIENT):
        sites.append(site := Site(limits))
        site.thread.start()
        return site

    yield start
    for site in sites:
        assert site.thread.is_alive()
        site.gate.set()
        site.server.stop()
        site.thread.join()
        site.server.__exit__()
        for each in (site.listener, *site.sockets):
            each.close()


def test_a_connection_serves_one_request_after_another(start):
    client = start().connect(b"HEAD /a HTTP/1.1\r\nHost: x\r\n\r\n")
    assert reply(client, "HEAD") == (200, b"")
    client.sendall(b"POST /b?x=1 HTTP/1.1\r\nHost: x\r\ncontent-LENGTH:  3 \r\n\r\nabc\r\n")
    assert reply(client) == (200, b"/babc")
    client.sendall(b"GET http://host:1/c HTTP/1.0\r\n\r\n")
    assert reply(client) == (200, b"/c")
    assert is_closed(client)


def test_a_request_may_come_a_byte_at_a_time(start):
    client = start().connect()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in b"POST /a HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nbc":
        client.send(bytes([byte]))
    assert reply(client) == (200, b"/abc")


@pytest.mark.parametrize("start_of_line", [b"", b"\r\n"])
def test_a_request_needs_no_host_and_may_follow_a_blank_line(start, start_of_line):
    client = start().connect(start_of_line + b"GET /a HTTP/1.1\r\n\r\n")
    assert reply(client) == (200, b"/a")
    client.sendall(start_of_line + b"POST /b HTTP/1.1\r\nContent-Length: 7\r\n\r\n\nhost:c")
    assert reply(client) == (200, b"/b\nhost:c")


def test_a_client_that_asks_is_told_to_send_its_body(start):
    client = start().connect(b"POST /a HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n")
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"b")
    assert reply(client) == (200, b"/ab")


def test_pipelining_gets_one_answer_and_a_close(start):
    client = start().connect(get("/a") + get("/b"))
    assert reply(client) == (200, b"/a")
    assert is_closed(client)


REFUSED = {
    "no request": (b"hello\r\n\r\n", 400),
    "TLS": (b"\x16\x03\x01\x02\x00", 400),
    "space before a colon": (b"GET / HTTP/1.1\r\nHost: x\r\nContent-Length : 1\r\n\r\n", 400),
    "negative length": (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n", 400),
    "two lengths": (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
    "chunks": (b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 411),
    "absurd length": (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: " + b"9" * 5000 + b"\r\n\r\n", 400),
    "large body": (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 8000000\r\n\r\n" + bytes(8_000_000), 413),
    "long header": (b"GET / HTTP/1.1\r\nHost: x\r\nA: " + b"a" * 100_000, 431),
    "many headers": (b"GET / HTTP/1.1\r\nHost: x\r\n" + b"A: b\r\n" * 101 + b"\r\n", 431),
    "only blank lines": (b"\r\n" * 20_000, 431),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_refused(start, case):
    site, (request, status) = start(), REFUSED[case]
    assert reply(site.connect(request))[0] == status
    assert site.get("/a") == (200, b"/a")


def test_a_body_at_the_limit_is_read(start):
    request = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % LARGEST_BODY + bytes(LARGEST_BODY)
    assert reply(start().connect(request)) == (200, b"/" + bytes(LARGEST_BODY))


pieces = st.sampled_from(
    [b"GET / HTTP/1.1\r\nHost: x\r\n", b"Content-Length:", b"\r\n", b"\r\n\r\n", b"7", b"\xb2", b" ", b":"]
)


@given(st.lists(pieces | st.binary(max_size=3)).map(b"".join))
def test_any_bytes_are_a_request_an_unfinished_one_or_refused(data):
    with contextlib.suppress(RefusedError):
        if request := Exchange().read(b"POST / HTTP/1.1\r\nHost: x\r\n" + data):
            assert len(request.body) == int(request.headers.get("content-length", 0))


def test_idle_and_half_sent_connections_cannot_keep_a_scrape_out(start):
    site = start(PATIENT._replace(connections=8))
    scraper = site.connect(get("/a"), source="127.0.0.2")
    assert reply(scraper) == (200, b"/a")
    hogs = [site.connect(b"GET / HT" * (number % 2)) for number in range(40)]
    assert site.get("/b") == (200, b"/b")
    assert is_closed(hogs[0])
    scraper.sendall(get("/c"))
    assert reply(scraper) == (200, b"/c")


def test_a_client_that_does_not_read_holds_up_nobody(start):
    site = start()
    lazy = site.connect(get("/large"))
    assert site.get("/a") == (200, b"/a")
    assert reply(lazy) == (200, LARGE)


def test_trickling_does_not_extend_the_deadline(start):
    client = start(PATIENT._replace(request_seconds=0.2)).connect()

    def trickle():
        try:
            client.send(b"G")
        except ConnectionError:
            return True
        return False

    assert eventually(trickle)


def test_an_idle_connection_is_closed(start):
    client = start(PATIENT._replace(idle_seconds=0.05)).connect(get("/a"))
    assert reply(client) == (200, b"/a")
    assert is_closed(client)


def test_slow_work_is_bounded_and_holds_up_no_other_request(start):
    site = start()
    waiting = [site.connect(get("/slow")) for _ in range(MOST_WAITING + 5)]
    other = site.connect(get("/slow"), source="127.0.0.2")
    assert site.get("/a") == (200, b"/a")
    refused = set()
    eventually(lambda: refused.update(select.select(waiting, [], [], 1)[0]) or len(refused) >= 3)
    site.gate.set()
    assert {reply(client)[0] for client in refused} == {503}
    assert [reply(client)[0] for client in set(waiting) - refused].count(200) >= MOST_WAITING - 1
    assert reply(other) == (200, b"True\n")


def test_clients_take_turns_in_a_queue():
    queue, gate, order = WorkQueue("test"), threading.Event(), []
    queue.submit("first", gate.wait)
    for client in "aaab":
        queue.submit(client, lambda client=client: order.append(client))
    gate.set()
    eventually(lambda: len(order) == 4)
    assert order == list("abaa")


def test_an_internal_error_goes_to_the_log_and_not_to_the_client(start):
    site = start()
    status, body = site.get("/broken")
    assert (status, b"secret" in body) == (500, False)
    assert "secret" in site.logged[0]


@pytest.mark.parametrize(
    ("text", "address"),
    [("9840", ("127.0.0.1", 9840)), (":1", ("", 1)), ("[::1]:80", ("::1", 80)), (" localhost:0 ", ("localhost", 0))],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["", "localhost", "127.0.0.1", "::1:80", "a:65536", "http://a:1"])
def test_what_is_no_address(text):
    with pytest.raises(ValueError, match="is not an address"):
        parse_address(text)
