"""The process between gpuprobe and an isolated program. It ends all that the program started, and removes its files.

It reads one line of JSON, an Order, from standard input. When that input closes, as it does however gpuprobe ends, it
stops the program. It writes a line of JSON to the order's `report_fd` for each thing that happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import shutil
import signal
import struct
import sys
import termios
import time
from typing import NamedTuple, NoReturn

from gpuprobe.estimator.trace.command.sandbox import landlock, linux, overlay, seccomp

# These tell the program where to send the writes that the kernel would refuse, and whether an overlay takes the rest.
_WRITES_VARIABLE, _OVERLAID_VARIABLE = "GPUPROBE_WRITES", "GPUPROBE_OVERLAID"
_CHECK_SECONDS = 0.5


class Order(NamedTuple):
    words: list[str]
    environ: dict[str, str]
    # Added to that when the method is "none".
    unisolated_environ: dict[str, str]
    folder: str
    # Of "overlay", "landlock" and "none", in the order to try them.
    methods: list[str]
    network: bool
    # A folder of our own, which is removed at the end, and the bytes that the program may write.
    scratch: str
    limit: int
    # Folders that the program is likely to write to, and ones in which it must see what gpuprobe adds.
    used: list[str]
    shared: list[str]
    report_fd: int
    # The rows and columns of the user's terminal, if the real command would have one as its input.
    terminal: list[int] | None


def main() -> NoReturn:
    order = Order(*json.loads(sys.stdin.buffer.readline()))
    os.set_inheritable(order.report_fd, False)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    # A signal interrupts the wait through this pipe, so that the clean-up itself is never cut short.
    woken, wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        if child := _start_any(order):
            _watch(order, child, woken)
    finally:
        _end_descendants()
        _remove(order.scratch)
    os._exit(0)


def _report(order: Order, **fields: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(order.report_fd, json.dumps(fields).encode() + b"\n")


def _start_any(order: Order) -> int | None:
    for method in order.methods:
        # The child sends a byte when it needs its ids mapped. It then sends why it failed, or closes the pipe.
        (heard, say), (mapped, say_mapped) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            _start(order, method, say, mapped)
        os.close(say)
        problem = b""
        while message := os.read(heard, 4096):
            if message == b"\0":
                with contextlib.suppress(OSError):  # The child then fails to mount, and says so.
                    overlay.map_ids(child)
                os.write(say_mapped, b"\0")
            else:
                problem += message
        for descriptor in (heard, mapped, say_mapped):
            os.close(descriptor)
        if not problem:
            _report(order, method=method)
            return child
        _end_descendants()
        _report(order, problem=f"{method}: {problem.decode()}")
    return None


def _start(order: Order, method: str, say: int, mapped: int) -> NoReturn:
    """Becomes the program, or with an overlay its grandparent. A failure to isolate it is written to `say`."""
    try:
        signal.set_wakeup_fd(-1)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with contextlib.suppress(OSError):
            if order.terminal:
                os.dup2(_empty_terminal(*order.terminal), 0)
        # When RAM runs out, the kernel is to end the dry run and not a job that is really running.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
        if method == "overlay":
            _start_in_namespaces(order, say, mapped)
        writable = os.path.join(order.scratch, "writes")
        os.makedirs(temporary := os.path.join(writable, "tmp"), exist_ok=True)
        if method == "landlock":
            landlock.confine(writable, network=order.network, abi=landlock.version())
        variables = order.unisolated_environ if method == "none" else {}
        _execute(order, {**variables, _WRITES_VARIABLE: writable, "TMPDIR": temporary}, say)
    except BaseException as error:
        os.write(say, (getattr(error, "strerror", None) or str(error) or "failed").encode(errors="replace"))
    os._exit(1)


def _empty_terminal(rows: int, columns: int) -> int:
    """A new terminal, on which every read ends at once. Progress bars run `stty size`, which fails without one."""
    other_end, terminal = os.openpty()
    os.set_inheritable(other_end, True)
    modes = termios.tcgetattr(terminal)
    modes[3] &= ~termios.ICANON
    modes[6][termios.VMIN] = modes[6][termios.VTIME] = 0
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    return terminal


def _start_in_namespaces(order: Order, say: int, mapped: int) -> NoReturn:
    if overlay.unshare(network=order.network):
        os.write(say, b"\0")
        os.read(mapped, 1)

    if _fork_and_wait(say) is not None:
        os._exit(0)
    # This is now the first process of the namespace. When it exits, the kernel ends all the others.
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    tree = overlay.enter(order.scratch, network=order.network, limit=order.limit, used=order.used, shared=order.shared)
    if (status := _fork_and_wait(say)) is not None:
        _report(order, status=status)
        os._exit(0)
    os.mkdir(writable := "/.gpuprobe")
    linux.drop_privileges()
    seccomp.install(seccomp.common_rules(unix_sockets=not tree.may_show_sockets))
    _execute(order, {_WRITES_VARIABLE: writable, _OVERLAID_VARIABLE: "1"} if tree.has_unwritable_files else {}, say)


def _fork_and_wait(say: int) -> int | None:
    """Returns None in the child. In the parent, returns the child's exit status when it has ended."""
    if not (child := os.fork()):
        return None
    os.close(say)
    while (ended := os.wait())[0] != child:
        pass
    return os.waitstatus_to_exitcode(ended[1])


def _execute(order: Order, variables: dict[str, str], say: int) -> NoReturn:
    os.close(say)  # It is isolated. A failure from here on is the program's own.
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.chdir(order.folder)
        os.execve(order.words[0], order.words, order.environ | variables)
    except OSError as error:
        os.write(2, f"{error.filename or order.words[0]}: {error.strerror}\n".encode(errors="replace"))
    os._exit(127)


def _watch(order: Order, child: int, woken: int) -> None:
    """Returns when the program ends, when it has written too much, or when we are told to stop."""
    next_check = time.monotonic() + _CHECK_SECONDS
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return _report(order, status=os.waitstatus_to_exitcode(status))
        ready = select.select([0, woken], [], [], 0 if pid else _CHECK_SECONDS)[0]
        if 0 in ready or (ready and set(os.read(woken, 4096)) - {signal.SIGCHLD}):
            return None
        if (now := time.monotonic()) >= next_check:
            if _bytes_in(order.scratch) > order.limit:
                return _report(order, full=True)
            next_check = time.monotonic() + max(_CHECK_SECONDS, 4 * (time.monotonic() - now))


def _bytes_in(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def _end_descendants() -> None:
    """Orphans become our children, so ending children until there are none ends them all."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    os.kill(child, signal.SIGKILL)
                time.sleep(0.002)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _remove(folder: str) -> None:
    # An overlay's work folder has no permissions, and the program's own folders may have none.
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
