"""`ollama run NAME`: the model in Ollama's local store, and the llama-server that Ollama starts for it.

The rules are those of Ollama 0.33, in https://github.com/ollama/ollama/tree/fb307609: llm/llama_server.go for the
arguments, server/sched.go for the slots and the batch, and server/routes.go for the context.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.serving.llama_cpp.builds import OLLAMA_BUILD, Build
from gpuprobe.estimator.serving.llama_cpp.files import local_header
from gpuprobe.estimator.serving.llama_cpp.model import PROJECTOR_PREFIXES, Model
from gpuprobe.estimator.serving.llama_cpp.options import Option, Options
from gpuprobe.estimator.serving.llama_cpp.server import Server, load_server
from gpuprobe.estimator.serving.llama_cpp.settings import read_settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import F16
from gpuprobe.snapshot import Device
from gpuprobe.text import read_text
from gpuprobe.units import GIB, MIB

_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_VALUED_FLAGS = ("--format", "--keepalive", "--dimensions", "--width", "--height", "--steps", "--seed", "--negative")
# Where its installer's service keeps models.
_SERVICE_STORE = "/usr/share/ollama/.ollama/models"
# The least memory of all GPUs together -> the default context.
_CONTEXTS = {47 * GIB: 262144, 23 * GIB: 32768, 0: 4096}
# A larger batch: the context that it must exceed, the share of free memory that the model may take, and its own room.
_BATCHES = {2048: (32768, 0.60, 2 * GIB), 1024: (4096, 0.75, 768 * MIB)}
_USABLE_SHARE = 0.8
_PROJECTOR_ROOM = GIB
_ONE_SLOT = ("qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h")
_NOTE = "the rules are Ollama 0.33's, and its server is taken to be on this host, with the OLLAMA_* variables set here"


class StoredModel:
    """A model in the local store. Raises CannotTellError when it has not been pulled."""

    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str]) -> None:
        self._environ = environ
        name = _model_name(arguments)
        store, manifest = _find_manifest(name, environ)
        self._blobs = _blobs(store, manifest)
        if "model" not in self._blobs:
            raise CannotTellError(f"{name} has no GGUF file here: it runs in Ollama's cloud or on another engine")
        self._parameters = _read_object(self._blobs["params"][0]) if "params" in self._blobs else {}
        self._file = self._blobs["model"][0]

    def server(self, device: Device, gpus: int) -> Server:
        """What Ollama starts on `gpus` cards like this one."""
        model = self._load(["-m", self._file], gpus).model
        total = (device.total_bytes or 0) * gpus
        context = self._parameter("num_ctx") or self._variable("OLLAMA_CONTEXT_LENGTH")
        context = min(
            context or next(size for least, size in _CONTEXTS.items() if total >= least), model.trained_context
        )
        parallel = model.vocabulary and not model.architecture.startswith(_ONE_SLOT)
        slots = (parallel and self._variable("OLLAMA_NUM_PARALLEL")) or 1
        free = (device.total_bytes if device.free_bytes is None else device.free_bytes) or 0
        batch = self._parameter("num_batch") or self._batch(model, context * slots, free * gpus)

        words = ["-m", self._file, "-c", context * slots, "-np", slots, "-b", batch, "-ub", batch]
        if (layers := self._parameter("num_gpu")) is not None:
            words += ["-ngl", layers]
        if cache_type := self._environ.get("OLLAMA_KV_CACHE_TYPE", "").lower():
            words += ["-ctk", cache_type, "-ctv", cache_type]
        if self._environ.get("OLLAMA_FLASH_ATTENTION", "").lower() in ("0", "f", "false"):
            words += ["-fa", "off"]
        for adapter in self._blobs.get("adapter", ()):
            words += ["--lora", adapter]
        inline = any(tensor.name.startswith(PROJECTOR_PREFIXES) for tensor in local_header(self._file).tensors)
        if projectors := self._blobs.get("projector", [self._file] * inline):
            words += ["--mmproj", projectors[0]]
        server = self._load(words, gpus)
        return _with_room_for_projector(server, free) if projectors else server

    def _load(self, words: Sequence[object], gpus: int) -> Server:
        options = Options([str(word) for word in words], {})
        server = load_server(
            options, read_settings(options, Build(OLLAMA_BUILD), server=True, gpus=gpus), self._environ, str
        )
        adding = ("the model's draft, for speculative decoding",) if "draft" in self._blobs else ()
        return replace(server, engine="ollama", assumptions=(_NOTE,), adding=adding)

    def _batch(self, model: Model, context: int, free: int) -> int:
        """Ollama takes a larger batch for a long context, where its own rough figure for the model leaves room."""
        kv_heads = min((cache.heads for cache in model.caches), default=1) or 1
        head_size = model.width // max(*model.heads, 1)
        rough = os.path.getsize(self._file) + F16.size(2 * len(model.heads) * kv_heads * head_size * context)
        for batch, (least_context, share, room) in _BATCHES.items():
            if context > least_context and rough <= min(share * free, _USABLE_SHARE * free - room):
                return batch
        return 512

    def _parameter(self, name: str) -> int | None:
        value = self._parameters.get(name)
        if value is not None and not (isinstance(value, int | float) and abs(value) < 2**31):
            raise InputError("is not a whole number", file=self._blobs["params"][0], key=name)
        return None if value is None or value < 0 else int(value)

    def _variable(self, name: str) -> int:
        return Option(name, name, self._environ.get(name, "").strip("\"' ") or "0").number()


def _with_room_for_projector(server: Server, free: int) -> Server:
    settings, room = server.settings, server.projector.weights + _PROJECTOR_ROOM
    partial = settings.gpu_layers is not None and settings.gpu_layers < len(server.model.layers)
    if partial or 0 < free < room:
        return replace(server, projector_on_gpu=False)
    return replace(server, settings=replace(settings, margins=(room,) * settings.gpus))


def _model_name(arguments: Sequence[str]) -> str:
    for before, word in zip(("", *arguments), arguments, strict=False):
        if not word.startswith("-") and before not in _VALUED_FLAGS:
            return word
    raise InputError("needs a model's name", key="ollama run")


def _find_manifest(name: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """The store that has the model, and the path of its manifest. Names match in any case."""
    if not (found := _NAME.fullmatch(name.removeprefix("https://"))):
        raise InputError(f"{name[:100]!r} is not a model's name", key="ollama run")
    parts = (found[1] or "registry.ollama.ai", found[2] or "library", found[3], found[4] or "latest")
    home = os.path.join(environ.get("HOME") or os.path.expanduser("~"), ".ollama", "models")
    stores = [environ["OLLAMA_MODELS"]] if environ.get("OLLAMA_MODELS") else [home, _SERVICE_STORE]
    for store in stores:
        path = os.path.join(store, "manifests")
        for part in parts:
            path = os.path.join(path, _entry_named(path, part))
        if os.path.isfile(path):
            return store, path
    raise CannotTellError(f"{name} is not in {' or '.join(stores)}; run `ollama pull {name}`, or set OLLAMA_MODELS")


def _entry_named(folder: str, name: str) -> str:
    try:
        return next((entry for entry in os.listdir(folder) if entry.lower() == name.lower()), name)
    except OSError:
        return name


def _blobs(store: str, manifest: str) -> dict[str, list[str]]:
    """The last word of each layer's media type, such as `model` or `params` -> the paths of those layers."""
    blobs: dict[str, list[str]] = {}
    layers = _read_object(manifest).get("layers") or []
    for layer in layers if isinstance(layers, list) else [None]:
        fields = layer if isinstance(layer, dict) else {}
        digest = fields.get("digest")
        if not isinstance(digest, str) or not re.fullmatch(r"sha256[:-]\w+", digest):
            raise InputError("is not an Ollama manifest: a layer has no digest", file=manifest)
        kind = str(fields.get("mediaType")).rpartition(".")[2]
        blobs.setdefault(kind, []).append(os.path.join(store, "blobs", digest.replace(":", "-")))
    return blobs


def _read_object(path: str) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, 4 * MIB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not JSON: {error}", file=path) from None
    if not isinstance(content, dict):
        raise InputError("is not a JSON object", file=path)
    return content
