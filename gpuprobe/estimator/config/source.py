"""From `model` to its config.json: a file, a folder, the Hugging Face cache, or the hub. Never weights or code."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from gpuprobe.errors import CannotTellError
from gpuprobe.job.spec import Job

CONFIG = "config.json"
_HUB_ID = re.compile(r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./-]{0,95}))?", re.ASCII)
_HUB_PAGE = re.compile(r"^(?:https://)?(?:huggingface\.co|hf\.co)/|/$")
_WEIGHTS = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".h5", ".caffemodel", ".weights", ".params")
_FILES = (".json", ".yaml", ".yml", ".py", ".txt", *_WEIGHTS)


def find_config(job: Job, path: str, progress: Callable[[str], None] | None = None) -> str:
    """`path` is where the job's model would be if it were on disk."""
    if os.path.isdir(path):
        return _in_folder(job, path)
    if os.path.exists(path):
        if path.lower().endswith(_WEIGHTS):
            raise job.error("model", f"{path} holds weights; name the model's {CONFIG}, folder or network file")
        return path
    match = _HUB_ID.fullmatch(_HUB_PAGE.sub("", job.model or ""))
    if not match or ".." in match[0] or "--" in match[0] or match[1].lower().endswith(_FILES):
        raise job.error("model", f"there is no file or folder {path}")
    repository, revision = match[1], match[2] or "main"
    if cached := _cached(repository, revision):
        return cached
    if progress:
        progress(f"fetching the config of {repository}")
    return _download(job, repository, revision)


def _in_folder(job: Job, folder: str) -> str:
    path = os.path.join(folder, CONFIG)
    if os.path.isfile(path):
        return path
    adapter = os.path.join(folder, "adapter_config.json")
    hint = f"; for an adapter, write `from: {adapter}`" if os.path.isfile(adapter) else ""
    raise job.error("model", f"the folder {folder} has no {CONFIG}{hint}")


def _cache_folder() -> str:
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expandvars(os.path.expanduser(folder))


def _cached(repository: str, revision: str) -> str | None:
    """The cache's layout is documented, and reading it takes far less time than importing huggingface_hub."""
    folder = os.path.join(_cache_folder(), "models--" + repository.replace("/", "--"))
    try:
        with open(os.path.join(folder, "refs", revision), encoding="ascii") as file:
            revision = file.read(100).strip()
    except (OSError, ValueError):
        pass
    path = os.path.join(folder, "snapshots", revision, CONFIG)
    return path if os.path.isfile(path) else None


def _download(job: Job, repository: str, revision: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    instead = f"or set `model` to a copy of its {CONFIG}"
    try:
        return str(hf_hub_download(repository, CONFIG, revision=revision, cache_dir=_cache_folder()))
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{repository}"
        raise CannotTellError(
            f"{repository} is gated: accept its terms at {page} and set HF_TOKEN, {instead}"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{repository} is not a file or folder, nor a model on the hub; if it is private, set HF_TOKEN"
        raise job.error("model", problem) from None
    except errors.RevisionNotFoundError:
        raise job.error("model", f"{repository} has no revision {revision}") from None
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        why = (
            f"the hub answered {status}; retry"
            if status
            else "the hub is out of reach or HF_HUB_OFFLINE is set; connect"
        )
        if status in (401, 403):
            why = "the hub refused it; if it is gated or private, set HF_TOKEN"
        raise CannotTellError(f"{repository} is not in the Hugging Face cache, and {why}, {instead}") from None
    except errors.EntryNotFoundError:
        raise job.error("model", f"{repository} has no {CONFIG}") from None
    except Exception as error:  # Its HTTP library has changed between releases, and so have these errors' types.
        reason = str(error).partition("\n")[0][:200]
        raise CannotTellError(f"the config of {repository} cannot be fetched ({reason}); retry, {instead}") from None
