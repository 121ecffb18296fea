"""`docker run` and `podman run`, taken apart. The options: https://docs.docker.com/reference/cli/docker/container/run/"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping

from msgspec import Struct

from gpuprobe.job.command import Command
from gpuprobe.text import read_text
from gpuprobe.units import MIB

_PROGRAMS = ("docker", "podman", "nerdctl")
# Every other option takes a value.
_SHORT_SWITCHES = "ditPq"
_LONG_SWITCHES = (
    "detach", "disable-content-trust", "env-host", "help", "http-proxy", "init", "interactive", "no-healthcheck",
    "no-hosts", "oom-kill-disable", "privileged", "publish-all", "quiet", "read-only", "replace", "rm", "rmi",
    "sig-proxy", "tty", "use-api-socket",
)  # fmt: skip


class Container(Struct, frozen=True, kw_only=True):
    # Without its tag or Docker Hub's host.
    image: str
    tag: str | None
    entry_point: str | None
    # What follows the image.
    words: tuple[str, ...]
    environ: dict[str, str]
    # Path inside -> path on the host.
    mounts: dict[str, str]
    working_folder: str | None
    # How many GPUs `--gpus` hands in. None for all of them, or when they come by other means.
    gpus: int | None
    # Where the image stands among the runtime's arguments.
    image_at: int

    def host_path(self, path: str) -> str | None:
        """Where a path in the container is on the host. None when nothing is mounted there."""
        path = posixpath.normpath(posixpath.join(self.working_folder or "/", path))
        for inside in sorted(self.mounts, key=len, reverse=True):
            if path == inside or path.startswith(inside + "/"):
                return self.mounts[inside] + path[len(inside) :]
        return None


def parse_container(command: Command) -> Container | None:
    """The container that the command runs, or None for any other command."""
    program, arguments, folder = command.name, command.arguments, command.folder
    lead = [*arguments[:3]]
    if program == "sudo" and lead:
        program = os.path.basename(lead[0])
    if program not in _PROGRAMS or "run" not in lead or "compose" in lead:
        return None
    options: list[tuple[str, str]] = []
    at = lead.index("run") + 1
    while at < len(arguments) and arguments[at].startswith("-"):
        name, value = _option(arguments[at])
        if value is None:
            at += 1
            value = arguments[at] if at < len(arguments) else ""
        options.append((name, value))
        at += 1
    if at >= len(arguments):
        return None
    path, slash, last = arguments[at].partition("@")[0].rpartition("/")
    name, _, tag = last.partition(":")
    last_of = dict(options)
    return Container(
        image=(path + slash + name).removeprefix("docker.io/"),
        tag=tag or None,
        entry_point=last_of.get("entrypoint"),
        words=tuple(arguments[at + 1 :]),
        environ=_variables(options, folder, command.environment()),
        mounts=dict(_mounts(options, folder)),
        working_folder=last_of.get("w") or last_of.get("workdir"),
        gpus=_gpu_count(last_of.get("gpus", "")),
        image_at=at,
    )


def _option(word: str) -> tuple[str, str | None]:
    """An option's name and value. The value is None when it is the next word."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name, value if equals or name in _LONG_SWITCHES else None
    rest = word[1:].lstrip(_SHORT_SWITCHES)
    return (rest[0], rest[1:].removeprefix("=") or None) if rest else ("", "")


def _gpu_count(request: str) -> int | None:
    request = request.strip("'\"").removeprefix("count=")
    if request.startswith("device=") and "all" not in request:
        return request.count(",") + 1
    return int(request) if request.isdecimal() and len(request) < 6 else None


def _variables(options: list[tuple[str, str]], folder: str, environ: Mapping[str, str]) -> dict[str, str]:
    lines = []
    for name, value in options:
        if name == "env-file":
            lines += [line.strip() for line in read_text(os.path.join(folder, value), MIB).splitlines()]
    lines += [value for name, value in options if name in ("e", "env")]
    settings = [line.partition("=") for line in lines if not line.startswith("#")]
    return {name: value if equals else environ[name] for name, equals, value in settings if equals or name in environ}


def _mounts(options: list[tuple[str, str]], folder: str) -> Iterator[tuple[str, str]]:
    for name, value in options:
        if name in ("v", "volume"):
            source, target = [*value.split(":"), ""][:2]
        elif name == "mount":
            fields = dict(field.partition("=")[::2] for field in value.split(","))
            source = fields.get("source") or fields.get("src") or ""
            target = fields.get("target") or fields.get("destination") or fields.get("dst") or ""
        else:
            continue
        # Any other source is a named volume.
        if target and source.startswith(("/", ".", "~")):
            yield posixpath.normpath(target), os.path.abspath(os.path.join(folder, os.path.expanduser(source)))
