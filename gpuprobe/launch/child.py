"""The launched job, as `gpuprobe run` sees it through the keeper."""

from __future__ import annotations

import os
import selectors
import signal
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Pipe

from gpuprobe.errors import GpuprobeError, InputError
from gpuprobe.launch import signals
from gpuprobe.launch.keeper import Ended, Forked, LaunchRequest, Output, Refused, Stopped, adopt_orphans, keep
from gpuprobe.launch.supervisor import supervise
from gpuprobe.leases.proctree import is_stopped

# Helpers such as multiprocessing's resource tracker end a moment after their parent.
_STRAGGLER_SECONDS = 1.0


class Child:
    def __init__(self, request: LaunchRequest) -> None:
        """Launch the job. Raises InputError when that fails."""
        self.interrupted = False
        adopt_orphans()  # The job is ours to wait for, should the keeper be killed.
        self._keeper, far_end = Pipe()
        with signals.deferred() as mask:
            keeper = partial(keep, request, far_end, os.getpid(), mask)
            self._supervisor_pid = os.fork()
            if self._supervisor_pid == 0:
                supervise(keeper, request.lease)
            self._signals = signals.SignalQueue(signals.PASSED_ON | {signal.SIGCHLD})
        far_end.close()
        news = self._hear()
        if isinstance(news, Forked):
            self.pid, self.roots = news
            if not isinstance(news := self._hear(), Refused):
                return
        self._signals.close()
        problem = news.problem if isinstance(news, Refused) else "its keeper was killed"
        raise InputError(f"cannot be run: {problem}", key=request.command[0])

    def wait(self) -> int:
        """Pass signals on until the command ends. Returns its exit status, or minus the signal that killed it."""
        selector = selectors.PollSelector()
        selector.register(self._signals, selectors.EVENT_READ)
        if not self._keeper.closed:
            selector.register(self._keeper, selectors.EVENT_READ)
        try:
            while True:
                news = self._news_without_keeper() if self._keeper.closed else self._news(selector)
                self._pass_on_signals()
                if isinstance(news, Ended):
                    return os.waitstatus_to_exitcode(news.wait_status)
                if isinstance(news, Stopped):
                    signals.stop_like(news.number, lambda: is_stopped(self.pid))
        finally:
            self._signals.close()

    def _news(self, selector: selectors.BaseSelector) -> object:
        selector.select()
        return self._hear() if self._keeper.poll() else None

    def _news_without_keeper(self) -> object:
        with suppress(ChildProcessError):
            os.waitpid(self._supervisor_pid, 0)  # Only then have its children become ours.
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        except ChildProcessError:
            raise GpuprobeError("the job has ended, and its exit status was lost when its keeper was killed") from None
        if pid == 0:
            time.sleep(0.05)
            return None
        return Stopped(os.WSTOPSIG(status)) if os.WIFSTOPPED(status) else Ended(status)

    def _pass_on_signals(self) -> None:
        for number in self._signals.take():
            if number == signal.SIGCHLD:
                continue
            self.interrupted |= number not in signals.HARMLESS
            with suppress(OSError):
                if self._keeper.closed:
                    os.kill(self.pid, number)
                else:
                    self._keeper.send(number)

    def _hear(self) -> object:
        try:
            return self._keeper.recv()
        except (EOFError, OSError):
            self._keeper.close()
            return None

    def output(self) -> bytes:
        """The end of what the job wrote, once all of it has been passed on. Call after `wait`."""
        news = self._hear()
        return news.tail if isinstance(news, Output) else b""

    def left_processes(self) -> bool:
        """Whether some of the job's processes outlive its command. Call after `output`."""
        if not self._keeper.closed and not self._keeper.poll(_STRAGGLER_SECONDS):
            return True
        with suppress(ChildProcessError):
            os.waitpid(self._supervisor_pid, 0)  # This adds the job's CPU time to ours, for `time` to report.
        return False
