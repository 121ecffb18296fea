"""Models to serve, and ways to ask about them. The configs hold the published architectures' figures."""

import json
import re
import shlex

import gpuprobe
from gpuprobe.admit.catalogue import what_if
from gpuprobe.estimator.serving.footprint import footprint, read_command
from gpuprobe.job.spec import Job


def config(model_type, hidden, mlp, layers, heads, kv_heads, vocabulary, positions, **more):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "torch_dtype": "bfloat16",
    } | more


LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LLAMA = config("llama", 4096, 14336, 32, 32, 8, 128256, 131072)
QWEN = config("qwen3", 5120, 25600, 64, 64, 8, 151936, 40960, head_dim=128)
MIXTRAL = config("mixtral", 4096, 14336, 32, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2)
GPT_OSS = config("gpt_oss", 2880, 2880, 24, 64, 8, 201088, 131072, head_dim=64, sliding_window=128) | {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
DEEPSEEK = config("deepseek_v3", 7168, 18432, 61, 128, 128, 129280, 163840, q_lora_rank=1536, **LATENT) | {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
GEMMA = {
    "model_type": "gemma3",
    "mm_tokens_per_image": 256,
    "text_config": config("gemma3_text", 5376, 21504, 62, 32, 16, 262208, 131072, head_dim=128, sliding_window=1024)
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "image_size": 896,
        "patch_size": 14,
    },
}
NEMOTRON = config("nemotron_h", 2688, 1856, 52, 32, 2, 131072, 262144, head_dim=128) | {
    "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "mamba_ssm_cache_dtype": "float32",
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
TINY = config("llama", 256, 512, 2, 4, 2, 1024, 2048)
# Llama's keys and values for one token, in 16 bits.
LLAMA_TOKEN = 32 * 2 * 8 * 128 * 2


def model_folder(parent, fields, name="model"):
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


class Asker:
    """Preflights of command lines, in which MODEL stands for a folder that holds `fields` as its config."""

    def __init__(self, folder):
        self.folder = folder

    def job(self, line, fields=LLAMA, **versions):
        words = shlex.split(re.sub(r"\bMODEL\b", str(model_folder(self.folder, fields)), line))
        return {"command": words, "versions": versions}

    def __call__(self, line, fields=LLAMA, *, gpu="H100", free=None, **versions):
        return gpuprobe.preflight(self.job(line, fields, **versions), gpu=gpu, free=free)

    def serving(self, *arguments, **keywords):
        return self(*arguments, **keywords).estimate.serving


def footprint_on_h100(words):
    """Without the verdict and its advice, which take far longer."""
    return footprint(read_command(Job(command=tuple(words))), device=what_if("H100").devices[0])


def codes(verdict):
    return {reason.code for reason in verdict.reasons}
