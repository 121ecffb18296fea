"""One pass over a log of any size, keeping only the last few places where each signature stands."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Protocol

from gpuprobe.explain.findings import Hit, Log, Signature
from gpuprobe.explain.wording import figures, pattern, required_words
from gpuprobe.text import detect_encoding
from gpuprobe.units import KIB

BLOCK = 256 * KIB
LONGEST_MESSAGE = 8 * KIB
LONGEST_QUOTE = 700
HITS_KEPT = 8
# A progress bar is drawn once more after a crash, by every rank.
STEPS_THAT_SHOW_SURVIVAL = 20

# How JSON, Python, syslog and `cat -v` write the start of a colour code.
_ESCAPE_SPELLINGS = (b"\\u001b[", b"\\x1b[", b"#033[", b"^[[")
# A shell's word for SIGKILL follows the locale, and only ASCII is matched.
_KILLED = tuple(word.encode() for word in ("已杀死", "強制終了", "Getötet", "Убито"))
_COLOUR = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}\x07)")
_PREFIXES = re.compile(
    rb"""(?mx) ^ (?: [ \t]{0,40} (?:
        \[ (?! [A-Z]{2,8}_[A-Z] ) [^][\n]{1,60} \] (?:<std(?:out|err)>)? :?  # [rank0]: but not [CL_OUT_OF_RESOURCES]
      | \( [^()\n]{0,60} pid= [^()\n]{1,60} \)                           # Ray and vLLM workers
      | \d{4}-\d\d-\d\d [T ] \d\d:\d\d:\d\d [\d.,:+Z-]{0,20} (?:[ ]std(?:out|err)[ ][FP])?
      | (?:ERROR|WARNING|INFO|CRITICAL) [ ] \d\d-\d\d [ ] \d\d:\d\d:\d\d
      | [A-Z][a-z]{2} [ ]{1,2} \d{1,2} [ ] \d\d:\d\d:\d\d [ ] \S{1,64} [ ] \S{1,64} :
      | (?: \d{1,5} | \d{1,3}(?:\.\d{1,3}){3} | (?:node|worker|host|gpu|rank)[\w.-]{1,40} ) : (?=[ ])
      | [\w.-]{1,40} [ ]{1,20} \| (?=[ ])                                # docker compose
      | [|>] | E(?=[ ]{3})
    ) ){1,6}"""
)
_PROGRESS = re.compile(rb"it/s|s/it|s/step|\b[Ll]oss['\"]?[ :=]{1,3}\d")
_LOWER = bytes(range(256)).lower()
_UNSEEN = bytes(byte for byte in range(256) if byte != ord("\n") and not 0x20 < byte < 0x7F)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def scan(stream: Readable, signatures: Sequence[Signature]) -> Log:
    hits: dict[Signature, list[Hit]] = {}
    recent: deque[tuple[int, bytes]] = deque(maxlen=2)
    for first_line, body, following in _windows(_with_line_feeds(_utf8_blocks(stream))):
        recent.append((first_line, body))
        window = _Window(first_line, body, following)
        for signature in signatures:
            if found := window.find(signature):
                hits[signature] = (hits.get(signature, []) + found)[-HITS_KEPT:]
    return Log(hits, _survived_to(recent))


def _utf8_blocks(stream: Readable) -> Iterator[bytes]:
    blocks = iter(lambda: stream.read(BLOCK), b"")
    head = b""
    while len(head) < 4 and (block := next(blocks, b"")):
        head += block
    encoding = detect_encoding(head[:4])
    if encoding.startswith("utf-8"):
        return chain([head.removeprefix(codecs.BOM_UTF8)], blocks)
    return (text.encode() for text in codecs.iterdecode(chain([head], blocks), encoding, "replace"))


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Carriage returns end lines in a log that has no line feed. A progress bar, which redraws, starts with one."""
    head = bytearray()
    while len(head) < BLOCK and (block := next(blocks, None)) is not None:
        head += block
    whole = chain([bytes(head)], blocks)
    return whole if b"\n" in head or head.startswith(b"\r") else (block.replace(b"\r", b"\n") for block in whole)


def _windows(blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes, bytes]]:
    """Each stretch of the log, with its first line's number and enough of what follows to finish a message."""
    line, pending = 1, bytearray()
    for block in blocks:
        pending += block
        if len(pending) >= BLOCK:
            end = len(pending) - LONGEST_MESSAGE
            end = pending.rfind(b"\n", end - LONGEST_MESSAGE, end) + 1 or end
            body = bytes(pending[:end])
            del pending[:end]
            yield line, body, bytes(pending)
            line += body.count(b"\n")
    yield line, bytes(pending), b""


def _survived_to(recent: Iterable[tuple[int, bytes]]) -> int:
    steps = [
        number
        for first_line, body in recent
        for number, line in enumerate(body.split(b"\n"), first_line)
        for _ in filter(_PROGRESS.search, line.split(b"\r"))
    ]
    return steps[-STEPS_THAT_SHOW_SURVIVAL] if len(steps) >= STEPS_THAT_SHOW_SURVIVAL else 0


def _without_colour(text: bytes) -> bytes:
    for spelling in _ESCAPE_SPELLINGS:
        text = text.replace(spelling, b"\x1b[")
    return _COLOUR.sub(b"", text)


def _in_english(text: bytes) -> bytes:
    for word in () if text.isascii() else _KILLED:
        text = text.replace(word, b"Killed")
    return text


def _squeeze(text: bytes) -> bytes:
    return _in_english(text).replace(b"\\n", b"").translate(_LOWER, _UNSEEN)


class _Window:
    """A stretch of the log. The costly forms of it are made only when a signature's words are all there."""

    def __init__(self, first_line: int, body: bytes, following: bytes) -> None:
        body = body.removesuffix(b"\n")
        self._first_line = first_line
        self._own_lines = body.count(b"\n") + 1
        self._text = _without_colour(body + b"\n" + following)
        # Without their digits most lines repeat. They are taken in pairs, for a word that a wrap has cut.
        shapes = _in_english(self._text).translate(_LOWER, _UNSEEN + b"0123456789").split(b"\n")
        self._sample = b"\n".join(map(b"".join, set(pairwise(shapes))))
        self._words: dict[bytes, bool] = {}
        self._lines: list[bytes] = []
        self._squeezed = b""
        self._starts: list[int] = []

    def find(self, signature: Signature) -> list[Hit]:
        matches: dict[int, re.Match[bytes]] = {}
        for wording in signature.wordings:
            if all(map(self._holds, required_words(wording))):
                for match in deque(self._matches(wording), HITS_KEPT):
                    # Where two wordings fit one line, the earlier is the fuller.
                    matches.setdefault(self._line_at(match.start()), match)
        return [self._hit(matches[line]) for line in sorted(matches)[-HITS_KEPT:]]

    def _holds(self, word: bytes) -> bool:
        if word not in self._words:
            self._words[word] = word in self._sample
        return self._words[word]

    def _prepare(self) -> None:
        self._lines = self._text.split(b"\n")
        pieces = _squeeze(_PREFIXES.sub(b"", self._text)).split(b"\n")
        for index, (piece, following) in enumerate(pairwise(pieces)):
            if piece[-1:].isdigit() and (following[:1].isdigit() or not following):
                pieces[index] += b"\n"
        self._squeezed = b"".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))]

    def _matches(self, wording: str) -> Iterator[re.Match[bytes]]:
        if not self._lines:
            self._prepare()
        for match in pattern(wording).finditer(self._squeezed):
            if match.start() >= self._starts[self._own_lines]:
                return
            if wording.startswith("^") and not self._on_edge(match.start()):
                continue
            if not wording.endswith("$") or self._on_edge(match.end()):
                yield match

    def _line_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1

    def _on_edge(self, offset: int) -> bool:
        return self._starts[self._line_at(offset)] == offset or self._squeezed[offset : offset + 1] == b"\n"

    def _hit(self, match: re.Match[bytes]) -> Hit:
        first, last = self._line_at(match.start()), self._line_at(match.end() - 1)
        opening = self._lines[first].rstrip()
        if len(opening) > LONGEST_QUOTE or b"\r" in opening:
            opening = _from_near(opening, match.start() - self._starts[first])
        rest = (_PREFIXES.sub(b"", line[:LONGEST_QUOTE]) for line in self._lines[first + 1 : last + 1])
        quote = " ".join(b" ".join([opening, *rest]).decode(errors="replace").split())
        quote = quote if len(quote) <= LONGEST_QUOTE else quote[:LONGEST_QUOTE] + "..."
        return Hit(self._first_line + first, quote, figures(match), match[0].decode())


def _from_near(line: bytes, squeezed_offset: int) -> bytes:
    """A long or redrawn line, from a little before the match."""
    line = _PREFIXES.sub(b"", line, count=1)
    start = bisect_left(range(len(line)), squeezed_offset + 1, key=lambda end: len(_squeeze(line[:end])))
    start = max(line.rfind(b"\r", 0, start) + 1, start - 80)
    return line[start : start + 4 * LONGEST_QUOTE].split(b"\r")[0]
