"""Finding the Python environment that uv, Poetry, Pixi or conda would use. None of them is run, so none syncs."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Options, Words
from gpuprobe.job.command.spec import Wrapper
from gpuprobe.text import read_text
from gpuprobe.units import MIB

# The options of `uv run` that take a value, from `uv help run`.
_UV_VALUED = frozenset(
    """extra no_extra group no_group only_group env_file with w with_editable with_requirements package python p
    python_platform index default_index index_url i extra_index_url find_links f index_strategy keyring_provider
    upgrade_package P resolution prerelease fork_strategy exclude_newer exclude_newer_package reinstall_package
    link_mode config_setting C config_settings_package no_build_isolation_package no_build_package no_binary_package
    cache_dir refresh_package color allow_insecure_host directory project config_file python_preference
    torch_backend""".split()  # noqa: SIM905
)
_CONDA_HOMES = ("~/.conda", "~/miniconda3", "~/anaconda3", "~/miniforge3", "~/mambaforge", "~/micromamba", "/opt/conda")


def uv(words: Words, context: Context) -> Words | None:
    before = Options(words[1:], valued=_UV_VALUED)
    if before.rest[:1] != ("run",):
        return None
    options = Options(before.words + before.rest[1:], valued=_UV_VALUED)
    context.folder = context.absolute(options.value("directory") or ".")
    for file in options.values("env_file"):
        _read_env_file(context.absolute(file), context)
    start = context.absolute(options.value("project") or ".")
    project = None if options.flag("no_project") else _nearest(start, "uv.lock") or _nearest(start, "pyproject.toml")
    active = context.get("VIRTUAL_ENV")
    if project and not (active and options.flag("active")):
        _use(os.path.join(project, context.get("UV_PROJECT_ENVIRONMENT") or ".venv"), "uv sync", context)
    elif not active and (parent := _nearest(start, ".venv")):
        context.activate(os.path.join(parent, ".venv"), "VIRTUAL_ENV")
    if extras := options.values("with", "w", "with_editable", "with_requirements"):
        context.notes.append(f"uv's --with {', '.join(extras)} was not installed; the environment was used as it is")
    rest = options.rest
    context.wrappers.append(Wrapper(words[: len(words) - len(rest)]))
    if options.flag("m", "module"):
        return implied_python(context, "-m", *rest)
    is_script = options.flag("s", "script") or (rest and rest[0].endswith(".py"))
    return implied_python(context, *rest) if is_script else rest


def implied_python(context: Context, *words: str) -> Words:
    """Words for an interpreter that a wrapper starts by itself. The empty name stands for that interpreter."""
    context.python = context.python or context.which("python") or context.which("python3")
    return ("", *words)


def project_tool(words: Words, context: Context) -> Words | None:
    """`poetry run`, `pdm run`, `pipenv run` and `pixi run`."""
    if words[1:2] != ("run",):
        return None
    tool = os.path.basename(words[0])
    options = Options(words[2:], valued=("e", "environment", "manifest_path"))
    project = _nearest(context.folder, "pixi.toml") or _nearest(context.folder, "pyproject.toml") or context.folder
    if tool == "pixi":
        prefix = os.path.join(project, ".pixi", "envs", options.value("e", "environment") or "default")
        _use(prefix, "pixi install", context)
    elif not context.get("VIRTUAL_ENV"):
        store = "~/.cache/pypoetry/virtualenvs" if tool == "poetry" else "~/.local/share/virtualenvs"
        kept = glob.glob(os.path.join(_expand_home(store, context), glob.escape(os.path.basename(project)) + "-*"))
        local = os.path.join(project, ".venv")
        _use(kept[0] if len(kept) == 1 and not os.path.isdir(local) else local, f"{tool} install", context)
    context.wrappers.append(Wrapper(words[: len(words) - len(options.rest)]))
    return options.rest


def conda_run(words: Words, context: Context) -> Words | None:
    if words[1:2] != ("run",):
        return None
    options = Options(words[2:], valued=("n", "name", "p", "prefix", "cwd", "r", "root_prefix"))
    if name := options.value("n", "name", "p", "prefix"):
        activate_conda(name, context)
    context.folder = context.absolute(options.value("cwd") or ".")
    context.wrappers.append(Wrapper(words[: len(words) - len(options.rest)]))
    return options.rest


def activate_conda(name: str, context: Context) -> None:
    """Activate the conda environment with this name or path."""
    homes = [context.get("MAMBA_ROOT_PREFIX"), context.get("CONDA_ROOT")]
    homes += [
        os.path.dirname(os.path.dirname(exe)) for exe in (context.get("CONDA_EXE"), context.which("conda")) if exe
    ]
    roots = [_expand_home(home, context) for home in (*homes, *_CONDA_HOMES) if home]
    stores = [*(context.get("CONDA_ENVS_PATH") or "").split(os.pathsep), *(f"{root}/envs" for root in roots)]
    candidates = roots if name == "base" else [os.path.join(store, name) for store in stores if store]
    listing = _expand_home("~/.conda/environments.txt", context)
    if os.path.isfile(listing):
        candidates += [line for line in read_text(listing, MIB).splitlines() if os.path.basename(line) == name]
    found = next((path for path in ([context.absolute(name)] if os.sep in name else candidates) if _exists(path)), None)
    if found:
        context.activate(found, "CONDA_PREFIX")
    else:
        context.notes.append(f"the conda environment '{name}' was not found, so the current one was used")


def _use(prefix: str, installer: str, context: Context) -> None:
    if _exists(prefix):
        context.activate(prefix, "VIRTUAL_ENV")
    else:
        context.notes.append(f"{prefix} does not exist (`{installer}` makes it), so the current environment was used")


def _exists(prefix: str) -> bool:
    return os.path.isdir(os.path.join(prefix, "bin"))


def _nearest(folder: str, name: str) -> str | None:
    """The closest folder, from this one upwards, that holds `name`."""
    start = Path(folder)
    return next((str(parent) for parent in (start, *start.parents) if os.path.exists(parent / name)), None)


def _expand_home(path: str, context: Context) -> str:
    return (context.get("HOME") or "~") + path[1:] if path.startswith("~/") else path


def _read_env_file(path: str, context: Context) -> None:
    context.read.append(path)
    for name, value in re.findall(r"(?m)^\s*(?:export\s+)?(\w+)\s*=\s*(.*?)\s*$", read_text(path, MIB)):
        if context.get(name) is None:
            context.environ[name] = value.strip("'\"")
