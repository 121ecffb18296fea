"""From a job file, its `--set` overrides and the files that it reads `from`, to one checked Job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.job.allocator import with_allocator
from gpuprobe.job.conflicts import conflicts
from gpuprobe.job.document import LARGEST_DOCUMENT, Document, parse_document, read_document
from gpuprobe.job.environment import variables_of
from gpuprobe.job.model_argument import model_named
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import ENGINES, Job, Place
from gpuprobe.job.values import match_name, shown
from gpuprobe.text import decode, fold
from gpuprobe.units import format_size

OVERRIDE = "--set"
# Stands for the file, in errors, of a job that has none.
COMMAND_LINE = "command line"
_BY_FOLDED_NAME = {fold(key): key for key in KEYS}
_TOO_LARGE = f"is larger than the limit of {format_size(LARGEST_DOCUMENT)}"
_FOR_EDITORS = "$schema"
_OPEN_FILES = ("model", "from", "inputs", "step", "python")
_ON_PYTORCH = (None, "transformers", "litgpt", "pytorch", *ENGINES)


class _Entry(NamedTuple):
    """One top-level key as it stands in a document."""

    document: Document
    written: str
    raw: object

    @property
    def place(self) -> Place:
        return self.document.place(self.written)


def load_job(path: str | os.PathLike[str], overrides: Sequence[str] = (), command: Sequence[str] = ()) -> Job:
    """The job in a job file or a training config, or the job of a model that is named in the file's place.

    `overrides` are KEY=VALUE texts. `command`, when given, replaces the job's own.
    """
    model = model_named(os.fspath(path), has_settings=bool(overrides or command))
    document = read_document(path) if model is None else Document(COMMAND_LINE, {"model": model}, {})
    return job_from_document(document, overrides, command)


def job_from_command(words: Sequence[str], overrides: Sequence[str] = ()) -> Job:
    """The job of a command that comes with no job file. Its paths are relative to the current folder."""
    return job_from_document(Document(COMMAND_LINE, {"command": list(words)}, {}), overrides)


def job_from_mapping(mapping: Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """A job given in code. Its paths are relative to the current folder."""
    import json

    pieces, length = [], 0
    try:
        for piece in json.JSONEncoder(default=str, ensure_ascii=False).iterencode(dict(mapping)):
            pieces.append(piece)
            if (length := length + len(piece)) > LARGEST_DOCUMENT:
                raise InputError(_TOO_LARGE, file="job")
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"is not made of plain values: {error}", file="job") from None
    return job_from_document(replace(parse_document("".join(pieces), "job"), lines={}), overrides)


def declared_job(data: bytes) -> Job:
    """A job of declared figures from a caller who is not trusted with our files. Opens nothing."""
    if len(data) > LARGEST_DOCUMENT:
        raise InputError(_TOO_LARGE, file="request")
    entries = _entries(parse_document(decode(data), "request"))
    job = _job(_parse(entries), {key: entry.place for key, entry in entries.items()}, "request")
    for key in _OPEN_FILES:
        if key in entries:
            raise job.error(key, "the daemon takes declared figures only; send `memory`, or use `preflight --server`")
    if job.memory is None:
        raise job.error("memory", "the daemon takes declared figures only, and sizes no command; send `memory`")
    if any(kernel.source for kernel in job.kernels):
        raise job.error("kernels", "the daemon builds no kernel; leave out `source`")
    return _checked(_with_runtime(job))


def job_from_document(document: Document, overrides: Sequence[str] = (), command: Sequence[str] = ()) -> Job:
    foreign = [document] if _is_foreign(document) else []
    entries = {} if foreign else _entries(document)
    for override in overrides:
        _apply_override(entries, override)
    if command:
        entries["command"] = _Entry(Document(COMMAND_LINE, None, {}), "command", list(command))
    own = _parse(entries)
    places = {key: entry.place for key, entry in entries.items()}
    job = _with_paths(_job(own, places, document.file))
    foreign += [read_document(_existing(job, "from", name)) for name in own.pop("from", ())]
    if foreign:
        from gpuprobe.job.foreign.settings import with_settings_from

        job = with_settings_from(foreign, own, job)
        if job.memory is None and job.model is None:
            raise job.error("model", "none of the job's files names a model; the job needs `memory` or `model`")
    elif job.memory is None and job.framework in _ON_PYTORCH:
        job = with_allocator(job, variables_of(job))
    return _checked(_with_runtime(job))


def _is_foreign(document: Document) -> bool:
    if not isinstance(document.data, dict) or all(fold(key) in _BY_FOLDED_NAME for key in document.data):
        return False
    from gpuprobe.job.foreign.settings import looks_foreign

    return looks_foreign(document)


def _entries(document: Document) -> dict[str, _Entry]:
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else f"holds {shown(document.data)}"
        raise InputError(f"{found}; a job is `key: value` lines, such as `memory: 12GiB`", file=document.file, line=1)
    entries: dict[str, _Entry] = {}
    for written, raw in document.data.items():
        if written == _FOR_EDITORS:
            continue
        key = _key(document, written)
        if key in entries:
            raise document.error((written,), f"is given twice; the first is on line {entries[key].place.line}")
        entries[key] = _Entry(document, written, document.as_typed(raw, written) if KEYS[key].verbatim else raw)
    return {key: entry for key, entry in entries.items() if entry.raw is not None}


def _key(document: Document, written: str) -> str:
    try:
        return _BY_FOLDED_NAME.get(fold(written)) or match_name(written, list(KEYS), "key")
    except ValueError as error:
        raise document.error((written,), str(error)) from None


def _apply_override(entries: dict[str, _Entry], override: str) -> None:
    name, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"expected KEY=VALUE, found {shown(override)}", file=OVERRIDE)
    written, _, field = name.strip().partition(".")
    document = replace(parse_document(text, OVERRIDE), lines={})
    key = _key(document, written)
    raw = document.as_typed(document.data) if KEYS[key].verbatim else document.data
    if key in _OPEN_FILES and isinstance(raw, str) and os.path.exists(raw):
        raw = os.path.abspath(raw)  # A path on the command line means what the shell completed.
    if field:
        before = entries[key].raw if key in entries else None
        others = {k: v for k, v in before.items() if fold(k) != fold(field)} if isinstance(before, dict) else {}
        raw = others | {field: raw}
    if raw is None:
        entries.pop(key, None)
    else:
        entries[key] = _Entry(document, written, raw)


def _parse(entries: dict[str, _Entry]) -> dict[str, Any]:
    parsed = {}
    for key, entry in entries.items():
        try:
            parsed[key] = KEYS[key].parse(entry.raw)
        except ValueError as error:
            raise entry.document.error((entry.written, *getattr(error, "path", ())), str(error)) from None
    return parsed


def _job(settings: dict[str, Any], places: dict[str, Place], file: str) -> Job:
    keys = {key: value for key, value in settings.items() if key != "from"}
    if file == COMMAND_LINE:
        return Job(**keys, folder=os.getcwd(), places=places)
    return Job(**keys, file=file, folder=os.path.dirname(os.path.abspath(file)), places=places)


def _existing(job: Job, key: str, name: str) -> str:
    path = os.path.abspath(os.path.join(job.folder, os.path.expanduser(name)))
    if not os.path.isfile(path):
        raise job.error(key, f"there is no file {path}")
    return path


def _with_paths(job: Job) -> Job:
    kernels = (replace(k, source=_existing(job, "kernels", k.source)) if k.source else k for k in job.kernels)
    python = _existing(job, "python", job.python) if job.python and os.sep in job.python else job.python
    return replace(job, kernels=tuple(kernels), python=python)


def _with_runtime(job: Job) -> Job:
    if job.runtime is None and any(kernel.source for kernel in job.kernels):
        return replace(job, runtime="opencl")
    return replace(job, runtime="hip") if job.runtime is None and job.framework == "hipcaffe" else job


def _checked(job: Job) -> Job:
    for key, problem in conflicts(job):
        raise job.error(key, problem)
    return job
