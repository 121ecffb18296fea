"""Shell scripts are read without being run. bash itself says what each would have started."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprobe.errors import InputError
from gpuprobe.job.command import parse_command

SHOW = (
    "import json, os, sys; json.dump([sys.argv[1:], os.getcwd(), os.environ.get('SEEN')], open(os.environ['OUT'], 'w'))"
)
SCRIPTS = {
    "variables": """
        set -euo pipefail
        BS=${BS:-32}; NAME="a b"; : "${LR:=1e-3}"; EMPTY=
        export SEEN=$NAME-${1:-none}
        python t.py --bs $((BS * 2 / 3)) --lr=$LR "$NAME" $NAME $EMPTY "$EMPTY" '$NAME' \\$x ~/d ${NAME:+set} ${#NAME}
    """,
    "continuations": """
        cd "$(dirname "${BASH_SOURCE[0]}")/sub" || exit 1
        SEEN=1 nohup python t.py \\
            --a 1 \\
            "$@" > log 2>&1 &  # A comment with a ' in it.
        wait; echo done | tee -a log
    """,
    "arrays": """
        ARGS=(
            --a 1  # The first's.
            --b "x y"
        )
        ARGS+=(--c)
        python t.py "${ARGS[@]}" ${ARGS[1]} ${#ARGS[@]} "${@:2}" "$*"
    """,
    "branches": """
        while [[ $# -gt 0 ]]; do
            case "$1" in
                -s|--size) SIZE="$2"; shift 2 ;;
                *) shift ;;
            esac
        done
        if [ -z "$SIZE" ]; then echo usage; exit 1
        elif [[ $SIZE == l* && -d sub ]]; then BS=8
        else BS=64
        fi
        [ -f nothing ] && BS=1
        (( BS > 4 )) && MORE=--more
        python t.py --bs $BS $MORE
    """,
    "functions": """
        source ./vars.sh
        train() { local rate=$1
            python t.py --rate "$rate" --model ${MODEL##*/} ${MODEL%/*} ${MODEL/org/x} ${MODEL:1:2}; }
        cat > notes <<END
python wrong.py it's
END
        for rate in 1 2; do train $rate; done
    """,
    "strings": """
        ROOT=`pwd`; HERE=$(cd sub && pwd)
        CMD="python t.py --root $ROOT \\
             --here $(basename $HERE)"
        (cd sub; export SEEN=inner)
        eval $CMD *.sh
    """,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    for path in ("t.py", "sub/t.py"):
        (tmp_path / path).write_text(SHOW)
    (tmp_path / "vars.sh").write_text("MODEL=org/name\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setenv("OUT", str(tmp_path / "out.json"))
    return tmp_path


def really(words, folder):
    subprocess.run(words, check=True, capture_output=True)
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gives_what_bash_gives(folder, name):
    words = ["bash", "run.sh", "--size", "large", "two words"]
    (folder / "run.sh").write_text(SCRIPTS[name])
    expected = really(words, folder)
    command = parse_command(words)
    assert [list(command.arguments), command.folder, command.environ.get("SEEN")] == expected
    (folder / "run.sh").write_bytes(b"\xef\xbb\xbf" + SCRIPTS[name].replace("\n", "\r\n").encode())
    assert parse_command(words).arguments == command.arguments
    assert really(command.rebuild(arguments=["--other"]), folder) == [["--other"], *expected[1:]]


def test_arguments_that_a_script_hands_on_are_changed_in_place(folder):
    (folder / "run.sh").write_text('python t.py --lr 1 "$@"')
    command = parse_command(["bash", "run.sh", "-b", "8"])
    assert command.rebuild(arguments=["--lr", "1", "-b", "4"]) == ("bash", "run.sh", "-b", "4")


def test_an_sbatch_script(folder):
    (folder / "env/bin").mkdir(parents=True)
    (folder / "env/bin/activate").touch()
    (folder / "env/bin/python").symlink_to(sys.executable)
    (folder / "job.sbatch").write_text(
        """#!/bin/bash
#SBATCH --job-name="my run" --nodes=2
#SBATCH --gres=gpu:a100:4  # A whole node.
##SBATCH --nodes=9
module load cuda
#SBATCH --nodes=7
source env/bin/activate
pip install -e .
python prepare.py
HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
srun python -m torch.distributed.run --nnodes $SLURM_NNODES --nproc_per_node $(nvidia-smi -L | wc -l) \\
    --rdzv_endpoint $HEAD:29500 t.py --out runs/$(git describe)
python -c 'print("done")'
"""
    )
    for words in (["sbatch", "job.sbatch"], ["bash", "job.sbatch"], ["job.sbatch"]):
        command = parse_command(words)
        assert (command.target, command.gpus, command.nodes) == ("t.py", 4, 2)
    assert (command.python, command.source.line) == (str(folder / "env/bin/python"), 11)
    assert [each.target for each in command.earlier] == ["prepare.py"]
    assert "`module load cuda` was not run" in command.notes
    assert "runs/" in command.notes[-1]
    assert parse_command(["sbatch", "-N", "3", "job.sbatch"]).nodes == 3
    spread = command.rebuild(gpus=8, nodes=1)
    assert {"--gres=gpu:a100:8", "--nodes=1"} <= set(spread)
    assert (parse_command(spread).gpus, parse_command(spread).nodes) == (8, 1)


def test_a_job_in_a_container_is_not_mistaken_for_an_earlier_command(folder):
    (folder / "run.sh").write_text("python t.py\napptainer exec --nv a.sif python train.py\necho python train.py ended")
    assert parse_command(["bash", "run.sh"]).name == "apptainer"


def test_a_script_with_no_python_is_just_a_program(folder):
    (folder / "run.sh").write_text("rm -rf sub\n./simulate --fast")
    command = parse_command(["bash", "run.sh"])
    assert (command.kind, command.python) == ("program", None)
    assert (folder / "sub").exists()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\npython 't.py", r"run.sh:2: a ' is never closed"),
        ("if true; then\npython t.py", r"run.sh:2: not valid shell"),
        ("#SBATCH -N lots\n", r"run.sh:1: --nodes: expected a whole number"),
        (
            "\n\ntorchrun --nproc-per-node $(cat n) t.py",
            r"run.sh:3: --nproc-per-node: .* known only when the script runs",
        ),
        ("python t.py ${DATA:?}", "DATA is not set"),
        ("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 30, "expands to"),
        ("f() { f; f; }; f", "too deeply|too many"),
        ("source run.sh", "too deeply|too many"),
        ("bash run.sh\nbash run.sh", "too many to follow|inside each other"),
        ("(" * 5000, "too deeply|never closed"),
    ],
    ids=range(10),
)
def test_bad_scripts(folder, text, problem):
    (folder / "run.sh").write_text(text)
    with pytest.raises(InputError, match=problem):
        parse_command(["bash", "run.sh"])


PIECES = [
    *" \n;&|()<>'\"`\\$#{}[]=*:-/1a",
    "python t.py",
    "if ",
    "then ",
    "fi",
    "for ",
    "do ",
    "done",
    "case ",
    " in ",
    "esac",
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        command = parse_command(["bash", "-c", text], folder="/nonexistent", environ={})
    except InputError:
        return
    assert command.rebuild() == ("bash", "-c", text)
