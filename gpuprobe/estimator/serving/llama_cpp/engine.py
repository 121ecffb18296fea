"""llama.cpp as a serving engine: from a job to its options, its footprint and its changed commands."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.invocation import Invocation
from gpuprobe.estimator.serving.llama_cpp.builds import TESTED_BUILD, Build, find_build
from gpuprobe.estimator.serving.llama_cpp.files import is_repository
from gpuprobe.estimator.serving.llama_cpp.flash_attention import resolve_flash_attention
from gpuprobe.estimator.serving.llama_cpp.footprint import footprint_on
from gpuprobe.estimator.serving.llama_cpp.options import Options
from gpuprobe.estimator.serving.llama_cpp.server import Server, load_server
from gpuprobe.estimator.serving.llama_cpp.settings import ALL_LAYERS, Settings, gpus_in_use, read_settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import CACHE_TYPES
from gpuprobe.footprint import Footprint
from gpuprobe.job.command.spec import VISIBLE_DEVICES
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device

_KEYS = frozenset({"seq_len", "batch_size", "gpus", "kv_cache_dtype"})
# The names that other engines give the cache's type.
_CACHE_TYPE_NAMES = {
    "auto": "f16",
    "fp16": "f16",
    "float16": "f16",
    "bfloat16": "bf16",
    "fp32": "f32",
    "float32": "f32",
}
# Job keys that describe a model in ways that a GGUF file has already settled, or that llama.cpp has no flag for.
_UNUSED_KEYS = ("precision", "quantization", "lora", "tensor_parallel", "memory_fraction")
_VISIBLE_DEVICES = (*VISIBLE_DEVICES, "GGML_VK_VISIBLE_DEVICES")


def read_command(job: Job, invocation: Invocation | None) -> Job:
    if invocation is None or _is_ollama(invocation):
        return job
    settings = _settings(job, invocation, _options(job, invocation))
    return replace(
        job,
        gpus=settings.gpus,
        batch_size=None if settings.unified else settings.slots,
        seq_len=max(1, settings.context // settings.streams) if settings.context else None,
    )


def gpus_named(invocation: Invocation) -> tuple[str, ...] | None:
    options = Options(() if _is_ollama(invocation) else invocation.arguments, invocation.environ)
    numbers = gpus_in_use(options, None)[0]
    return None if None in numbers or numbers == [*range(len(numbers))] else tuple(map(str, numbers))


def footprint(
    job: Job, invocation: Invocation | None, *, device: Device, layers: bool, progress: Callable[[str], None] | None
) -> Footprint:
    server_on = _server_by_card(job, invocation)

    def on_device(card: Device) -> Footprint:
        if id(card) not in known:
            server = resolve_flash_attention(server_on(card), card)
            known[id(card)] = card, replace(footprint_on(server, card, layers=layers), on_device=on_device)
        return known[id(card)][1]

    # A verdict asks about one card several times. Keeping the card keeps its id its own.
    known: dict[int, tuple[Device, Footprint]] = {}
    return on_device(device)


def adjustable(job: Job, invocation: Invocation | None, footprint: Footprint) -> frozenset[str]:
    """Ollama's settings belong to its server and its models, so `ollama run` has none to change."""
    return frozenset() if invocation and _is_ollama(invocation) else _KEYS


def with_settings(job: Job, invocation: Invocation | None, settings: dict[str, Any]) -> Job:
    """`seq_len` is the context of one request, and `batch_size` the number of slots that each hold one.

    A command that left its layers unset gets all of them on the GPU, or else any context would fit at the CPU's speed.
    """
    if not settings:
        return job
    if unknown := settings.keys() - (_KEYS if invocation is None or not _is_ollama(invocation) else set()):
        raise InputError("cannot be changed in this command", key=min(unknown))
    server, changed = _server(job, invocation), replace(job, **settings)
    trained = server.model.trained_context
    if settings.get("seq_len", 0) > trained:
        raise InputError(f"is more than the {trained:,} tokens that the model was trained for", key="seq_len")
    if invocation is None:
        return changed
    now = server.settings
    flags: dict[str, object] = {"-ngl": ALL_LAYERS} if now.gpu_layers is None else {}
    if "batch_size" in settings:
        flags["-np"] = settings["batch_size"]
        if _options(job, invocation).switch("-kvu"):
            flags["-no-kvu"] = True
    if settings.keys() & {"seq_len", "batch_size"}:
        length = settings.get("seq_len") or (now.context or trained * now.streams) // now.streams
        flags["-c"] = length * settings.get("batch_size", now.streams)
    if "kv_cache_dtype" in settings:
        flags["-ctk"] = flags["-ctv"] = _cache_type(changed)
    if settings.get("gpus", now.gpus) != now.gpus:
        flags |= _spread_over(settings["gpus"], _options(job, invocation))
    return _with_flags(changed, invocation, flags)


def alternatives(
    job: Job, invocation: Invocation | None, footprint: Footprint, device: Device
) -> Iterator[tuple[Job, str]]:
    from gpuprobe.estimator.serving.llama_cpp.advice import flag_changes

    if invocation and _is_ollama(invocation):
        return
    options = _options(job, invocation)
    for flags, summary in flag_changes(resolve_flash_attention(_server(job, invocation), device), device):
        if invocation:
            yield _with_flags(job, invocation, flags), summary
        elif "-ctk" in flags:
            yield replace(job, kv_cache_dtype=str(flags["-ctk"])), summary
        else:  # No job key says it, so the suggestion is a command.
            yield replace(job, model=None, command=("llama-server", *options.changed(flags))), summary


def _is_ollama(invocation: Invocation) -> bool:
    return invocation.program[0] == "ollama"


def _server_by_card(job: Job, invocation: Invocation | None) -> Callable[[Device], Server]:
    if invocation and _is_ollama(invocation):
        from gpuprobe.estimator.serving.llama_cpp.ollama import StoredModel

        return partial(StoredModel(invocation.arguments, invocation.environ).server, gpus=job.gpus or 1)
    server = _server(job, invocation)
    return lambda _: server


def _server(job: Job, invocation: Invocation | None) -> Server:
    options = _options(job, invocation)
    settings = _settings(job, invocation, options)
    environ, path = (invocation.environ, invocation.path) if invocation else (os.environ, str)
    server = load_server(options, settings, environ, path)
    notes, warnings = [], list(server.warnings)
    if _build(job, invocation) is None:
        notes.append(f"llama.cpp b{TESTED_BUILD}, since its build is not known; `versions` sets it")
    if invocation is None:
        notes.append("every layer goes to the GPU; to size a partial offload, give the llama-server command")
        warnings += [f"{key} has no effect on a GGUF model" for key in _UNUSED_KEYS if getattr(job, key)]
    elif settings.gpus == 1 and not options.every("-dev", "-sm", "-ts"):
        notes.append("one GPU; llama.cpp spreads over all that it can see, so set `gpus` or -ts to size that")
    return replace(server, assumptions=tuple(notes), warnings=tuple(warnings))


def _build(job: Job, invocation: Invocation | None) -> Build | None:
    if invocation and invocation.container:
        return find_build(job, None, invocation.container.tag)
    return find_build(job, invocation.command.path if invocation else None, None)


def _settings(job: Job, invocation: Invocation | None, options: Options) -> Settings:
    gpus = job.gpus
    if invocation and gpus is None:
        lists = (invocation.command.environ.get(name) for name in _VISIBLE_DEVICES)
        gpus = next((len(listed.split(",")) for listed in lists if listed), invocation.command.gpus)
        gpus = invocation.visible_gpus if invocation.container else gpus
    server = invocation is None or "serve" in invocation.program[-1]
    if invocation and invocation.container and invocation.container.entry_point is None:
        server = server and not (invocation.container.tag or "").startswith("light")  # That image starts llama-cli.
    return read_settings(options, _build(job, invocation) or Build(), server=server, gpus=gpus)


def _options(job: Job, invocation: Invocation | None) -> Options:
    """The command's options, or those that a job's keys stand for."""
    if invocation:
        return Options(invocation.arguments, invocation.environ)
    assert job.model is not None
    if job.task == "train":
        raise job.error("task", "llama.cpp only serves; a GGUF model cannot be sized for training")
    path = os.path.abspath(os.path.join(job.folder, os.path.expanduser(job.model)))
    on_hub = not os.path.exists(path) and is_repository(job.model) and not job.model.endswith(".gguf")
    words: list[object] = [*(("-hf", job.model) if on_hub else ("-m", path)), "-ngl", ALL_LAYERS]
    if job.batch_size:
        words += ["-np", job.batch_size]
    if job.seq_len:
        words += ["-c", (job.seq_len + (job.new_tokens or 0)) * (job.batch_size or 1)]
    if job.kv_cache_dtype:
        words += ["-ctk", _cache_type(job), "-ctv", _cache_type(job)]
    if job.attention:
        words += ["-fa", "off" if job.attention == "eager" else "on"]
    if (job.gpus or 1) > 1:
        words += ["-ts", _equal_shares(job.gpus or 1)]
    return Options([str(word) for word in words], {})


def _cache_type(job: Job) -> str:
    written = (job.kv_cache_dtype or "auto").lower()
    if (name := _CACHE_TYPE_NAMES.get(written, written)) not in CACHE_TYPES:
        raise job.error("kv_cache_dtype", f"llama.cpp has no {written[:40]!r} cache; use {', '.join(CACHE_TYPES)}")
    return name


def _equal_shares(gpus: int) -> str:
    return ",".join("1" * gpus)


def _spread_over(gpus: int, options: Options) -> dict[str, object]:
    flags: dict[str, object] = {"-dev": None, "-ts": _equal_shares(gpus)}
    return flags | {"-sm": "layer"} if options.text("-sm") == "none" else flags


def _with_flags(job: Job, invocation: Invocation, flags: Mapping[str, object]) -> Job:
    arguments = _options(job, invocation).changed(flags)
    command = invocation.rebuild(arguments, gpus=job.gpus if "-ts" in flags else None)
    return read_command(replace(job, command=command), replace(invocation, arguments=arguments))
