"""Questions about pieces of a script's syntax tree."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator, Sequence

_EXITS = ("exit", "_exit", "quit")
_STOP_FLAG = re.compile(r"stop|done|finish|running|end|exit|continue", re.IGNORECASE)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def called_name(node: ast.AST) -> str:
    """The last word of what a call calls, or "" for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def within(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all under them, but not the insides of the functions and classes that they define."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def leaves_early(body: Sequence[ast.stmt]) -> bool:
    """Whether a block raises, exits, or leaves the loop or its iteration."""
    return any(
        isinstance(statement, (ast.Raise, ast.Break, ast.Continue))
        or (isinstance(statement, ast.Expr) and called_name(statement.value) in _EXITS)
        for statement in body
    )


def ends_loop(body: Sequence[ast.stmt]) -> bool:
    """Whether a block may end the loop that it is in, itself or by setting a flag such as `done`."""
    for node in within(body):
        if isinstance(node, (ast.Raise, ast.Break, ast.Return)) or called_name(node) in _EXITS:
            return True
        is_flag = isinstance(node, ast.Assign) and isinstance(getattr(node.value, "value", None), bool)
        if is_flag and _STOP_FLAG.search(ast.unparse(node.targets[0])):  # type: ignore[attr-defined]
            return True
    return False


def is_plain(node: ast.AST) -> bool:
    """Whether evaluating an expression again is harmless."""
    return all(
        called_name(each) == "len" if isinstance(each, ast.Call) else not isinstance(each, (ast.NamedExpr, ast.Await))
        for each in ast.walk(node)
    )


def limited_calls(node: ast.If) -> dict[ast.AST, tuple[ast.expr, ast.expr]]:
    """The calls that run only while a count is below a limit, as when a pool fills -> that count and limit."""
    test = node.test
    if not (isinstance(test, ast.Compare) and len(test.ops) == 1 and is_plain(test)):
        return {}
    below = {ast.Lt: node.body, ast.LtE: node.body, ast.Gt: node.orelse, ast.GtE: node.orelse}
    statements = below.get(type(test.ops[0]), [])
    sides = copy.deepcopy(test.left), copy.deepcopy(test.comparators[0])
    return {each.value: sides for each in statements if isinstance(each, ast.Expr)}
