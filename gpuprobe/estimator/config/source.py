"""From `model` to its config.json: a file, a folder, the Hugging Face cache, or the hub. Never weights or code."""

from __future__ import annotations

import os
from collections.abc import Callable

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.core.config_fields import Config, read_config
from gpuprobe.estimator.hub.cache import WEIGHT_SUFFIXES
from gpuprobe.estimator.hub.client import HubError, NotOnHubError
from gpuprobe.estimator.hub.files import open_model
from gpuprobe.job.spec import Job

CONFIG = "config.json"


def load_config(job: Job, path: str, progress: Callable[[str], None] | None = None) -> Config:
    """`path` is where the job's model would be if it were on disk."""
    file = _find(job, path, progress)
    fields, text = read_config(file)
    return Config(fields, job.model_args, file, text, job)


def _find(job: Job, path: str, progress: Callable[[str], None] | None) -> str:
    files = open_model(job.model or "", folder=job.folder, progress=progress)
    if files is None:
        if not os.path.exists(path):
            raise job.error("model", f"there is no file or folder {path}")
        if path.lower().endswith(WEIGHT_SUFFIXES):
            raise job.error("model", f"{path} holds weights; name the model's {CONFIG}, folder or network file")
        return path
    try:
        found = files.fetch(CONFIG)
    except NotOnHubError as error:
        raise job.error("model", error.problem) from None
    except HubError as error:
        raise CannotTellError(f"{error}, or set `model` to a copy of its {CONFIG}") from None
    if found is None:
        adapter = files.local("adapter_config.json")
        hint = f"; for an adapter, write `from: {adapter}`" if adapter else ""
        raise job.error("model", f"{files.label} has no {CONFIG}{hint}")
    return found
