"""Writing to a terminal or a pipe. Outside text goes through `printable` before it gets here or inside `wrap`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import click
import msgspec

from gpuprobe.text import printable

WIDEST = 110


def width() -> int:
    with suppress(OSError, ValueError):
        return max(40, min(WIDEST, os.get_terminal_size(sys.stdout.fileno()).columns or 80))
    return 80


def echo(text: str = "", *, err: bool = False) -> None:
    """Print, without colour in a pipe or under NO_COLOR. A reader that has gone does not change the exit status."""
    stream = sys.stderr if err else sys.stdout
    try:
        click.echo(text, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(value: object) -> None:
    echo(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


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
        sys.stderr.write(f"\r{line[: width() - 1]}\x1b[K" if terminal else f"{line}\n")
        sys.stderr.flush()

    try:
        yield report
    finally:
        if terminal and shown:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()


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
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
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
