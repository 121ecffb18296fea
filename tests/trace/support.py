import sys
from pathlib import Path

from gpuprobe.estimator.core.peaks import CUBLAS_WORKSPACE
from gpuprobe.estimator.trace.footprint import traced_footprint
from gpuprobe.job.load import job_from_mapping

MODELS = Path(__file__).parent / "models.py"


def traced(model, *, config=None, layers=False, progress=None, **keys):
    """The footprint of a callable in models.py. Tests of one file share a worker, so torch is imported once."""
    named = {"model": model} | {key: keys.pop(key) for key in ("inputs", "step") if key in keys}
    if config is None:
        named = {key: name if ":" in name else f"{MODELS}:{name}" for key, name in named.items()}
    job = job_from_mapping({"python": sys.executable, "batch_size": 8} | named | keys)
    return traced_footprint(job, config=config, layers=layers, progress=progress)


def calling(name, **keys):
    return traced("Calling", **{"model_args": {"name": name}, "input_shape": [64]} | keys)


def tensors(footprint, cublas_handles=2):
    """The tensor peak without cuBLAS's workspaces, which a CPU does not have."""
    return footprint.tensor_peak_bytes - cublas_handles * CUBLAS_WORKSPACE
