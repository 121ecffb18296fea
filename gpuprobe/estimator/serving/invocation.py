"""An engine's own arguments, found inside the launchers, shell script or container that start it."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.container import Container, parse_container, with_gpu_count
from gpuprobe.estimator.serving.engines import ENGINES, Registration
from gpuprobe.job.command import Command, parse_command
from gpuprobe.job.command.spec import count_visible

# The host's settings that say how to reach the hub, which a container does not inherit but we need.
_HUB_VARIABLES = ("HF_", "HUGGING", "GPUPROBE_", "XDG_CACHE_HOME")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "LLAMA_CACHE")


class Invocation(Struct, frozen=True, kw_only=True, dict=True):
    engine: Registration
    # The entry of `engine.programs` that starts it.
    program: tuple[str, ...]
    # The words after those.
    arguments: tuple[str, ...]
    command: Command
    container: Container | None = None
    # The environment that the command starts from.
    base: Mapping[str, str]

    @functools.cached_property
    def environ(self) -> dict[str, str]:
        """The whole environment that the engine sees."""
        host = self.command.environment(self.base)
        return _container_environ(self.container, host) if self.container else host

    def path(self, written: str) -> str:
        """Where a path in the arguments is on this machine. It need not exist."""
        mounted = self.container.host_path(written) if self.container else None
        return mounted or os.path.abspath(os.path.join(self.command.folder, os.path.expanduser(written)))

    @property
    def visible_gpus(self) -> int | None:
        """How many GPUs the command itself lets the engine see. None when it does not limit them."""
        if self.container is None:
            return self.command.visible_gpus
        handed_in = None if self.container.gpus is None else len(self.container.gpus)
        return min((n for n in (count_visible(self.container.environ), handed_in) if n is not None), default=None)

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.container is None or self.container.asks_for_gpus:
            return ()
        return ("the container is given no GPU, unless its daemon does that by default; add --gpus all",)

    def rebuild(
        self, arguments: Sequence[str], *, gpus: int | None = None, nodes: int | None = None
    ) -> tuple[str, ...]:
        """The whole command with these arguments for the engine, and its counts of GPUs and hosts changed."""
        outer = self.command.arguments
        if line := _shell_line(outer, self.program, self.arguments):
            at, start = line
            words = [*outer[:at], f"{start} {shlex.join(arguments)}", *outer[at + 1 :]]
        else:
            words = [*outer[: len(outer) - len(self.arguments)], *arguments]
        if self.container and gpus:
            words[: self.container.image_at] = with_gpu_count(words[: self.container.image_at], gpus)
        return self.command.rebuild(arguments=words, gpus=gpus, nodes=nodes)


def find_invocation(command: Command, base: Mapping[str, str] = os.environ) -> Invocation | None:
    """The engine that a command starts, if it starts one."""
    words = (command.name, *command.arguments)
    if container := parse_container(command):
        if (inner := _inner_command(container, command.folder)) is None:
            return None
        words = (inner.name, *inner.arguments)
        container = replace(container, environ=inner.environment(container.environ))
    for engine in ENGINES:
        if program := engine.program_in(words):
            arguments = words[len(program) :]
            if not _ends_with(command.arguments, arguments) and not _shell_line(command.arguments, program, arguments):
                return None
            return Invocation(
                engine=engine, program=program, arguments=arguments, command=command, container=container, base=base
            )
    return None


def _inner_command(container: Container, folder: str) -> Command | None:
    """What the container runs. None where that cannot be told without a look into the image."""
    words = container.words
    if container.entry_point is not None:
        words = (container.entry_point, *words) if container.entry_point else words
    elif engine := next((engine for engine in ENGINES if engine.entry_point(container.image)), None):
        chosen = engine.entry_switches.get(words[0]) if words else None
        words = (chosen, *words[1:]) if chosen else (*engine.entry_point(container.image), *words)
    try:
        inner = parse_command(words, folder=folder, environ=container.environ)
    except InputError:
        return None
    return None if inner.read else inner  # A script's path is one inside the container.


def _ends_with(words: tuple[str, ...], end: tuple[str, ...]) -> bool:
    return len(end) <= len(words) and words[len(words) - len(end) :] == end


def _shell_line(words: tuple[str, ...], program: tuple[str, ...], arguments: tuple[str, ...]) -> tuple[int, str] | None:
    """For an engine inside a container's `bash -c`: which word is the line, and its text up to the arguments."""
    if arguments and not _ends_with(words, arguments):
        pattern = r"(?s).*\b" + r"[\s\\]+".join(map(re.escape, program)) + r"(?=[\s\\])"
        for at in reversed(range(len(words))):
            if found := re.match(pattern, words[at]):
                return at, found[0]
    return None


def _container_environ(container: Container, host: Mapping[str, str]) -> dict[str, str]:
    environ = {name: value for name, value in host.items() if name.startswith(_HUB_VARIABLES)}
    if (home := container.host_path("/root/.cache/huggingface")) and os.path.isdir(home):
        environ["HF_HUB_CACHE"] = os.path.join(home, "hub")
    for name, value in container.environ.items():
        if name not in _CACHE_VARIABLES:
            environ[name] = value
        elif path := container.host_path(value):
            environ[name] = path
            if name == "HF_HOME":
                environ["HF_HUB_CACHE"] = os.path.join(path, "hub")
    return environ
