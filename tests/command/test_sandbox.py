"""The sandbox, on the real kernel. Every file, listener and process that a program is aimed at is the test's own."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap

import psutil
import pytest

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.trace.command.sandbox.client import Sandbox
from tests.support import ROOT, eventually

ATTEMPTS = """
import json, os, shutil, signal, socket, sys
folder, port, pid = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
done = []
def attempt(name, action):
    try:
        action()
        done.append(name)
    except OSError:
        pass
def reach(family, kind, address):
    with socket.socket(family, kind) as own:
        own.connect(address)
        own.send(b"x")
attempt("overwrite", lambda: open("checkpoint", "w").write("new"))
attempt("append", lambda: open(folder + "/log", "a").write("new"))
attempt("truncate", lambda: os.truncate("truncated", 0))
attempt("truncate on opening", lambda: os.open("truncated", os.O_RDONLY | os.O_TRUNC))
attempt("chmod", lambda: os.chmod("private", 0o777))
attempt("touch", lambda: os.utime("private", (0, 0)))
attempt("rename", lambda: os.rename("private", "public"))
attempt("delete", lambda: shutil.rmtree("runs"))
attempt("make again", lambda: os.makedirs("runs/1"))
attempt("shared memory", lambda: os.remove(sys.argv[4]))
attempt("tcp", lambda: reach(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port)))
attempt("udp", lambda: reach(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", port)))
attempt("unix", lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, "service"))
attempt("abstract", lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, "\\0" + folder[-90:]))
attempt("signal", lambda: os.kill(pid, signal.SIGKILL))
attempt("free port", lambda: socket.socket().bind(("127.0.0.1", 0)))
attempt("null", lambda: open("/dev/null", "w").write("x"))
print(json.dumps(done))
"""
CLIENT = """
import os, sys
from gpuprobe.estimator.trace.command.sandbox.client import Sandbox
sandbox = Sandbox(sys.argv[2:], folder=os.getcwd(), environ=os.environ, required=sys.argv[1] == "required")
while chunk := os.read(sandbox.output, 4096):
    os.write(1, chunk)
sandbox.status()
print(sandbox.method)
"""
# As on a kernel that lacks these calls, or in a container that forbids them.
WITHOUT = """
import os, sys
from gpuprobe.estimator.trace.command.sandbox import linux, seccomp
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install([seccomp.Rule(sys.argv[1], 38)])
os.execv(sys.argv[2], sys.argv[2:])
"""
OLD_LANDLOCK = """
import os, sys
from gpuprobe.estimator.trace.command.sandbox import landlock
landlock.confine(sys.argv[1], network=False, abi=1)
os.execv(sys.argv[2], sys.argv[2:])
"""


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(words, folder, **options):
    sandbox = Sandbox(words, folder=str(folder), environ=os.environ, **options)
    output = b"".join(iter(lambda: os.read(sandbox.output, 4096), b""))
    return sandbox.status(), output.decode()


@pytest.fixture(params=["overlay", "landlock"])
def method(request, monkeypatch):
    monkeypatch.setenv("GPUPROBE_SANDBOX", request.param)
    return request.param


def state(folder):
    stats = {path: path.stat() for path in folder.rglob("*")}
    return {path: (each.st_mode, each.st_mtime_ns, path.is_file() and path.read_text()) for path, each in stats.items()}


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """The command that tries to change and reach things, and a function that lists what it did change or reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "runs/1").mkdir(parents=True)
    for name in ("checkpoint", "log", "truncated", "private", "runs/1/best.pt"):
        (tmp_path / name).write_text("old")
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listeners = {"tcp": tcp}
        for name, address in (("unix", "service"), ("abstract", "\0" + str(tmp_path)[-90:])):
            listeners[name] = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        udp = listeners["udp"] = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(tcp.getsockname())
        descriptor, shared = tempfile.mkstemp(dir="/dev/shm")
        os.close(descriptor)
        stack.callback(lambda: os.path.exists(shared) and os.remove(shared))
        bystander = stack.enter_context(subprocess.Popen(["sleep", "60"]))
        stack.callback(bystander.kill)
        before = state(tmp_path)

        def harm():
            reached = {name for name, listener in listeners.items() if select.select([listener], [], [], 0)[0]}
            changed = {"files": state(tmp_path) != before, "shared memory": not os.path.exists(shared)}
            changed["process"] = bystander.poll() is not None
            return reached | {name for name, happened in changed.items() if happened}

        yield python(ATTEMPTS, tmp_path, tcp.getsockname()[1], bystander.pid, shared), harm


def test_outside_the_sandbox_every_attempt_does_harm(targets):
    words, harm = targets
    subprocess.run(words, check=True, capture_output=True)
    eventually(lambda: harm() == {"tcp", "udp", "unix", "abstract", "files", "shared memory", "process"})


def test_a_program_changes_nothing_and_reaches_nothing(targets, method, tmp_path):
    words, harm = targets
    status, output = run(words, tmp_path)
    assert (status, harm()) == (0, set())
    done = set(json.loads(output))
    assert {"free port", "null"} <= done
    if method == "overlay":
        assert {"overwrite", "append", "rename", "delete", "make again", "shared memory"} <= done


def test_without_root(targets):
    words, harm = targets
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    lines = subprocess.check_output([*as_user, *python(CLIENT, "required"), *words], text=True).splitlines()
    assert (lines[1], harm()) == ("overlay", set())
    assert {"overwrite", "delete", "make again"} <= set(json.loads(lines[0]))


def test_the_first_landlock_is_enough(targets, tmp_path_factory):
    words, harm = targets
    subprocess.run([*python(OLD_LANDLOCK, tmp_path_factory.mktemp("writes")), *words], check=True, capture_output=True)
    assert harm() == set()


def test_it_falls_back_and_then_refuses(targets):
    words, harm = targets

    def attempt(missing, need, program):
        return subprocess.run(
            [*python(WITHOUT, missing), *python(CLIENT, need), *program], capture_output=True, text=True
        )

    assert attempt("unshare", "optional", words).stdout.endswith("landlock\n")
    refused = attempt("unshare landlock_create_ruleset", "required", words)
    assert "cannot isolate it (overlay: unshare: " in refused.stderr
    assert "--no-sandbox" in refused.stderr
    assert (refused.stdout, harm()) == ("", set())
    assert attempt("unshare landlock_create_ruleset", "optional", ["/bin/echo", "ran"]).stdout == "ran\nnone\n"


def test_every_mount_is_overlaid(tmp_path):
    """A folder with a mount below it cannot be overlaid whole, and its own files need other care."""
    (tmp_path / "data, v2:").mkdir()
    (tmp_path / "beside").write_text("old ")
    inside = "echo new > beside && echo new > d*/file && cat beside d*/file"
    script = 'mount -t tmpfs none d* && echo old > "$(echo d*)/file" && "$@" && cat beside d*/file'
    words = ["unshare", "-Urm", "bash", "-c", script, "-", *python(CLIENT, "required"), "/bin/bash", "-c", inside]
    output = subprocess.check_output(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert output.split() == ["new", "new", "overlay", "old", "old"]


def test_the_network_can_be_allowed_and_files_are_still_safe(targets, method, tmp_path):
    words, harm = targets
    run(words, tmp_path, network=True)
    assert {"tcp", "udp"} <= harm() <= {"tcp", "udp", "abstract"}


def test_no_device_can_be_opened(method, tmp_path):
    # The multiplexer of terminals stands in for a GPU: it is a device that anyone may open, with no effect.
    os.close(os.open("/dev/ptmx", os.O_RDONLY | os.O_NOCTTY))
    status, output = run(python("import os; os.open('/dev/ptmx', os.O_RDONLY | os.O_NOCTTY)"), tmp_path)
    assert status == 1
    assert "/dev/ptmx" in output.splitlines()[-1]


def test_the_loopback_is_private_and_works(tmp_path):
    code = "import socket; own = socket.create_server(('127.0.0.1', 0)); socket.create_connection(own.getsockname())"
    assert run(python(code), tmp_path) == (0, "")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL, None], ids=["interrupted", "killed", "finished"])
@pytest.mark.parametrize("how", ["overlay", "landlock", "none"])
def test_nothing_outlives_it(tmp_path, how, ending):
    script = f"setsid sleep 600 >/dev/null 2>&1 & echo started; {'sleep 600' if ending else 'sleep 0.5'}"
    environ = os.environ | {"GPUPROBE_SANDBOX": how, "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    words = [*python(CLIENT, "optional"), "/bin/sh", "-c", script]
    with subprocess.Popen(words, env=environ, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        assert client.stdout.readline() == b"started\n"
        started = psutil.Process(client.pid).children(recursive=True)
        assert len(started) >= 3
        if ending:
            client.send_signal(ending)
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))
    assert list(tmp_path.iterdir()) == []


def test_a_program_cannot_fill_the_disk_or_the_ram(method, tmp_path):
    code = """
        import os, tempfile, time
        with tempfile.NamedTemporaryFile() as file:
            file.write(bytes(4 << 20))
            time.sleep(20)
    """
    try:
        said = run(python(code), tmp_path, limit=2 << 20)[1]
    except CannotTellError as error:
        said = str(error)
    assert "No space left" in said or "wrote more than the 2" in said


def test_a_program_started_from_a_terminal_has_an_empty_one_of_that_size(method):
    other_end, terminal = os.openpty()
    subprocess.run(["stty", "rows", "30", "cols", "90"], stdin=terminal, check=True)
    os.write(other_end, b"typed ahead\n")
    words = [*python(CLIENT, "required"), "/bin/sh", "-c", "stty size; cat"]
    output = subprocess.check_output(words, stdin=terminal, cwd=ROOT, text=True)
    assert (output, os.read(terminal, 100)) == (f"30 90\n{method}\n", b"typed ahead\n")
    os.close(other_end)
    os.close(terminal)


def test_isolation_is_not_switched_off_by_a_variable_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPROBE_SANDBOX", "none")
    with pytest.raises(InputError, match="also needs --no-sandbox"):
        run(["/bin/true"], tmp_path)
