"""Why a trace failed, and the line at fault."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import traceback
from functools import cache
from typing import Any

_WORKER = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep
_PLUMBING = (_WORKER, "<frozen")
_OPERATION = "_gpuprobe_operation"
_ORIGIN = "_gpuprobe_origin"


class BadSetting(Exception):
    """A key of the job is wrong, and the user can fix it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class Untraceable(BaseException):
    """Not an Exception, so that a fallback in the job's code cannot swallow it and take a path that is never run."""

    # The latest one, for code that catches everything.
    latest: Untraceable | None = None

    def __init__(self, operation: str | None, problem: str) -> None:
        super().__init__(problem)
        Untraceable.latest = self
        setattr(self, _OPERATION, operation)


def blame(error: BaseException, operation: str, origin: tuple[str, int] | None) -> None:
    """`origin` is the forward line of an operation in the backward pass, whose own stack holds none of the job's."""
    setattr(error, _ORIGIN, origin)
    if not getattr(error, _OPERATION, None):
        setattr(error, _OPERATION, operation)


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


@cache
def is_own(path: str) -> bool:
    """Whether this file is the job's own code."""
    return not (path.startswith(_PLUMBING) or is_installed(path))


@cache
def _is_library(path: str) -> bool:
    return "-packages/" in path and "/torch/" not in path and not path.startswith(_WORKER)


def calling_line() -> tuple[str, int] | None:
    """The innermost line of the job's own code, or failing that, of the library that called the worker."""
    frame, nearest = sys._getframe().f_back, None
    while frame:
        # Reading a frame's code is an audited event, and so is slow while the files that are opened are noted.
        module = frame.f_globals.get("__file__")
        if type(module) is not str or is_own(module):
            if is_own(path := frame.f_code.co_filename):
                return path, frame.f_lineno
        elif not nearest and _is_library(module):
            nearest = module, frame.f_lineno
        frame = frame.f_back
    return nearest


def calling_frame() -> Any:
    """The innermost frame that is not the worker's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_WORKER):
        frame = frame.f_back
    return frame


def describe(error: BaseException, stage: str) -> dict[str, Any]:
    """The fields of `gpuprobe.estimator.trace.messages.Failure`."""
    problem = " ".join(str(error).split())[:400]
    if isinstance(error, BadSetting):
        return {"problem": problem, "stage": stage, "key": error.key}
    if not isinstance(error, Untraceable):
        problem = f"{type(error).__name__}: {problem}".rstrip(": ")
    failure: dict[str, Any] = {"problem": problem, "stage": stage, "operation": getattr(error, _OPERATION, None)}
    if isinstance(error, SyntaxError) and error.filename:
        return {**failure, "file": error.filename, "line": error.lineno, "code": (error.text or "").strip()}
    if origin := getattr(error, _ORIGIN, None):
        return {**failure, "file": origin[0], "line": origin[1], "code": linecache.getline(*origin).strip()}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PLUMBING)]
    own = [frame for frame in frames if is_own(frame.filename)]
    libraries = [frame for frame in frames if _is_library(frame.filename)]
    if nearest := own or libraries or frames:
        failure.update(file=nearest[-1].filename, line=nearest[-1].lineno, code=nearest[-1].line)
    return failure
