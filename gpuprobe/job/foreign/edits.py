"""Changes to a job, as edits of the training configs that it was read from."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.job.document import Document, KeyPath, dotted, read_document
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.settings import job_from_facts, read_facts
from gpuprobe.job.foreign.spellings import edits_for
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job

# File -> the path to a key -> its new value. None removes the key.
Edits = dict[str, dict[KeyPath, Any]]

# The job keys that a training config can decide.
STEP_KEYS = (
    "model", "model_args", "task", "framework", "batch_size", "eval_batch_size", "gradient_accumulation", "seq_len",
    "precision", "quantization", "optimizer", "attention", "loss", "gradient_checkpointing", "lora", "gpus", "nodes",
    "sharding", "offload", "tensor_parallel", "pipeline_parallel", "allocator",
)  # fmt: skip
# What a job that is silent means.
_SILENT = {
    **dict.fromkeys(("gradient_accumulation", "gpus", "nodes", "tensor_parallel", "pipeline_parallel"), 1),
    "task": "train",
    "framework": "transformers",
    "optimizer": "adamw",
    "loss": "full",
    "sharding": "ddp",
    "gradient_checkpointing": False,
    "allocator": "default",
}


class Rewritten(NamedTuple):
    edits: Edits
    # What the edited files say.
    facts: Facts


def file_edits(job: Job, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """Suggested job keys as `file -> key -> value`. A nested key is dotted, and None removes a key.

    Gives None for a job with no training config, and where its files cannot express the whole change.
    """
    if job.recipe is None or not settings or not set(settings) <= set(STEP_KEYS):
        return None
    changed = replace(job, **{key: KEYS[key].parse(value) for key, value in settings.items()})
    rewritten = rewrite(changed, settings, keep=job.recipe.own.keys() - settings.keys())
    if rewritten is None:
        return None
    files = {file: {dotted(path): value for path, value in edits.items()} for file, edits in rewritten.edits.items()}
    # The job file's own keys win over the configs, so they change too.
    own = {key: value for key, value in settings.items() if key in job.recipe.own and job.places[key].file == job.file}
    return (files | ({os.path.abspath(job.file): own} if own and job.file else {})) or None


def rewrite(job: Job, keys: Collection[str], keep: Collection[str]) -> Rewritten | None:
    """The edits after which the job's files give its values of `keys`, or None when no edits do.

    `keep` names the job's keys that go on being given beside the files.
    """
    try:
        as_read, facts = _read(job, keep, {})
        edits: Edits = {}
        for key in (key for key in keys if _meaning(job, key) != _meaning(as_read, key)):
            for section, name, value in edits_for(key, job, facts):
                for path in section.paths_to(name):
                    edits.setdefault(os.path.abspath(section.document.file), {})[path] = value
        edited, facts = _read(job, keep, edits)
    except InputError:
        return None
    differing = {key for key in STEP_KEYS if _meaning(job, key) != _meaning(edited, key)}
    # A tool that turns on expandable segments with more GPUs only lowers the need.
    if edited.allocator == "expandable" and "allocator" not in keys:
        differing.discard("allocator")
    is_new = set(map(_problem, edited.unmodelled)) - set(map(_problem, job.unmodelled))
    return None if differing or is_new else Rewritten(edits, facts)


def _problem(unmodelled: str) -> str:
    """Without the setting's own value and place, which an edit may change."""
    return unmodelled.partition("): ")[2] or unmodelled


def _meaning(job: Job, key: str) -> object:
    value = getattr(job, key)
    if key == "precision":
        return _precision(job)
    if key == "lora" and value:
        return replace(value, dropout=value.dropout or None)
    if key == "model" and value and os.path.exists(path := os.path.join(job.folder, os.path.expanduser(value))):
        return os.path.abspath(path)
    return _SILENT.get(key) if value is None else frozenset(value) if key == "offload" else value


def _precision(job: Job) -> object:
    """The job's precision, spelled in full."""
    precision = job.precision or "fp32"
    if precision not in ("fp16", "bf16"):
        return precision
    scheme = "pure" if job.lora else "amp" if job.sharding in (None, "ddp") else "mixed"
    return f"{scheme}-{precision}"


def _read(job: Job, keep: Collection[str], edits: Edits) -> tuple[Job, Facts]:
    assert job.recipe

    def opener(file: str) -> Document:
        document = read_document(file)
        for path, value in edits.get(os.path.abspath(file), {}).items():
            document = replace(document, data=with_value(document.data, path, value))
        return document

    own = {key: getattr(job, key) for key in keep}
    outside = {key: getattr(job, key) for key in ("versions", "python", "command", "file", "folder")}
    documents = [opener(file) for file in job.recipe.files]
    facts = read_facts(documents, own, Job(**(outside | own)), opener)
    return job_from_facts(facts, documents, job.recipe.checkpoint_type), facts


def with_value(data: Any, path: KeyPath, value: object) -> object:
    if not path:
        return value
    if not isinstance(data, dict | None):
        raise InputError("is not a mapping")
    inner = with_value((data or {}).get(path[0]), path[1:], value)
    return {key: item for key, item in {**(data or {}), path[0]: inner}.items() if key != path[0] or item is not None}
