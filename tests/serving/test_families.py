"""The families' parameters and layer kinds, against the real transformers on the meta device."""

import json

import pytest

from gpuprobe.estimator.serving.model.families import FAMILIES
from gpuprobe.estimator.serving.model.load import Source, load_model
from gpuprobe.job.spec import Job

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Their code lives in their own repositories, or their default config cannot be built.
NOT_BUILT = {"dots1", "hunyuan_v1_dense", "hunyuan_v1_moe", "lfm2_moe", "ministral", "nemotron"}
# Their language models are built under these names, and their wrappers among the multimodal ones.
TEXT = {name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "llama4", "qwen3_5", "qwen3_5_moe")}
# Small parts of these are approximate: a masked-word head, Gemma 3n's extra residual streams, and norms and biases.
ROUGH = {"bert", "roberta", "xlm-roberta", "gemma3n", "laguna", "lfm3", "mimo_v2_flash", "olmo_hybrid"}
MULTIMODAL = ["gemma3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "mllama"]
CAUSAL = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def compare(tmp_path, name, builder):
    """Our description of the family's default config, and the real model's parameters."""
    config = transformers.AutoConfig.for_model(name)
    (path := tmp_path / "model.json").write_text(config.to_json_string(use_diff=False))
    with torch.device("meta"):
        real = builder.from_config(config)
    return load_model(Source(name=str(path), path=str(path), environ={}), Job()), real.num_parameters()


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() & CAUSAL.keys() - NOT_BUILT - {"mllama"}))
def test_parameters(tmp_path, name):
    text = "gemma3n_text" if name == "gemma3n" else TEXT.get(name, name)
    model, parameters = compare(tmp_path, text, transformers.AutoModelForCausalLM)
    assert model.parameters == pytest.approx(parameters, rel=0.006 if name in ROUGH else 2e-5)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_parameters_with_a_vision_tower(tmp_path, name):
    model, parameters = compare(tmp_path, name, transformers.AutoModelForImageTextToText)
    assert model.parameters == pytest.approx(parameters, rel=0.003)


@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3_text", "cohere2", "exaone4", "gpt_oss", "llama4_text", "qwen3_next"]
)
def test_the_kinds_of_layer_in_a_config_that_does_not_list_them(tmp_path, name):
    fields = transformers.AutoConfig.for_model(name).to_dict()
    kinds = {"full": "full", "sliding": "windowed", "chunked": "chunked", "linear": "recurrent"}
    expected = [kinds[kind.removesuffix("_attention")] for kind in fields.pop("layer_types")]
    (path := tmp_path / "model.json").write_text(json.dumps(fields))
    model = load_model(Source(name=str(path), path=str(path), environ={}), Job())
    assert [cache.kind for cache in model.decoder.caches] == expected
