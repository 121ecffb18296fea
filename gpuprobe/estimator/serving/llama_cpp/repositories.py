"""What `-hf` names: finds a repository's GGUF files in llama.cpp's cache or on the hub, and reads their headers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial

from gpuprobe.errors import InputError
from gpuprobe.estimator.hub.cache import Repository
from gpuprobe.estimator.hub.files import HubFiles, ModelFiles
from gpuprobe.estimator.serving.llama_cpp.files import PART, is_repository, part_names, whole_header
from gpuprobe.estimator.serving.llama_cpp.gguf import Header, read_header
from gpuprobe.units import KIB, MIB

# What -hf takes when it is given no tag (common/download.cpp: find_best_model).
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# A first file's header holds the vocabulary, and takes two or three requests of this size. A later file's takes one.
_FIRST_REQUEST, _LATER_REQUEST = 4 * MIB, 256 * KIB
_HUB_VARIABLES = ("HF_", "HUGGING", "GPUPROBE_HUB", "XDG_CACHE_HOME", "LLAMA_CACHE", "MODEL_ENDPOINT", "TRANSFORMERS_")


def hub_headers(
    name: str, file: str | None, environ: Mapping[str, str], *, projector: bool
) -> tuple[Header, Header | None]:
    """The headers of what `-hf OWNER/NAME[:TAG]` loads: the model, and its projector if wanted and there is one."""
    if not is_repository(name):
        raise InputError(f"{name[:100]!r} is not OWNER/NAME or OWNER/NAME:QUANTIZATION", key="-hf")
    variables = {key: value for key, value in environ.items() if key.startswith(_HUB_VARIABLES)}
    return _hub_headers(name, file, frozenset(variables.items()), projector)


@lru_cache(maxsize=4)
def _hub_headers(
    name: str, file: str | None, variables: frozenset[tuple[str, str]], projector: bool
) -> tuple[Header, Header | None]:
    repository, _, tag = name.removeprefix("hf.co/").partition(":")
    files, sizes, file = _choose_files(repository, tag, file, dict(variables))

    def read(part: str) -> Header:
        if part not in sizes:
            raise InputError(f"has no file {part}", file=repository)
        chunk = _FIRST_REQUEST if part == file else _LATER_REQUEST
        return read_header(partial(files.read, part), sizes[part], f"{files.label}/{part}", chunk=chunk)

    beside = _best_projector(sizes, file) if projector else None
    return whole_header(file, read), whole_header(beside, read) if beside else None


def _choose_files(
    repository: str, tag: str, file: str | None, environ: dict[str, str]
) -> tuple[ModelFiles, dict[str, int], str]:
    """Where to read, the sizes of the repository's files there, and the model's first file."""
    for own, shared in (("LLAMA_CACHE", "HF_HUB_CACHE"), ("MODEL_ENDPOINT", "HF_ENDPOINT")):
        if environ.get(own):
            environ[shared] = environ[own]
    hub = HubFiles(Repository(repository), environ)
    # Older builds keep every repository's files in one folder, as OWNER_NAME_FILE.
    cache = os.path.join(environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "llama.cpp")
    flat, prefix = ModelFiles(environ.get("LLAMA_CACHE") or cache), repository.replace("/", "_") + "_"
    flat_sizes = {name: size for name, size in flat.local_sizes().items() if name.startswith(prefix)}
    flat_file = file and prefix + file.replace("/", "_")
    for files, sizes, wanted in ((hub, hub.local_sizes(), file), (flat, flat_sizes, flat_file)):
        # Another quantization in the cache is not what the engine would fetch, unless it is offline.
        found = wanted or _best_model(sizes, [tag or _DEFAULT_TAGS[0]])
        found = found or (None if tag or not hub.client.offline else _best_model(sizes, [*_DEFAULT_TAGS, ""]))
        if found and all(part in sizes for part in part_names(found)):
            return files, sizes, found
    sizes = hub.sizes()
    if found := file or _best_model(sizes, [tag] if tag else [*_DEFAULT_TAGS, ""]):
        return hub, sizes, found
    others = ", ".join(name for name in sizes if _is_first_model_file(name))[:400]
    raise InputError(f"has no GGUF file for {tag}; it has {others}" if others else "has no GGUF file", file=repository)


def _is_first_model_file(name: str) -> bool:
    other_kind = re.search("mmproj|imatrix", os.path.basename(name))
    return name.endswith(".gguf") and not other_kind and part_names(name)[:1] == [name]


def _best_model(names: Iterable[str], tags: Iterable[str]) -> str | None:
    models = list(filter(_is_first_model_file, names))
    return next((name for tag in tags for name in models if re.search(f"{re.escape(tag)}[.-]", name, re.I)), None)


def _best_projector(names: Iterable[str], model: str) -> str | None:
    """The nearest above the model's folder, and of those the closest in bits (common/download.cpp)."""

    def bits(name: str) -> int:
        stem = found[1] if (found := PART.fullmatch(name)) else name.removesuffix(".gguf")
        return int(found[1]) if (found := re.search(r"[-.][A-Za-z_]*(\d{1,3})\w*$", stem)) else 0

    projectors = [name for name in names if "mmproj" in name and name.endswith(".gguf")]
    near = [name for name in projectors if model.startswith(name[: name.rfind("/") + 1])]
    return min(near, key=lambda name: (-name.count("/"), abs(bits(name) - bits(model))), default=None)
