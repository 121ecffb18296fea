import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from gpuprobe import api
from gpuprobe.leases.folder import make_lease_folder
from gpuprobe.leases.records import take_lease, with_leases
from tests.admit import hosts
from tests.launch.stage import GIB, is_alive, kill, leased_gib, one_line, state_files
from tests.rigs.nvml import EXCLUSIVE_PROCESS, card
from tests.support import GPUPROBE, eventually, free_port, gpuprobe, gpuprobe_json


def test_the_unclaimed_part_counts_as_taken_and_nothing_counts_twice(stage):
    run = stage.start()
    assert leased_gib() == (30, 30)
    worker = int(run.ask("sleep 600 >/dev/null 2>&1 & echo $!"))
    stage.hold({run.job: 4, worker: 6, stage.bystander(): 5})
    assert leased_gib() == (30, 20)
    status, verdict = gpuprobe_json("preflight", "job.yaml", "--set", "memory=46GiB")
    assert (status, verdict["margin_bytes"]) == (1, -GIB)
    assert [(lease["pid"], lease["name"]) for lease in verdict["devices"][0]["leases"]] == [(run.job, "train")]
    stage.hold({run.job: 35})
    assert leased_gib() == (30, 0)


def test_the_whole_lease_stands_when_the_memory_cannot_be_traced(stage):
    run = stage.start()
    stage.hold({stage.bystander(): 30})
    assert leased_gib() == (30, 30)
    stage.rig.set(0, processes={run.job: None})
    assert leased_gib() == (30, 30)


def test_memory_that_is_listed_but_still_free_is_not_yet_claimed(stage):
    run = stage.start()
    stage.rig.set(0, processes={run.job: 10 * GIB}, free=80 * GIB)
    assert leased_gib() == (30, 30)


def test_leases_show_in_devices_the_metrics_and_a_verdict_from_the_daemon(stage):
    run = stage.start()
    stage.hold({run.job: 10})
    assert gpuprobe_json("devices")[1]["devices"][0]["leased_bytes"] == 30 * GIB
    address = f"127.0.0.1:{free_port()}"

    def series(name):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
                return [float(line.split()[-1]) / GIB for line in page if line.startswith(name + b"{")]
        except OSError:
            return None

    with subprocess.Popen([*GPUPROBE, "serve", "--listen", address, "--interval", "100ms"]) as daemon:
        try:
            eventually(lambda: series(b"gpuprobe_memory_available_bytes") == [50])
            assert series(b"gpuprobe_memory_leased_bytes") == [30]
            status, verdict = gpuprobe_json("preflight", "job.yaml", "--server", address, "--set", "memory=51GiB")
            assert (status, verdict["margin_bytes"]) == (1, -GIB)
            run.finish()
            eventually(lambda: series(b"gpuprobe_memory_leased_bytes") == [0])
        finally:
            daemon.terminate()


def test_jobs_get_the_devices_with_room_by_index(stage):
    stage.rig.cards += [card(1), card(2)]
    stage.hold({stage.bystander(): 70}, card=1)
    run = stage.start("--set", "gpus=2")
    assert set(run.ask("echo $CUDA_VISIBLE_DEVICES").split(",")) == {"0", "2"}
    assert [each["leased_bytes"] for each in gpuprobe_json("devices")[1]["devices"]] == [30 * GIB, 0, 30 * GIB]
    confined = stage.launch(env=os.environ | {"CUDA_VISIBLE_DEVICES": card(1).uuid})
    assert "not launched" in confined.finish()
    assert confined.returncode == 125


def test_an_amd_card_is_leased_and_named_to_the_job(rocm, tmp_path, use_env):
    use_env({"GPUPROBE_TIMEOUT": "120s", "GPUPROBE_BACKENDS": "amdgpu"})
    (tmp_path / "job.yaml").write_text("memory: 40GiB\n")
    run = [*GPUPROBE, "run", str(tmp_path / "job.yaml"), "--"]
    show = 'echo $ROCR_VISIBLE_DEVICES; env -u ROCR_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES -u CUDA_VISIBLE_DEVICES "$@"'
    step = [*run, "sh", "-c", show, "sh"]
    done = subprocess.run(rocm.wrap([*step, *step, *run, "true"]), capture_output=True, text=True)
    assert done.returncode == 125, done.stderr
    assert len(set(done.stdout.split())) == 2
    assert "24.00 GiB that is free and not leased" in one_line(done.stderr)


def test_an_opencl_device_is_leased_whole(pocl, tmp_path):
    (job := tmp_path / "job.yaml").write_text("memory: 600MiB\nruntime: opencl\n")
    done = gpuprobe("run", job, "--", *GPUPROBE, "preflight", job, env={"GPUPROBE_TIMEOUT": "120s"})
    assert done.returncode == 1
    assert "424 MiB that is free and not leased" in one_line(done.stdout)
    assert "peak unknown" in done.stderr


def test_a_lease_takes_the_one_place_on_an_exclusive_card(stage):
    stage.rig.set(0, compute_mode=EXCLUSIVE_PROCESS)
    stage.start()
    assert "allows one process" in stage.launch().finish()


@pytest.mark.parametrize("victims", [["pid"], ["keeper"], ["pid", "keeper"]], ids="+".join)
def test_a_lease_lasts_as_long_as_its_job_whatever_is_killed(stage, victims):
    run = stage.start()
    kill(*(getattr(run, victim) for victim in victims))
    stage.hold({run.job: 10})
    assert leased_gib() == (30, 20)
    run.tell("exit 7")
    eventually(lambda: not is_alive(run.job))
    assert run.wait() == (-signal.SIGKILL if "pid" in victims else 7)
    eventually(lambda: leased_gib() == (0, 0))


def test_a_job_that_closes_the_lock_keeps_its_lease(stage):
    run = stage.start(command=["bash", "-c", "exec 222>&-; echo $$; read"])
    assert not [file for file in psutil.Process(run.job).open_files() if file.path.endswith(".lease")]
    kill(run.pid, run.keeper)
    assert leased_gib() == (30, 30)
    kill(run.job)
    assert leased_gib() == (0, 0)


def test_the_output_still_flows_when_run_is_killed(stage):
    run = stage.start()
    kill(run.pid)
    assert run.ask("echo still here") == "still here"


def test_kill_9_at_any_point_neither_leaks_a_lease_nor_frees_a_live_jobs(stage):
    """Kills `run` ever later after its first step in the lease folder."""
    folder = Path(os.environ["GPUPROBE_STATE_DIR"])
    for delay in (0, 0.001, 0.003, 0.006, 0.012, 0.03, None):
        shutil.rmtree(folder, ignore_errors=True)
        run = stage.launch()
        while not folder.exists() and run.poll() is None:
            time.sleep(0.0005)
        run.started() if delay is None else time.sleep(delay)
        kill(run.pid)
        # The pipe closes if no job was started.
        job = run.job or int(run.stdout.readline() or 0)
        if job:
            assert leased_gib() == (30, 30)
            kill(job)
        eventually(lambda: leased_gib() == (0, 0))


def test_the_next_run_clears_away_a_killed_groups_file(stage):
    run = stage.start()
    kill(run.pid, run.keeper, run.job)
    assert leased_gib() == (0, 0)
    assert state_files("*.lease")
    assert gpuprobe("run", "job.yaml", "--", "true").returncode == 0
    assert not state_files("*")


def test_work_left_in_the_background_keeps_the_lease(stage):
    run = stage.start()
    worker = int(run.ask("sleep 600 </dev/null >/dev/null 2>&1 & echo $!"))
    stage.hold({run.job: 0.5})  # A launcher's look at the card is not the job.
    run.be_sampled()
    assert "the lease stands until they end" in run.finish()
    stage.hold({worker: 10})
    assert leased_gib() == (30, 20)
    kill(worker)
    eventually(lambda: not state_files("*"))


def test_an_idle_helper_left_by_a_finished_job_does_not(stage):
    run = stage.start()
    helper = int(run.ask("sleep 600 </dev/null >/dev/null 2>&1 & echo $!"))
    stage.hold({run.job: 10})
    run.be_sampled()
    run.finish()
    assert is_alive(helper)
    assert leased_gib() == (0, 0)


def test_neither_a_reboot_nor_a_reused_pid_leaves_a_lease(stage):
    run = stage.start()
    (path,) = state_files("*.lease")
    terms, _keeper, job = path.read_text().splitlines()
    pid, start = job.split()
    assert int(pid) == run.job
    copy = path.with_name("gpuprobe-copy.lease")

    def counts(terms, root):
        copy.write_text(f"{terms}\n{root}\n")
        return leased_gib()[0] > 30

    assert counts(terms, job)
    assert not counts(terms, f"{pid} {int(start) - 1}")
    assert not counts(terms.replace(json.loads(terms)["pid_space"]["boot_id"], "an earlier boot"), job)


def test_a_folder_that_cannot_hold_leases_stops_the_launch(stage):
    done = gpuprobe("run", "job.yaml", "--", "touch", "ran", env={"GPUPROBE_STATE_DIR": "job.yaml"})
    assert done.returncode == 125
    assert "GPUPROBE_STATE_DIR" in one_line(done.stderr)
    assert not os.path.exists("ran")


def test_a_worker_in_its_own_session_keeps_the_lease_when_the_group_is_killed(stage):
    run = stage.start()
    worker = int(run.ask("setsid bash -c 'exec 222>&-; echo $$; exec sleep 600' &"))
    try:
        os.killpg(run.pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, (run.pid, run.keeper, run.job))))
        stage.hold({worker: 10})
        eventually(lambda: leased_gib() == (30, 20))
    finally:
        kill(worker)
    eventually(lambda: leased_gib() == (0, 0))


def test_devices_that_share_memory_share_their_leases(stage):
    slices = [hosts.card(index, 70, memory_group=group) for index, group in enumerate(("a", "a", "b"))]
    make_lease_folder()
    lease = take_lease("first", {slices[0].uuid: 60 * GIB})
    leased = with_leases(hosts.host(*slices, origin="live"))
    lease.withdraw()
    assert [device.available_bytes / GIB for device in leased.devices] == [10, 10, 70]
    assert api.preflight({"memory": "60GiB"}, snapshot=leased, choose_any=True).placements[0].indices == (2,)
