"""An HTTP server in one thread that never waits for a client, so slow and idle ones cost only a descriptor."""

from __future__ import annotations

import errno
import math
import resource
import select
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from gpuprobe.serve.messages import Exchange, RefusedError, Request, Response, plain
from gpuprobe.serve.work_queue import Deferred

Handler = Callable[[Request], Response | Deferred]
Log = Callable[[str], None]

_BUSY = plain(503, "too many requests are waiting", ("Retry-After", "1"))
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_RECEIVE_BYTES = 32 * 1024


class Limits(NamedTuple):
    connections: int = 256
    # To send a whole request, TLS handshake included; then for the answer to be worked out; then to take it.
    request_seconds: float = 10
    idle_seconds: float = 120
    # Closing on unread input would reset the connection, and the client would lose our refusal.
    linger_seconds: float = 2


class Stream(Protocol):
    """A non-blocking socket, or TLS over one."""

    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: memoryview, /) -> int: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...


Wrap = Callable[[socket.socket], Stream]


class WantsWriteError(Exception):
    """TLS has to send before it can receive."""


class _Connection:
    def __init__(self, stream: Stream, wrap: Wrap, client: str, step: _Step) -> None:
        self.wrap = wrap
        self.stream = stream
        self.descriptor = stream.fileno()
        self.client = client
        self.step = self.then = step  # what to do when the socket is ready, and once `unsent` has gone
        self.events: int | None = None
        self.since = self.deadline = 0.0
        self.exchange = Exchange()
        self.unsent = memoryview(b"")


_Step = Callable[[_Connection], None]


class Server:
    def __init__(self, handler: Handler, log: Log, limits: Limits | None = None) -> None:
        self._wrap: Wrap = lambda accepted: accepted
        # Added to every response, in place of any of the same name.
        self.headers: dict[str, str] = {}
        self.handler = handler
        self._log = log
        self._limits = limits or Limits()
        # Half of the descriptors stay free for workers, leases and /proc.
        self._most = min(self._limits.connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._connections: dict[int, _Connection] = {}
        self._calls: deque[Callable[[], None]] = deque()
        self._next_deadline = math.inf
        self._stopping = False
        self._poller = select.epoll()
        self._woken, self.waker = socket.socketpair()
        self.waker.setblocking(False)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in list(self._connections.values()):
            self._close(connection)
        for each in (self._poller, self._woken, self.waker):
            each.close()

    def secure(self, wrap: Wrap) -> None:
        """Put new connections under TLS. Those that an earlier policy let in end before their next request."""
        self._wrap = wrap

    def stop(self) -> None:
        """May be called from any thread, or a signal handler."""
        self._stopping = True
        self._wake()

    def soon(self, call: Callable[[], None]) -> None:
        """Have the server's thread make this call. May be called from any thread, or a signal handler."""
        self._calls.append(call)
        self._wake()

    def run(self, listener: socket.socket) -> None:
        listening, woken = listener.fileno(), self._woken.fileno()
        self._poller.register(listening, select.EPOLLIN)
        self._poller.register(woken, select.EPOLLIN)
        while not self._stopping:
            wait = self._next_deadline - time.monotonic()
            ready = dict(self._poller.poll(None if wait == math.inf else max(wait, 0)))
            for descriptor in ready:
                if descriptor == woken:
                    self._collect()
                elif connection := self._connections.get(descriptor):
                    self._advance(connection)
            # Last, so that a reused descriptor does not get its predecessor's event.
            if listening in ready:
                self._accept(listener)
            if time.monotonic() >= self._next_deadline:
                self._expire()

    def _wake(self) -> None:
        with suppress(OSError):
            self.waker.send(b"\0")

    def _accept(self, listener: socket.socket) -> None:
        wrap = self._wrap
        try:
            accepted, address = listener.accept()
            accepted.setblocking(False)
            connection = _Connection(wrap(accepted), wrap, address[0], self._receive)
        except OSError as error:
            if error.errno in _EXHAUSTED:
                time.sleep(0.01)  # The listener stays ready, and we would spin.
            return
        if len(self._connections) >= self._most:
            self._evict()
        self._connections[connection.descriptor] = connection
        self._allow(connection, self._limits.request_seconds)
        self._advance(connection)

    def _evict(self) -> None:
        """Make room at the cost of the client with most connections: the one on which we have waited longest."""
        connections = self._connections.values()
        [(greediest, _)] = Counter([each.client for each in connections]).most_common(1)
        self._close(min((each for each in connections if each.client == greediest), key=lambda each: each.since))

    def _allow(self, connection: _Connection, seconds: float) -> None:
        connection.since = time.monotonic()
        connection.deadline = connection.since + seconds
        self._next_deadline = min(self._next_deadline, connection.deadline)

    def _expire(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self._connections.values() if each.deadline <= now]:
            self._close(connection)
        self._next_deadline = min((each.deadline for each in self._connections.values()), default=math.inf)

    def _close(self, connection: _Connection) -> None:
        del self._connections[connection.descriptor]
        if connection.events is not None:
            self._poller.unregister(connection.descriptor)
        connection.stream.close()

    def _wait(self, connection: _Connection, events: int) -> None:
        if connection.events is None:
            self._poller.register(connection.descriptor, events)
        elif connection.events != events:
            self._poller.modify(connection.descriptor, events)
        connection.events = events

    def _advance(self, connection: _Connection) -> None:
        try:
            connection.step(connection)
        except BlockingIOError:
            self._wait(connection, select.EPOLLOUT if connection.unsent else select.EPOLLIN)
        except WantsWriteError:
            self._wait(connection, select.EPOLLOUT)
        except Exception as error:
            if not isinstance(error, OSError):
                self._log(f"internal error on a connection: {error!r}")
            if self._is_open(connection):
                self._close(connection)

    def _receive(self, connection: _Connection) -> None:
        if not (data := connection.stream.recv(_RECEIVE_BYTES)):
            return self._close(connection)
        try:
            request = connection.exchange.read(data)
        except RefusedError as refusal:
            return self._send(connection, connection.exchange.write(refusal.response, self.headers), self._linger)
        if request is None:
            interim_response = connection.exchange.interim_response()
            return (
                self._send(connection, interim_response, self._resume) if interim_response else self._resume(connection)
            )
        return self._answer(connection, self._guarded(lambda: self.handler(request)))

    def _guarded(self, work: Callable[[], Response | Deferred]) -> Response | Deferred:
        try:
            return work()
        except Exception as error:
            self._log(f"internal error in answering a request: {error!r}")
            return plain(500, "internal error; the daemon's log has the cause")

    def _answer(self, connection: _Connection, answer: Response | Deferred) -> None:
        if isinstance(answer, Deferred):
            if self._defer(connection, answer):
                return
            answer = _BUSY
        data = connection.exchange.write(answer, self.headers)
        self._send(connection, data, self._rest if connection.exchange.keep_alive else self._close)

    def _defer(self, connection: _Connection, deferred: Deferred) -> bool:
        def task() -> None:
            if self._is_open(connection):
                self.soon(partial(self._finish, connection, self._guarded(deferred.work)))

        if not deferred.queue.submit(connection.client, task):
            return False
        connection.step = self._close  # With no events asked for, only a broken connection is reported.
        self._wait(connection, 0)
        self._allow(connection, self._limits.request_seconds)
        return True

    def _is_open(self, connection: _Connection) -> bool:
        return self._connections.get(connection.descriptor) is connection

    def _collect(self) -> None:
        self._woken.recv(4096)
        while self._calls:
            self._calls.popleft()()

    def _finish(self, connection: _Connection, answer: Response | Deferred) -> None:
        if self._is_open(connection):
            connection.step = partial(self._answer, answer=answer)
            self._advance(connection)

    def _send(self, connection: _Connection, data: bytes, then: _Step) -> None:
        connection.unsent, connection.step, connection.then = memoryview(data), self._flush, then
        self._allow(connection, self._limits.request_seconds)
        self._flush(connection)

    def _flush(self, connection: _Connection) -> None:
        while connection.unsent:
            connection.unsent = connection.unsent[connection.stream.send(connection.unsent) :]
        connection.unsent = memoryview(b"")  # An empty slice would keep the page alive.
        connection.then(connection)

    def _resume(self, connection: _Connection) -> None:
        connection.step = self._receive
        self._wait(connection, select.EPOLLIN)

    def _rest(self, connection: _Connection) -> None:
        connection.step = self._begin
        self._allow(connection, self._limits.idle_seconds)
        self._wait(connection, select.EPOLLIN)

    def _begin(self, connection: _Connection) -> None:
        if connection.wrap is not self._wrap:
            self._close(connection)
            return
        connection.step, connection.exchange = self._receive, Exchange()
        self._allow(connection, self._limits.request_seconds)
        self._receive(connection)

    def _linger(self, connection: _Connection) -> None:
        connection.step = self._discard
        self._allow(connection, self._limits.linger_seconds)
        self._wait(connection, select.EPOLLIN)

    def _discard(self, connection: _Connection) -> None:
        if not connection.stream.recv(_RECEIVE_BYTES):
            self._close(connection)
