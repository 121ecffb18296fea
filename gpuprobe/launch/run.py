"""An admitted job from its launch to its record in the history."""

from __future__ import annotations

import io
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gpuprobe.admit.need import estimate_on
from gpuprobe.admit.placement import Question
from gpuprobe.errors import InputError
from gpuprobe.job.command import command_of
from gpuprobe.job.spec import Job
from gpuprobe.launch import history
from gpuprobe.launch.admission import Attempt
from gpuprobe.launch.child import Child
from gpuprobe.launch.command import SHELLS, may_hide_failure, split_assignments
from gpuprobe.launch.history_file import history_path
from gpuprobe.launch.identity import command_digest, job_digest
from gpuprobe.launch.keeper import LaunchRequest
from gpuprobe.launch.logs import LogFile, redirected_output
from gpuprobe.launch.sampling import Sampler, Usage
from gpuprobe.launch.signals import shell_status
from gpuprobe.leases.folder import remove
from gpuprobe.probe.host import HostProbe
from gpuprobe.text import as_utf8

if TYPE_CHECKING:
    from gpuprobe.explain.diagnose import Explanation

# Someone ended the job on purpose, so there is nothing to explain. A shell reports these as 128 + N.
_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)
_FOR_WANT_OF_MEMORY = frozenset({"out_of_memory", "fragmentation", "other_process"})
_ON_THE_CARD = _FOR_WANT_OF_MEMORY | {"framework_preallocation"}
# Less than this share of a card is as good as nothing.
_SLIVER = 0.05
# A command that used less than this share of its lease may only have tried the card before starting the real work.
_REAL_WORK = 0.25
_TRACEBACK = b"Traceback (most recent call last)"


class Report(NamedTuple):
    usage: Usage
    outcome: history.Outcome
    explanation: Explanation | None
    notes: list[str]


class Launch:
    """A running job. Creating one raises InputError when the command cannot be started."""

    def __init__(
        self, question: Question, admitted: Attempt, probe: HostProbe, *, log: str | None, direct: bool
    ) -> None:
        job, self._lease = question.job, admitted.lease
        assert job.command
        self._question, self._verdict = question, admitted.verdict
        chosen = {device.uuid for device in admitted.verdict.devices}
        self._devices = [device for device in admitted.snapshot.devices if device.uuid in chosen]
        # Both before the launch: the job may change its own scripts, and will change its log.
        self._digests = job_digest(job), command_digest(job.command)
        self._own_log = LogFile(log) if log else None
        self._redirected = redirected_output()
        self._may_hide_failure = may_hide_failure(job.command)
        variables, words = split_assignments(job.command)
        environ = _callers_environment() | variables | admitted.verdict.export
        relay = not direct and not _is_interactive_shell(words)
        self._started = time.time(), time.monotonic()
        try:
            self._child = Child(LaunchRequest(words, environ, self._lease, relay))
        except InputError:
            if self._lease:
                self._lease.withdraw()
            raise
        # The card's own backend lists processes, whichever runtime the job uses.
        read_host = partial(probe.snapshot, self._devices[0].native_runtime)
        self._sampler = Sampler(read_host, self._devices, self._child.roots)

    def wait(self) -> int:
        """The command's exit status, or minus the signal that killed it."""
        return self._child.wait()

    def conclude(self, status: int) -> Report:
        seconds = time.monotonic() - self._started[1]
        notes: list[str] = []
        output = b"\n".join(filter(None, [self._child.output(), *self._logged(notes)]))
        left = self._child.left_processes()
        usage = self._sampler.finish()
        if left and self._lease and os.path.exists(self._lease.path):
            leased = min(device.required_bytes for device in self._verdict.devices)
            if status >= 0 and (usage.peak or 0) > _REAL_WORK * leased and not usage.holding:
                # The work on the GPU is over, and what is left is an agent or a logger that may stay for days.
                remove(self._lease.path)
            else:
                notes.append("some of the job's processes are still running; the lease stands until they end")
        asked_to_end = any(status in (-number, 128 + number) for number in _ASKED_TO_END)
        explanation = _explain(output, usage, status) if not asked_to_end and (status or usage.peak) else None
        if status == 0 and not usage.doubt and self._may_hide_failure and self._child.pid not in usage.pids:
            usage = usage._replace(doubt="its shell would exit with 0 even if the program had failed")
        outcome = _outcome(
            status, usage, explanation, output, cut_short=asked_to_end or self._child.interrupted or usage.holding
        )
        try:
            history.append(self._record(status, seconds, usage, outcome, _room(usage, explanation)))
        except OSError as error:
            notes.append(f"this run is not in the history: {history_path()}: {error.strerror}")
        return Report(usage, outcome, explanation if status else None, notes)

    def _logged(self, notes: list[str]) -> list[bytes]:
        texts = []
        for log in self._redirected:
            with suppress(OSError):
                texts.append(log.new_text())
        if self._own_log:
            try:
                texts.append(self._own_log.new_text())
                if not texts[-1]:
                    notes.append(f"the job wrote nothing to {self._own_log.path}")
            except OSError as error:
                notes.append(f"{self._own_log.path} cannot be read: {error.strerror}")
        return texts

    def _record(
        self, status: int, seconds: float, usage: Usage, outcome: history.Outcome, room: int | None
    ) -> history.Run:
        device = next((each for each in self._devices if usage.last and each.uuid == usage.last.uuid), self._devices[0])
        estimate = estimate_on(self._question.footprint, device, self._verdict.devices[0].runtime)
        return history.Run(
            version=1,
            time=round(self._started[0], 3),
            seconds=round(seconds, 3),
            name=as_utf8(_name_of(self._question.job)[:200]),
            job=self._digests[0],
            command=self._digests[1],
            device=device.name,
            total_bytes=device.total_bytes,
            gpus=len(self._devices),
            parameters=estimate.parameters,
            estimated_bytes=estimate.required_bytes,
            peak_bytes=usage.peak,
            room_bytes=room if outcome == "out_of_memory" else None,
            outcome=outcome,
            exit_status=shell_status(status),
        )


def _name_of(job: Job) -> str:
    """A command's arguments may hold secrets, so a job with no name or file goes by its program's name."""
    if job.name or job.file or job.model:
        return job.name or os.path.basename(job.file or job.model or "")
    return command_of(job).name


def _explain(output: bytes, usage: Usage, status: int) -> Explanation:
    from gpuprobe.explain.diagnose import GpuState, explain_stream

    last = usage.last
    traced = last if usage.peak and not usage.doubt else None
    state = GpuState(
        total_bytes=last.total if last else None,
        free_bytes=traced.free if traced else None,
        own_bytes=traced.own if traced else None,
        others_bytes=last.others if last else None,
        exit_status=shell_status(status),
    )
    # Line numbers within the ends of several outputs would point nowhere.
    return replace(explain_stream(io.BytesIO(output), state), evidence_lines=())


def _outcome(
    status: int, usage: Usage, explanation: Explanation | None, output: bytes, *, cut_short: bool
) -> history.Outcome:
    if cut_short or explanation is None:
        return "cut_short" if cut_short else "untraced"
    short_of_memory = explanation.cause in _FOR_WANT_OF_MEMORY
    if status == 0:
        # A wrapper script may hide a crash behind its own exit status.
        crashed = explanation.cause != "unknown" or _TRACEBACK in output
        return "failed" if crashed else "untraced" if usage.doubt else "finished"
    card_was_full = usage.last is not None and usage.last.free < _SLIVER * usage.last.total
    if short_of_memory and (card_was_full or _ON_THE_CARD.issuperset(explanation.alternatives)):
        return "out_of_memory" if usage.peak else "untraced"
    return "cut_short" if status in (-signal.SIGKILL, 128 + signal.SIGKILL) else "failed"


def _room(usage: Usage, explanation: Explanation | None) -> int | None:
    """The most memory that is known to have been too little."""
    if usage.last is None or explanation is None:
        return None
    # The log blames a neighbour that no sample saw, so the job had less than the samples show.
    unseen = explanation.cause == "other_process" and usage.last.others < _SLIVER * usage.last.total
    return max(0, usage.last.own if unseen else usage.last.room)


def _is_interactive_shell(command: Sequence[str]) -> bool:
    """Shells do their job control through standard error, so that must be the real terminal."""
    return os.path.basename(command[0]) in SHELLS and all(word.startswith("-") for word in command[1:]) and os.isatty(0)


def _callers_environment() -> dict[str, str]:
    """As we were given it: Python adds LC_CTYPE to its own, and libraries add more."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in entries if name and equals}
