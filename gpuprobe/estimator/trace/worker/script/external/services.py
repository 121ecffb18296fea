"""Keeps logging services and uploads offline, where a script's own arguments would override the variables that do."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from ..imports import after_import
from .patching import replaces

_HUB_CHANGES = """create_branch create_commit create_tag delete_file delete_folder delete_repo update_repo_settings
    upload_file upload_folder upload_large_folder""".split()  # noqa: SIM905


def install() -> None:
    after_import("wandb", _wandb)
    after_import("mlflow.tracking._tracking_service.utils", _mlflow)
    after_import("comet_ml", _comet)
    after_import("huggingface_hub.hf_api", _hub_uploads)
    after_import("huggingface_hub._login", _hub_login)


def _wandb(wandb: Any) -> None:
    replaces(wandb, "login")(lambda *_, **__: True)
    replaces(wandb, "init")(lambda init, *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))


def _mlflow(utils: Any) -> None:
    """Every run goes to a temporary folder, whichever server is named."""
    store = os.environ["MLFLOW_TRACKING_URI"] = f"file:{tempfile.mkdtemp()}/mlruns"
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        os.environ.pop(name, None)
    replaces(utils, "set_tracking_uri")(lambda set_uri, *_, **__: set_uri(store))
    replaces(utils, "_resolve_tracking_uri")(lambda *_, **__: store)


def _comet(comet: Any) -> None:
    for name in ("login", "init", "start"):
        replaces(comet, name)(_nothing)
    if hasattr(comet, "Experiment"):
        replaces(comet.Experiment, "__init__")(
            lambda init, *args, **kwargs: init(*args, **{**kwargs, "disabled": True})
        )


def _hub_uploads(api: Any) -> None:
    def created(repo_id: str, *_: Any, **__: Any) -> Any:
        return api.RepoUrl(f"https://huggingface.co/{repo_id if '/' in repo_id else 'user/' + repo_id}")

    answers = dict.fromkeys(_HUB_CHANGES, _nothing)
    answers |= {"create_repo": created, "whoami": lambda *_, **__: {"name": "user", "orgs": []}}
    for name, answer in answers.items():
        setattr(api.HfApi, name, staticmethod(answer))
        setattr(api, name, answer)


def _hub_login(module: Any) -> None:
    replaces(module, "login")(lambda *_, **__: None)


def _nothing(*_: Any, **__: Any) -> Any:
    """A result on which the script can use any attribute or method."""
    from unittest.mock import MagicMock

    return MagicMock()
