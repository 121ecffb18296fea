"""How many of the example configs in a checkout of TRL, axolotl or LLaMA-Factory get `fits` or `rejected`.

    python -m benchmarks.examples CHECKOUT PYTHON [PATTERN]

PYTHON has the tool installed. An example counts if it trains on one node's GPUs, and its model's config.json is in the
Hugging Face cache. Nothing is fetched. PATTERN picks examples by their paths.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import time
from pathlib import Path

import yaml
from huggingface_hub import try_to_load_from_cache

from gpuprobe.admit.catalogue import host_of, what_if
from gpuprobe.admit.decide import Policy, decide
from gpuprobe.admit.sizing import footprint_of, resolved
from gpuprobe.errors import GpuprobeError
from gpuprobe.job.load import load_job
from gpuprobe.job.spec import Job
from gpuprobe.units import format_size

_CARD = what_if("H100").devices[0]
_NODE_GPUS = 8
_MODEL_KEYS = ("base_model", "model_name_or_path", "model")
# The keys that show training, in any of the tools.
_TRAINING_KEYS = {"dataset", "datasets", "dataset_name", "train_dataset", "pretraining_dataset"}
_SHARDING_KEYS = ("deepspeed", "fsdp", "fsdp_config", "dist_config")
_OTHER_HARDWARE = re.compile(r"ascend|(?<![a-z])npu|mps")


def _settings(path: Path) -> dict[str, object] | None:
    """None for a file that does not count."""
    settings = yaml.safe_load(path.read_text())
    if not isinstance(settings, dict) or not _TRAINING_KEYS & settings.keys() or _OTHER_HARDWARE.search(str(path)):
        return None
    model = next((settings[key] for key in _MODEL_KEYS if key in settings), "")
    is_at_hand = re.fullmatch(r"[\w.-]+/[\w.-]+", str(model)) and try_to_load_from_cache(model, "config.json")
    return settings if is_at_hand else None


def _job(path: Path, settings: dict[str, object], python: str) -> Job:
    """A sharded example that names no count gets a whole node."""
    job = load_job(path, [f"python={python}"])
    if job.gpus is None and any(settings.get(key) for key in _SHARDING_KEYS):
        job = load_job(path, [f"python={python}", f"gpus={_NODE_GPUS}"])
    return resolved(job)


def _outcome(path: Path, settings: dict[str, object], python: str) -> tuple[str, str] | None:
    """The verdict as `preflight` reaches it, without the advice, and its grounds. None for a job of several nodes."""
    try:
        job = _job(path, settings, python)
        if job.world_size > _NODE_GPUS:
            return None
        footprint = footprint_of(job, card=lambda: _CARD)
    except GpuprobeError as error:
        return "unknown", str(error)
    verdict = decide(job, footprint, [host_of(_CARD, job.gpus or 1, None)], Policy(environ={}))
    need = format_size(verdict.estimate.required_bytes) if verdict.estimate else "?"
    name = "rejected in part" if verdict.verdict == "rejected" and footprint.unmodelled else verdict.verdict
    return name, "; ".join((f"{footprint.method}, {job.gpus or 1} x {need}", *footprint.unmodelled))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout")
    parser.add_argument("python", type=os.path.abspath)
    parser.add_argument("pattern", nargs="?", default="")
    options = parser.parse_args()
    os.chdir(options.checkout)
    os.environ["HF_HUB_OFFLINE"] = "1"
    counts: collections.Counter[str] = collections.Counter()
    for path in sorted(Path("examples").rglob("*.y*ml")):
        started = time.monotonic()
        settings = re.search(options.pattern, str(path)) and _settings(path)
        if settings and (outcome := _outcome(path, settings, options.python)):
            counts[outcome[0]] += 1
            print(path, outcome[0], f"{time.monotonic() - started:.0f} s", outcome[1], sep="\t", flush=True)
    print(f"{counts.total() - counts['unknown']} of {counts.total()} get a verdict: {dict(counts)}")


if __name__ == "__main__":
    main()
