"""Numbers that a script reads from unknown tensors. They have plausible values, and remember that they are guesses."""

from __future__ import annotations

import ast
import linecache
import operator
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..faults import calling_frame
from ..values import refuse
from .imports import after_import
from .syntax import called_name, leaves_early

# A loop that only a guess can end, such as a test for convergence, is let go after this many iterations.
_MOST_STEERED = 4096
_NEVER_GUESSED = ("isnan", "isinf", "isfinite")
_steered: Counter[tuple[str, int]] = Counter()


class Guess:
    """Arithmetic on a guess gives a guess."""

    __slots__ = ()
    any_made = False

    def __bool__(self) -> bool:
        return decide(plain(self) != 0)

    def __reduce__(self) -> Any:
        return type(plain(self)), (plain(self),)


class GuessedInt(Guess, int):
    __hash__ = int.__hash__


class GuessedFloat(Guess, float):
    __hash__ = float.__hash__


def plain(number: Any) -> Any:
    if not isinstance(number, Guess):
        return number
    return int.__int__(number) if isinstance(number, int) else float.__float__(number)  # type: ignore[arg-type]


def guess(value: Any) -> Any:
    """`value`, a number or nested lists of them, marked as guessed."""
    Guess.any_made = True
    if type(value) is list:
        return [guess(item) for item in value]
    return GuessedInt(value) if type(value) is int else GuessedFloat(value) if type(value) is float else value


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(each, (int, float)) for each in operands):
            return NotImplemented
        try:
            return guess(function(*map(plain, operands[::-1] if reflected else operands)))
        except ZeroDivisionError:  # Two guesses are equal more often than two real values.
            return operands[0]

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(left: Any, right: Any) -> Any:
        return decide(function(plain(left), plain(right))) if isinstance(right, (int, float)) else NotImplemented

    return method


for _class in (GuessedInt, GuessedFloat):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(_class, f"__{_name}__", _arithmetic(getattr(operator, _name)))
        setattr(_class, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
    for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(_class, f"__{_name}__", _comparison(getattr(operator, _name)))
    for _name in ("neg", "abs", "round", "floor", "ceil", "trunc"):
        _method = f"__{_name}__"
        setattr(_class, _method, _arithmetic(lambda number, *rest, name=_method: getattr(number, name)(*rest)))


def decide(plausible: bool) -> bool:
    """The truth of a guessed condition: the plausible one, unless that fails an assertion or leaves a loop."""
    frame = calling_frame()
    place = frame.f_code.co_filename, frame.f_lineno
    wanted = _conditions(place[0]).get(place[1])
    if wanted is None:
        return plausible
    _steered[place] += 1
    return wanted if _steered[place] <= _MOST_STEERED else not wanted


@cache
def _conditions(path: str) -> dict[int, bool]:
    """Line -> the value of a guess in its condition that lets the script go on."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return {}
    wanted = {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assert, ast.While)) or (isinstance(node, ast.If) and leaves_early(node.body)):
            values = _values_for(node.test, not isinstance(node, ast.If))
            if len(values) == 1:
                wanted.update(dict.fromkeys(range(node.test.lineno, (node.test.end_lineno or 0) + 1), values.pop()))
    return wanted


def _values_for(test: ast.expr, outcome: bool) -> set[bool]:
    """What the parts of a condition must be for it to have that outcome. Checks for NaN are never guesses."""
    if isinstance(test, ast.BoolOp):
        return {value for each in test.values for value in _values_for(each, outcome)}
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _values_for(test.operand, not outcome)
    return set() if any(called_name(each) in _NEVER_GUESSED for each in ast.walk(test)) else {outcome}


def install() -> None:
    """Lets a guess be saved and read back like any number."""
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([int, float])
    after_import("yaml", _represent_in_yaml)


def _represent_in_yaml(yaml: Any) -> None:
    for name in ("SafeDumper", "Dumper", "CSafeDumper", "CDumper"):
        if dumper := getattr(yaml, name, None):
            dumper.add_multi_representer(Guess, lambda dumper, number: dumper.represent_data(plain(number)))


def has_guess(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(has_guess, value))
    if isinstance(value, slice):
        return has_guess((value.start, value.stop))
    return isinstance(value, Guess)


def call_builtin(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `int`, `float`, `min`, `max` or `range`, which would otherwise turn a guess into a plain number."""
    if args and isinstance(args[-1], torch.Tensor) and args[-1].numel() == 1 and function in (int, float, range):
        args = *args[:-1], args[-1].item()
    if not (Guess.any_made and has_guess(args)):
        return function(*args, **kwargs)
    if function is range:
        refuse("range")
    return guess(plain(function(*args, **kwargs)))
