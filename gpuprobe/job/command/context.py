"""What the wrappers that have been read so far give to the words after them."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuprobe.job.command.spec import Launcher, Wrapper
from gpuprobe.job.spec import Place


@dataclass
class Context:
    """Fields that Command also has mean the same there."""

    base: Mapping[str, str]
    folder: str
    environ: dict[str, str] = field(default_factory=dict)
    unset: set[str] = field(default_factory=set)
    wrappers: list[Wrapper] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    source: Place | None = None
    # The interpreter that a launcher runs its script with.
    python: str | None = None
    launcher: Launcher | None = None
    processes: int | None = None
    nodes: int | None = None
    all_gpus: bool = False
    passes_local_rank: bool = False
    ignores_visible_devices: bool = False
    # The options of the Slurm job that the command runs in, and the GPUs that it has on each node.
    slurm_options: tuple[str, ...] = ()
    allocated_gpus: int | None = None
    # The shell scripts that have been read. Forks share this list, so that scripts which call each other must end.
    scripts: list[str] = field(default_factory=list)

    def fork(self) -> Context:
        forked = copy.copy(self)
        forked.environ, forked.unset = dict(self.environ), set(self.unset)
        forked.wrappers, forked.read, forked.notes = list(self.wrappers), list(self.read), list(self.notes)
        return forked

    def get(self, name: str) -> str | None:
        return self.environ.get(name, None if name in self.unset else self.base.get(name))

    def remove(self, name: str) -> None:
        self.environ.pop(name, None)
        self.unset.add(name)

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.folder, path))

    def which(self, program: str) -> str | None:
        """The file that a program's name stands for. Links are not followed, as a virtual environment is one."""
        if os.sep in program:
            return self.absolute(program) if os.path.isfile(self.absolute(program)) else None
        folders = map(self.absolute, (self.get("PATH") or os.defpath).split(os.pathsep))
        return shutil.which(program, path=os.pathsep.join(folders))

    def activate(self, prefix: str, variable: str) -> None:
        """Put a virtual or conda environment first, as its activation script does."""
        self.environ[variable] = prefix
        self.environ["PATH"] = os.pathsep.join([os.path.join(prefix, "bin"), self.get("PATH") or os.defpath])
