"""A command from end to end: its verdict, its advice, its cache, and what it leaves behind."""

import os
import select
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from gpuprobe import api
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.trace.command import footprint
from gpuprobe.job.spec import Job
from tests.command.test_sandbox import state
from tests.support import GPUPROBE, gpuprobe

# What scripts do with files. It prints what it sees, which must be the same in a dry run as in a real one.
HOUSEKEEPING = """
import glob, multiprocessing, os, pathlib, shutil, socket, sqlite3, sys, tempfile, torch

def show():
    paths = pathlib.Path("runs").rglob("*")
    print("sees", sorted((str(path), path.is_file() and path.read_bytes()[:9]) for path in paths))

with open("runs/log", "a") as file:
    file.write(" more")
pathlib.Path("runs/best.pt").write_text("new")
os.rename("runs/old", "runs/older")
show()
shutil.rmtree("runs")
os.makedirs("runs/new/deep")
with tempfile.NamedTemporaryFile("w", delete=False) as file:
    file.write("moved")
shutil.move(file.name, "runs/new/a")
shutil.copy2("runs/new/a", "runs/b")
os.replace("runs/b", "runs/new/deep/c")
os.symlink("new/a", "runs/latest")
sqlite3.connect("runs/new/study.db").execute("create table trials (loss)")
os.chdir("runs/new")
print("sees", sorted(glob.glob("*/*") + glob.glob("../*")), os.path.exists("../log"))
print("sees", multiprocessing.Value("i", 3).value)
os.chdir("../..")
show()
if torch.cuda.is_available():
    torch.save(torch.ones(8, device="cuda"), "runs/best.pt")
    try:
        socket.create_connection(("127.0.0.1", int(sys.argv[1]))).send(b"metrics")
    except OSError:
        pass
"""
TRAIN = """
import argparse, os, torch
from sizes import WIDTH

parser = argparse.ArgumentParser()
parser.add_argument("-n", dest="batch_size", type=int, default=64)
parser.add_argument("--data")
args = parser.parse_args()
samples = len(os.listdir("data")) + os.path.exists("resume.pt") + len(open("config.txt").read())
torch.empty(args.batch_size, WIDTH, samples, device="cuda")
"""


def housekeeping(folder):
    """Makes the files that the script changes, and returns what it prints when it really runs on a copy of them."""
    (folder / "runs/old").mkdir(parents=True)
    for name in ("log", "best.pt", "old/last.pt"):
        (folder / "runs" / name).write_text("old")
    without_torch = HOUSEKEEPING.replace(", torch", "").partition("if torch")[0]
    copy = shutil.copytree(folder, folder.with_name("real"))
    return subprocess.check_output([sys.executable, "-c", without_torch], cwd=copy, text=True).splitlines()


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_a_script_that_deletes_overwrites_and_connects_changes_nothing(dry_run, folder, monkeypatch, method):
    monkeypatch.setenv("GPUPROBE_SANDBOX", method)
    expected = housekeeping(folder)
    before = state(folder / "runs")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, output = dry_run(HOUSEKEEPING, f"python train.py {listener.getsockname()[1]}")
        assert not select.select([listener], [], [], 0)[0]
    assert state(folder / "runs") == before
    assert [line for line in output if line.startswith("sees")] == expected


def test_files_of_another_group_can_be_changed_without_root(folder):
    """A cluster's project folders belong to a group that an unprivileged overlay cannot copy files for."""
    is_root = os.geteuid() == 0
    groups = {4242} if is_root else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("needs a second group")
    expected = housekeeping(folder)
    for path in (folder, *folder.rglob("*")):
        os.chown(path, -1, min(groups))
    (folder / "train.py").write_text(HOUSEKEEPING)
    before = state(folder)
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"] if is_root else []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [
            *as_user,
            *GPUPROBE,
            "preflight",
            "--gpu",
            "T4",
            "--",
            "python",
            "train.py",
            str(listener.getsockname()[1]),
        ]
        environ = os.environ | {"GPUPROBE_DRY_RUN_OUTPUT": "1", "GPUPROBE_SANDBOX": "overlay"}
        done = subprocess.run(words, env=environ, capture_output=True, text=True)
    assert [line for line in done.stderr.splitlines() if line.startswith("sees")] == expected, done.stderr
    assert (done.returncode, state(folder)) == (0, before)


@pytest.fixture
def project(folder):
    (folder / "data").mkdir()
    for name, text in {"train.py": TRAIN, "sizes.py": "WIDTH = 2**26", "config.txt": "x", "data/0": ""}.items():
        (folder / name).write_text(text)
    return folder


def test_advice_is_the_changed_command(project):
    (project / "run.sh").write_text('export MODE=fast\npython train.py "$@" | tee log')
    done = gpuprobe("preflight", "--gpu", "T4", "--", "bash", "run.sh", "--data")
    assert done.returncode == 3
    assert "--data: expected one argument" in " ".join(done.stdout.split())
    verdict = api.preflight({"command": ["bash", "run.sh"]}, gpu="T4")
    # A sample takes half a GiB, and a T4 has about 14 GiB beside the context.
    size = verdict.suggestions[0].set["batch_size"]
    assert 26 <= size <= 29
    assert verdict.suggestions[0].command == ("bash", "run.sh", "-n", str(size))


def test_a_repeat_comes_from_the_cache_until_something_changes(project, monkeypatch):
    def is_cached(gpu="T4"):
        """A dry run is stopped as it starts, which is all that a miss needs."""

        def stop(_):
            raise KeyboardInterrupt

        try:
            return bool(api.estimate({"command": ["python", "train.py"]}, gpu=gpu, progress=stop))
        except KeyboardInterrupt:
            return False

    api.estimate({"command": ["python", "train.py"]}, gpu="T4")
    (project / "unrelated.log").touch()
    monkeypatch.setenv("OLDPWD", "/elsewhere")
    assert is_cached()
    assert not is_cached("A100-80GB")
    with monkeypatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
        assert not is_cached()
    for new in (project / "data/1", project / "resume.pt"):
        new.touch()
        assert not is_cached()
        new.unlink()
        assert is_cached()
    (project / "data/0").write_text("a file that was only listed")
    assert is_cached()
    dates = (project / "sizes.py").stat()
    (project / "sizes.py").write_text("WIDTH = 2**27")
    os.utime(project / "sizes.py", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert not is_cached()


@pytest.mark.parametrize(
    ("line", "settings", "change"),
    [
        ("python t --batch-size=64 --eval-batch-size 64", {"batch_size": 8}, ("=64", "=8")),
        (
            "python t -b 64 --block_size 2048",
            {"batch_size": 8, "seq_len": 512},
            ("64 --block_size 2048", "8 --block_size 512"),
        ),
        ("python t data.batch_size=64 val.batch_size=4", {"batch_size": 8}, ("64", "8")),
        ("python t --batch_size 64 --micro_batch_size 2", {"batch_size": 1}, ("2", "1")),
        ("trl sft --gradient_accumulation_steps 2", {"gradient_accumulation": 16}, ("2", "16")),
        ("torchrun --nproc_per_node 2 t", {"gpus": 8, "nodes": 2}, ("2", "8 --nnodes=2")),
        ("CUDA_VISIBLE_DEVICES=3 torchrun t", {"gpus": 2}, ("3 torchrun", "3,0 torchrun --nproc-per-node=2")),
        ("python t", {"allocator": "expandable"}, ("py", "env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True py")),
    ],
)
def test_settings_change_the_command(folder, line, settings, change):
    job = footprint.with_settings(footprint.read_command(Job(command=tuple(line.split()))), settings)
    assert " ".join(job.command) == line.replace(*change)
    assert footprint.read_command(job) == job


def test_a_setting_with_no_flag_cannot_be_changed(folder):
    for settings in ({"batch_size": 2}, {"gpus": 2}, {"precision": "bf16"}):
        with pytest.raises(InputError, match="cannot be changed"):
            footprint.with_settings(Job(command=("python", "t.py")), settings)


def test_a_program_that_is_not_python_is_never_run(folder, monkeypatch):
    monkeypatch.setenv("GPUPROBE_SANDBOX", "none")
    with pytest.raises(CannotTellError, match="touch is not a Python program"):
        api.estimate({"command": ["touch", "made"]}, sandbox=False)
    assert not (folder / "made").exists()


@pytest.mark.parametrize(
    ("line", "problem"),
    [("python gone.py", "gone.py: is not a file"), ("gone", "gone: is not on PATH"), ("python9 -m x", "was not found")],
)
def test_a_command_that_could_not_start(folder, line, problem):
    with pytest.raises(InputError, match=problem):
        api.estimate({"command": line.split()})


def test_a_script_that_will_not_end_is_ended(folder, monkeypatch):
    monkeypatch.setenv("GPUPROBE_TRACE_TIMEOUT", "1ms")
    (folder / "python").write_text("#!/bin/sh\nsetsid sleep 600 &\ntrap '' TERM\nsleep 600\n")
    (folder / "python").chmod(0o755)
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(CannotTellError, match="GPUPROBE_TRACE_TIMEOUT sets the limit"):
        api.estimate({"command": ["./python", "-m", "train"]})
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_largest_of_a_scripts_commands_is_its_footprint(folder):
    (folder / "bin").mkdir()
    (folder / "bin/take").write_text(
        f"#!{sys.executable}\nimport sys, torch\ntorch.empty(int(sys.argv[1]), 2**18, device='cuda')\n"
    )
    (folder / "bin/take").chmod(0o755)
    script = "PATH=bin:$PATH; python gone.py; take 64; for seed in 1 2 3 4 5; do take 32 --seed $seed; done"
    estimate = api.estimate({"command": ["bash", "-c", script]}, gpu="T4")
    assert estimate.tensor_peak_bytes == 64 * 2**20
    assert estimate.unmodelled == ("gone.py, which the script also runs (gone.py: is not a file)",)


def test_a_script_that_needs_every_prediction_gets_them(dry_run):
    _, output = dry_run("""
        import torch
        model, rows = torch.nn.Linear(8, 2).cuda(), torch.randn(400, 8)
        with torch.no_grad():
            labels = torch.cat([model(batch.cuda()).argmax(1).cpu() for batch in torch.utils.data.DataLoader(rows, 4)])
        print("table", list(torch.column_stack([rows, labels]).shape))
    """)
    assert "table [400, 9]" in output


def test_what_torch_imports_for_an_operation_keeps_no_tensor_alive(dry_run):
    """The first shape that is worked out imports torch's compiler, which leaves a cycle of the calling frames."""
    estimate, _ = dry_run("""
        import torch

        def work():
            scratch = torch.empty(2**28, dtype=torch.uint8, device="cuda")
            torch.nn.LayerNorm(8).cuda()(torch.empty(8, 8, device="cuda"))

        work()
        work()
        """)
    assert estimate.tensor_peak_bytes == pytest.approx(2**28, rel=0.01)
