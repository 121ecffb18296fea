"""Runs real training steps on a real GPU, and prints what they took beside gpuprobe's estimates.

    python -m benchmarks.accuracy [--only WORD] [--json]

It needs an idle GPU with 16 GiB, and torch, transformers and peft. `--cpu` compares the tensor peak alone, on the CPU.
"""

from __future__ import annotations

import argparse
import json
import runpy
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from gpuprobe.admit.need import estimate_on
from gpuprobe.admit.sizing import footprint_of
from gpuprobe.estimator.core.peaks import CUBLAS_WORKSPACE
from gpuprobe.job.load import job_from_mapping
from gpuprobe.probe.host import probe_host
from gpuprobe.units import format_size

Keys = dict[str, Any]

_UNET = Path(__file__).parent.parent / "examples" / "traced-unet.py"
_STEPS = 4
_CONFIGS: dict[str, Keys] = {
    "llama": {
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 2816,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 4,
    },
    "tiny": {
        "model_type": "llama", "vocab_size": 2000, "hidden_size": 128, "intermediate_size": 384,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4,
    },
    "gpt2": {"model_type": "gpt2"},
    # No description covers this family, so it is traced.
    "gptj": {"model_type": "gptj", "n_embd": 1024, "n_layer": 12, "n_head": 16},
}  # fmt: skip
_TEXT = {"batch_size": 4, "seq_len": 1024, "precision": "amp-bf16", "attention": "sdpa"}
_LORA = {"rank": 16, "targets": ["q_proj", "v_proj"], "dropout": 0.0}
JOBS: dict[str, Keys] = {
    "tiny-fp32-eager": {"model": "tiny", "batch_size": 4, "seq_len": 128, "precision": "fp32", "attention": "eager"},
    "llama-fp32": _TEXT | {"model": "llama", "precision": "fp32", "batch_size": 2},
    "llama-amp": _TEXT | {"model": "llama"},
    "llama-eager": _TEXT | {"model": "llama", "attention": "eager", "batch_size": 1},
    "llama-checkpointing": _TEXT | {"model": "llama", "gradient_checkpointing": True},
    "llama-lora": _TEXT | {"model": "llama", "precision": "pure-bf16", "lora": _LORA},
    "gpt2-dropout": _TEXT | {"model": "gpt2"},
    "gptj-traced": _TEXT | {"model": "gptj", "attention": "eager", "batch_size": 2},
    "unet-fp32": {"model": "unet", "batch_size": 4, "precision": "fp32"},
    "unet-amp": {"model": "unet", "batch_size": 4, "precision": "amp-bf16"},
}


def _train(keys: Keys, device: str) -> None:
    """An ordinary loop, which shares no code with the estimator."""
    import torch

    if keys["model"] == "unet":
        code = runpy.run_path(str(_UNET))
        model = code["UNet"]()
    else:
        model = _language_model(keys)
    model.to(device).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
    autocast = torch.autocast(device, torch.bfloat16, enabled=keys["precision"] == "amp-bf16")
    for _ in range(_STEPS):
        if keys["model"] == "unet":
            batch = {name: each.to(device) for name, each in code["inputs"](keys["batch_size"]).items()}
            with autocast:
                loss = code["step"](model, batch)
            optimizer.zero_grad()
        else:
            optimizer.zero_grad()
            tokens = torch.randint(1000, (keys["batch_size"], keys["seq_len"]), device=device)
            with autocast:
                output = model(input_ids=tokens, labels=tokens, use_cache=False)
            loss = output.loss
        loss.backward()
        optimizer.step()


def _language_model(keys: Keys) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**_CONFIGS[keys["model"]])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=keys["attention"])
    if keys["precision"] == "pure-bf16":
        model.to(torch.bfloat16)
    if keys.get("gradient_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora := keys.get("lora"):
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=lora["rank"], target_modules=lora["targets"]))
    return model


def _footprint(keys: Keys) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(_CONFIGS.get(keys["model"])))
        traced = {"model": f"{_UNET}:UNet", "inputs": f"{_UNET}:inputs", "step": f"{_UNET}:step"}
        model = traced if keys["model"] == "unet" else {"model": str(config)}
        return footprint_of(job_from_mapping(keys | model | {"python": sys.executable}))


def _on_gpu(keys: Keys) -> dict[str, tuple[int, int]]:
    """Figure -> (estimated, measured)."""
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU; --cpu compares the tensor peak without one")
    before = {device.uuid: device for device in probe_host().devices if device.type != "cpu"}
    _train(keys, "cuda")
    torch.cuda.synchronize()
    rises = {
        device.uuid: device.used_bytes - earlier
        for device in probe_host().devices
        if device.uuid in before and device.used_bytes and (earlier := before[device.uuid].used_bytes) is not None
    }
    if not rises:
        raise SystemExit("no GPU reports its used memory; see `gpuprobe doctor`")
    uuid = max(rises, key=rises.__getitem__)
    estimate = estimate_on(_footprint(keys), before[uuid], "hip" if torch.version.hip else "cuda")
    return {
        "tensors": (estimate.tensor_peak_bytes or 0, torch.cuda.max_memory_allocated()),
        "pool": (estimate.pool_peak_bytes or 0, torch.cuda.max_memory_reserved()),
        "process": (estimate.expected_bytes, rises[uuid]),
    }


def _on_cpu(keys: Keys) -> dict[str, tuple[int, int]]:
    from benchmarks.cpu_memory import tensor_peak

    peak = tensor_peak(lambda: _train(keys, "cpu"))
    return {"tensors": (_footprint(keys).tensor_peak_bytes - 2 * CUBLAS_WORKSPACE, peak)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="WORD", help="run the jobs whose names hold this word")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU; only the tiny job, unless --only is given")
    parser.add_argument("--json", action="store_true", help="print one object: job -> figure -> [estimated, measured]")
    options = parser.parse_args()
    names = [name for name in JOBS if (options.only or ("tiny" if options.cpu else "")) in name]
    if not names:
        parser.error(f"no job has that in its name; they are {', '.join(JOBS)}")

    results = {}
    for name in names:
        # A process for each job, so that each has a fresh context and an empty pool.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            results[name] = pool.submit(_on_cpu if options.cpu else _on_gpu, JOBS[name]).result()
        for figure, (estimated, measured) in () if options.json else results[name].items():
            sizes = f"estimated {format_size(estimated):>9}  measured {format_size(measured):>9}"
            print(f"{name:20} {figure:8} {sizes}  {estimated / measured - 1:+6.1%}", flush=True)
    if options.json:
        print(json.dumps({"schema": 1, "jobs": results}))
        return
    for figure in results[names[0]]:
        errors = [abs(each[figure][0] / each[figure][1] - 1) for each in results.values()]
        print(f"{figure}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
