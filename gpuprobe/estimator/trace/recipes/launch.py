"""`trl sft`, `axolotl train` and `llamafactory-cli train` each start a launcher, which starts the real program.

A dry run follows no child process, so the command is read here and written again as that launcher's.

https://github.com/huggingface/trl/blob/v1.9.0/trl/cli/commands/training.py
https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/cli/utils/train.py
https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/launcher.py
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.trace.recipes import PROGRAMS
from gpuprobe.job.command import Command
from gpuprobe.job.command.flags import Words, is_option, plain_name
from gpuprobe.job.document import parse_document
from gpuprobe.job.foreign import llama_factory, trl
from gpuprobe.job.spec import Tool

TRL_METHODS = ("sft", "dpo", "grpo", "kto", "rloo", "reward")
# Tool -> the package that installs it.
PACKAGES = {"trl": "trl", "axolotl": "axolotl", "llama-factory": "llamafactory", "llama-factory-v1": "llamafactory"}


class Launch(Struct, frozen=True, kw_only=True):
    """What a tool is asked to train."""

    tool: Tool
    # TRL's script, or the subcommand of LLaMA-Factory's v1 trainer.
    method: str = "sft"
    config: str | None = None
    # The program's own arguments, without the config.
    arguments: Words = ()
    # Options for torchrun or `accelerate launch`, by their plain names.
    launcher_options: dict[str, str | None] = {}
    # `accelerate`, `torchrun` or `python`, where the user chooses in place of the tool.
    launcher: str | None = None


def launch_of(command: Command) -> Launch | None:
    """None for any other command."""
    tool, (action, *rest) = PROGRAMS.get(command.name), command.arguments or ("",)
    if tool is None or command.launcher not in (None, "srun") or {"-h", "--help"} & set(rest):
        return None
    if tool == "trl":
        return _trl(action, tuple(rest)) if action in TRL_METHODS else None
    if tool == "axolotl":
        return _axolotl(tuple(rest)) if action == "train" else None
    if llama_factory.is_enabled(command.environment(), "USE_V1"):
        tool = "llama-factory-v1"
    if action not in (("train",) if tool == "llama-factory" else ("train", "sft", "dpo", "rm")):
        return None
    config = rest.pop(0) if rest and rest[0].endswith((".yaml", ".yml", ".json")) else None
    return Launch(tool=tool, method="sft" if action == "train" else action, config=config, arguments=tuple(rest))


def _options(words: Words) -> Iterator[tuple[str, list[str], Words]]:
    """Each option's plain name, its values and its words. Words before the first option have the name ""."""
    starts = sorted({0, *(at for at, word in enumerate(words) if is_option(word))}) if words else []
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        name, equals, value = words[start].partition("=")
        if is_option(name):
            yield plain_name(name), [*[value] * len(equals), *words[start + 1 : end]], words[start:end]
        else:
            yield "", list(words[start:end]), words[start:end]


def _trl(method: str, words: Words) -> Launch:
    arguments: list[str] = []
    config, options = None, {}
    for name, values, own in _options(words):
        if name == "config" and values:
            config = values[0]
        elif re.fullmatch(trl.LAUNCHER_OPTIONS, name):
            options[name] = values[0] if values else None
        else:
            arguments += own
    return Launch(tool="trl", method=method, config=config, arguments=tuple(arguments), launcher_options=options)


def _axolotl(words: Words) -> Launch:
    split = words.index("--") if "--" in words else len(words)
    options = {name: values[0] if values else None for name, values, _ in _options(words[split + 1 :])}
    config = next((word for word in words[:split] if word.endswith((".yml", ".yaml")) and not is_option(word)), None)
    arguments: list[str] = []
    launcher = None
    for name, values, own in _options(tuple(word for word in words[:split] if word != config)):
        if name in ("cloud", "sweep"):
            raise InputError("starts other jobs than this one; check each config by itself", key=f"--{name}")
        if name == "launcher" and values:
            launcher = values[0]
        elif name in ("num_processes", "main_process_port") and values:
            options[name] = values[0]
        else:
            arguments += own
    return Launch(
        tool="axolotl", config=config, arguments=tuple(arguments), launcher_options=options, launcher=launcher
    )


def settings_in(launch: Launch) -> dict[str, Any]:
    """The arguments as a config would have them."""
    settings: dict[str, Any] = {}
    for name, values, _ in _options(launch.arguments):
        if not name:
            settings |= {key: _value(value) for key, _, value in (word.partition("=") for word in values)}
        elif not values:
            settings[name.removeprefix("no_")] = not name.startswith("no_")
        else:
            settings[name] = _value(values[0]) if len(values) == 1 else list(map(_value, values))
    return settings


def _value(text: str) -> object:
    try:
        return parse_document(text, "").data
    except InputError:
        return text


def with_config_options(launch: Launch, config: Mapping[str, object]) -> Launch:
    """TRL hands its launcher the keys of the config that its script does not know."""
    if launch.tool != "trl":
        return launch
    found = {key: value for key, value in config.items() if re.fullmatch(trl.LAUNCHER_OPTIONS, key[:100]) and value}
    options = {key: None if value is True else str(value) for key, value in found.items()}
    return replace(launch, launcher_options=options | launch.launcher_options)


def launcher_words(launch: Launch, python: str, environ: Mapping[str, str]) -> Words:
    """The interpreter and the launcher, with the counts that the tool is given and no others."""
    options = dict(launch.launcher_options)
    if launch.tool.startswith("llama-factory") and not launch.launcher:
        options = {name.lower(): environ[name] for name in ("NPROC_PER_NODE", "NNODES") if name in environ}
    if launch.launcher or launch.tool == "axolotl":
        by_torchrun = launch.launcher == "torchrun"
    elif launch.tool == "trl":
        by_torchrun = bool(options) and all(re.fullmatch(trl.TORCHRUN_OPTIONS, name) for name in options)
    else:
        by_torchrun = True
    if launch.launcher == "python":
        return (python,)
    if by_torchrun:
        # These tools start a process for each GPU. axolotl leaves torchrun its own default, which is one.
        options = ({} if launch.tool == "axolotl" else {"nproc_per_node": "gpu"}) | options
    elif name := options.pop("accelerate_config", None):
        options["config_file"] = trl.shipped_accelerate_config(name, python) or name
    listed = (f"--{key}" if value is None else f"--{key}={value}" for key, value in options.items())
    return (python, "-m", "torch.distributed.run" if by_torchrun else "accelerate.commands.launch", *listed)


def program_words(launch: Launch) -> Words:
    """The module that the launcher starts, with its arguments."""
    config = [launch.config] if launch.config else []
    program = {
        "trl": [f"trl.scripts.{launch.method}", *["--config"] * len(config), *config],
        "axolotl": ["axolotl.cli.train", *config],
        "llama-factory": ["llamafactory.launcher", *config],
        "llama-factory-v1": ["llamafactory.v1.launcher", launch.method, *config],
    }[launch.tool]
    return ("-m", *program, *launch.arguments)
