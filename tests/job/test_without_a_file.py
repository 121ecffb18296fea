"""A command, or a model, stands in the job file's place."""

import json

import pytest

from gpuprobe.errors import InputError
from gpuprobe.job.load import declared_job, job_from_command, load_job


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/train.yaml").write_text("memory: 1GiB")
    (tmp_path / "job.yaml").write_text("headroom: 1GiB")


def test_a_command_is_a_job(tmp_path):
    job = job_from_command(["python", "caf\udce9.py", "010", ""], ["gpus=2"])
    assert (job.is_command, job.command, job.gpus) == (True, ("python", "caf\udce9.py", "010", ""), 2)
    assert (job.file, job.folder) == (None, str(tmp_path))


def test_a_declared_need_keeps_the_command_from_being_sized():
    assert not job_from_command(["python", "train.py"], ["memory=2GiB"]).is_command


def test_a_command_completes_a_job_file():
    job = load_job("job.yaml", command=["python", "train.py"])
    assert (job.is_command, job.headroom.size) == (True, 2**30)


def test_a_command_beside_training_files_is_not_sized(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    with pytest.raises(InputError, match="names a model"):
        job_from_command(["python", "train.py"], ["from=ds.json"])


def test_the_daemon_sizes_no_command():
    with pytest.raises(InputError, match="declared figures only"):
        declared_job(b'{"command": ["python", "train.py"]}')


@pytest.mark.parametrize(
    "name",
    ["Qwen/Qwen3-8B", "Qwen/Qwen2.5-0.5B", "mistralai/Mistral-7B-v0.1", "a/b@v2", "gpt2", "hf.co/a/b", "net.py:build"],
)
def test_an_id_is_a_model(name):
    job = load_job(name, ["batch_size=2"])
    assert (job.model, job.batch_size, job.file) == (name, 2, None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", json.dumps({"model_type": "llama", "max_length": 20, "bf16": True})),
        ("keras.json", json.dumps({"class_name": "Sequential", "config": {}})),
        ("net-symbol.json", json.dumps({"nodes": [], "arg_nodes": []})),
        ("net.prototxt", 'name: "net"\nlayer { }'),
        ("yolo.cfg", "[net]\nbatch=1"),
        ("model.GGUF", ""),
        ("sha256-1234", "GGUF\3\0\0\0"),
    ],
)
def test_a_model_file_is_a_model(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert load_job(name).model == str(tmp_path / name)


def test_a_folder_is_a_model(tmp_path):
    assert load_job("jobs/").model == str(tmp_path / "jobs")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", {"model": "m", "model_args": {"model_type": "llama"}}),
        ("a.json", {"base_model": "m", "model_type": "LlamaForCausalLM"}),
        ("a.cfg", {"model": "m"}),
    ],
)
def test_a_job_that_resembles_a_model_file_is_a_job(tmp_path, name, content):
    (tmp_path / name).write_text(json.dumps(content))
    assert load_job(name).model == "m"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("job.yml", "'job.yaml'"),
        ("job", "'job.yaml'"),
        ("jbo.yaml", "'job.yaml'"),
        ("jobs/train", "'train.yaml'"),
        ("jobs/trian.yaml", "'train.yaml'"),
        ("josb/train.yaml", ""),
        ("josb/train.ymal", ""),
        ("missing.gguf", ""),
    ],
)
def test_a_mistyped_file_name_is_an_error(name, hint):
    with pytest.raises(InputError, match=f"No such file.*{hint}") as caught:
        load_job(name, ["batch_size=2"])
    assert caught.value.file == name
