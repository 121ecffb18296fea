"""Text from outside: decoding it, showing it safely, and matching what people meant."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable

from gpuprobe.errors import InputError
from gpuprobe.units import format_size

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def detect_encoding(head: bytes) -> str:
    """The Unicode encoding that a file's first bytes point to."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[1] == head[3] == 0 and head[0] and head[2]:
        return "utf-16-le"
    if len(head) >= 4 and head[0] == head[2] == 0 and head[1] and head[3]:
        return "utf-16-be"
    return "utf-8"


def decode(data: bytes) -> str:
    """Text with LF line ends, however an editor saved it."""
    encoding = detect_encoding(data[:4])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """A user's file, refused without being read whole when it is over `limit` bytes."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=path) from None
    if len(data) > limit:
        raise InputError(f"is larger than the limit of {format_size(limit)}", file=path)
    return data


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    return decode(read_bytes(path, limit))


def printable(text: str) -> str:
    """One line in which escape sequences and other control characters are shown, not obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def fold(word: str) -> str:
    """A name without case or separators, so that `Batch-Size` equals `batch_size`."""
    return "".join(filter(str.isalnum, word.casefold()))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """`; did you mean 'x'?` to end a message with, or nothing when no choice is close."""
    import difflib

    by_folded = {fold(choice): choice for choice in choices}
    close = difflib.get_close_matches(fold(word[:100]), by_folded, n=1, cutoff=0.7)
    return f"; did you mean '{by_folded[close[0]]}'?" if close else ""


def as_utf8(text: str) -> str:
    """Text that can be stored. The bytes of a file name that is not UTF-8 are spelled out, as `\\xff`."""
    try:
        return os.fsencode(text).decode(errors="backslashreplace") if not text.isprintable() else text
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()
