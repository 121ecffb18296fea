"""Protocol buffers' text format, read without a schema, since every fork of Caffe adds fields to it."""

from __future__ import annotations

import re
from typing import Any

from gpuprobe.errors import InputError
from gpuprobe.text import printable

_TOKEN = re.compile(
    r"""(?:[\s,;\ufeff\u200b\x1a]+|\#[^\n]*)
      | (?P<word>[\w.+-]+)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'
          | [“”][^“”\n]*[“”] | [\u2018\u2019][^\u2018\u2019\n]*[\u2018\u2019])
      | (?P<mark>[{}<>\[\]:])
      | (?P<stray>.)""",
    re.VERBOSE,
)
_DEEPEST = 64


class Message(dict[str, list[Any]]):
    """Field -> its values in order, each a string or a Message."""

    __slots__ = ("offset",)
    offset: int


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def parse(text: str, file: object) -> Message:
    def fail(problem: str, offset: int) -> InputError:
        return InputError(problem, file=file, line=line_at(text, offset))

    message = Message()
    message.offset = 0
    # For each open block: the message around it, its field, and whether that is a list in brackets.
    around: list[tuple[Message, str, bool]] = []
    field: str | None = None
    field_offset = 0
    listing = False
    for token in _TOKEN.finditer(text):
        kind, word = token.lastgroup, token[0]
        if kind is None or (word == ":" and field and not listing):
            continue
        if field is None and kind == "word" and word.isidentifier():
            field, field_offset = word.lower(), token.start()
        elif field and kind in ("word", "string"):
            message.setdefault(field, []).append(word if kind == "word" else word[1:-1])
            field = field if listing else None
        elif field and word in "{<" and len(around) < _DEEPEST:
            around.append((message, field, listing))
            message = Message()
            message.offset = field_offset
            around[-1][0].setdefault(field, []).append(message)
            field, listing = None, False
        elif field is None and word in "}>" and around:
            message, name, listing = around.pop()
            field = name if listing else None
        elif field and word == "[]"[listing]:
            field, listing = None if listing else field, not listing
        else:
            raise fail(_unexpected(word, field), token.start())
    if around:
        raise fail(f"the file ends inside `{around[-1][1]}`; it is cut short, or lacks a closing brace", message.offset)
    if field:
        raise fail(f"the file ends before the value of `{field}`; it is cut short", field_offset)
    return message


def _unexpected(word: str, field: str | None) -> str:
    if word in "\"'":
        return "a quoted string is not closed; the file may be cut short"
    return f"found '{printable(word[:40])}' where {f'the value of `{field}`' if field else 'a field name'} belongs"
