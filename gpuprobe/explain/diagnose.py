"""From everything that a log shows to one explanation."""

from __future__ import annotations

import gzip
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.explain.causes import DESCRIPTIONS, HARDWARE, UNKNOWN, Cause
from gpuprobe.explain.findings import Finding, Hit, Log, Weight
from gpuprobe.explain.gpu_state import GpuState, from_exit_status, reordered
from gpuprobe.explain.named_settings import missing_from, settings_named
from gpuprobe.explain.scan import Readable, scan
from gpuprobe.explain.signatures import SIGNATURES

__all__ = ["Explanation", "GpuState", "explain_file", "explain_stream"]

MOST_ALTERNATIVES = 3
MOST_QUOTES = 5
MOST_STEPS = 3
# The first bytes of xz, zstd, zip and bzip2 files.
_OTHER_ARCHIVES = (b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh91A")


class Explanation(Struct, frozen=True, kw_only=True):
    schema: int = 1
    cause: Cause
    certain: bool = False
    reasoning: str
    alternatives: tuple[Cause, ...] = ()
    # Quotations from the log, and the line on which each starts.
    evidence: tuple[str, ...] = ()
    evidence_lines: tuple[int, ...] = ()
    advice: tuple[str, ...]
    # For the cause and each alternative, what would confirm it. Empty when certain.
    checks: dict[Cause, str] = {}


class _Event(NamedTuple):
    finding: Finding
    # None for what the exit status shows.
    hit: Hit | None
    survived: bool = False

    @property
    def line(self) -> float:
        return self.hit.line if self.hit else float("inf")


class _Unzipped:
    """A gzipped log as far as it can be read: a job that is killed leaves one with no end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._started = gzip.GzipFile(fileobj=file), False

    def read(self, size: int, /) -> bytes:
        try:
            block = self._file.read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            if not self._started:
                raise
            return b""
        self._started = True
        return block


def explain_file(path: str | os.PathLike[str], state: GpuState | None = None) -> Explanation:
    """The cause behind the log in a file, which may be gzipped; `-` is standard input."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            head = file.peek(6)
            if head.startswith(_OTHER_ARCHIVES):
                raise InputError("is compressed, and not by gzip; unpack it into `gpuprobe explain -`", file=path)
            return explain_stream(_Unzipped(file) if head.startswith(b"\x1f\x8b") else file, state)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=path) from None


def explain_stream(stream: Readable, state: GpuState | None = None) -> Explanation:
    """The cause behind the log in a binary stream, which is read to its end in bounded memory."""
    events = list(_events(scan(stream, SIGNATURES)))
    if state and (ending := from_exit_status(state)):
        events.append(_Event(ending, None))
    if not events:
        reasoning = "The log has no GPU, driver or memory error that gpuprobe knows."
        return Explanation(cause=UNKNOWN, reasoning=reasoning, advice=(DESCRIPTIONS[UNKNOWN].step,))
    # Among equals the earliest leads, since one failure sets off others.
    events.sort(key=lambda event: (event.survived, -event.finding.weight, event.line))
    lead = events[0]
    rivals = [event for event in events[1:] if _disputes(event, lead)]
    explanation = _explanation(reordered(lead.finding, state) if state else lead.finding, lead, rivals)
    return replace(
        explanation, advice=_advice(explanation, [event for event in events if event.survived == lead.survived])
    )


def _advice(explanation: Explanation, events: list[_Event]) -> tuple[str, ...]:
    """The usual next step, with any setting that the log's own messages about this cause ask to have changed."""
    advice = list(explanation.advice)
    for event in events:
        if not event.hit or explanation.cause not in event.finding.causes:
            continue
        named = settings_named(event.hit.quote)
        if missing_from(" ".join(advice), named) and event.finding.step and event.finding.step not in advice:
            advice.insert(0, event.finding.step)  # An engine's own words follow the framework's, and know more.
        if missing := missing_from(" ".join(advice), named):
            advice.append(f"The message itself says to change {' or '.join(missing)}.")
    return tuple(advice[:MOST_STEPS])


def _events(log: Log) -> Iterator[_Event]:
    for signature, hits in log.hits.items():
        for hit in hits:
            verdict = signature.verdict
            finding = verdict(hit, log) if callable(verdict) else verdict
            if finding and "Warning:" in hit.quote:
                # A program goes on after one of Python's warnings.
                finding = finding._replace(weight=min(finding.weight, Weight.VAGUE))
            if finding:
                yield _Event(finding, hit, hit.line < log.survived_to)


def _disputes(event: _Event, lead: _Event) -> bool:
    """Whether this is a failure that the leading cause does not account for."""
    cause, weight = lead.finding.causes[0], event.finding.weight
    if event.survived or weight is Weight.ECHO or event.finding.causes[0] == cause:
        return False
    if weight >= Weight.STATED:
        return True
    return cause != HARDWARE and cause not in event.finding.causes and event.line > lead.line


def _explanation(finding: Finding, lead: _Event, rivals: list[_Event]) -> Explanation:
    certain = finding.weight in (Weight.STATED, Weight.DECISIVE) and not rivals and not lead.survived
    reasoning = finding.meaning
    if lead.survived:
        reasoning += " The job made progress after this, so something else may have ended it."
    if rivals:
        reasoning += f" The log shows another failure too. {rivals[0].finding.meaning}"
    ranked = (finding.causes[0], *(rival.finding.causes[0] for rival in rivals[:1]), *finding.causes[1:])
    cause, *others = dict.fromkeys(ranked)
    alternatives = () if certain else tuple(other for other in others if other != UNKNOWN)[:MOST_ALTERNATIVES]
    hits = (lead.hit, *finding.support, *(rival.hit for rival in rivals[:1]))
    quotes = sorted(list({hit.line: hit.quote for hit in reversed(hits) if hit}.items())[-MOST_QUOTES:])
    return Explanation(
        cause=cause,
        certain=certain,
        reasoning=reasoning,
        alternatives=alternatives,
        evidence=tuple(quote for _, quote in quotes),
        evidence_lines=tuple(line for line, _ in quotes),
        advice=(finding.step or DESCRIPTIONS[cause].step,),
        checks={each: DESCRIPTIONS[each].test for each in (cause, *alternatives) if not certain},
    )
