"""Each library's own Python, over the rules for its native code."""

import json
import sys

import pytest

import gpuprobe
from gpuprobe.units import MIB
from tests.stacks.conftest import SCRIPTS

pytestmark = pytest.mark.stacks


def about(mib):
    return pytest.approx(mib * MIB, rel=0.02)


def test_bitsandbytes(measure):
    result = measure("""
        import bitsandbytes as bnb
        open_cublas()
        inputs = half(2048, 4096)
        with memory("4-bit weights"):
            packed = bnb.nn.Linear4bit(4096, 4096, False, torch.bfloat16, compress_statistics=False).cuda()
        with memory("4-bit forward"):
            output = packed(inputs)
        with memory("8-bit weights"):
            rounded = bnb.nn.Linear8bitLt(4096, 4096, False, has_fp16_weights=False, threshold=6.0).cuda()
        rounded(output).sum().backward()
        weight = nn.Parameter(half(8192, 8192).detach())
        weight.grad = torch.ones_like(weight)
        for optimizer in (bnb.optim.AdamW8bit([weight]), bnb.optim.PagedAdamW32bit([weight])):
            with memory(type(optimizer).__name__):
                optimizer.step()
    """)
    # Half a byte a weight and a float for each 64, made from the float32 matrix once that is on the card.
    assert result.measured["4-bit weights"] == {"kept": about(9), "peak": about(9 + 64)}
    # The matrix is unpacked for the product alone.
    assert result.measured["4-bit forward"] == {"kept": about(16), "peak": about(16 + 32)}
    assert result.measured["8-bit weights"]["kept"] == about(16)
    assert result.measured["AdamW8bit"]["kept"] == about(2 * 65)
    assert result.measured["PagedAdamW32bit"]["peak"] == 0
    assert result.run.host_bytes > 2 * 256 * MIB


def test_fused_losses_never_hold_the_logits(measure):
    measured = measure("""
        from cut_cross_entropy import linear_cross_entropy
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
        open_cublas()
        hidden, head, labels = half(8192, 1024), half(65536, 1024), torch.randint(65536, (8192,)).cuda()
        with memory("Liger"):
            LigerFusedLinearCrossEntropyLoss()(head, hidden, labels).backward()
        hidden.grad = head.grad = None
        with memory("cut-cross-entropy"):
            linear_cross_entropy(hidden, head, labels).backward()
    """).measured
    gradients, logits = (16 + 128) * MIB, 1024 * MIB
    # Liger works through the logits in chunks as large as the hidden states.
    assert measured["Liger"]["peak"] == about(16 + 128 + 16)
    assert gradients <= measured["cut-cross-entropy"]["peak"] < gradients + logits / 100


def test_ligers_experts_and_xformers(measure):
    measured = measure("""
        import xformers.ops
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
        hidden, gate_up, down = half(8192, 1024), half(8, 1024, 1024), half(8, 1024, 512)
        gates, choices = half(8192, 8).topk(2)
        with memory("experts"):
            mixed = LigerFusedMoEFunction.apply(hidden, gate_up, down, choices.int(), gates)
        query = half(2, 4096, 16, 64)
        with memory("attention"):
            attended = xformers.ops.memory_efficient_attention(query, query, query, xformers.ops.LowerTriangularMask())
        (mixed.sum() + attended.sum()).backward()
    """).measured
    assert measured["experts"]["kept"] >= 16 * MIB
    assert measured["attention"] == {"kept": about(16.5), "peak": about(16.5)}


def test_a_triton_launch_is_tuned_once_and_changes_only_what_it_writes(measure):
    measured = measure("""
        import triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["length"])
        @triton.jit
        def double(source, target, length, BLOCK: tl.constexpr):
            at = tl.arange(0, BLOCK)
            tl.store(target + at, 2 * tl.load(source + at, at < length), at < length)

        counts, doubled = torch.arange(64, device="cuda"), torch.zeros(64, dtype=torch.long, device="cuda")
        with memory("first"):
            double[(1,)](counts, doubled, 64)
        with memory("second"):
            double[(1,)](counts, doubled, 64)
        report("not zero", [len(counts.nonzero()), len(doubled.nonzero())])
    """).measured
    assert (measured["first"], measured["second"]) == ({"kept": 0, "peak": 256 * MIB}, {"kept": 0, "peak": 0})
    # What the kernel wrote is no longer zeros, and is taken at its largest.
    assert measured["not zero"] == [63, 64]


def test_a_pipeline_takes_few_denoising_steps(measure):
    measured = measure("""
        from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
        unet, calls = UNet2DModel(sample_size=16, **blocks).cuda(), []
        unet.register_forward_hook(lambda *_: calls.append(1))
        report("size", DDIMPipeline(unet, DDIMScheduler())(num_inference_steps=50).images[0].size)
        report("steps", len(calls))
    """).measured
    assert measured == {"size": [16, 16], "steps": 2}


_WEIGHTS, _RANKS = 32 * 4096 * 4096, 4


def zero(ranks=_RANKS, **settings):
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    estimate = gpuprobe.estimate({"command": [*launch, str(SCRIPTS / "zero.py"), json.dumps(settings)]}, gpu="H100")
    assert not estimate.unmodelled
    return estimate


# Each weight has 2 bytes, as has its gradient, and 12 more in the optimizer. Each stage shares out one more of them.
@pytest.mark.parametrize(("stage", "whole", "shared"), [(1, 4, 12), (2, 2, 14), (3, 0, 16)])
def test_zero_shares_out_the_state(stage, whole, shared):
    per_weight = zero(stage=stage).tensor_peak_bytes / _WEIGHTS
    # A step also holds its share of the gradients in float32, and copies of it while it flattens them.
    assert whole + shared / _RANKS - 2 / _RANKS <= per_weight <= whole + (shared + 10) / _RANKS


def test_offload_moves_the_state_to_the_host():
    # By default it prefetches up to a billion weights, which is all of them.
    limits = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 2**25}
    estimate = zero(2, stage=3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}, **limits)
    assert estimate.tensor_peak_bytes < _WEIGHTS
    assert estimate.host_bytes > 16 * _WEIGHTS


def test_zero3_loads_a_model_of_several_parts_from_its_config(measure, tmp_path):
    layer = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = {"model_type": "qwen3_vl", "text_config": layer | {"num_hidden_layers": 1}, "vision_config": vision}
    (tmp_path / "config.json").write_text(json.dumps(config))
    measured = measure("""
        import os
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        from transformers import AutoModelForImageTextToText
        from transformers.integrations import HfDeepSpeedConfig
        kept = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
        model, loading = AutoModelForImageTextToText.from_pretrained(".", output_loading_info=True)
        weight = model.model.visual.blocks[0].attn.qkv.weight
        report("loaded", [weight.ds_tensor.numel(), len(loading["missing_keys"]), len(loading["mismatched_keys"])])
    """).measured
    assert measured["loaded"] == [3 * 64 * 64 // 4, 0, 0]


def test_a_metric_that_is_not_downloaded_gets_a_score_unless_it_runs_a_model(measure):
    result = measure(
        """
        import evaluate
        half(8)
        accuracy = evaluate.load("accuracy")
        accuracy.add_batch(predictions=[1], references=[0])
        report("scores", [accuracy.compute(), evaluate.load("wer").compute(predictions=["a"], references=["b"])])
        evaluate.load("bertscore")
        """,
        fails=True,
    )
    assert result.measured["scores"] == [{"accuracy": 0.5}, 0.5]
    assert "bertscore" in result.failure.problem


@pytest.mark.parametrize(
    ("method", "backend", "card", "layer"),
    [
        ("gptq", "auto", "H100", "MacheteLinear"),
        ("gptq", "auto", "A100-80GB", "MarlinLinear"),
        ("gptq", "gptq_exllama_v2", "A100-80GB", "ExllamaV2Linear"),
        ("awq", "auto", "A100-80GB", "AwqMarlinLinear"),
        ("awq", "auto_trainable", "A100-80GB", "AwqGEMMLinear"),
    ],
)
def test_gptq_and_awq_weights_stay_packed(measure, tmp_path, method, backend, card, layer):
    packing = {"quant_method": method, "bits": 4, "group_size": 128, "backend": backend}
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = {"model_type": "llama", "dtype": "float16", "vocab_size": 64, "quantization_config": packing}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    script = """
        from transformers import AutoModelForCausalLM
        up = AutoModelForCausalLM.from_pretrained(".", device_map=0).model.layers[0].mlp.up_proj
        source = torch.randn(1, 512, 1024, dtype=torch.float16, device="cuda")
        with torch.no_grad():
            report("layer", [type(up).__name__, up.qweight.nbytes, up(source).shape])
    """
    result = measure(script, card=card)
    assert (result.measured["layer"], result.footprint.unmodelled) == ([layer, 1024 * 4096 // 2, [1, 512, 4096]], ())
