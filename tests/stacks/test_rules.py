"""The rules that can be reached with torch and transformers alone."""

import json
import subprocess
import sysconfig
from importlib.util import find_spec

import pytest

from gpuprobe.units import MIB

_EXTENSION = """
#include <Python.h>
static PyObject *scan(PyObject *module, PyObject *tensor) { return PyLong_FromLong(7); }
static PyMethodDef functions[] = {{"scan", scan, METH_O}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "scan_cuda", 0, -1, functions};
PyMODINIT_FUNC PyInit_scan_cuda(void) { return PyModule_Create(&definition); }
"""
_SIZES = {"hidden_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8}
_SIZES |= {"head_dim": 128, "intermediate_size": 4096, "vocab_size": 64, "dtype": "bfloat16"}


def test_an_extension_without_a_rule_is_named(dry, tmp_path):
    build = ["gcc", "-shared", "-fPIC", f"-I{sysconfig.get_paths()['include']}", "-xc", "-", "-o"]
    subprocess.run([*build, "libc10_cuda.so"], input="", cwd=tmp_path, check=True, text=True)
    linking = ["-L.", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lc10_cuda"]
    subprocess.run([*build, "scan_cuda.so", *linking], input=_EXTENSION, cwd=tmp_path, check=True, text=True)
    script = """
        import scan_cuda
        print(scan_cuda.scan(torch.ones(4)))
        try:
            scan_cuda.scan(torch.ones(4).cuda())
        except Exception:
            print("fell back")
    """
    result = dry(script, fails=True)
    assert result.printed == ["7"]
    assert "scan_cuda.scan" in result.failure.problem


def test_gpu_code_is_not_compiled(dry):
    script = """
        from torch.utils.cpp_extension import load
        load("wkv", ["missing.cpp", "missing.cu"]).forward(torch.ones(4).cuda())
    """
    assert "wkv.forward" in dry(script, fails=True).failure.problem


def test_a_python_operators_temporaries_count(measure):
    measured = measure("""
        @torch.library.custom_op("own::widened_sum", mutates_args=(), device_types="cuda")
        def widened_sum(source: torch.Tensor) -> torch.Tensor:
            return torch.empty(4, *source.shape, device=source.device).sum(0)

        widened_sum.register_fake(torch.empty_like)
        source = torch.randn(1024, 1024).cuda()
        with memory("call"):
            output = widened_sum(source)
    """).measured
    assert measured["call"] == {"kept": 4 * MIB, "peak": 20 * MIB}


def test_flash_attns_native_module(measure, tmp_path):
    (tmp_path / "flash_attn.py").touch()
    script = """
        import flash_attn_2_cuda as native
        q, k = half(2, 4096, 32, 128), half(2, 4096, 8, 128)
        with memory("forward"):
            out, sums, _, state = native.fwd(q, k, k, None, None, 0.0, 1.0, True, -1, -1, 0.0, False, None)
        with memory("backward"):
            native.bwd(out, q, k, k, out, sums, q, k, k, None, 0.0, 1.0, True, -1, -1, 0.0, False, None, state)
    """
    measured = measure(script).measured
    assert measured["forward"]["peak"] // MIB == 64 + 1
    # The queries' gradient in float32, the keys' and values' for all 32 heads, and one number a row.
    assert measured["backward"] == {"kept": 0, "peak": (128 + 2 * 64 + 1) * MIB}
    assert "Ampere" in measure(script, card="T4", fails=True).failure.problem


def test_which_arguments_a_triton_kernel_writes():
    pytest.importorskip("torch")
    from gpuprobe.estimator.trace.worker.libraries.triton import written_parameters

    source = """
def kernel(labels, counts, out, passed, tiles):
    label = tl.load(labels + tl.program_id(0))
    row = out + label
    cell = row + 1
    tl.store(cell, label)
    tl.atomic_add(counts + label.to(tl.int64), 1)
    helper(passed, tl.load(labels))
    tiles.store([0], label)
"""
    assert written_parameters(source) >= {"counts", "out", "passed", "tiles"}
    assert "labels" not in written_parameters(source)


def test_transformers_kernels_from_the_hub(measure, tmp_path):
    pytest.importorskip("kernels")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    experts = {"model_type": "gpt_oss", "num_local_experts": 8, "layer_types": ["full_attention"]}
    for name, fields in {
        "dense": {"model_type": "llama"},
        "fp8": {"model_type": "llama", "quantization_config": fp8},
        "mxfp4": experts | {"quantization_config": {"quant_method": "mxfp4"}},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(_SIZES | fields))
    result = measure("""
        from transformers import AutoModelForCausalLM
        ids, models = torch.ones(1, 8192, dtype=torch.long).cuda(), []
        for name, attention in (("dense", "flash_attention_2"), ("fp8", "sdpa"), ("mxfp4", "eager")):
            with memory(name):
                models.append(AutoModelForCausalLM.from_pretrained(name, device_map=0, attn_implementation=attention))
            with torch.no_grad():
                report(f"{name} logits", models[-1](ids[:, :256]).logits.shape)
        layer, hidden = models[0].model.layers[0], half(1, 8192, 1024)
        with memory("norm"):
            normed = layer.input_layernorm(hidden)
        with memory("step"):
            models[0].train()(ids, labels=ids).loss.backward()
    """)
    measured, attention, feed_forward = result.measured, 4 * MIB, 12 * MIB
    assert not result.footprint.unmodelled
    assert measured["dense"]["kept"] == pytest.approx(2 * (attention + feed_forward), rel=0.02)
    assert measured["fp8"]["kept"] == pytest.approx(attention + feed_forward, rel=0.02)
    # Without Triton, transformers unpacks the experts.
    expert = feed_forward * (17 / 32 if find_spec("triton") else 2)
    assert measured["mxfp4"]["kept"] == pytest.approx(2 * attention + 8 * expert, rel=0.02)
    assert measured["fp8 logits"] == measured["mxfp4 logits"] == [1, 256, 64]
    # The fused norm makes no float32 copies, and flash attention no scores.
    assert measured["norm"]["peak"] == pytest.approx(16 * MIB, rel=0.01)
    assert measured["step"]["peak"] < 8 * 8192 * 8192 * 2


def test_layers_from_the_hub_with_no_network(measure, tmp_path):
    pytest.importorskip("kernels")
    experts = {"model_type": "gpt_oss", "num_local_experts": 8, "layer_types": ["full_attention"]}
    (tmp_path / "config.json").write_text(
        json.dumps(_SIZES | experts | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    result = measure("""
        from transformers import AutoModelForCausalLM, Mxfp4Config
        unpacked = Mxfp4Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(".", device_map=0, quantization_config=unpacked, use_kernels=True)
        ids = torch.ones(1, 256, dtype=torch.long).cuda()
        model.train()(ids, labels=ids).loss.backward()
        report("experts", model.model.layers[0].mlp.experts.down_proj.grad.shape)
    """)
    assert (result.measured["experts"], result.footprint.unmodelled) == ([8, 4096, 1024], ())


def test_mambas_kernels_from_the_hub(measure):
    pytest.importorskip("kernels")
    measured = measure("""
        import kernels
        mamba = kernels.get_kernel("kernels-community/mamba-ssm", version=1)
        open_cublas()
        heads, width, groups, state = 64, 64, 8, 128
        channels = heads * width + 2 * groups * state
        joined, filters, projection = half(1, 8192, 4096 + channels + heads), half(channels, 4), half(2688, 4096)
        with memory("forward"):
            output = mamba.mamba_split_conv1d_scan_combined(
                joined, filters, None, half(heads), half(heads), D=half(heads), chunk_size=128,
                rmsnorm_weight=half(4096), outproj_weight=projection, headdim=width, ngroups=groups,
            )
        gradient = torch.empty_like(output)
        with memory("backward"):
            output.backward(gradient)
    """).measured
    # What the Python of mamba-ssm 2.3.2 takes for this call, in a dry run.
    assert measured["forward"] == pytest.approx({"kept": 106 * MIB, "peak": 336 * MIB}, rel=0.03)
    assert measured["backward"]["peak"] == pytest.approx(970 * MIB, rel=0.03)


def test_a_mamba_model_takes_its_layers_from_the_hub(measure):
    pytest.importorskip("kernels")
    result = measure("""
        from transformers import AutoModelForCausalLM, Mamba2Config
        Mamba2Config(hidden_size=512, num_heads=16, n_groups=1, num_hidden_layers=1, vocab_size=64).save_pretrained("m")
        model = AutoModelForCausalLM.from_pretrained("m", device_map=0, dtype=torch.bfloat16, use_kernels=True)
        ids = torch.ones(1, 8192, dtype=torch.long).cuda()
        with memory("step"):
            model.train()(ids, labels=ids, use_cache=False).loss.backward()
        report("trained", all(each.grad is not None for each in model.parameters()))
    """)
    assert (result.measured["trained"], result.footprint.unmodelled) == (True, ())
    # The model's own code would hold a float32 score for each pair of tokens in a chunk of 256, in each head.
    assert result.measured["step"]["peak"] < 3 * 8192 * 256 * 16 * 4


def test_mambas_native_module(measure, tmp_path):
    (tmp_path / "mamba_ssm.py").touch()
    measured = measure("""
        import selective_scan_cuda as native
        u, a, b = half(2, 1024, 4096), torch.randn(1024, 16).cuda(), half(2, 1, 16, 4096)
        with memory("forward"):
            out, states, gated = native.fwd(u, u, a, b, b, None, u, None, True)
        with memory("backward"):
            gradients = native.bwd(u, u, a, b, b, None, u, None, out, states, out, None, True, False)
        report("shapes", [states.shape, len(gradients)])
    """).measured
    assert measured["shapes"] == [[2, 1024, 2, 32], 8]
    assert (measured["forward"]["kept"] // MIB, measured["backward"]["kept"] // MIB) == (2 * 16, 3 * 16)
