"""A job under `run` behaves as it would if it were started directly."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.launch.stage import leased_gib, one_line, outcomes, state_files
from tests.support import GPUPROBE, eventually, gpuprobe

# Prints the name of each signal that it gets, until its input ends.
LISTENER = """
import os, signal, sys
names = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
signal.pthread_sigmask(signal.SIG_BLOCK, names)
if "apart" in sys.argv: os.setpgid(0, 0)
print(os.getpid(), flush=True)
while (number := signal.sigwait(names)) != signal.SIGUSR2:
    print(signal.Signals(number).name, flush=True)
"""
RUN = [*GPUPROBE, "run", "job.yaml", "--"]


def test_arguments_input_output_and_status_pass_through(stage):
    script = 'cat; printf "%s|" "$@"; echo oops >&2; exit 42'
    words = ["$HOME; *", "--wait", "--", "", "\udcff"]
    data = bytes(range(256)) * 4096
    done = subprocess.run([*RUN, "sh", "-c", script, "sh", *words], input=data, capture_output=True)
    assert (done.returncode, done.stdout) == (42, data + b"$HOME; *|--wait|--||\xff|")
    assert b"\noops\n" in done.stderr
    assert not state_files("*")


def test_the_environment_signal_settings_and_open_files_are_the_callers(stage):
    show = ["sh", "-c", "env | sort; grep -E '^Sig(Ign|Blk)' /proc/self/status; cat <&5"]
    caller = [
        "env",
        "-u",
        "LC_ALL",
        "-u",
        "LC_CTYPE",
        "LANG=C",
        "sh",
        "-c",
        'trap "" HUP INT; exec "$@" 5<job.yaml',
        "sh",
    ]
    direct, under = (subprocess.run([*caller, *run, *show], capture_output=True, text=True) for run in ([], RUN))
    changed = set(under.stdout.splitlines()) ^ set(direct.stdout.splitlines())
    assert {line.partition("=")[0] for line in changed} == {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}
    assert "name: train" in under.stdout


def test_streams_that_share_a_pipe_keep_their_order(stage):
    script = "for i in $(seq 300); do echo out $i; echo err $i >&2; done"
    done = subprocess.run([*RUN, "sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "".join(f"out {i}\nerr {i}\n" for i in range(1, 301)) + "gpuprobe: peak" in done.stdout


def test_a_reader_that_leaves_ends_the_job(stage):
    run = stage.launch(command=["yes"])
    assert run.stdout.readline() == "y\n"
    run.stdout.close()
    assert run.wait() == -signal.SIGPIPE


def test_a_slow_reader_gets_everything_and_does_not_keep_the_lease(stage):
    run = stage.launch(command=["sh", "-c", "head -c 100000 /dev/zero; touch done"])
    eventually(Path("done").exists)
    eventually(lambda: leased_gib() == (0, 0))
    assert len(run.stdout.read()) == 100_000


@pytest.mark.parametrize("streams", ["<&- >&- 2>&-", "2>/dev/full"])
def test_closed_or_full_streams_change_nothing(stage, streams):
    done = subprocess.run(["sh", "-c", f'exec "$@" {streams}', "sh", *RUN, "sh", "-c", "exit 3"])
    assert done.returncode == 3


@pytest.mark.parametrize("flags", [[], ["apart"]], ids=["in our group", "in its own group"])
def test_a_signal_reaches_the_job_once_whether_sent_to_run_or_to_the_group(stage, flags):
    run = stage.start(command=[sys.executable, "-S", "-c", LISTENER, *flags])
    try:
        sent = [(os.killpg, "SIGINT"), (os.kill, "SIGTERM"), (os.killpg, "SIGHUP"), (os.kill, "SIGUSR1")]
        for send, name in sent:
            send(run.pid, signal.Signals[name])
            assert run.stdout.readline() == name + "\n"
    finally:
        os.kill(run.pid, signal.SIGUSR2)
    assert (run.stdout.read(), run.wait()) == ("", 0)


def test_a_job_killed_by_a_signal_takes_run_with_it_and_teaches_nothing(stage):
    run = stage.start()
    stage.hold({run.job: 5})
    run.be_sampled()
    run.terminate()
    assert run.wait() == -signal.SIGTERM
    assert "peak 5.00 GiB, declared 30.00 GiB (-83%); the run was cut short" in one_line(run.stderr.read())
    assert outcomes() == ["cut_short"]


def test_the_jobs_processor_time_is_counted_as_runs(stage):
    before = os.times().children_user + os.times().children_system
    gpuprobe("run", "job.yaml", "--", sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 0.8: pass")
    assert os.times().children_user + os.times().children_system - before >= 0.8


def test_the_keeper_is_not_mistaken_for_run(stage):
    keeper = psutil.Process(stage.start().keeper)
    assert keeper.name() == "".join(keeper.cmdline()) == "lease-keeper"


def test_the_command_can_come_from_the_job_file(stage):
    Path("job.yaml").write_text("memory: 1GiB\ncommand: echo 'from  the file'\n")
    assert gpuprobe("run", "job.yaml").stdout == "from  the file\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job.yaml"], "there is nothing to run"),
        (["job.yaml", "echo", "ran"], "a command goes after --"),
        (["job.yaml", "--", "echo ran"], "was not found; the command runs with no shell"),
        (["job.yaml", "--", "./job.yaml"], "is not executable"),
        (["job.yaml", "--", "./no-interpreter"], "cannot be run: No such file"),
        (["job.yaml", "--wait", "soon", "--", "echo", "ran"], "is not a duration"),
        (["missing.yaml", "--", "echo", "ran"], "cannot be read"),
        (["job.yaml", "--set", "memory=81GiB", "--", "echo", "ran"], "the job needs 81.00 GiB"),
    ],
)
def test_what_is_not_launched_gives_125_and_no_lease(stage, arguments, message):
    Path("no-interpreter").write_text("#!/nowhere/python\n")
    os.chmod("no-interpreter", 0o755)
    done = gpuprobe("run", *arguments)
    assert (done.returncode, done.stdout) == (125, "")
    assert message in one_line(done.stderr)
    assert not state_files("*")
