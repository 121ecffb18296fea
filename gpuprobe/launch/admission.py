"""Deciding and leasing as one step, and waiting in line until that succeeds."""

from __future__ import annotations

import errno
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.admit.catalogue import idle
from gpuprobe.admit.decide import decide
from gpuprobe.admit.placement import Question, fit_host
from gpuprobe.errors import GpuprobeError
from gpuprobe.leases.file_lock import file_lock
from gpuprobe.leases.folder import HeldFile, lease_folder, make_lease_folder, remove_abandoned_drafts
from gpuprobe.leases.queue import Place
from gpuprobe.leases.records import Holding, Terms, remove_ended_leases, take_lease, with_leases
from gpuprobe.snapshot import Snapshot
from gpuprobe.verdict import Verdict

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A driver that many jobs start on at once can miss its first deadline.
_PROBE_RETRIES = 2
# Seconds between attempts.
_AT_THE_FRONT, _FURTHER_BACK = 0.25, 1.0


class Attempt(NamedTuple):
    verdict: Verdict
    # With the leases, and without the queue.
    snapshot: Snapshot
    # How many jobs are in line for these devices before this one.
    ahead: int = 0
    # Whether it would fit but for them.
    only_the_queue: bool = False
    # None when the job fits means that the disk is full.
    lease: HeldFile | None = None
    # It would not fit even with every other job gone.
    hopeless: bool = False


def admit(
    question: Question,
    read_host: Callable[[], Snapshot],
    place: Place,
    patience: float | None,
    waiting: Callable[[Attempt], None],
) -> Attempt:
    """Lease the job's memory, trying for up to `patience` seconds. Returns the last attempt."""
    deadline = time.monotonic() + (patience or 0)
    claim: Terms | None = None
    retries = _PROBE_RETRIES
    try:
        while True:
            attempt = _attempt(question, read_host(), place)
            if attempt.verdict.fits:
                return attempt
            if claim is None:  # Judged only once: a driver that stumbles later may recover.
                if patience and retries and any(backend.state == "down" for backend in attempt.snapshot.backends):
                    retries -= 1
                    continue
                emptied = _idle(attempt.snapshot)
                if not (at_best := _decide(question, emptied)).fits:
                    return attempt._replace(hopeless=at_best.verdict == "rejected")
                claim = _claim(question, emptied)
            if (left := deadline - time.monotonic()) <= 0:
                return attempt
            place.hold(claim)
            waiting(attempt)
            time.sleep(min(left, _AT_THE_FRONT if attempt.ahead < 4 else _FURTHER_BACK))
    finally:
        place.leave()


def _attempt(question: Question, snapshot: Snapshot, place: Place) -> Attempt:
    """Take the lease first and check it afterwards, so that of two rivals at least one sees the other.

    The folder's lock only spares them both backing off. Safety cannot rest on it, since any user could hold it.
    """
    while True:
        with _folder_lock():
            # A waiter takes its lease before it gives up its ticket, so in this order it is never missed.
            queued = place.ahead()
            verdict = _decide(question, with_leases(snapshot, queued=queued))
            if not verdict.fits:
                return _refusal(question, snapshot, verdict, queued)
            lease = _lease(question, verdict)
            others = with_leases(snapshot, besides=lease)
            if lease is None or _still_fits(question, others, verdict):
                place.leave()
                return Attempt(verdict, others, lease=lease)
            lease.withdraw()
        time.sleep(random.uniform(0, 0.2))


def _refusal(question: Question, snapshot: Snapshot, verdict: Verdict, queued: list[Holding]) -> Attempt:
    leased = with_leases(snapshot)
    # The verdict names the roomiest devices, which may be too small ever to hold the job.
    wanted = set(_claim(question, _idle(snapshot)).sizes) if queued else set()
    ahead = sum(not wanted.isdisjoint(holding.terms.sizes) for holding in queued)
    alone = _decide(question, leased) if queued else verdict
    return Attempt(verdict if alone.fits else alone, leased, ahead, only_the_queue=alone.fits)


def _decide(question: Question, snapshot: Snapshot) -> Verdict:
    job, footprint, policy = question.job, question.footprint, question.policy
    return decide(job, footprint, [snapshot], policy, correct=question.correct, built=question.built)


def _still_fits(question: Question, snapshot: Snapshot, verdict: Verdict) -> bool:
    return {fit.device.uuid for fit in fit_host(question, snapshot).usable} >= {each.uuid for each in verdict.devices}


def _lease(question: Question, verdict: Verdict) -> HeldFile | None:
    try:
        return take_lease(question.job.name, {device.uuid: device.required_bytes for device in verdict.devices})
    except OSError as error:
        if error.errno in _DISK_FULL:
            return None
        raise _unusable(error) from None


@contextmanager
def _folder_lock() -> Iterator[None]:
    try:
        make_lease_folder()
        remove_ended_leases(os.geteuid())
        remove_abandoned_drafts()
        folder = os.open(lease_folder(), os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise _unusable(error) from None
        yield
        return
    try:
        with file_lock(folder):
            yield
    finally:
        os.close(folder)


def _unusable(error: OSError) -> GpuprobeError:
    return GpuprobeError(
        f"no lease can be taken in {lease_folder()}: {error.strerror}; "
        "point GPUPROBE_STATE_DIR at a folder that all of this host's users share, with mode 1777"
    )


def _idle(snapshot: Snapshot) -> Snapshot:
    """The host as it would be with every job gone."""
    ram = snapshot.host_memory
    ram = replace(ram, available_bytes=ram.total_bytes) if ram and ram.total_bytes else None
    return replace(snapshot, devices=tuple(map(idle, snapshot.devices)), leases=(), host_memory=ram)


def _claim(question: Question, emptied: Snapshot) -> Terms:
    """What later jobs must leave us, on every device that could hold the job."""
    usable = fit_host(question, emptied).usable
    sizes = {fit.device.uuid: (fit.device.free_bytes or 0) - (fit.margin or 0) for fit in usable}
    return Terms(version=1, sizes=sizes)
