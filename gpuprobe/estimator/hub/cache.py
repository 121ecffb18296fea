"""Names of hub repositories, and where the Hugging Face cache keeps their files.

The layout is documented (https://huggingface.co/docs/huggingface_hub/v0.25.0/guides/manage-cache), and reading it takes
far less time than importing huggingface_hub.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from msgspec import Struct

WEIGHT_SUFFIXES = (
    ".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".h5", ".caffemodel", ".weights", ".params"
)  # fmt: skip
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".py", ".txt", *WEIGHT_SUFFIXES)
_HUB_ID = r"(?a)((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./-]{0,95}))?"
_HUB_PAGE = r"^(?:https://)?(?:huggingface\.co|hf\.co)/|/$"


class Repository(Struct, frozen=True):
    name: str
    revision: str = "main"


def parse_repository(text: str, revision: str | None = None) -> Repository | None:
    """The repository in `owner/name`, `owner/name@revision` or a model's page address. None for anything else."""
    match = re.fullmatch(_HUB_ID, re.sub(_HUB_PAGE, "", text) + (f"@{revision}" if revision else ""))
    if not match or ".." in match[0] or "--" in match[0]:
        return None
    if match[1].lower().endswith(_FILE_SUFFIXES):
        return None
    return Repository(match[1], match[2] or "main")


def cache_folder(environ: Mapping[str, str]) -> str:
    variable = environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expandvars(os.path.expanduser(folder))


def snapshot_folder(repository: Repository, environ: Mapping[str, str]) -> str:
    """Where the cache holds the revision's files. The folder need not exist."""
    folder = os.path.join(cache_folder(environ), "models--" + repository.name.replace("/", "--"))
    try:
        with open(os.path.join(folder, "refs", repository.revision), encoding="ascii") as file:
            commit = file.read(100).strip()
    except (OSError, ValueError):
        commit = repository.revision
    return os.path.join(folder, "snapshots", commit)
