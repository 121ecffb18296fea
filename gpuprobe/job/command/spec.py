"""What a command line turned out to be, and how to write it again with changes."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from gpuprobe.job.command.flags import Words
from gpuprobe.job.spec import Place

Kind = Literal["script", "module", "code", "program"]
Launcher = Literal["torchrun", "torch.distributed.launch", "accelerate", "deepspeed", "srun", "mpirun"]
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Wrapper(Struct, frozen=True):
    """The words of one wrapper, launcher or interpreter in front of the program."""

    words: Words
    # Takes GPUs a node and nodes, and gives these words with those counts.
    recount: Callable[[int, int], Words] | None = None
    # Whether what follows must be joined into one word, as after `sbatch --wrap`.
    takes_line: bool = False


class Command(Struct, frozen=True, kw_only=True):
    # As it was given.
    whole: Words
    kind: Kind
    # The script's path, the module's name, the code after `-c`, or the program.
    target: str
    arguments: Words
    # The script's or the program's file, when it exists.
    path: str | None = None
    # None when the program is not Python, or is not installed.
    python: str | None = None
    python_options: Words = ()
    folder: str
    # Only what the command itself sets and unsets.
    environ: dict[str, str] = {}
    unset: frozenset[str] = frozenset()
    launcher: Launcher | None = None
    # The processes that the launcher starts on each node. None with no launcher, or with one for each GPU.
    processes: int | None = None
    # GPUs on each node, and nodes. None when the command does not say.
    gpus: int | None = None
    nodes: int | None = None
    # Whether the launcher starts a process for each GPU that it finds.
    all_gpus: bool = False
    # Whether the launcher adds a `--local_rank` argument.
    passes_local_rank: bool = False
    ignores_visible_devices: bool = False
    # The shell script and line that hold the command, and the Python commands that run before it there.
    source: Place | None = None
    earlier: tuple[Command, ...] = ()
    notes: tuple[str, ...] = ()
    # The shell scripts, variable files and launcher configs that were read.
    read: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    # How many of the last arguments a shell script hands on from its own. None when it hands on none.
    forwarded: int | None = None

    @property
    def name(self) -> str:
        if self.kind in ("script", "program"):
            return os.path.basename(self.target)
        return self.target if self.kind == "module" else "-c"

    @property
    def words(self) -> Words:
        return (self.target, *self.arguments)

    @property
    def visible_gpus(self) -> int | None:
        """How many GPUs the command's own variables leave visible."""
        return count_visible(self.environ)

    @property
    def has_gpu_count(self) -> bool:
        """Whether `rebuild` can change the number of GPUs."""
        return self.launcher is not None and any(wrapper.recount for wrapper in self.wrappers)

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        return {name: value for name, value in base.items() if name not in self.unset} | self.environ

    def files(self) -> tuple[str, ...]:
        """The files that the command names or that were read for it. Arguments may name large data or weights."""
        named = (part for word in self.arguments for part in {word, word.partition("=")[2].lstrip("@")} if part)
        paths = [*self.read, *filter(None, [self.path]), *self._module_files(), *sorted(named)]
        paths += [path for command in self.earlier for path in command.files()]
        absolute = (os.path.normpath(os.path.join(self.folder, path)) for path in paths)
        return tuple(path for path in dict.fromkeys(absolute) if os.path.isfile(path))

    def _module_files(self) -> Iterator[str]:
        if self.kind == "module":
            for root in ("", *self.environment().get("PYTHONPATH", "").split(os.pathsep)):
                stem = os.path.join(root, *self.target.split("."))
                yield from (f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py")

    def rebuild(
        self,
        *,
        arguments: Sequence[str] | None = None,
        gpus: int | None = None,
        nodes: int | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> Words:
        """The whole command with other arguments, counts or variables.

        A command inside a shell script is spelled out, unless the script hands on the arguments that changed.
        """
        given = self.arguments if arguments is None else tuple(arguments)
        recount = gpus not in (None, self.gpus) or nodes not in (None, self.nodes or 1)
        if not recount and not environ:
            if given == self.arguments:
                return self.whole
            fixed = len(self.arguments) - (self.forwarded or 0)
            if self.forwarded is not None and given[:fixed] == self.arguments[:fixed]:
                return (*self.whole[: len(self.whole) - self.forwarded], *given[fixed:])
        words: Words = (self.target, *given)
        for wrapper in reversed(self.wrappers):
            own = wrapper.words
            if recount and wrapper.recount:
                own = wrapper.recount(gpus or self.gpus or 1, nodes or self.nodes or 1)
            if own[:1] == ("env",) or (own and is_assignment(own[0])):
                own = tuple(word for word in own if word.partition("=")[0] not in (environ or ()))
            if own != ("env",):
                words = (*own, shlex.join(words)) if wrapper.takes_line else (*own, *words)
        added = tuple(f"{name}={value}" for name, value in (environ or {}).items())
        return ("env", *added, *words) if added else words


def is_assignment(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals) and name.isascii() and name.isidentifier()


def count_visible(environ: Mapping[str, str]) -> int | None:
    listed = next((environ[name] for name in VISIBLE_DEVICES if name in environ), None)
    return None if listed is None else len([entry for entry in listed.split(",") if entry.strip() not in ("", "-1")])
