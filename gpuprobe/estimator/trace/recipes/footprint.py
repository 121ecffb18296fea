"""The footprint of `trl sft`, `axolotl train` or `llamafactory-cli train`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.trace.recipes import dry_run
from gpuprobe.estimator.trace.recipes.launch import PACKAGES, Launch, launch_of, settings_in, with_config_options
from gpuprobe.footprint import Footprint
from gpuprobe.job.command import Command, command_of, set_flag
from gpuprobe.job.document import Document, read_document
from gpuprobe.job.foreign.settings import job_from_facts, read_facts
from gpuprobe.job.foreign.spellings import NAMES
from gpuprobe.job.load import COMMAND_LINE
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device

_SIZES = ("batch_size", "eval_batch_size", "gradient_accumulation", "seq_len")


class _Training:
    """A tool's command, its config, and the launcher that it starts."""

    def __init__(self, job: Job) -> None:
        self.outer = command_of(job)
        launch = launch_of(self.outer)
        assert launch
        self.config = Document(COMMAND_LINE, {}, {})
        if launch.config:
            self.config = read_document(os.path.join(self.outer.folder, launch.config))
            if not isinstance(self.config.data, dict):
                raise self.config.error((), "expected `key: value` settings")
        self.launch: Launch = with_config_options(launch, self.config.data)
        self.inner: Command = dry_run.launched(self.launch, self.outer, self.outer.python or "python")

    @property
    def stated_gpus(self) -> int | None:
        """None when the tool takes every GPU that it finds."""
        return self.inner.gpus or self.outer.gpus or (None if self.inner.all_gpus else 1)

    def described(self, job: Job) -> Job:
        """The job that the config and the arguments describe, as if they were one file."""
        settings = self.config.data | settings_in(self.launch)
        for name in self.launch.launcher_options.keys() & {"accelerate_config", "config_file", "num_processes"}:
            settings.pop(name, None)  # The launcher's command has been read for these.
        launcher_files = [file for file in self.inner.read if file.endswith((".yaml", ".yml"))]
        documents = [*map(read_document, launcher_files), replace(self.config, data=settings)]
        own: dict[str, Any] = {
            "gpus": self.stated_gpus or job.gpus or 1,
            "nodes": self.inner.nodes or self.outer.nodes or job.nodes or 1,
        }
        base = Job(**own, command=job.command, versions=job.versions, file=job.file, folder=self.outer.folder)
        facts = read_facts(documents, own, base, known=(self.launch.tool, self.launch.method))
        for name in self.launch.launcher_options.keys() & {"use_deepspeed", "use_fsdp", "mixed_precision"}:
            facts.unmodelled[f"the launcher's --{name}"] = False
        return job_from_facts(facts, documents)


def read_command(job: Job) -> Job:
    """The job with the counts and sizes that its command and config give."""
    training = _Training(job)
    config = training.described(job)
    given = {key: getattr(config, key) for key in (*_SIZES, "gpus", "nodes")}
    unused = [key for key, value in given.items() if getattr(job, key) not in (None, value)]
    warnings = [f"`{key}` has no effect here, because the command is sized as it stands" for key in unused]
    notes = []
    if not (training.stated_gpus or job.gpus):
        notes.append(f"gpus 1: {training.outer.name} trains on every GPU it sees; give `gpus` for more than one")
    return replace(
        job,
        **given,
        allocator=config.allocator,
        assumptions=tuple(dict.fromkeys((*job.assumptions, *notes))),
        warnings=tuple(dict.fromkeys((*job.warnings, *warnings))),
    )


def footprint(
    job: Job,
    *,
    device: Device,
    layers: bool = False,
    progress: Callable[[str], None] | None = None,
    need_only: bool = False,
) -> Footprint:
    training = _Training(job)
    if not (python := training.outer.python):
        raise CannotTellError(why_not_installed(job))
    launch, outer = training.launch, training.outer
    return dry_run.footprint(job, launch, outer, python, device=device, progress=progress, need_only=need_only)


def described(job: Job) -> Job:
    return _Training(job).described(job)


def why_not_installed(job: Job) -> str | None:
    """What to tell the user when the command's tool is missing, or else None."""
    training = _Training(job)
    package = PACKAGES[training.launch.tool]
    missing = f"{training.outer.name} is not on PATH; for a dry run, install it (`pip install {package}`)"
    return None if training.outer.python else missing


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    training = _Training(job)
    keys = {key for key in _SIZES if key in NAMES[training.launch.tool] and getattr(job, key)}
    if "gradient_accumulation" in NAMES[training.launch.tool]:
        keys.add("gradient_accumulation")
    return frozenset(keys if training.stated_gpus else keys | {"gpus"})


def with_settings(job: Job, settings: dict[str, Any]) -> Job:
    """The job with these keys changed, by arguments that override its config."""
    training = _Training(job)
    launch, arguments = training.launch, training.outer.arguments
    values = {key: KEYS[key].parse(value) for key, value in settings.items()}
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, for_launcher = arguments[:split], arguments[split:]
    for key, value in values.items():
        if key in _SIZES and (name := NAMES[launch.tool].get(key)):
            own = set_flag(own, [_flag(launch, name)], value)
        elif value != getattr(job, key) and (key != "gpus" or training.stated_gpus):
            raise job.error(key, "cannot be changed in this command")
    return replace(job, **values, command=training.outer.rebuild(arguments=(*own, *for_launcher)))


def _flag(launch: Launch, name: str) -> str:
    if launch.tool == "axolotl":
        return "--" + name.replace("_", "-")
    return name if launch.config and launch.tool != "trl" else f"--{name}"


def alternatives(job: Job, footprint: Footprint, device: Device) -> Iterator[tuple[Job, str]]:
    return iter(())
