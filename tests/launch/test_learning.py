"""A run's measured outcome corrects later preflights."""

import json
import signal
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuprobe import api
from gpuprobe.job.load import load_job
from gpuprobe.launch.identity import command_digest
from tests.launch.stage import GIB, OUT_OF_MEMORY, PUPPET, one_line, outcomes
from tests.support import gpuprobe

CRASH = f"echo '{OUT_OF_MEMORY}' >&2; exit 1"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


def preflight(command=PUPPET):
    return json.loads(gpuprobe("preflight", "job.yaml", "--json", "--", *command).stdout)


def need(*settings, command=PUPPET, gpu=None):
    job = replace(load_job("job.yaml", settings), command=tuple(command) or None)
    return api.preflight(job, gpu=gpu, backends=["nvml"], timeout=120).estimate.required_bytes / GIB


def notes(verdict):
    return " ".join(note for note in verdict["estimate"]["assumptions"] if note.startswith("history:"))


@pytest.fixture
def estimated(stage):
    """Makes job.yaml a model to size, and gives its need in GiB."""
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("job.yaml").write_text("name: train\nmodel: config.json\nbatch_size: 1\nseq_len: 128\n")
    gib = need()
    assert 15 < gib < 40
    return gib


def test_a_finished_run_turns_a_rejection_into_a_fit(stage, estimated):
    crowded = {stage.bystander(): 68}
    stage.hold(crowded)
    assert preflight()["verdict"] == "rejected"
    stage.hold({})
    assert f"peak 10.00 GiB, estimated {estimated:.2f} GiB" in stage.measured(10)
    stage.hold(crowded)
    verdict = preflight()
    assert (verdict["verdict"], verdict["estimate"]["required_bytes"]) == ("fits", 11 * GIB)
    assert sum(verdict["estimate"]["breakdown"].values()) == 11 * GIB
    assert "finished on this kind of card with a peak of 10.00 GiB" in notes(verdict)
    assert "leased 11.00 GiB" in stage.start().finish()


def test_running_out_of_memory_turns_a_fit_into_a_rejection(stage):
    crowded = {stage.bystander(): 40}
    stage.hold(crowded)
    assert preflight()["verdict"] == "fits"
    assert "it ran out of memory" in stage.measured(39, beside=crowded, ending=CRASH)
    stage.hold(crowded)
    verdict = preflight()
    assert verdict["verdict"] == "rejected"
    assert "ran out of memory on this kind of card with 40.00 GiB to use" in notes(verdict)
    assert "ran out of memory" in one_line(gpuprobe("preflight", "job.yaml").stdout)
    assert need(command=["python", "other.py"]) == 30
    stage.hold({})
    assert (preflight()["verdict"], need()) == ("fits", pytest.approx(40, abs=0.01))
    assert gpuprobe("history", "job.yaml", "--forget").stdout == "Forgot 1 run.\n"
    assert need() == 30


def test_a_plan_counts_a_run_that_ran_out_of_memory(stage):
    job = replace(load_job("job.yaml"), command=tuple(PUPPET))
    assert api.plan(job, gpu="A100-80GB").cards[0].min_gpus == 1
    stage.measured(79, ending=CRASH)
    plan = api.plan(job, gpu=["A100-80GB", "H200"])
    assert [card.min_gpus for card in plan.cards] == [None, 1]
    assert "run out of memory on A100-80GB" in plan.warnings[0]


def test_a_neighbour_that_no_sample_saw_does_not_condemn_the_whole_card(stage):
    crowded_out = OUT_OF_MEMORY.replace("79.00", "10.00").replace("78.00", "9.00")
    stage.measured(10, ending=f"echo '{crowded_out}' >&2; exit 1")
    assert "with 10.00 GiB to use" in notes(preflight())
    assert need() == 30


def test_a_lesson_is_for_the_same_job_command_and_kind_of_card(stage, estimated):
    command = [*PUPPET, "train.py"]
    Path("train.py").write_text("BATCH = 1")
    stage.measured(10, command=command)
    assert need(command=command) == need(gpu="A100-80GB", command=command) == 11
    assert need(gpu="H100", command=command) > 15
    assert need("batch_size=2", command=command) >= estimated
    assert need() == need(command=[]) == estimated
    stage.rig.set(0, name="NVIDIA H100 80GB HBM3")
    assert not notes(preflight(command=command))
    stage.rig.set(0, name="NVIDIA A100-SXM4-80GB")
    Path("train.py").write_text("BATCH = 64")
    assert need(command=command) == estimated


def test_history_never_lowers_a_declared_memory_and_use_is_not_need(stage):
    stage.measured(10)
    assert need() == 30
    stage.measured(70)
    stage.hold({stage.bystander(): 40})
    verdict = preflight()
    assert (verdict["verdict"], verdict["tight"], verdict["estimate"]["required_bytes"]) == ("fits", True, 30 * GIB)
    assert "peak of 70.00 GiB" in notes(verdict)


def test_runs_that_prove_nothing_teach_nothing(stage, estimated):
    stage.measured(5, ending="exit 1")
    stage.measured(5, ending=f"echo '{OUT_OF_MEMORY}'; exit 0")
    stage.measured(5, ending="kill -9 $$")

    graceful = stage.start()
    assert graceful.ask("trap 'exit 0' USR1; echo armed") == "armed"
    stage.hold({graceful.job: 5})
    graceful.be_sampled()
    graceful.send_signal(signal.SIGUSR1)
    assert graceful.wait() == 0

    elsewhere = stage.start()
    stage.hold({stage.bystander(): 5})
    elsewhere.be_sampled()
    assert "no GPU memory was traced" in elsewhere.finish(CRASH)

    assert outcomes() == ["failed", "failed", "cut_short", "cut_short", "untraced"]
    verdict = preflight()
    assert not notes(verdict)
    assert verdict["estimate"]["required_bytes"] == estimated * GIB


def test_a_job_that_is_traced_only_in_part_teaches_nothing(stage):
    run = stage.start()
    stage.hold({run.job: 1, stage.bystander(): 25})
    run.be_sampled()
    stage.hold({})
    assert "other memory came and went with it" in run.finish()
    assert outcomes() == ["untraced"]


def test_the_peak_is_the_process_trees_at_its_highest(stage):
    run = stage.start()
    worker, neighbour = int(run.ask("sleep 600 & echo $!")), stage.bystander()
    for own in (2, 20, 3):
        stage.hold({run.job: 1, worker: own, neighbour: 40})
        run.be_sampled()
    assert "peak 21.00 GiB" in run.finish(f"kill {worker}; wait")
    assert outcomes() == ["finished"]


def test_a_need_is_never_lowered_below_a_peak_that_the_job_reached(stage, estimated):
    stage.measured(14, ending="kill -TERM $$")
    stage.measured(5)
    assert outcomes() == ["cut_short", "finished"]
    assert need() == pytest.approx(14 * 1.1)
    stage.measured(38, command=[*PUPPET, "--longer"], ending="exit 1")
    assert need() == estimated
    assert "another run reached 38.00 GiB" in notes(preflight())


def test_a_need_is_not_lowered_once_a_file_that_the_script_mentions_has_changed(stage, estimated):
    command = [*PUPPET, "train.py", "@more"]
    Path("train.py").write_text("open('conf/model.json'); open('metrics.json', 'w')")
    Path("conf").mkdir()
    for name in ("conf/model.json", "more"):
        Path(name).write_text("1")
        stage.measured(10, command=command, ending="echo 1 > metrics.json; exit")
        assert need(command=command) == 11
        Path(name).write_text("64")
        assert need(command=command) == estimated


def test_a_traceback_behind_a_status_of_0_is_a_failure(stage, estimated):
    stage.measured(5, ending="(echo 'Traceback (most recent call last):'; echo 'MyError: no'; false) 2>&1 | cat; exit")
    assert (outcomes(), need()) == (["failed"], estimated)


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("./train.py | cat", "untraced"),
        ("./train.py || true", "untraced"),
        ("./train.py; echo done >&2", "untraced"),
        ("set -eo pipefail; ./train.py | cat; echo done >&2", "finished"),
        ("cd . && ./train.py && true", "finished"),
    ],
)
def test_a_status_of_0_counts_only_if_the_shell_would_have_passed_on_a_failure(stage, line, outcome):
    Path("train.py").write_text(f"#!{sys.executable}\nimport os\nprint(os.getpid(), flush=True)\ninput()\n")
    Path("train.py").chmod(0o755)
    Path("go.sh").write_text(line.replace("; ", "\n") + "\n")
    stage.measured(5, command=["bash", "go.sh"])
    assert outcomes() == [outcome]


@pytest.mark.parametrize(
    ("command", "edited"),
    [
        (["bash", "-c", "python train.py --fast | tee log"], "train.py"),
        (["python", "-m", "package.train"], "package/train.py"),
        (["python", "-m", "package.train"], "package/model.py"),
        (["python", "train.py", "--config", "args.json"], "args.json"),
        (["python", "train.py", "--data=samples.jsonl"], "samples.jsonl"),
        (["python", "train.py"], "package/model.py"),
        (["python", "train.py"], "settings.yaml"),
        (["sh", "go"], "train.py"),
    ],
)
def test_an_edit_to_anything_that_the_command_reads_makes_it_another_program(tmp_path, monkeypatch, command, edited):
    monkeypatch.chdir(tmp_path)
    Path("package").mkdir()
    files = {
        "train.py": "import os, package.model\nopen('settings.yaml')\nos.environ.get('BATCH')\n",
        "package/train.py": "from . import model\nimport train\n",
        "go": "python train.py\n",
    }
    for name in (*files, "package/model.py", "args.json", "samples.jsonl", "settings.yaml", "log", "other.py"):
        Path(name).write_text(files.get(name, "1\n"))
    before = command_digest(command)
    Path("log").write_text("what the last run printed")
    Path("other.py").write_text("2")
    assert command_digest(command) == before
    Path(edited).write_text(Path(edited).read_text() + "22\n")
    after = command_digest(command)
    monkeypatch.setenv("BATCH", "64")
    assert len({before, after, command_digest(command)}) == 3
