"""What users can depend on, as plain data. `python -m tests.project.interface` prints it, to record a release."""

import inspect
import json
from typing import get_args

import click
import msgspec

import gpuprobe
from gpuprobe.cli.main import COMMANDS, group
from gpuprobe.explain.causes import Cause
from gpuprobe.explain.diagnose import Explanation
from gpuprobe.job.schema import KEYS
from gpuprobe.launch.history import Run
from gpuprobe.verdict import EXIT_STATUS, Code


def flags():
    for name in COMMANDS:
        for option in group.get_command(click.Context(group), name).params:
            if isinstance(option, click.Option):
                yield from (f"{name} {flag}" for flag in option.opts)
                yield from [f"{name} ${option.envvar}"] * bool(option.envvar)
        yield name


def job_keys(prefix="", schemas=None):
    for name, schema in (schemas or {name: key.json_schema for name, key in KEYS.items()}).items():
        yield prefix + name
        inner = schema.get("items", schema)
        yield from (f"{prefix}{name}: {value}" for value in inner.get("enum", ()))
        if "properties" in inner:
            yield from job_keys(f"{prefix}{name}.", inner["properties"])


def fields(path, kind):
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            yield f"{path}.{field.encode_name}"
            yield from fields(f"{path}.{field.encode_name}", field.type)
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "value_type", None)):
        if inner is not None:
            yield from fields(path, inner)


def python_names():
    for name in gpuprobe.__all__:
        yield name
        if inspect.isfunction(value := getattr(gpuprobe, name)):
            yield from (f"{name}({parameter})" for parameter in inspect.signature(value).parameters)
        elif issubclass(value, msgspec.Struct):
            yield from (f"{name}.{member}" for member in vars(value) if not member.startswith("_"))


def interface():
    answers = {"devices": gpuprobe.Snapshot, "preflight": gpuprobe.Verdict, "explain": Explanation, "history": Run}
    parts = {
        "flags": flags(),
        "job keys": job_keys(),
        "JSON fields": (
            each for name, kind in answers.items() for each in fields(name, msgspec.inspect.type_info(kind))
        ),
        "codes": (
            *get_args(Code),
            *get_args(Cause),
            *(f"{word} exits {status}" for word, status in EXIT_STATUS.items()),
        ),
        "Python names": python_names(),
    }
    return {part: sorted(set(names)) for part, names in parts.items()}


if __name__ == "__main__":
    print(json.dumps(interface(), indent=0))
