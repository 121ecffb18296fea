"""The dry run of a training config, under the tool that it is written for."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import yaml
from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.trace.cache import cache_folder, write_file
from gpuprobe.estimator.trace.recipes import dry_run
from gpuprobe.estimator.trace.recipes.launch import PACKAGES, TRL_METHODS, Launch, with_config_options
from gpuprobe.footprint import Footprint
from gpuprobe.job.command import parse_command
from gpuprobe.job.document import LARGEST_DOCUMENT, KeyPath, read_document
from gpuprobe.job.environment import interpreter_of, readable_command
from gpuprobe.job.foreign.edits import STEP_KEYS, Rewritten, rewrite, with_value
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import normal_name
from gpuprobe.job.foreign.spellings import NAMES
from gpuprobe.job.foreign.trl import LAUNCHER_OPTIONS
from gpuprobe.job.spec import Job, TrainingConfigs
from gpuprobe.snapshot import Device
from gpuprobe.text import read_text
from gpuprobe.versions import installed_versions

# The launch gives these. The files give all the others.
_OF_THE_LAUNCH = ("gpus", "nodes", "allocator")
_GIVE_THE_COMMAND = "to size it by a dry run, give the command itself: `gpuprobe preflight -- COMMAND`"


def footprint(
    job: Job, *, card: Callable[[], Device], progress: Callable[[str], None] | None, need_only: bool
) -> Footprint:
    """Raises CannotTellError, saying what would make a dry run possible or why it failed."""
    assert job.recipe
    python = _interpreter(job, job.recipe)
    rewritten = rewrite(job, [key for key in STEP_KEYS if key not in _OF_THE_LAUNCH], keep=_OF_THE_LAUNCH)
    if rewritten is None:
        raise CannotTellError("a dry run needs the job's own keys to be written into its config; move them there")
    launch, variables = _launch(job, job.recipe, rewritten)
    outer = readable_command(job) or parse_command([python])
    outer = replace(outer, environ=outer.environ | variables)
    try:
        found = dry_run.footprint(job, launch, outer, python, device=card(), progress=progress, need_only=need_only)
    except (CannotTellError, InputError) as error:
        raise CannotTellError(f"a dry run with {PACKAGES[launch.tool]} failed: {error}") from None
    if ignored := _ignored_keys(job.recipe, rewritten.facts, found.warnings):
        raise CannotTellError(f"TRL's own script has no {', '.join(ignored)}, so {_GIVE_THE_COMMAND}")
    command = f"trl {launch.method}" if launch.tool == "trl" else PACKAGES[launch.tool]
    note = f"the config has more than arithmetic can size, so it had a dry run under {command}, with {python}"
    counts = ["gpus 1"] if job.gpus is None else []
    return replace(found, assumptions=(note, *counts, *found.assumptions))


def _interpreter(job: Job, configs: TrainingConfigs) -> str:
    if configs.tool is None or (configs.tool == "trl" and configs.method not in TRL_METHODS):
        raise CannotTellError(_GIVE_THE_COMMAND)
    package, python = PACKAGES[configs.tool], interpreter_of(job)
    if not (python and installed_versions(python, [package])):
        raise CannotTellError(
            f"to size it by a dry run, install {package} (`pip install {package}`), "
            "or name an interpreter that has it with `--set python=PATH`"
        )
    return python


def _ignored_keys(configs: TrainingConfigs, facts: Facts, warnings: Sequence[str]) -> list[str]:
    """The keys that matter and that the dry run warned it passed over. They show a file for the user's own script."""
    assert facts.trainer
    data, asked = facts.trainer.document.data, facts.trainer.asked

    def matters(key: str) -> bool:
        is_unmodelled = any(setting.startswith((f"{key}:", f"{key} (")) for setting in configs.unmodelled)
        return is_unmodelled or normal_name(key) in asked or isinstance(data[key], dict)

    named = (key for key in data if any(warning.endswith(f"has no argument `{key}`") for warning in warnings))
    return [f"`{key}`" for key in named if matters(key) and not re.fullmatch(LAUNCHER_OPTIONS, key)]


def _launch(job: Job, configs: TrainingConfigs, rewritten: Rewritten) -> tuple[Launch, dict[str, str]]:
    """The tool's launch, on copies of the files that hold the job's own keys too, and the variables that it needs."""
    assert configs.tool
    assert configs.file
    edits, facts = rewritten
    changes = edits.get(configs.file, {}) | _absolute_paths(job, facts)
    launch = Launch(tool=configs.tool, method=configs.method, config=_copy(configs.file, changes))
    launch = with_config_options(launch, read_document(configs.file).data)
    if file := configs.launcher_file:
        options = {key: value for key, value in launch.launcher_options.items() if key != "accelerate_config"}
        options["config_file"] = _copy(file, edits.get(file, {}))
        launch = replace(launch, launcher_options=options, launcher="accelerate")
    needs_ranks = facts.deepspeed or job.sharding or configs.tool == "llama-factory-v1"
    return launch, {"FORCE_TORCHRUN": "1"} if needs_ranks and configs.tool.startswith("llama") else {}


def _absolute_paths(job: Job, facts: Facts) -> dict[KeyPath, Any]:
    """The tool takes paths from the current folder, and they may have been found from the file's."""
    assert facts.trainer
    changes: dict[KeyPath, Any] = {}
    if os.path.exists(model := os.path.abspath(os.path.join(job.folder, os.path.expanduser(job.model or "")))):
        changes[facts.trainer.path_to(NAMES[facts.tool]["model"])] = (
            model if os.path.isdir(model) else _folder_of(model)
        )
    # DeepSpeed's config is a file of its own, unless it is part of the trainer's or Accelerate's names it.
    by_launcher = facts.launcher and facts.launcher.word("distributed_type") == "deepspeed"
    if facts.deepspeed and facts.deepspeed.document is not facts.trainer.document and not by_launcher:
        changes[facts.trainer.path_to("deepspeed")] = _kept("deepspeed.json", json.dumps(facts.deepspeed.document.data))
    return changes


def _folder_of(config: str) -> str:
    """The tools take a model's folder, and not its config under any name."""
    if os.path.basename(config) == "config.json":
        return os.path.dirname(config)
    return os.path.dirname(_kept("config.json", read_text(config, 16 * LARGEST_DOCUMENT)))


def _copy(file: str, changes: dict[KeyPath, Any]) -> str:
    """The file itself when nothing changes. Other values are read by YAML's own rules, as the tools read them."""
    if not changes and file.endswith((".yaml", ".yml")):
        return file
    data = read_document(file).data
    with contextlib.suppress(yaml.YAMLError):
        data = data if file.endswith(".json") else yaml.safe_load(read_text(file, LARGEST_DOCUMENT))
    for path, value in changes.items():
        data = with_value(data, path, value)
    return _kept(os.path.splitext(os.path.basename(file))[0] + ".yaml", yaml.safe_dump(data, sort_keys=False))


def _kept(name: str, text: str) -> str:
    """A file in our cache, named for its content so that an unchanged job finds its dry run again."""
    data = text.encode(errors="surrogateescape")
    path = os.path.join(cache_folder("configs"), hashlib.sha256(data).hexdigest()[:16], name)
    try:
        if not os.path.isfile(path):
            write_file(path, data)
    except OSError as error:
        raise CannotTellError(f"a dry run needs a copy of the config, and {path} cannot be written") from error
    return path
