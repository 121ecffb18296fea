"""One backend as the parent sees it: its worker, its deadline, and its last answer."""

from __future__ import annotations

import math
import select
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from gpuprobe.backends.registry import VENDOR_OF_BACKEND
from gpuprobe.probe.health import with_conditions
from gpuprobe.probe.validation import validated
from gpuprobe.probe.worker import GRACE_SECONDS, Worker
from gpuprobe.snapshot import Backend, Device

State = Literal["up", "down", "absent", "skipped"]

# A process can be reaped a moment after its pipes close, and nothing signals that moment.
_REAP_SECONDS = 0.001
_STUCK_SECONDS = 0.25
_LONGEST_START = 120.0
_RECENT_SECONDS = 0.5


class Source:
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.state: State = "skipped"
        self.detail: str | None = None
        self.reply: dict[str, Any] = {}
        # The last good reading. It is current only while the state is "up".
        self.devices: Sequence[Device] = ()
        self.cards: Sequence[Device] = ()
        self.last_success: float | None = None
        self._poll_seconds: float | None = None
        self.timeout = timeout
        # A driver can take longer to start than to answer, so each start that runs out doubles the next one's time.
        self._start_seconds = timeout
        self._worker: Worker | None = None
        self._answered_by: Worker | None = None
        self._lender: Source | None = None
        self._request: dict[str, Any] = {}
        self._memory: object = None
        self._asked_at: float | None = None
        self._deadline = self._give_up_at = self._stopped_at = math.inf
        self._starting = False

    @property
    def backend(self) -> Backend:
        return Backend(
            name=self.name,
            state=self.state,
            detail=self.detail,
            last_success=self.last_success,
            poll_seconds=self._poll_seconds,
        )

    @property
    def awaited(self) -> bool:
        """It has been asked, and its deadline has not passed."""
        return self._deadline < math.inf

    @property
    def asked_recently(self) -> bool:
        return self._asked_at is not None and time.monotonic() < self._asked_at + min(_RECENT_SECONDS, self.timeout)

    @property
    def resident(self) -> bool:
        return self._worker is not None and not self._worker.stopping

    @property
    def polled(self) -> bool:
        """The worker that gave the last reading is still there to renew it."""
        return self.resident and self._worker is self._answered_by

    @property
    def busy(self) -> bool:
        """Its worker is answering or has yet to end, and a second must not start beside it."""
        return self._asked_at is not None or (self._worker is not None and self._worker.stopping)

    @property
    def gone(self) -> bool:
        return self._worker is None

    def ask(self, request: dict[str, Any]) -> None:
        self._request = request
        self._starting = self._worker is None
        if self._worker is None:
            if (vendor := VENDOR_OF_BACKEND.get(self.name)) and (detail := vendor.ruled_out()):
                self._conclude("absent", detail)
                return
            try:
                self._worker = Worker(self.name)
            except OSError as error:
                self._conclude("down", f"its worker could not be started: {error.strerror}")
                return
            request, self._lender = request | {"memory": self._memory}, None
        self._worker.send(request)
        self._asked_at = time.monotonic()
        self._deadline = self._asked_at + self.timeout
        self._give_up_at = self._asked_at + (self._start_seconds if self._starting else self.timeout)

    def ask_through(self, lender: Source) -> None:
        """Ask through another's idle worker. It goes back with the answer, and is stopped if none comes."""
        self._worker, lender._worker, self._lender = lender._worker, None, lender
        self.ask({"backend": self.name})

    def advance(self) -> bool:
        """Handle the worker's reply, its exit or a missed deadline. True if the state or the reading changed."""
        if (worker := self._worker) is None:
            return False
        reply = worker.receive()
        if reply is not None and self._asked_at is not None:
            return self._answered(reply, time.monotonic() - self._asked_at)
        if (worker.hung_up or worker.stopping) and worker.ended():
            worker.close()
            self._worker, self._stopped_at = None, math.inf
            if self._asked_at is not None:
                self._conclude("down", worker.exit_reason())
                return True
            return False
        now = time.monotonic()
        overdue = now >= self._deadline
        if overdue:
            self.state, self.detail, self._deadline = "down", f"no answer in {self.timeout:g} s", math.inf
        if now >= self._give_up_at:
            if self._starting:
                self._start_seconds = max(self.timeout, min(2 * self._start_seconds, _LONGEST_START))
            self.release()
        return overdue

    def _answered(self, reply: dict[str, Any], seconds: float) -> bool:
        if self._lender:
            self._lender._worker, self._worker, self._lender = self._worker, None, None
        if reply["state"] != "up":
            self._conclude(reply["state"], reply["detail"], reply)
            return True
        self._memory, self._start_seconds = reply.get("memory"), self.timeout
        if seconds > self.timeout:
            # There is no telling how old its figures are.
            self.ask(self._request)
            return False
        try:
            devices, cards = (msgspec.convert(reply.get(part, ()), list[Device]) for part in ("devices", "cards"))
        except msgspec.ValidationError as error:
            self._conclude("down", f"its reading makes no sense: {error}")
            return True
        self.devices = [with_conditions(validated(device), device.conditions) for device in devices]
        self.cards = [validated(card) for card in cards]
        self._poll_seconds, self.last_success, self._answered_by = seconds, time.time(), self._worker
        self._conclude("up", reply.get("detail"), reply)
        return True

    def _conclude(self, state: State, detail: str | None, reply: dict[str, Any] | None = None) -> None:
        # Hardware that was here a moment ago has failed; it is not absent.
        self.state = "down" if state == "absent" and self.devices else state
        self.detail = detail and detail.encode(errors="replace").decode()
        self.reply = reply or {}
        self._asked_at, self._deadline, self._give_up_at = None, math.inf, math.inf
        if state != "up":
            self.release()

    def release(self) -> None:
        """Stop the worker, and keep its last answer."""
        self._asked_at, self._deadline, self._give_up_at = None, math.inf, math.inf
        if self._worker is not None and not self._worker.stopping:
            self._worker.stop()
            self._stopped_at = time.monotonic()

    def abandon(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def watch(self) -> tuple[Sequence[int], float]:
        """The descriptors to wait on, and the monotonic time at which to call `advance` regardless."""
        due = min(self._deadline, self._give_up_at)
        if self._worker is None:
            return (), due
        now = time.monotonic()
        if now > self._stopped_at + GRACE_SECONDS + _STUCK_SECONDS:
            due = now + _STUCK_SECONDS
        elif self._worker.hung_up or self._worker.sending or now > self._stopped_at + GRACE_SECONDS:
            due = min(due, now + _REAP_SECONDS)
        return self._worker.descriptors, min(due, max(self._stopped_at + GRACE_SECONDS, now + _STUCK_SECONDS))


def wait_for_sources(sources: Iterable[Source], until: float = math.inf, also: int | None = None) -> None:
    """Sleep until a source should be advanced, the monotonic time `until`, or input on the descriptor `also`."""
    poller = select.poll()
    if also is not None:
        poller.register(also, select.POLLIN)
    for source in sources:
        descriptors, due = source.watch()
        until = min(until, due)
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
    poller.poll(min(max(0, until - time.monotonic()), 3600) * 1000)


def collect(sources: Sequence[Source]) -> None:
    """Wait until each source has answered or missed its deadline."""
    while any(source.awaited for source in sources):
        wait_for_sources(sources)
        for source in sources:
            source.advance()


def stop_all(sources: Sequence[Source]) -> None:
    """End every worker, and wait for all but those that even SIGKILL does not end."""
    for source in sources:
        source.release()
    until = time.monotonic() + GRACE_SECONDS + 2 * _STUCK_SECONDS
    while not all(source.gone for source in sources) and time.monotonic() < until:
        wait_for_sources(sources, until)
        for source in sources:
            source.advance()
    for source in sources:
        source.abandon()
