"""The systemd unit, the image and the Slurm example, as far as they run without systemd, Docker or Slurm."""

import configparser
import os
import re
import shlex
import stat
import subprocess
import sys

import pytest
import yaml

from gpuprobe.cli import serve
from gpuprobe.job.load import load_job
from gpuprobe.leases import folder as lease_folder
from gpuprobe.units import GIB
from tests.deploy.shipped import DEPLOY, EVERY_OPTION, render_chart, succeed
from tests.support import GPUPROBE, ROOT, need_program


@pytest.fixture
def installed(tmp_path):
    succeed(DEPLOY / "systemd" / "install", env=os.environ | {"DESTDIR": str(tmp_path)})
    return tmp_path


def test_systemd_accepts_the_unit(installed):
    unit = installed / "etc/systemd/system/gpuprobe.service"
    # It checks that the program exists.
    unit.write_text(unit.read_text().replace("/usr/local/bin/gpuprobe", sys.executable))
    analyze = need_program("systemd-analyze", "systemd")
    done = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    # An unknown setting is only a warning.
    assert (done.returncode, "gpuprobe" in done.stderr) == (0, False), done.stderr
    succeed(analyze, "security", "--offline=true", "--threshold=30", unit)


def test_the_lease_folder_is_the_one_that_jobs_look_for(installed):
    tmpfiles = need_program("systemd-tmpfiles", "systemd")
    succeed(need_program("unshare", "util-linux"), "-Ur", tmpfiles, "--create", f"--root={installed}")
    (folder,) = (installed / "run").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == lease_folder.SHARED_MODE
    assert f"/run/{folder.name}" == lease_folder._DAEMON_FOLDER


def test_the_units_user_and_groups_are_created(installed):
    sysusers = need_program("systemd-sysusers", "systemd")
    succeed(need_program("unshare", "util-linux"), "-Ur", sysusers, f"--root={installed}")
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(installed / "etc/systemd/system/gpuprobe.service")
    assert (installed / "etc/passwd").read_text().startswith(f"{unit['Service']['User']}:")
    groups = re.findall(r"^\w+", (installed / "etc/group").read_text(), re.MULTILINE)
    assert set(unit["Service"]["SupplementaryGroups"].split()) <= set(groups)


def test_installing_again_keeps_the_settings(installed):
    (installed / "etc/default/gpuprobe").write_text("GPUPROBE_COMPAT=dcgm\n")
    succeed(DEPLOY / "systemd" / "install", env=os.environ | {"DESTDIR": str(installed)})
    assert (installed / "etc/default/gpuprobe").read_text() == "GPUPROBE_COMPAT=dcgm\n"


def test_serve_accepts_every_variable_that_is_set_for_it():
    texts = [(DEPLOY / name).read_text() for name in ("systemd/gpuprobe.default", "docker/Dockerfile")]
    settings = re.findall(r"(GPUPROBE_\w+)=(\S+)", "\n".join(texts))
    for manifest in render_chart(*EVERY_OPTION):
        if manifest["kind"] == "DaemonSet":
            env = manifest["spec"]["template"]["spec"]["containers"][0]["env"]
            settings += [(each["name"], each.get("value", "node")) for each in env if "GPUPROBE" in each["name"]]
    options = {option.envvar: option for option in serve.command.params}
    assert {name for name, _ in settings} <= options.keys()
    for name, value in settings:
        options[name].type.convert(value, options[name], None)


def test_the_image_and_compose_files_name_paths_that_exist():
    folder = DEPLOY / "docker"
    copies = re.findall(r"^COPY (?!--)(.*) \S+$", (folder / "Dockerfile").read_text(), re.MULTILINE)
    copied = " ".join(copies).split()
    assert sorted(copied) == sorted(
        re.findall(r"^!(.*)", (folder / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    )
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"].values()
    mounted = [volume.partition(":")[0] for service in services for volume in service["volumes"] if volume[0] == "."]
    assert [path for path in (*(ROOT / p for p in copied), *(folder / p for p in mounted)) if not path.exists()] == []
    assert all(port.startswith("127.0.0.1:") for service in services for port in service.get("ports", ()))


def test_the_init_containers_job_file_loads(tmp_path):
    config, _ = yaml.safe_load_all((DEPLOY / "helm/examples/preflight-job.yaml").read_text())
    (tmp_path / "job.yaml").write_text(config["data"]["job.yaml"])
    assert load_job(tmp_path / "job.yaml").memory == 18 * GIB


@pytest.mark.parametrize(("allocated", "status"), [("1", 0), ("0", 1), ("1,0", 1)])
def test_the_slurm_example_launches_only_where_the_allocated_gpus_have_room(nvml, tmp_path, allocated, status):
    nvml.set(0, free=GIB)
    programs = {
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "gpuprobe": f'exec {shlex.join(GPUPROBE)} "$@"',
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "job.yaml").write_text("memory: 40GiB")
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "GPUPROBE_TIMEOUT": "60s",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_GPUS_ON_NODE": str(len(allocated.split(","))),
        "CUDA_VISIBLE_DEVICES": allocated,
    }
    script = [DEPLOY / "slurm/train.sbatch", "job.yaml", "touch", "it ran"]
    done = subprocess.run(script, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "it ran").exists()) == (status, status == 0), done.stdout + done.stderr
