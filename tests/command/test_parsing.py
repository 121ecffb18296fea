"""Wrappers and launchers."""

import os
import shlex
import sys

import pytest

from gpuprobe.errors import InputError
from gpuprobe.job.command import contradictions, find_flag, parse_command, set_flag
from gpuprobe.job.spec import Job

BIN = os.path.dirname(sys.executable)


@pytest.fixture
def parse(tmp_path):
    return lambda line, **environ: parse_command(
        shlex.split(line) if isinstance(line, str) else line,
        folder=tmp_path,
        environ={"PATH": BIN, "HOME": str(tmp_path), **environ},
    )


def program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("line", "kind", "target", "launcher", "gpus", "nodes"),
    [
        ("python -u -W ignore -X dev t.py", "script", "t.py", None, None, None),
        ("python -umpkg.train", "module", "pkg.train", None, None, None),
        ("python -c pass", "code", "pass", None, None, None),
        ("A=1 env -u B C=2 nohup nice -n 5 time -p timeout -s 9 1h python t.py", "script", "t.py", None, None, None),
        ("taskset -c 0-3 stdbuf -oL numactl -N 0 python t.py", "script", "t.py", None, None, None),
        ("torchrun --standalone --nproc-per-node 8 t.py", "script", "t.py", "torchrun", 8, None),
        ("torchrun --nnodes=2:4 --nproc_per_node=4 -m pkg", "module", "pkg", "torchrun", 4, 2),
        ("CUDA_VISIBLE_DEVICES=1,5 torchrun --nproc-per-node gpu t.py", "script", "t.py", "torchrun", 2, None),
        ("python -m torch.distributed.run --no-python --nproc-per-node 2 trl", "program", "trl", "torchrun", 2, None),
        ("python -m torch.distributed.launch t.py", "script", "t.py", "torch.distributed.launch", 1, None),
        ("accelerate launch --multi_gpu --num_processes 8 --num_machines 2 t.py", "script", "t.py", "accelerate", 4, 2),
        ("deepspeed --num_gpus=4 --module pkg", "module", "pkg", "deepspeed", 4, None),
        ("deepspeed --include a:0,1@b:2,3 t.py", "script", "t.py", "deepspeed", 2, 2),
        ("srun -N2 --ntasks-per-node=4 --gres=gpu:h100:4 python t.py", "script", "t.py", "srun", 4, 2),
        ("srun -G 16 -N 2 torchrun --nproc-per-node auto --nnodes 2 t.py", "script", "t.py", "torchrun", 8, 2),
        ("mpirun -np 4 -mca pml ob1 -x A=1 python t.py", "script", "t.py", "mpirun", 4, 1),
        ("uv run --with rich t.py", "script", "t.py", None, None, None),
        ("uv --quiet run -m pkg", "module", "pkg", None, None, None),
        ("bash -lc 'cd . && torchrun t.py \"$@\" | tee log' name", "script", "t.py", "torchrun", 1, None),
    ],
)  # fmt: skip
def test_the_inner_program_and_the_counts(parse, line, kind, target, launcher, gpus, nodes):
    command = parse(line + " --batch-size 4 -m x")
    assert (command.kind, command.target, command.launcher, command.gpus, command.nodes) == (
        kind,
        target,
        launcher,
        gpus,
        nodes,
    )
    assert command.arguments == ("--batch-size", "4", "-m", "x")
    changed = parse(command.rebuild(arguments=["--batch-size", "2"]))
    assert (changed.words, changed.gpus, changed.nodes) == ((target, "--batch-size", "2"), gpus, nodes)
    if command.has_gpu_count:
        spread = parse(command.rebuild(gpus=6))
        assert (spread.words, spread.gpus, spread.nodes or 1) == (command.words, 6, nodes or 1)


def test_variables_and_folder(parse, tmp_path):
    command = parse("A=1 env -u HOME -C sub B='x y' python t.py")
    assert command.folder == str(tmp_path / "sub")
    assert command.environment({"HOME": "h", "C": "3"}) == {"A": "1", "B": "x y", "C": "3"}
    assert parse(command.rebuild(environ={"A": "2"})).environ == {"A": "2", "B": "x y"}


@pytest.mark.parametrize(
    "head", ["#!{python}\n", "#!/usr/bin/env python\r\n", "#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n"]
)
def test_a_console_script_names_its_interpreter(parse, tmp_path, head):
    python = program(tmp_path / "env/bin/python")
    path = program(tmp_path / "env/bin/trl", head.format(python=python))
    program(tmp_path / "env/bin/torchrun", head.format(python=python))
    command = parse("trl sft", PATH=str(tmp_path / "env/bin"))
    assert (command.kind, command.path, command.python) == ("program", path, python)
    assert parse("env/bin/torchrun t.py", PATH=str(tmp_path / "env/bin")).python == python


def test_uv_and_conda_environments_are_found_and_never_run(parse, tmp_path):
    (tmp_path / "pyproject.toml").touch()
    assert "`uv sync` makes it" in parse("uv run t.py").notes[0]
    python = program(tmp_path / ".venv/bin/python")
    assert parse("uv run t.py").python == parse("uv run python t.py").python == python
    python = program(tmp_path / "miniconda3/envs/ml/bin/python")
    assert parse("conda run -n ml python t.py").python == python
    assert parse("bash -c 'eval \"$(conda shell.bash hook)\"; conda activate ml; python t.py'").python == python


def test_accelerates_config_file(parse, tmp_path):
    default = tmp_path / ".cache/huggingface/accelerate/default_config.yaml"
    program(default, "distributed_type: 'NO'\nmixed_precision: fp16\nnum_processes: 1\n")
    command = parse("accelerate launch t.py")
    assert (command.gpus, command.environ["ACCELERATE_MIXED_PRECISION"]) == (1, "fp16")
    assert str(default) in command.files()
    assert parse(command.rebuild(gpus=4)).gpus == 4


@pytest.mark.parametrize(
    "section",
    [
        "FSDP\nfsdp_config: {fsdp_version: 2, fsdp_offload_params: true, fsdp_transformer_layer_cls_to_wrap: Block}",
        "DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu, zero3_init_flag: true}",
    ],
)
def test_accelerates_variables_are_those_that_its_own_launcher_sets(parse, tmp_path, monkeypatch, section):
    from accelerate.commands import launch
    from accelerate.utils import launch as preparing

    config = tmp_path / "a.yaml"
    config.write_text(
        f"compute_environment: LOCAL_MACHINE\nmixed_precision: bf16\nnum_processes: 2\ndistributed_type: {section}"
    )
    words = ["--config_file", str(config), "t.py"]
    real = {}
    monkeypatch.setattr(preparing, "is_port_in_use", lambda _: False)
    monkeypatch.setattr(launch, "multi_gpu_launcher", lambda args: real.update(preparing.prepare_multi_gpu_env(args)))
    monkeypatch.setattr(
        launch, "deepspeed_launcher", lambda args: real.update(preparing.prepare_deepspeed_cmd_env(args)[1])
    )
    launch.launch_command(launch.launch_command_parser().parse_args(words))
    ours = parse(["accelerate", "launch", *words]).environ
    ours.pop("PYTHONPATH", None)
    assert len(ours) > 5
    assert ours == {name: real[name] for name in ours}


def test_the_files_that_a_command_depends_on(parse, tmp_path):
    names = ["run.sh", "vars.sh", "pkg/train.py", "a.json", "b.yaml"]
    for name in names:
        program(tmp_path / name)
    (tmp_path / "run.sh").write_text(". vars.sh\npython -m pkg.train --config=a.json b.yaml missing.yaml")
    assert sorted(parse("bash run.sh").files()) == sorted(str(tmp_path / name) for name in names)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ([], "is empty"),
        (["python", "a\0"], "NUL"),
        ("torchrun --nproc-per-node many t.py", "--nproc-per-node: expected a whole number"),
        ("torchrun --nproc-per-node", "needs a value"),
        ("nohup", "not followed by a command"),
        ("accelerate launch --config_file gone.yaml t.py", "gone.yaml: cannot be read"),
        ("bash gone.sh", "gone.sh: cannot be read"),
        (["bash", "-c", "python 't.py"], "never closed"),
        ("nohup " * 40 + "python", "more than 32"),
    ],
)
def test_bad_commands(parse, line, problem):
    with pytest.raises(InputError, match=problem):
        parse(line)


@pytest.mark.parametrize("words", ["--batch-size 8", "--batch_size=8", "batch_size=8", "--batch-size 2 +batch_size=8"])
def test_flags_in_each_spelling(words):
    arguments = ["--fast", *words.split(), "--lr", "-1"]
    assert find_flag(arguments, ["--batch-size"]) == "8"
    assert " ".join(set_flag(arguments, ["--batch-size"], 3)) == " ".join(arguments).replace("8", "3")


def test_a_described_job_is_checked_against_its_command():
    def warnings(line, **keys):
        return " | ".join(contradictions(Job(model="m", command=tuple(line.split()), **keys)))

    assert warnings("torchrun --nproc-per-node 2 t.py -b 8 --bf16", gpus=2, batch_size=8, precision="amp-bf16") == ""
    assert "starts 8 processes on each node, but the job has `gpus: 1`" in warnings("torchrun --nproc-per-node=8 t.py")
    assert "`batch_size: 8`, but its command has --per_device_train_batch_size 64" in warnings(
        "python t.py --per_device_train_batch_size 64 --eval_batch_size 8", batch_size=8
    )
    assert "--mixed_precision fp16" in warnings("python t.py --mixed_precision fp16", precision="fp32")
    assert "deepspeed ignores CUDA_VISIBLE_DEVICES" in warnings("deepspeed --num_gpus 1 t.py")
    assert warnings("torchrun --nproc-per-node") == ""
