import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

from gpuprobe.leases.queue import SILENCE_SECONDS
from tests.launch.stage import GIB, kill, leased_gib, one_line, state_files
from tests.rigs.nvml import NOT_LOADED, card
from tests.support import eventually, gpuprobe

LOGGED = ["sh", "-c", "echo + >> events; sleep 0.2; echo - >> events"]


def join_queue(stage, gib, **more):
    waiting = len(state_files("*.ticket"))
    run = stage.launch("--wait", "--set", f"memory={gib}GiB", **more)
    eventually(lambda: len(state_files("*.ticket")) > waiting)
    return run


def test_of_twenty_simultaneous_runs_two_start(stage):
    runs = [stage.launch() for _ in range(20)]
    started = [run for run in runs if run.stdout.readline()]
    assert len(started) == 2
    assert [run.wait() for run in runs if run not in started] == [125] * 18
    assert leased_gib() == (60, 60)


def test_twenty_that_wait_all_finish_two_at_a_time(stage):
    runs = [stage.launch("--wait", "10m", command=LOGGED) for _ in range(20)]
    assert [run.wait() for run in runs] == [0] * 20
    events = Path("events").read_text().split()
    assert len(events) == 40
    assert max(events[:end].count("+") - events[:end].count("-") for end in range(40)) <= 2
    assert not state_files("*")


def test_a_held_folder_lock_neither_stops_runs_nor_lets_too_many_in(stage):
    os.mkdir(os.environ["GPUPROBE_STATE_DIR"])
    folder = os.open(os.environ["GPUPROBE_STATE_DIR"], os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    runs = [stage.launch() for _ in range(4)]
    assert sum(bool(run.stdout.readline()) for run in runs) in (1, 2)
    os.close(folder)


def test_waiters_start_in_order_of_arrival(stage):
    stage.rig.cards.append(card(1, total=8 * GIB, free=8 * GIB))  # Too small for any of them.
    stage.rig.save()
    first = stage.start("--set", "memory=60GiB")
    sizes = [70, 15, 75]
    runs = [join_queue(stage, gib, command=["sh", "-c", f"echo {gib} >> order"]) for gib in sizes]
    # The 15 GiB would fit beside the first job, and so would this one.
    assert "spoken for by 3 jobs in the queue" in stage.launch("--set", "memory=10GiB").finish()
    assert not os.path.exists("order")
    first.finish()
    said = [run.finish() for run in runs]
    assert Path("order").read_text().split() == list(map(str, sizes))
    assert "needs 70.00 GiB, GPU 0 has 20.00 GiB" in said[0]
    assert "behind 2 jobs" in said[2]


def test_a_killed_waiter_holds_no_one_up(stage):
    stage.start()
    large, small = join_queue(stage, 80), join_queue(stage, 10)
    kill(large.pid)
    small.started()
    assert not state_files("*.ticket")


def test_a_stopped_waiter_lets_others_pass_and_then_has_its_place_back(stage):
    stage.start()
    large = join_queue(stage, 80)
    large.send_signal(signal.SIGSTOP)
    os.waitpid(large.pid, os.WUNTRACED)
    (ticket,) = state_files("*.ticket")
    long_ago = time.time() - 2 * SILENCE_SECONDS
    os.utime(ticket, (long_ago, long_ago))
    assert gpuprobe("run", "job.yaml", "--", "true").returncode == 0
    large.send_signal(signal.SIGCONT)
    eventually(lambda: ticket.stat().st_mtime > long_ago + 1)
    assert gpuprobe("run", "job.yaml", "--", "true").returncode == 125


def test_a_waiter_outlasts_a_driver_fault_and_a_process_with_no_lease(stage):
    stage.hold({stage.bystander(): 70})
    run = join_queue(stage, 30)
    (ticket,) = state_files("*.ticket")
    stage.rig.set_driver(crash=True)
    for _ in range(2):
        seen = ticket.stat().st_mtime
        eventually(lambda seen=seen: ticket.stat().st_mtime > seen)
    stage.hold({})
    stage.rig.set_driver()
    run.started()


@pytest.mark.parametrize("setting", ["memory=79.5GiB", "gpus=2", "headroom=60GiB"])
def test_a_job_that_could_never_fit_is_refused_at_once(stage, setting):
    stage.rig.set(0, reserved=GIB, free=9 * GIB)
    done = gpuprobe("run", "job.yaml", "--wait", "--set", setting, "--", "true")
    assert done.returncode == 125
    assert "could never fit" in one_line(done.stderr)


def test_a_host_with_no_driver_is_not_waited_for(stage):
    stage.rig.set_driver(init_error=NOT_LOADED)
    done = gpuprobe("run", "job.yaml", "--wait", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "no telling whether it fits" in one_line(done.stderr)


def test_a_wait_ends_at_its_limit_or_on_ctrl_c(stage):
    stage.hold({stage.bystander(): 70})
    done = gpuprobe("run", "job.yaml", "--wait", "1s", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "gave up after waiting 1s" in one_line(done.stderr)
    run = stage.launch("--wait")
    assert "waiting" in run.stderr.readline()
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in run.finish()
    assert run.returncode == -signal.SIGINT
    assert not state_files("*")
