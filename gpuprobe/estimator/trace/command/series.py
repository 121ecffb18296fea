"""A shell script that runs several Python commands in turn needs what the largest of them needs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.footprint import Footprint
from gpuprobe.job.command import Command
from gpuprobe.job.command.flags import flags_in, plain_name
from gpuprobe.text import read_bytes
from gpuprobe.units import MIB

# Flags that a sweep varies, and that change no tensor's size.
_SWEPT = re.compile(r"(.*[_.])?(seed|lr|learning_rate|weight_decay|fold|run_name|exp_name|(out|output|save|log)_?dir)")
_USES_TORCH = re.compile(rb"torch|lightning|Trainer|AutoModel|cuda")


def distinct_earlier(last: Command) -> list[Command]:
    """The commands before the last, without those that repeat another with a different seed or rate."""
    kinds = {_without_swept(command): command for command in last.earlier}
    return [command for kind, command in kinds.items() if kind != _without_swept(last)]


def _without_swept(command: Command) -> object:
    swept = {flag.position for flag in flags_in(command.arguments) if _SWEPT.fullmatch(plain_name(flag.name))}
    return command.target, command.gpus, tuple(word for at, word in enumerate(command.arguments) if at not in swept)


def largest(sized: Sequence[tuple[Command, Footprint]], unsized: Sequence[tuple[Command, str]]) -> Footprint:
    """The largest footprint. What is not known of the other commands can only add to it."""
    command, chosen = max(sized, key=lambda each: sum(each[1].breakdown.values()))
    others = [(other, each) for other, each in sized if each is not chosen]
    left_out = [f"{other.name}: {text}" for other, each in others for text in each.unmodelled]
    left_out += [f"the growth of {other.name}; check it by itself" for other, each in others if each.growth]
    left_out += [f"the vLLM engine of {other.name}; check it by itself" for other, each in others if each.colocated]
    warnings = list(chosen.warnings)
    for other, why in unsized:
        if _may_use_gpu(other):
            left_out.append(f"{other.name}, which the script also runs ({why})")
        else:
            warnings.append(f"{other.name} was not sized, and does not seem to use PyTorch ({why})")
    return replace(
        chosen,
        assumptions=(f"the script runs several Python commands, and {command.name} needs most", *chosen.assumptions),
        unmodelled=(*chosen.unmodelled, *dict.fromkeys(left_out)),
        only_adds=chosen.only_adds | set(left_out),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _may_use_gpu(command: Command) -> bool:
    """False for a plain script that never names PyTorch, such as one that downloads data."""
    with contextlib.suppress(InputError):
        if command.kind == "script" and command.path and not command.launcher:
            return bool(_USES_TORCH.search(read_bytes(command.path, MIB)))
    return True
