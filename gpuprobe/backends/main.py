"""A worker's entry point. It answers each request on standard input, until the parent closes it or dies."""

from __future__ import annotations

import ctypes
import marshal
import os
import sys

from gpuprobe.backends.base import AbsentError, DownError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO, NoReturn

    from gpuprobe.backends.base import Reader, Reading, Request

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_SIGKILL = 9


def main(backend: str, parent: int) -> NoReturn:
    _die_with(parent)
    os.closerange(3, 2**16)
    # Vendor libraries print, and their children inherit. Neither may touch the requests and replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _stop_between_calls()

    readers: dict[str, Reader] = {}
    while header := requests.read(4):
        request = marshal.loads(requests.read(int.from_bytes(header, "little")))
        if request.get("backend", backend) != backend:
            _answer_in_child(request, replies)
            continue
        _send(reply := _answer(backend, request, readers), replies)
        if reply["state"] != "up":
            break
    _leave()


def _answer(backend: str, request: Request, readers: dict[str, Reader]) -> Reading:
    try:
        if backend not in readers:
            readers[backend] = __import__(f"gpuprobe.backends.{backend}", fromlist=["Reader"]).Reader(request)
        return {"state": "up", **readers[backend].answer(request)}
    except AbsentError as error:
        return {"state": "absent", "detail": str(error), "may_arrive": error.may_arrive}
    except DownError as error:
        return {"state": "down", "detail": str(error)}
    except Exception as error:
        return {"state": "down", "detail": f"{type(error).__name__}: {error}"}


def _answer_in_child(request: Request, replies: BinaryIO) -> None:
    """Answer for another backend. A fork is quicker than a new interpreter, and keeps that library out of this one."""
    worker = os.getpid()
    if not (child := os.fork()):
        _die_with(worker)
        _send(_answer(request["backend"], request, {}), replies)
        _leave()
    if os.waitpid(child, 0)[1]:
        _send({"state": "down", "detail": "its worker crashed"}, replies)


def _send(reply: Reading, replies: BinaryIO) -> None:
    data = marshal.dumps(reply)
    replies.write(len(data).to_bytes(4, "little") + data)
    replies.flush()


def _die_with(parent: int) -> None:
    libc = ctypes.CDLL(None)
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL), 0, 0, 0)
        libc.prctl(_PR_SET_NAME, b"gpuprobe-worker", 0, 0, 0)
    if os.getppid() != parent:
        _leave()


def _stop_between_calls() -> None:
    """Handle SIGTERM in Python, which waits for a library call to return, so that none dies holding a shared lock."""
    # The public module would add its enums to every start.
    import _signal  # type: ignore[import-not-found]

    _signal.signal(_signal.SIGTERM, _leave)
    # The program around the parent may ignore it, and then no child could be waited for.
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)


def _leave(*_: object) -> NoReturn:
    # The libraries' exit handlers can hang too, and the kernel frees all that they would.
    os._exit(0)
