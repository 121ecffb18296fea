"""Dry runs on disk. Each is for one command, card and environment, and holds while its files are unchanged."""

from __future__ import annotations

import re

from msgspec import Struct

from gpuprobe.estimator.trace import cache
from gpuprobe.estimator.trace.command.invocation import Invocation
from gpuprobe.estimator.trace.command.messages import DryRun
from gpuprobe.estimator.trace.command.settings import Option
from gpuprobe.estimator.trace.messages import Dependencies

# Libraries read variables from C too, so all count but these, which differ from one shell to the next. One that the
# script's own code reads always counts.
_INCIDENTAL = re.compile(
    r"_|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|STY|PS\d|(SSH|TERM|TMUX|DBUS|XDG_SESSION|VSCODE|PYTEST|GPUPROBE).*"
)


class Result(Struct, frozen=True):
    run: DryRun
    dependencies: Dependencies
    options: list[Option]
    # How it was isolated.
    method: str | None


def _key(invocation: Invocation) -> object:
    environ = sorted(item for item in invocation.environ.items() if not _INCIDENTAL.fullmatch(item[0]))
    return ascii((invocation.interpreter, invocation.folder, environ, invocation.request))


def _inputs(invocation: Invocation, dependencies: Dependencies) -> cache.Inputs:
    named = [*invocation.files, *(folder + "/" for folder in invocation.folders if folder != invocation.folder)]
    own = sorted({*dependencies.own, *named})
    every = Dependencies(own, dependencies.installed, dependencies.variables)
    return cache.Inputs(invocation.folder, every, invocation.environ)


def load(invocation: Invocation) -> Result | None:
    entry = cache.read_entry(_key(invocation), Result)
    return entry.value if entry and entry.fingerprint == _inputs(invocation, entry.dependencies).fingerprint() else None


def store(invocation: Invocation, result: Result, read_since: float) -> None:
    if not result.run.failure:
        cache.write_entry(_key(invocation), result, _inputs(invocation, result.dependencies), read_since)
