"""`docker run` and `podman run`, taken apart. The options: https://docs.docker.com/reference/cli/docker/container/run/"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct

from gpuprobe.job.command import Command
from gpuprobe.job.command.spec import VISIBLE_DEVICES
from gpuprobe.job.command.wrappers import resized_list
from gpuprobe.text import read_text
from gpuprobe.units import MIB

_PROGRAMS = ("docker", "podman", "nerdctl")
# NVIDIA's runtime hands in the GPUs that this names, and so does a device with this prefix.
_HANDED_IN, _DEVICE_PREFIX = "NVIDIA_VISIBLE_DEVICES", "nvidia.com/gpu="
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
    # The host's GPUs that are handed in, by index or UUID. None for all of them.
    gpus: tuple[str, ...] | None
    # Whether any option hands GPUs in. Without one, only the daemon's own settings can.
    asks_for_gpus: bool
    # The variables that it takes over from the host, as with `-e NAME`.
    inherits: frozenset[str]
    # Where the image stands among the runtime's arguments.
    image_at: int

    def host_path(self, path: str) -> str | None:
        """Where a path in the container is on the host. None when nothing is mounted there."""
        path = posixpath.normpath(posixpath.join(self.working_folder or "/", path))
        for inside in sorted(self.mounts, key=len, reverse=True):
            if path == inside or path.startswith(inside + "/"):
                return self.mounts[inside] + path[len(inside) :]
        return None


def with_gpu_count(options: Sequence[str], count: int) -> list[str]:
    """The runtime's options, with each list or count of GPUs in them changed to `count`."""
    changed = []
    for before, word in zip(("", *options), options, strict=False):
        name, equals, value = ("--gpus", "", word) if before == "--gpus" else word.partition("=")
        if name == "--gpus" and (listed := _requested(value)):
            request = f'"device={resized_list(",".join(listed), count)}"' if "device=" in value else str(count)
            word = f"--gpus={request}" if equals else request
        elif name in (*VISIBLE_DEVICES, _HANDED_IN) and value not in ("", "all"):
            word = f"{name}={resized_list(value, count)}"
        changed.append(word)
    return changed


def parse_container(command: Command) -> Container | None:
    """The container that the command runs, or None for any other command."""
    program, arguments, folder = command.name, command.arguments, command.folder
    lead = arguments[: arguments.index("run") + 1] if "run" in arguments else ()
    programs = map(os.path.basename, lead) if program == "sudo" else [program]
    if not lead or not any(each in _PROGRAMS for each in programs) or {"compose", "exec"} & {*lead}:
        return None
    options: list[tuple[str, str]] = []
    at = len(lead)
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
    last_of, environ = dict(options), _variables(options, folder, command.environment())
    return Container(
        image=(path + slash + name).removeprefix("docker.io/"),
        tag=tag or None,
        entry_point=last_of.get("entrypoint"),
        words=tuple(arguments[at + 1 :]),
        environ=environ,
        mounts=dict(_mounts(options, folder)),
        working_folder=last_of.get("w") or last_of.get("workdir"),
        gpus=_gpus(options, environ),
        asks_for_gpus=bool(last_of.keys() & {"gpus", "device", "runtime", "privileged"}),
        inherits=frozenset(value for name, value in options if name in ("e", "env") and "=" not in value),
        image_at=at,
    )


def _option(word: str) -> tuple[str, str | None]:
    """An option's name and value. The value is None when it is the next word."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name, value if equals or name in _LONG_SWITCHES else None
    rest = word[1:].lstrip(_SHORT_SWITCHES)
    return (rest[0], rest[1:].removeprefix("=") or None) if rest else ("", "")


def _gpus(options: list[tuple[str, str]], environ: Mapping[str, str]) -> tuple[str, ...] | None:
    if request := dict(options).get("gpus"):
        return _requested(request)
    devices = [value for name, value in options if name == "device" and value.startswith(_DEVICE_PREFIX)]
    listed = [device.removeprefix(_DEVICE_PREFIX) for device in devices] or environ.get(_HANDED_IN, "all").split(",")
    return None if "all" in listed else tuple(listed)


def _requested(request: str) -> tuple[str, ...] | None:
    """The GPUs in a value of `--gpus`. A count takes the first ones."""
    fields = re.sub("['\"]", "", request).split(",")
    if start := next((at + 1 for at, field in enumerate(fields) if field.startswith("device=")), 0):
        listed = (fields[start - 1].removeprefix("device="), *takewhile(lambda field: "=" not in field, fields[start:]))
        return None if "all" in listed else listed
    counts = [count for field in fields if (count := field.removeprefix("count=")).isdecimal() and len(count) < 5]
    return tuple(map(str, range(int(counts[0])))) if counts else None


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
