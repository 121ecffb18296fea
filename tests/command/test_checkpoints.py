"""Checkpoints load hollow, and models that are not downloaded are sized without their weights."""

import json

import pytest

from gpuprobe.errors import CannotTellError
from gpuprobe.units import GIB, MIB
from tests.hub.server import loopback_hub, safetensors_bytes, write_safetensors

FILES = """
import copy, os, pickle, resource, shutil, torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

def gpu_bytes(load):
    before = torch.cuda.memory_allocated()
    kept = load()
    return torch.cuda.memory_allocated() - before

real = torch.load("real.pt")
assert (real["step"], real["tokens"][-1].item(), real["weight"].device.type) == (7, 9999, "cpu")
assert gpu_bytes(lambda: torch.load("real.pt", map_location="cuda")["weight"]) == 4 * 2**20
assert gpu_bytes(lambda: torch.load("real.pt", map_location=lambda each, _: each.cuda(0))["weight"]) == 4 * 2**20
assert gpu_bytes(lambda: load_file("large.safetensors", device="cuda")) == 16 * 2**30
with safe_open("large.safetensors", "pt", device=0) as file:
    assert gpu_bytes(lambda: file.get_slice("weight")[:1024]) == 2**27

model = torch.nn.Linear(2**15, 2**16, bias=False, device="cuda")
os.makedirs("out/1")
torch.save({"model": model.state_dict(), "best": torch.tensor(0.5)}, "out/1/last.pt")
shutil.copy("out/1/last.pt", "out/best.pt")
save_file({**model.state_dict(), "step": torch.tensor([3])}, "out/model.safetensors", {"format": "pt"})
assert len(pickle.dumps(model)) + sum(os.path.getsize("out/" + name) for name in os.listdir("out")) < 2**20
assert torch.load("out/best.pt", map_location="cpu", mmap=True)["best"].item() == 0.5
assert gpu_bytes(lambda: torch.load("out/best.pt")["model"]) == 8 * 2**30
assert load_file("out/model.safetensors")["step"].tolist() == [3]

weights = torch.hub.load_state_dict_from_url("http://127.0.0.1:9/weights.pth")
model.load_state_dict({name.removeprefix("module."): each for name, each in weights["model"].items()})
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20
"""
LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 1024, "intermediate_size": 2048,
    "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 4096, "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}  # fmt: skip
PARAMETERS = 4096 * 1024 + 4 * 1024**2 + 3 * 2048 * 1024 + 3 * 1024
PRETRAINED = """
import sys, torch
from huggingface_hub import create_repo, hf_hub_download, upload_folder
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

for name in sys.argv[1:]:
    before = torch.cuda.memory_allocated()
    model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda")
    print("loaded", model.name_or_path, model.dtype, round((torch.cuda.memory_allocated() - before) / 2**20))
    model.save_pretrained("out")
    del model
assert load_file(hf_hub_download("team/headers", "extra.safetensors"))["table"].shape == (1024, 1024)
upload_folder(repo_id=create_repo("result").repo_id, folder_path="out")
AutoModelForCausalLM.from_pretrained("quantized")
"""


def test_files_are_read_from_their_headers_and_written_without_data(dry_run, folder):
    import torch

    torch.save({"step": 7, "tokens": torch.arange(10000), "weight": torch.ones(1024, 1024)}, "real.pt")
    write_safetensors("large.safetensors", {"weight": ("BF16", (2**17, 2**16))})
    estimate, _ = dry_run(FILES)
    assert estimate.tensor_peak_bytes == pytest.approx(16 * GIB, abs=MIB)
    assert "weights.pth is not downloaded" in " ".join(estimate.assumptions)
    assert not (folder / "out").exists()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with loopback_hub(tmp_path / "hf") as server:
        for name, value in server.environ.items():
            monkeypatch.setenv(name, value)
        yield server


def test_models_that_are_not_downloaded(dry_run, folder, hub, tmp_path):
    config = json.dumps(LLAMA).encode()
    for name in ("config-only", "pointers", "quantized"):
        (folder / name).mkdir()
        (folder / name / "config.json").write_bytes(config)
    (folder / "pointers/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "quantized/config.json").write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "aqlm"}}))
    # Its config names no type, so only the header can say that the weights are fp16.
    hub.models["team/headers"] = {
        "config.json": json.dumps(LLAMA | {"torch_dtype": None}).encode(),
        "model.safetensors": safetensors_bytes({"model.embed_tokens.weight": ("F16", (4096, 1024))}),
        "extra.safetensors": safetensors_bytes({"table": ("F32", (1024, 1024))}),
    }
    hub.models["team/pickled"] = {"config.json": config, "pytorch_model.bin": bytes(2 * MIB)}
    types = {"config-only": "bfloat16", "pointers": "bfloat16", "team/headers": "float16", "team/pickled": "bfloat16"}
    estimate, output = dry_run(PRETRAINED, f"python train.py {' '.join(types)}", may_stop=True)
    size = round(2 * PARAMETERS / MIB)
    loaded = [line[line.index("loaded ") :] for line in output if "loaded " in line and "torch." in line]
    assert loaded == [f"loaded {name} torch.{dtype} {size}" for name, dtype in types.items()]
    assert "aqlm weights are not here" in " ".join(estimate.unmodelled)
    downloaded = {path.rpartition("/")[2] for method, path, part in hub.asked if method == "GET" and not part}
    assert not {name for name in downloaded if name.endswith((".safetensors", ".bin"))}
    assert not list((tmp_path / "hf").rglob("*.json"))


def test_a_gated_model_says_what_to_do(dry_run, hub):
    hub.models["team/gated"], hub.token = {"config.json": b"{}"}, "secret"
    with pytest.raises(CannotTellError, match=r"team/gated is gated: .* set HF_TOKEN"):
        dry_run("import huggingface_hub; huggingface_hub.hf_hub_download('team/gated', 'config.json')")
