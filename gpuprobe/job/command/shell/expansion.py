"""A shell word's quotes, variables and arithmetic, turned into the words that a program receives."""

from __future__ import annotations

import ast
import fnmatch
import glob
import operator
import re
from collections.abc import Callable
from typing import Any, Protocol

from gpuprobe.job.command.launchers import EVERY_GPU
from gpuprobe.job.command.shell.syntax import end_of_quote
from gpuprobe.units import MIB

# Stands for a value that only running the script would give.
UNKNOWN = "gpuprobe-unknown"
LONGEST_VALUE = MIB // 8
# Trimming tries every cut, and is meant for paths.
_LONGEST_TRIMMED = 4096

_PARAMETER = re.compile(r"(#?)(\w+|[@*#?$!])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?(.*)", re.DOTALL)
_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod, ast.Pow: lambda a, b: a ** min(b, 64), ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip


class Scope(Protocol):
    def values(self, name: str) -> list[str] | None:
        """A variable's value, or an array's values. None when it is not set."""

    def assign(self, name: str, values: list[str]) -> None: ...

    def output_of(self, script: str) -> str:
        """What `$(script)` gives."""

    @property
    def folder(self) -> str: ...


def expand_text(word: str, scope: Scope) -> str:
    """A word where the shell splits nothing, as on the right of an assignment."""
    return " ".join(_Fields(scope, split=False).of(word))


def expand(word: str, scope: Scope) -> list[str]:
    if counted := re.fullmatch(r"\{(\d{1,3})\.\.(\d{1,3})\}", word):
        return [str(number) for number in range(int(counted[1]), int(counted[2]) + 1)]
    fields = _Fields(scope, split=True).of(word)
    if "*" in re.sub(r"\"[^\"]*\"|'[^']*'|\$\{[^}]*\}|\$\*|\\.", "", word):
        return [name for field in fields for name in sorted(glob.glob(field, root_dir=scope.folder)) or [field]]
    return fields


class _Fields:
    def __init__(self, scope: Scope, *, split: bool) -> None:
        self._scope = scope
        self._split = split
        self._done: list[str] = []
        self._current: str | None = None
        self._size = 0

    def of(self, word: str) -> list[str]:
        if re.match(r"~(/|$)", word):
            word = '"$HOME"' + word[1:]
        self._read(word, quoted=False)
        self._finish()
        return self._done

    def _add(self, text: str) -> None:
        self._size += len(text)
        if self._size > LONGEST_VALUE:
            raise ValueError("a word expands to more text than a program can be given")
        self._current = (self._current or "") + text

    def _finish(self) -> None:
        if self._current is not None:
            self._done.append(self._current)
        self._current = None

    def _read(self, text: str, *, quoted: bool) -> None:
        at = 0
        while at < len(text):
            char, end = text[at], at + 1
            if char == "\\":
                end, escaped = at + 2, text[at + 1 : at + 2]
                if escaped != "\n":
                    self._add(escaped if not quoted or escaped in '$`"\\' else char + escaped)
            elif char == "'" and not quoted:
                end = end_of_quote(text, at)
                self._add(text[at + 1 : end - 1])
            elif char == '"':
                end = end_of_quote(text, at)
                if not re.fullmatch(r'"\$(@|\{@.*\}|\{\w+\[@\].*\})"', text[at:end]):  # An empty list gives no word.
                    self._add("")
                self._read(text[at + 1 : end - 1], quoted=True)
            elif char in "$`":
                values, end = self._substitution(text, at)
                self._insert(values, quoted=quoted)
            else:
                self._add(char)
            at = end

    def _insert(self, values: list[str], *, quoted: bool) -> None:
        splits = self._split and not quoted
        for index, value in enumerate(re.split(r"\s+", " ".join(values)) if splits else values):
            if index:
                self._finish()
            if value or not splits:
                self._add(value)

    def _substitution(self, text: str, at: int) -> tuple[list[str], int]:
        """The values of the `$...` or backquotes at `at`, and the index after it."""
        if text[at] == "`":
            end = end_of_quote(text, at)
            return [self._scope.output_of(text[at + 1 : end - 1])], end
        if text.startswith(("$(", "${"), at):
            end = end_of_quote(text, at + 1)
            inner = text[at + 2 : end - 1]
            if text[at + 1] == "{":
                return _parameter(inner, self._scope), end
            if inner.startswith("(") and inner.endswith(")"):
                return [arithmetic(inner, self._scope)], end
            return [self._scope.output_of(inner)], end
        name = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]").match(text, at + 1)
        return (_parameter(name[0], self._scope), name.end()) if name else (["$"], at + 1)


def _parameter(inner: str, scope: Scope) -> list[str]:
    """What `${inner}` gives."""
    found = _PARAMETER.fullmatch(inner)
    if not found:
        return [UNKNOWN]
    length, name, index, sign, operand = found.groups()
    stored = scope.values("@" if name == "*" else name)
    is_list = name in ("@", "*") or index in ("@", "*")
    values = list(stored or [])
    if not is_list:
        position = arithmetic(index, scope) if index else "0"
        values = values[int(position) : int(position) + 1] if position.isdigit() else [UNKNOWN]
    if length:
        return [str(len(values) if is_list else len("".join(values)))]
    if sign and sign[-1] in "-=+?":
        is_set = any(values) if sign[0] == ":" else bool(values)
        if is_set == (sign[-1] == "+"):
            if sign[-1] == "?":
                raise ValueError(f"{name} is not set")
            values = [expand_text(operand, scope)]
            if sign[-1] == "=":
                scope.assign(name, values)
    elif sign == ":" and is_list:
        return _sliced(["", *values] if name == "@" else values, operand, scope)
    elif sign:
        values = [_edited(value, sign, operand, scope) for value in values]
    return [" ".join(values)] if "*" in (name, index) or not is_list else values


def _sliced(values: list[str], operand: str, scope: Scope) -> list[str]:
    try:
        start, *count = (int(arithmetic(part, scope)) for part in operand.split(":"))
    except ValueError:
        return [UNKNOWN]
    return values[start:][: count[0] if count else None]


def _edited(value: str, sign: str, operand: str, scope: Scope) -> str:
    if sign in ("^^", ",,"):
        return value.upper() if sign == "^^" else value.lower()
    if sign == ":":
        return "".join(_sliced(list(value), operand, scope))
    if sign[0] == "/":
        old, new = (expand_text(part, scope) for part in [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""][:2])
        if len(new) * value.count(old) > LONGEST_VALUE or not old or {"*", "["} & set(old):
            return UNKNOWN
        return value.replace(old, new, -1 if sign == "//" else 1)
    if len(value) > _LONGEST_TRIMMED:
        return UNKNOWN
    pattern = expand_text(operand, scope)
    cuts = range(len(value) + 1)
    for cut in cuts if sign in ("#", "%%") else reversed(cuts):
        removed, kept = (value[:cut], value[cut:]) if sign[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value


def arithmetic(expression: str, scope: Scope) -> str:
    """The whole number that `$((expression))` gives, as text."""
    text = re.sub(r"[A-Za-z_][\w]*", lambda name: _number(name[0], scope), expand_text(expression, scope))
    if re.fullmatch(rf"[\s(]*(1\s*\*\s*)?{EVERY_GPU}(\s*\*\s*1)?[\s)]*", text):
        return EVERY_GPU
    try:
        return str(int(_evaluate(ast.parse(text.strip()[:1000], mode="eval").body)))
    except (SyntaxError, KeyError, ArithmeticError, ValueError):
        return UNKNOWN


def _number(name: str, scope: Scope) -> str:
    return name if name in (EVERY_GPU, *UNKNOWN.split("-")) else "".join((scope.values(name) or [])[:1]) or "0"


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    if isinstance(node, ast.BinOp):
        result = _OPERATIONS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    elif isinstance(node, ast.Compare):
        result = _OPERATIONS[type(node.ops[0])](_evaluate(node.left), _evaluate(node.comparators[0]))
    else:
        raise ValueError("not shell arithmetic")
    if abs(result) >= 2**63:
        raise OverflowError
    return int(result)
