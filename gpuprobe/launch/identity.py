"""Digests that tell whether two runs were of the same job, and of the same program."""

from __future__ import annotations

import ast
import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from gpuprobe.errors import InputError
from gpuprobe.job.command import parse_command
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.units import MIB

# Files with these endings are in the digest when they are a word of the command, as version 1 of the history has it.
_NAMED_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml")
_SOURCE_SUFFIXES = (*_NAMED_SUFFIXES, ".json", ".jsonnet", ".gin", ".cfg", ".ini", ".prototxt", ".sbatch", ".env")
# Data can be large, and a change in the samples nearly always changes its size.
_DATA_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".gguf")
_MOST_FILES = 500
# A relative path that may be a file of settings, or `@FILE`, which holds more arguments.
_MENTION = re.compile(
    rb"(?<![\w./-])(?:(?<=@)[\w./-]+|[\w.][\w./-]*\.(?:json|ya?ml|toml|txt|xml|cfg|conf|ini|gin|args|flags))(?![\w./-])"
)
# These differ from launch to launch, and change nothing in what a job allocates.
_PLACEMENT_VARIABLES = re.compile(r"SLURM_|MASTER_|SSH_|WANDB_|.*(VISIBLE_DEVICES|DEVICE_ORDER)|(OLD)?PWD|PATH")
# These keys change nothing in what the job allocates. The command has a digest of its own.
_NOT_IDENTITY = ("headroom", "command")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def job_digest(job: Job) -> str:
    """Of the job's folder and the keys that it sets, so that a key added in a later release changes no digest."""
    silent = Job()
    keys = [key for key in Job.__struct_fields__ if key in KEYS and key not in _NOT_IDENTITY]
    settings = {key: getattr(job, key) for key in keys if getattr(job, key) != getattr(silent, key)}
    if job.is_command:
        return _digest([os.path.realpath(job.folder), job.name, job.command])
    # Two files that say only `memory: 12GiB` have nothing else to tell them apart.
    file = None if job.name or job.model else os.path.basename(job.file or "")
    return _digest([os.path.realpath(job.folder), file, msgspec.to_builtins(settings, order="sorted", enc_hook=repr)])


def command_digest(words: Sequence[str]) -> str:
    """`python train.py` is another program in another folder, or once a file or variable that it reads changes."""
    try:
        folder = os.getcwd()
    except OSError:
        return _digest([None, *words])
    named = [word.rpartition("=")[2] for word in words if word.endswith(_NAMED_SUFFIXES)]
    contents, variables = _inputs(words)
    for path in named:
        contents.pop(os.path.abspath(path), None)
    return _digest([folder, *words, *map(_content, named), *sorted(contents.items()), *sorted(variables.items())])


def last_edit(words: Sequence[str]) -> float:
    """When a file last changed that the command may read, and whose content its digest lacks.

    The digest must leave these out, since the command may as well be what writes them.
    """
    contents = _inputs(words)[0]
    sources = {path: content for path, content in contents.items() if isinstance(content, bytes)}
    paths = set(contents)
    for source, text in (sources | {"": os.fsencode(" ".join(words))}).items():
        names = set(map(os.fsdecode, _MENTION.findall(text)))
        paths.update(os.path.join(base, name) for base in ("", os.path.dirname(source)) for name in names)
    covered = {path for path, content in sources.items() if len(content) < MIB}
    edited = (path for path in paths if os.path.isfile(path) and os.path.abspath(path) not in covered)
    return max(map(os.path.getmtime, edited), default=0)


def _inputs(words: Sequence[str]) -> tuple[dict[str, bytes | int | None], dict[str, str]]:
    """The user's own files that the command leads to, each with its content or size, and the variables they name."""
    # The words of `bash -c '...'` are looked at too, whatever the shell would make of them.
    inner = [part for word in words[1:] for part in _split(word)]
    pending = [os.path.abspath(part.rpartition("=")[2]) for part in inner]
    roots, programs = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)], set()
    with suppress(InputError):
        command = parse_command(words)
        pending += command.files()
        programs = {*command.read, *([command.path] if command.kind == "script" else [])}
        roots += [command.folder, os.path.dirname(command.path or "")]
    contents: dict[str, bytes | int | None] = {}
    names = set(re.findall(r"\$\{?(\w+)", " ".join(words)))
    while pending and len(contents) < _MOST_FILES:
        path = pending.pop()
        if path in contents or "-packages/" in path or not os.path.isfile(path):
            continue
        if path.endswith(_DATA_SUFFIXES):
            contents[path] = os.path.getsize(path)
        elif path.endswith(_SOURCE_SUFFIXES) or path in programs:
            contents[path] = content = _content(path)
            names.update(name.decode() for name in re.findall(rb"""(?:\$\{?|["'])([A-Z][A-Z0-9_]+)""", content or b""))
            pending += _referred_to(path, content or b"", roots) if path.endswith(".py") else ()
    return contents, {
        name: os.environ[name] for name in names & os.environ.keys() if not _PLACEMENT_VARIABLES.match(name)
    }


def _split(word: str) -> list[str]:
    try:
        return [word, *(part.rstrip(";") for part in shlex.split(word))]
    except ValueError:
        return [word]


def _referred_to(path: str, source: bytes, roots: Sequence[str]) -> Iterator[str]:
    """The paths at which a Python file's imports would be, and the configs that it names."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    here = os.path.dirname(path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (file for each in node.names for file in _module_files(each.name, (here, *roots)))
        elif isinstance(node, ast.ImportFrom):
            bases = (os.path.join(here, *[".."] * (node.level - 1)),) if node.level else (here, *roots)
            yield from (
                file for each in node.names for file in _module_files(f"{node.module or ''}.{each.name}", bases)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_NAMED_SUFFIXES):
            yield from (os.path.abspath(os.path.join(base, node.value)) for base in (here, "."))
        elif isinstance(node, ast.keyword) and node.arg == "config_path" and isinstance(node.value, ast.Constant):
            # Hydra composes a job from a folder of files.
            for folder, _, files in os.walk(
                os.path.join(here, str(node.value.value)) if node.value.value != "." else ""
            ):
                yield from (os.path.abspath(os.path.join(folder, name)) for name in sorted(files))


def _module_files(module: str, roots: Sequence[str]) -> Iterator[str]:
    parts = [part for part in module.split(".") if part]
    for root in filter(None, roots):
        for depth in range(1, len(parts) + 1):
            stem = os.path.abspath(os.path.join(root, *parts[:depth]))
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _content(path: str) -> bytes | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(MIB)
    return None
