"""The job's parent: a fork of `gpuprobe run` that stays until the last of the job's processes has ended.

It holds the lease and relays the output, so killing `gpuprobe run` takes neither from the job. Orphans become its
children, so their memory can still be traced.
"""

from __future__ import annotations

import ctypes
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from gpuprobe.launch.relay import Relay, TerminalRelay, open_relays
from gpuprobe.launch.signals import PASSED_ON, SignalQueue, start_thread
from gpuprobe.leases.folder import HeldFile, remove
from gpuprobe.leases.proctree import Identity, identity_of, is_running
from gpuprobe.leases.records import add_root

# Shares no word with `gpuprobe run`, so that `pkill gpuprobe` does not look like a signal to the whole group.
TITLE = b"lease-keeper"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
# systemd and Slurm signal a job's processes one after another.
_SWEEP_SECONDS = 0.05
_SAME_SIGNAL_SECONDS = 2.0


class LaunchRequest(NamedTuple):
    command: Sequence[str]
    environ: Mapping[str, str]
    lease: HeldFile | None
    relay: bool


class Forked(NamedTuple):
    """From the job's own process, so that it is known even if the keeper is killed."""

    pid: int
    roots: tuple[Identity, ...]


class Started(NamedTuple):
    pass


class Refused(NamedTuple):
    problem: str


class Stopped(NamedTuple):
    number: int


class Ended(NamedTuple):
    wait_status: int


class Output(NamedTuple):
    tail: bytes


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep(request: LaunchRequest, front: Connection, front_pid: int, mask: set[int]) -> NoReturn:
    """Call in a fresh fork, with signals deferred. `mask` is the one that the job should start with."""
    try:
        _Keeper(request, front, front_pid, mask).watch()
    except OSError as error:
        with suppress(OSError):
            front.send(Refused(error.strerror or str(error)))
    finally:
        os._exit(0)


class _Keeper:
    def __init__(self, request: LaunchRequest, front: Connection, front_pid: int, mask: set[int]) -> None:
        self._front, self._front_process, self._lease = front, identity_of(front_pid), request.lease
        ours = {front.fileno(), *([request.lease.descriptor] if request.lease else [])}
        callers = close_private_descriptors(ours)
        retitle()
        adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._relays: list[Relay] = open_relays() if request.relay else []
        if request.lease:
            add_root(request.lease)
        self._job = subprocess.Popen(
            request.command, env=request.environ, close_fds=False, preexec_fn=lambda: self._become_job(mask)
        )
        self._ended = self._stopped = False
        # Signal -> when it last reached us, which means that it was sent to the whole process group.
        self._received: dict[int, float] = {}
        self._signals = SignalQueue(PASSED_ON | {signal.SIGCHLD})
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._signals.take()  # These may be older than the job.
        # Whoever waits for one of the caller's pipes to close must not be waiting for us.
        for descriptor in (*callers, *(relay.inlet for relay in self._relays)):
            os.close(descriptor)
        self._threads = [start_thread(relay.run) for relay in self._relays]
        self._tell(Started())

    def _become_job(self, mask: set[int]) -> None:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # `gpuprobe run` may be gone already.
        self._tell(Forked(os.getpid(), tuple(filter(None, map(identity_of, (os.getppid(), os.getpid()))))))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if self._lease:
            self._lease.share_with_children()  # For when the keeper is killed.
            add_root(self._lease)
        for relay in self._relays:
            for stream in relay.streams:
                os.dup2(relay.inlet, stream)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def watch(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._signals, selectors.EVENT_READ)
        selector.register(self._front, selectors.EVENT_READ)
        while self._reap():
            selector.select()
            self._note_signals()
            try:
                if self._front in selector.get_map() and self._front.poll():
                    self._pass_on(self._front.recv())
            except (EOFError, OSError):
                selector.unregister(self._front)
        if self._lease:
            remove(self._lease.path)
        for thread in self._threads:
            thread.join()

    def _note_signals(self) -> None:
        for number in self._signals.take():
            self._received[number] = time.monotonic()
            if number in (signal.SIGWINCH, signal.SIGCONT) and sum(relay.copy_size() for relay in self._relays):
                # The job may have asked for the size before it was copied.
                os.killpg(0, signal.SIGWINCH)

    def _pass_on(self, number: int) -> None:
        """Send the job a signal that `gpuprobe run` got, unless the job got it too: a second Ctrl-C means "abort"."""
        if not self._was_received(number):
            time.sleep(_SWEEP_SECONDS)
            self._note_signals()
        to_group = self._was_received(number)
        self._received.pop(number, None)
        with suppress(OSError):
            if not self._ended and not (to_group and os.getpgid(self._job.pid) == os.getpgrp()):
                os.kill(self._job.pid, number)

    def _was_received(self, number: int) -> bool:
        return number in self._received and time.monotonic() - self._received[number] < _SAME_SIGNAL_SECONDS

    def _reap(self) -> bool:
        """Whether any of the job's processes is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._job.pid and not self._ended:
                self._report(status)

    def _report(self, status: int) -> None:
        if os.WIFSTOPPED(status):
            for relay in self._relays:
                if isinstance(relay, TerminalRelay):  # The job's last words go before the shell's prompt.
                    relay.catch_up()
            self._stopped = True
            self._tell(Stopped(os.WSTOPSIG(status)))
            return
        if self._stopped and self._front_process and is_running(self._front_process):
            self._received[signal.SIGCONT] = time.monotonic()
            os.kill(self._front_process.pid, signal.SIGCONT)
        self._stopped = False
        if not os.WIFCONTINUED(status):
            self._ended = True
            self._tell(Ended(status))
            # A slow reader of the output must not keep the lease standing.
            self._threads.append(start_thread(self._hand_over_output))

    def _hand_over_output(self) -> None:
        self._tell(Output(b"\n".join(filter(None, (relay.catch_up() for relay in self._relays)))))

    def _tell(self, news: object) -> None:
        with suppress(OSError):
            self._front.send(news)


def close_private_descriptors(ours: set[int]) -> list[int]:
    """Close what a fork has of the probe's pipes and the like. Returns those that the job is to inherit."""
    inherited = []
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - ours:
        with suppress(OSError):
            if os.get_inheritable(descriptor):
                inherited.append(descriptor)
            else:
                os.close(descriptor)
    return inherited


def retitle() -> None:
    """Overwrite the command line that `ps` shows."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, TITLE, 0, 0, 0)
    with suppress(OSError, ValueError), open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        if start and end - start > len(TITLE):
            ctypes.memmove(start, TITLE.ljust(end - start, b"\0"), end - start)
