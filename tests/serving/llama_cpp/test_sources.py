"""Models that a command names without a path: on the hub, in a cache, or in Ollama's store."""

import json
import os

import pytest

from gpuprobe.errors import InputError
from gpuprobe.units import MIB
from tests.hub.conftest import hub  # noqa: F401
from tests.serving.llama_cpp.models import F16, F32, describe, write, write_model, write_projector
from tests.serving.llama_cpp.support import notes, preflight, serving


@pytest.fixture
def repository(hub, tmp_path):  # noqa: F811
    """A hub with a model of one layer, a split one of two, and two projectors."""
    metadata, tensors = describe(block_count=2)
    parts = [dict(list(tensors.items())[:9]), dict(list(tensors.items())[9:])]
    hub.models["acme/tiny-GGUF"] = {
        name: path.read_bytes()
        for name, path in {
            "Q8_0/tiny-Q8_0-00001-of-00002.gguf": write(tmp_path / "a", metadata | {"split.count": 2}, parts[0]),
            "Q8_0/tiny-Q8_0-00002-of-00002.gguf": write(tmp_path / "b", {"split.count": 2}, parts[1]),
            "mmproj-F32.gguf": write(tmp_path / "c", {}, {"v.w": ((1024, 256), F32)}, "clip"),
            "mmproj-F16.gguf": write(tmp_path / "d", {}, {"v.w": ((1024, 256), F16)}, "clip"),
            "tiny-Q4_K_M.gguf": write_model(tmp_path / "one.gguf", block_count=1),
        }.items()
    }
    return hub


def test_a_hub_model_is_read_by_range_requests(repository, tmp_path):
    one = serving(f"llama-server -m {tmp_path}/one.gguf")
    assert serving("llama-server -hf acme/tiny-GGUF --no-mmproj") == one
    assert serving("llama-server -hf acme/tiny-GGUF").weights_bytes == one.weights_bytes + MIB // 2
    assert serving("llama-server -hf acme/tiny-GGUF:q8_0").kv_cache_bytes == 2 * one.kv_cache_bytes
    assert serving("llama-server -hf acme/tiny-GGUF -hff tiny-Q4_K_M.gguf --no-mmproj") == one
    assert not list((tmp_path / "hf").rglob("*.gguf"))
    with pytest.raises(InputError, match=r"no GGUF file for Q2_K; it has .*tiny-Q4_K_M\.gguf"):
        preflight("llama-server -hf acme/tiny-GGUF:Q2_K")


@pytest.mark.parametrize(
    "place", ["acme_tiny-GGUF_tiny-Q4_K_M.gguf", "models--acme--tiny-GGUF/snapshots/main/tiny-Q4_K_M.gguf"]
)
def test_a_cached_model_needs_no_hub(hub, model, tmp_path, place):  # noqa: F811
    link = tmp_path / "own" / place
    link.parent.mkdir(parents=True)
    link.symlink_to(model())
    line = f"LLAMA_CACHE={tmp_path}/own llama-server -hf acme/tiny-GGUF"
    assert serving(line) == serving(f"llama-server -m {model()}")
    assert preflight(f"{line}:Q8_0 --offline").verdict == "unknown"
    assert hub.asked == []


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Puts a model in an Ollama store, from the paths of its layers by kind."""
    store = tmp_path / "ollama"
    (store / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def pull(name, **layers):
        manifest = store / "manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        entries = []
        for kind, path in layers.items():
            digest = f"{len(os.listdir(store / 'blobs')):064x}"
            (store / "blobs" / f"sha256-{digest}").symlink_to(path)
            entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest.write_text(json.dumps({"layers": entries}))
        return manifest

    return pull


def test_ollama_says_what_share_goes_to_the_gpu(pull, model):
    pull("registry.ollama.ai/library/tiny/latest", model=model())
    whole = preflight("ollama run --keepalive 5m Tiny 'a prompt'")
    assert (whole.verdict, whole.estimate.serving.engine) == ("fits", "ollama")
    assert "100% of the model goes to the GPU" in notes(whole)
    partial = preflight("ollama run tiny", gpu="T4", free="1.4GiB")
    assert partial.verdict == "fits"
    assert 0 < partial.estimate.serving.weights_bytes < whole.estimate.serving.weights_bytes
    assert "% of the model goes to the GPU; the rest will run on the CPU" in "".join(partial.warnings)


def test_ollamas_context_comes_from_the_model_its_variables_or_the_card(pull, model, tmp_path):
    (tmp_path / "params").write_text('{"num_ctx": 2048, "stop": ["x"]}')
    pull("registry.ollama.ai/library/tiny/1b", model=model())
    pull("hf.co/acme/tiny/Q4_K_M", model=model(), params=tmp_path / "params", projector=write_projector(tmp_path / "p"))
    assert [serving("ollama run tiny:1b", gpu=card).kv_cache_tokens for card in ("T4", "H100")] == [4096, 32768]
    variables = "OLLAMA_CONTEXT_LENGTH=8192 OLLAMA_NUM_PARALLEL=2"
    assert serving(f"{variables} ollama run tiny:1b").kv_cache_tokens == 16384
    verdict = preflight(f"{variables} ollama run hf.co/acme/tiny:q4_k_m")
    assert verdict.estimate.serving.kv_cache_tokens == 4096
    assert verdict.estimate.breakdown["projector"] > 27 * 1152 * 4304 * 2


def test_an_ollama_model_that_is_missing_or_damaged_is_named(pull):
    assert "ollama pull absent" in preflight("ollama run absent").reasons[0].message
    pull("registry.ollama.ai/library/bad/latest").write_text('{"layers": [{"digest": "../../x"}]}')
    with pytest.raises(InputError, match="a layer has no digest"):
        preflight("ollama run bad")


def test_ollamas_parameters_are_numbers(pull, model, tmp_path):
    def tokens(context):
        (tmp_path / "params").write_text(json.dumps({"num_ctx": context}))
        pull("registry.ollama.ai/library/tiny/latest", model=model(), params=tmp_path / "params")
        return preflight("ollama run tiny").estimate.serving.kv_cache_tokens

    assert tokens(8192.0) == 8192
    with pytest.raises(InputError, match="num_ctx: is not a whole number"):
        tokens("lots")
