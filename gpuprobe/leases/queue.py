"""The line of jobs that wait for memory. A ticket is a held file, so it goes when its owner does."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from gpuprobe.leases.folder import HeldFile, entries, remove
from gpuprobe.leases.records import Holding, Terms

_TICKET = ".ticket"
# A waiter that has been stopped lets others pass, and has its place back when it is continued.
SILENCE_SECONDS = 30.0


class Ticket(Struct, frozen=True, kw_only=True):
    version: Literal[1]
    # Nanoseconds on the monotonic clock, which all processes share.
    arrival: int
    # What the job would take on each device that could hold it.
    terms: Terms


class Place:
    """One job's place in the line. A job that does not wait has one too, and leaves those before it their share."""

    def __init__(self) -> None:
        self._arrival = time.monotonic_ns()
        self._file: HeldFile | None = None

    def hold(self, terms: Terms) -> None:
        """Show those behind that we are still waiting. On a full disk we wait without a ticket."""
        with suppress(OSError):
            if self._file is None:
                ticket = Ticket(version=1, arrival=self._arrival, terms=terms)
                self._file = HeldFile(_TICKET, msgspec.json.encode(ticket) + b"\n")
            os.utime(self._file.descriptor)

    def leave(self) -> None:
        if self._file:
            self._file.withdraw()
            self._file = None

    def ahead(self) -> list[Holding]:
        holdings = []
        with suppress(OSError):  # Reading the leases reports it.
            for entry in entries(_TICKET):
                if not entry.held:
                    remove(entry.path)
                elif abs(time.time() - entry.modified) < SILENCE_SECONDS:
                    with suppress(ValueError, RecursionError, msgspec.DecodeError):
                        ticket = msgspec.json.decode(entry.content, type=Ticket)
                        if ticket.arrival < self._arrival:
                            holdings.append(Holding(ticket.terms, entry.owner))
        return holdings
