import os

import pytest

from gpuprobe.backends.process_owners import ProcessOwners, cgroup_owners

CONTAINER = "3f4a9c0de1b2" + "7" * 52
POD = "0b5f6c1e-8a3d-4e2f-9c7b-1d2e3f4a5b6c"
SLICED = POD.replace("-", "_")
IN_POD = {"container": CONTAINER[:12], "pod": POD}


@pytest.mark.parametrize(
    ("cgroups", "owners"),
    [
        ("0::/user.slice/user-1000.slice/session-3.scope", {}),
        ("0::/system.slice/job_5/backup.service", {}),
        (f"0::/system.slice/docker-{CONTAINER}.scope", {"container": CONTAINER[:12]}),
        (f"12:devices:/docker/{CONTAINER}\n0::/", {"container": CONTAINER[:12]}),
        (f"0::/machine.slice/libpod-{CONTAINER}.scope/container", {"container": CONTAINER[:12]}),
        (f"4:memory:/kubepods/burstable/pod{POD}/{CONTAINER}", IN_POD),
        (f"0::/kubepods.slice/kubepods-pod{SLICED}.slice/cri-containerd-{CONTAINER}.scope", IN_POD),
        (f"0::/../../kubepods-burstable-pod{SLICED}.slice/crio-{CONTAINER}.scope", IN_POD),
        (f"0::/system.slice/containerd.service/kubepods-pod{SLICED}.slice:cri-containerd:{CONTAINER}", IN_POD),
        (f"0::/docker/{'e' * 64}/kubepods/pod{POD}/{CONTAINER}", IN_POD),
        ("7:devices:/slurm/uid_1000/job_4711/step_batch", {"slurm_job": "4711"}),
        ("0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0", {"slurm_job": "4711"}),
    ],
)
def test_cgroups_name_the_owner(cgroups, owners):
    assert cgroup_owners(cgroups + "\n") == owners


@pytest.fixture
def proc(tmp_path):
    """A /proc that is not the host's, as in a container."""

    def add(pid, name=b"python", maps="7f00-7f01 rw-s 0 00:05 9 /dev/nvidiactl", uid=0):
        folder = tmp_path / str(pid)
        folder.mkdir(exist_ok=True)
        (folder / "status").write_text(f"Name:\tx\nUid:\t{uid}\t0\t0\t0\n")
        (folder / "comm").write_bytes(name + b"\n")
        (folder / "maps").write_text(maps)
        (folder / "cgroup").write_text(f"0::/kubepods/pod{POD}/{CONTAINER}\n")
        (folder / "cmdline").write_text("python\0--token=secret")

    return add


def test_a_process_has_its_user_and_its_pods_name_and_no_command_line(proc, tmp_path):
    proc(7)
    proc(8, uid=4_000_123)
    (tmp_path / f"pods/research_train-0_{POD}").mkdir(parents=True)
    facts = {"name": "python", "user": "root", "container": CONTAINER[:12], "pod": "research/train-0"}
    assert ProcessOwners(str(tmp_path), str(tmp_path)).process(7, 5) == {"pid": 7, "used_bytes": 5, **facts}
    nameless = ProcessOwners(str(tmp_path), os.devnull).process(8, None)
    assert (nameless["user"], nameless["pod"]) == ("4000123", POD)


def test_the_names_of_container_logs_are_enough_for_pod_and_container(proc, tmp_path):
    proc(7)
    (tmp_path / "containers").mkdir()
    (tmp_path / f"containers/train-0_research_main-task-{CONTAINER}.log").symlink_to("/unreadable")
    process = ProcessOwners(str(tmp_path), str(tmp_path)).process(7, 5)
    assert (process["pod"], process["container_name"]) == ("research/train-0", "main-task")


def test_in_a_container_a_hosts_pid_is_not_pinned_on_a_stranger(proc, tmp_path):
    proc(7, maps="7f00-7f01 r-xp 0 08:01 9 /usr/bin/bash")
    assert ProcessOwners(str(tmp_path)).process(7, 5) == {"pid": 7, "used_bytes": 5}


@pytest.mark.parametrize(("comm", "name"), [(b"caf\xc3\xa9 \xe2\x82", "café "), (b"\xff\xfex", None)])
def test_a_name_cut_short_is_kept_and_one_that_is_not_text_is_unknown(proc, tmp_path, comm, name):
    proc(7, comm)
    assert ProcessOwners(str(tmp_path)).process(7, 5)["name"] == name


def test_a_pid_is_read_once_while_it_lasts_and_anew_when_it_is_used_again(proc, tmp_path):
    owners = ProcessOwners(str(tmp_path))
    proc(7, b"first")
    owners.process(7, 1)
    proc(7, b"second")
    owners.next_poll()
    assert owners.process(7, 1)["name"] == "first"
    owners.next_poll()
    owners.next_poll()
    assert owners.process(7, 1)["name"] == "second"
