"""The GPUs that a command picks by a container's options or an engine's flags, and so whatever we would pick."""

from __future__ import annotations

from collections.abc import Sequence

from gpuprobe.backends.registry import VARIABLES
from gpuprobe.estimator.serving.container import parse_container
from gpuprobe.estimator.serving.invocation import find_invocation
from gpuprobe.job.command import Command


def chosen_gpus(command: Command) -> dict[str, str] | None:
    """An environment that shows just those GPUs of the host. None when the command takes the ones that it is shown.

    Raises InputError for an engine's bad flag.
    """
    invocation = find_invocation(command)
    container = invocation.container if invocation else parse_container(command)
    named = invocation.engine.load().gpus_named(invocation) if invocation else None
    passes_ours_on = container is None or (container.gpus is None and "CUDA_VISIBLE_DEVICES" in container.inherits)
    if named is None and passes_ours_on:
        return None
    environ, visible = command.environment(), None
    if container:
        # It does not see the host's variables, and NVIDIA's runtime counts GPUs as nvidia-smi does.
        environ = {name: value for name, value in container.environ.items() if name in VARIABLES}
        if (visible := container.gpus) is not None:
            environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    if variable in environ:
        visible = _among(visible, environ[variable].split(","))
    if named is not None:
        visible = _among(visible, named)
    return environ if visible is None else environ | {variable: ",".join(visible)}


def _among(visible: Sequence[str] | None, picked: Sequence[str]) -> tuple[str, ...]:
    """A number picks by its place in `visible`, and one beyond the end picks nothing. None stands for all GPUs."""
    if visible is None:
        return tuple(picked)
    places = {str(place): gpu for place, gpu in enumerate(visible)}
    return tuple(places.get(each, each) for each in map(str.strip, picked) if each in places or not each.isdecimal())
