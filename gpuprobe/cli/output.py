"""Writing to a terminal or a pipe. Outside text goes through `printable` before it gets here or inside `wrap`."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

import click
import msgspec

from gpuprobe.errors import GpuprobeError
from gpuprobe.text import as_utf8, printable

WIDEST = 110


def width() -> int:
    with suppress(OSError, ValueError):
        return max(40, min(WIDEST, os.get_terminal_size(sys.stdout.fileno()).columns or 80))
    return 80


def prepare_streams() -> None:
    """Makes standard output and error safe to write to, whatever state and encoding the caller left them in."""
    # If the caller closed one, a file of ours would take its number, and then a job's output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def echo(text: str = "", *, err: bool = False) -> None:
    """Print, without colour in a pipe or under NO_COLOR. Raises GpuprobeError when the answer cannot be written."""
    try:
        click.echo(text, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        discard(sys.stderr if err else sys.stdout)
        # A reader that has gone does not change the exit status, and neither does a message that is lost.
        if not (err or isinstance(error, BrokenPipeError)):
            raise GpuprobeError(f"standard output cannot be written: {error.strerror}") from None


def discard(stream: TextIO) -> None:
    """Sends what the stream still holds, and all that follows, nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(value: object) -> None:
    with suppress(UnicodeEncodeError):
        data = msgspec.json.format(msgspec.json.encode(value), indent=2)
        if data.isascii() or _is_utf8():
            return echo(data.decode())
    import json

    return echo(json.dumps(_storable(msgspec.to_builtins(value)), indent=2))


def _storable(value: object) -> object:
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return as_utf8(value) if isinstance(value, str) else value


def _is_utf8() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def warn(message: str, *, label: str = "warning") -> None:
    lines = "\n".join(map(printable, message.split("\n")))
    echo(f"{click.style(label + ':', fg='red' if label == 'error' else 'yellow', bold=True)} {lines}", err=True)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Reports slow work on standard error: one line that is rewritten on a terminal, and a line a report elsewhere."""
    terminal, shown = sys.stderr.isatty(), False

    def report(text: str) -> None:
        nonlocal shown
        shown = True
        line = printable(text)
        _write_progress(f"\r{line[: width() - 1]}\x1b[K" if terminal else f"{line}\n")

    try:
        yield report
    finally:
        if terminal and shown:
            _write_progress("\r\x1b[K")


def _write_progress(text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        discard(sys.stderr)


def wrap(text: str, first: str = "", rest: str | None = None) -> str:
    """A paragraph that fits the terminal, its first line starting with `first`."""
    import textwrap

    return textwrap.fill(
        printable(text),
        width(),
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Iterable[Sequence[str]], align: str, indent: str = "") -> str:
    """Columns, each aligned by its character in `align` (`<` or `>`). Cells may be styled."""
    cells = [[(cell, len(click.unstyle(cell))) for cell in row] for row in rows]
    widths = [max(length for _, length in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = (
            cell + " " * (room - length) if side == "<" else " " * (room - length) + cell
            for (cell, length), room, side in zip(row, widths, align, strict=True)
        )
        lines.append((indent + "  ".join(padded)).rstrip())
    return "\n".join(lines)


def bar(share: float, length: int = 20) -> str:
    full, empty = "█░" if _is_utf8() else "#."
    filled = round(min(max(share, 0), 1) * length)
    return full * filled + empty * (length - filled)


def sections(*parts: tuple[str, Iterable[str]]) -> str:
    bodies = ((title, "\n".join(lines)) for title, lines in parts)
    return "\n\n".join(f"{click.style(title, bold=True)}\n{body}" if title else body for title, body in bodies if body)


def bullets(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        first, *more = text.split("\n")
        yield wrap(first, "  - ")
        yield from (f"    {printable(line)}" for line in more)
