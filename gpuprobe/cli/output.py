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


def write_error(text: str, end: str = "\n") -> None:
    """Unbuffered, and silent on a full disk or a closed terminal: neither may stop a job or change its status."""
    coloured = os.isatty(2) and not os.environ.get("NO_COLOR")
    data = f"{text if coloured else click.unstyle(text)}{end}".encode(sys.stderr.encoding, "replace")
    with suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


@contextmanager
def progress_line(log: Callable[[str], None] = write_error) -> Iterator[Callable[[str], None]]:
    """Reports slow work on standard error: one line that is rewritten on a terminal, and elsewhere through `log`."""
    shown = False

    def rewrite(text: str) -> None:
        nonlocal shown
        shown = True
        with suppress(OSError):
            write_error(f"\r{printable(text)[: (os.get_terminal_size(2).columns or 80) - 1]}", end="\x1b[K")

    try:
        yield rewrite if os.isatty(2) else lambda text: log(printable(text))
    finally:
        if shown:
            rewrite("")


def clipped(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-(most - most // 2 - 1) :]}"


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
