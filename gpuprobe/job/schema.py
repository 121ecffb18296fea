"""Every key of the job file: how it is read, and what editors are told about it."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, get_args

from gpuprobe.job import spec, values
from gpuprobe.job.command_text import command_words
from gpuprobe.job.spec import Headroom, Lora
from gpuprobe.job.values import Parser
from gpuprobe.kernel import Kernel
from gpuprobe.snapshot import Runtime

Json = dict[str, Any]


class Key(NamedTuple):
    parse: Parser
    json_schema: Json
    # Whether the parser wants numbers and booleans as they were typed.
    verbatim: bool = False


def _count(description: str, most: int, least: int = 1) -> Key:
    schema = {"description": description, "type": "integer", "minimum": least, "maximum": most}
    return Key(values.whole(least, most), schema)


def _choice(description: str, literal: object, *, can_be_off: bool = False, **aliases: str) -> Key:
    names = get_args(literal)
    parse = values.choice(names, aliases)
    schema = {"description": description, "enum": [*names, "none"] if can_be_off else list(names)}
    return Key(values.or_off(parse) if can_be_off else parse, schema)


def _text(description: str) -> Key:
    return Key(values.text, {"description": description, "type": "string"}, verbatim=True)


def _size(description: str) -> Key:
    schema = {"description": description, "type": "string", "pattern": r"^[0-9.]+ ?([KMGTkmgt][Ii]?)?[Bb]?$"}
    return Key(values.positive(values.size), schema)


def _shape(description: str, most_axes: int) -> Key:
    schema = {"type": ["array", "string", "integer"], "items": {"type": "integer", "minimum": 1}, "maxItems": most_axes}
    return Key(values.shape(most_axes), {"description": description, **schema})


def _words(description: str, parse: Parser, item: Json | None = None) -> Key:
    schema = {"description": description, "type": ["array", "string"], "items": item or {"type": "string"}}
    return Key(parse, schema, verbatim=True)


def _record(description: str, build: Any, keys: dict[str, Key], *required: str) -> Key:
    parsers = {name: key.parse for name, key in keys.items()}
    return Key(
        lambda value: build(**values.fields(value, parsers, required)), object_schema(description, keys, *required)
    )


def object_schema(description: str, keys: dict[str, Key], *required: str) -> Json:
    properties = {name: key.json_schema for name, key in keys.items()}
    schema = {"description": description, "type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": list(required)} if required else {})


def _version(value: object) -> str:
    if not (
        match := re.fullmatch(
            r"(?:v|==)?(b?\d{1,6}(?:\.\d{1,6}){0,3})(?:[-+.]?[a-z][\w.+-]*)?", values.text(value).lower()
        )
    ):
        raise ValueError(f"expected a version such as 2.4.1, found {values.shown(value)}")
    return match[1]


def _model_args(value: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError(f"expected a mapping of names to values, found {values.shown(value)}")
    return value


def _headroom(value: object) -> Headroom:
    if values.text(value).endswith("%"):
        return Headroom(share=values.fraction(value))
    return Headroom(size=values.size(value))


def _kernel(**given: Any) -> Kernel:
    kernel = Kernel(**given)
    if kernel.local_size and kernel.global_size and len(kernel.local_size) != len(kernel.global_size):
        raise ValueError(
            f"local_size has {len(kernel.local_size)} dimensions but global_size has {len(kernel.global_size)}"
        )
    return kernel


_FRACTION = {"type": ["number", "string"], "minimum": 0, "maximum": 1}
_OFFLOAD = _choice("", spec.Offload, param="parameters", params="parameters", parameter="parameters")
_VERSIONS = _record(
    "Library versions, by default `python`'s or current.",
    dict,
    {name: Key(_version, {"type": ["string", "number"]}) for name in get_args(spec.Library)},
)
_LORA = _record(
    "Low-rank adapters over a frozen model.",
    Lora,
    {
        "rank": _count("The adapters' rank.", 2**16),
        "targets": _words(
            "Llama's module names, mlp, or all-linear.", values.positive(values.each(values.text, r"[\s,]+"))
        ),
        "dropout": Key(values.fraction, {"description": "Dropout on the adapters' input.", **_FRACTION}),
    },
    "rank",
)
_KERNEL = _record(
    "One kernel launch.",
    _kernel,
    {
        "name": _text("The kernel's name; with source, its function."),
        "local_size": _shape("Work-items in a work-group.", 3),
        "global_size": _shape("Work-items in the launch.", 3),
        "local_memory": Key(
            values.size_or_bytes, {"description": "Local memory asked for at launch.", "type": ["integer", "string"]}
        ),
        "source": _text("An OpenCL file, built on the real device to read the kernel's own limits."),
    },
    "name",
)

KEYS: dict[str, Key] = {
    "name": _text("A label for reports, leases and history."),
    "memory": _size("The whole need per GPU, taken as given."),
    "largest_allocation": _size("The largest single buffer."),
    "model": _text("A Hugging Face id, folder or config, a model file, or `module:callable`."),
    "model_args": Key(_model_args, {"description": "Config overrides, or the callable's arguments.", "type": "object"}),
    "from": _words("Training configs to read.", values.each(values.text)),
    "inputs": _text("A callable from batch size to inputs."),
    "step": _text("A callable from model and inputs to loss."),
    "versions": _VERSIONS._replace(verbatim=True),
    "framework": _choice(
        "By default the model format's.",
        spec.Framework,
        torch="pytorch",
        tf="tensorflow",
        huggingface="transformers",
        hf="transformers",
        ort="onnxruntime",
    ),
    "task": _choice("By default training.", spec.Task, training="train", inference="infer"),
    "batch_size": _count("Samples per GPU and forward pass.", 2**24),
    "eval_batch_size": _count("Samples per GPU in evaluation.", 2**24),
    "gradient_accumulation": _count("Forward passes per optimizer step.", 2**24),
    "seq_len": _count("Tokens per sample; the prompt, when generating.", 2**25),
    "new_tokens": _count("Tokens to generate.", 2**25, least=0),
    "input_shape": _shape("One sample, in the format's axis order.", 8),
    "precision": _choice(
        "By default fp32, or in inference the config's.",
        spec.Precision,
        float32="fp32",
        float16="fp16",
        half="fp16",
        bfloat16="bf16",
    ),
    "quantization": _choice("How frozen weights are stored.", spec.Quantization, can_be_off=True),
    "optimizer": _choice("By default the framework's usual one.", spec.Optimizer, adamwtorch="adamw"),
    "attention": _choice(
        "By default the family's own kernel.", spec.Attention, flashattention2="flash", flashattention="flash"
    ),
    "loss": _choice("How logits are held, by default in full.", spec.Loss),
    "gradient_checkpointing": Key(
        values.boolean, {"description": "Recompute activations in the backward pass.", "type": "boolean"}
    ),
    "lora": _LORA._replace(parse=values.or_off(_LORA.parse)),
    "gpus": _count("GPUs on each host, by default 1.", 1024),
    "nodes": _count("Hosts.", 2**16),
    "sharding": _choice("How ranks share states, by default not at all.", spec.Sharding, can_be_off=True),
    "offload": _words(
        "Kept in host memory.",
        values.or_off(values.each(_OFFLOAD.parse, r"[\s,+]+"), off=()),
        {"enum": list(get_args(spec.Offload))},
    ),
    "tensor_parallel": _count("GPUs that each layer is split over.", 1024),
    "pipeline_parallel": _count("Stages that the layers are split into.", 1024),
    "allocator": _choice("By default as PyTorch's variables say.", spec.Allocator, expandablesegments="expandable"),
    "memory_fraction": Key(
        values.positive(values.fraction),
        {"description": "The share that TensorFlow, JAX or an engine takes.", **_FRACTION},
    ),
    "kv_cache_dtype": _text("An engine's cache type, in its words."),
    "runtime": _choice("Whose limits apply, by default the card's.", Runtime, rocm="hip"),
    "kernels": Key(
        values.each(_KERNEL.parse), {"description": "Launches to check.", "type": "array", "items": _KERNEL.json_schema}
    ),
    "headroom": Key(_headroom, {"description": "A size or percentage to leave free.", "type": ["string", "integer"]}),
    "python": _text("The job's interpreter, by default on PATH."),
    "command": _words(
        "What `run` launches, with no shell.",
        command_words,
        {"type": ["string", "number", "boolean"]},
    ),
}
