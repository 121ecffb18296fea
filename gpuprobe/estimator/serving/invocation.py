"""An engine's own arguments, found inside the launchers, shell script or container that start it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuprobe.estimator.serving.container import Container, parse_container
from gpuprobe.estimator.serving.engines import ENGINES, Registration
from gpuprobe.job.command import Command, command_of
from gpuprobe.job.command.spec import count_visible
from gpuprobe.job.spec import Job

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

    @functools.cached_property
    def environ(self) -> dict[str, str]:
        """The whole environment that the engine sees."""
        host = self.command.environment()
        return _container_environ(self.container, host) if self.container else host

    def path(self, written: str) -> str:
        """Where a path in the arguments is on this machine. It need not exist."""
        mounted = self.container.host_path(written) if self.container else None
        return mounted or os.path.abspath(os.path.join(self.command.folder, os.path.expanduser(written)))

    @property
    def visible_gpus(self) -> int | None:
        """How many GPUs the command itself lets the engine see. None when it does not limit them."""
        return (
            (count_visible(self.container.environ) or self.container.gpus)
            if self.container
            else self.command.visible_gpus
        )

    def rebuild(
        self,
        arguments: Sequence[str],
        environ: Mapping[str, str] | None = None,
        *,
        gpus: int | None = None,
        nodes: int | None = None,
    ) -> tuple[str, ...]:
        """The whole command with these arguments for the engine, these variables added, and Slurm's counts changed."""
        outer = self.command.arguments
        before = [*outer[: len(outer) - len(self.arguments)]]
        if self.container and environ:
            at = self.container.image_at
            before[at:at] = [word for name, value in environ.items() for word in ("-e", f"{name}={value}")]
            environ = None
        return self.command.rebuild(arguments=(*before, *arguments), environ=environ, gpus=gpus, nodes=nodes)


def find_invocation(job: Job) -> Invocation | None:
    """The engine that the job's command starts, if it starts one."""
    command = command_of(job)
    words = (command.name, *command.arguments)
    container = parse_container(command)
    for engine in ENGINES:
        if container:
            if container.image not in engine.images:
                continue
            words = _container_words(container, engine)
        if program := engine.program_in(words):
            return Invocation(
                engine=engine,
                program=program,
                arguments=words[len(program) :],
                command=command,
                container=container,
            )
    return None


def _container_words(container: Container, engine: Registration) -> tuple[str, ...]:
    """The container's command, starting with a program's base name or a Python module."""
    given = container.entry_point
    first = engine.images[container.image] if given is None else (given,) if given else ()
    words = (*first, *container.words)
    if not words:
        return ()
    name = os.path.basename(words[0])
    return words[words.index("-m") + 1 :] if name.startswith("python") and "-m" in words else (name, *words[1:])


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
