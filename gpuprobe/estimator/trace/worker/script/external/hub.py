"""The Hugging Face hub without a network: the user's cache, and then what gpuprobe fetches on request.

A safetensors file that is not downloaded comes as its header alone, and any other weights as a placeholder.
"""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from ..imports import after_import
from ..session import Session
from .patching import replaces
from .torch_files import NOT_DOWNLOADED

_PICKLED_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt")
_NOT_LOADED = (".md", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp4", ".wav", ".flac", ".pdf", ".gitattributes")


class Snapshot:
    """One revision of a repository, as a folder of links that is filled as files are asked for."""

    def __init__(self, session: Session, name: str, revision: str, cache: str, root: str) -> None:
        self.name, self._revision, self._session = name, revision, session
        # Why the hub could not be asked, if it could not.
        self.problem: str | None = None
        self._sizes: dict[str, int] | None = None
        repository = "models--" + name.replace("/", "--")
        commit = revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()
        with contextlib.suppress(OSError), open(os.path.join(cache, repository, "refs", revision)) as file:
            commit = file.read().strip()
        # Libraries read the commit from the path, so it has the cache's form.
        self.folder = os.path.join(root, repository, "snapshots", commit)
        self._known_missing = os.path.join(cache, repository, ".no_exist", commit)
        os.makedirs(self.folder, exist_ok=True)
        cached = os.path.join(cache, repository, "snapshots", commit)
        self._cached = [
            os.path.relpath(os.path.join(top, each), cached) for top, _, names in os.walk(cached) for each in names
        ]
        for each in self._cached:
            self._link(each, os.path.join(cached, each))

    def path(self, name: str) -> str | None:
        path = os.path.join(self.folder, name)
        return path if os.path.isfile(path) else None

    def _ask(self, topic: str, **fields: Any) -> dict[str, Any]:
        if self.problem:
            return {}
        answer: dict[str, Any] = self._session.ask(topic, repository=self.name, revision=self._revision, **fields)
        self.problem = answer.get("problem")
        return answer

    def names(self) -> list[str]:
        """The repository's files. When the hub cannot be asked, those in the user's cache."""
        if self._sizes is None:
            self._sizes = self._ask("hub_list").get("sizes", {})
        return sorted({*self._sizes, *self._cached})

    def fetch(self, names: Sequence[str]) -> None:
        missing = [name for name in names if not (self.path(name) or os.path.exists(f"{self._known_missing}/{name}"))]
        listed = set(self.names()) if missing else set()
        missing = [name for name in missing if name in listed]
        paths = self._ask("hub_files", names=missing).get("paths", {}) if missing else {}
        for name in missing:
            if name in paths:
                self._link(name, paths[name])
            elif name.endswith(_PICKLED_WEIGHTS) and not self.problem:
                os.makedirs(os.path.dirname(path := os.path.join(self.folder, name)), exist_ok=True)
                with open(path, "wb") as file:
                    file.write(NOT_DOWNLOADED)

    def fetch_matching(self, allowed: Any = None, ignored: Any = None) -> None:
        names = [name for name in self.names() if not name.lower().endswith(_NOT_LOADED)]
        self.fetch([name for name in names if (not allowed or _matches(name, allowed)) and not _matches(name, ignored)])

    def _link(self, name: str, target: str) -> None:
        path = os.path.join(self.folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if not os.path.lexists(path):
            os.symlink(target, path)

    def error(self, name: str) -> Exception:
        """What huggingface_hub raises for a file that cannot be had."""
        is_listed = name in (self._sizes or ())
        why = self.problem or ("it is not downloaded" if is_listed else "the repository has no such file")
        if self.problem or is_listed:
            self._session.ask("hint", text=f"{name} of {self.name} is not downloaded" if is_listed else why)
        errors = sys.modules["huggingface_hub.utils"]
        return errors.LocalEntryNotFoundError(f"{name} of {self.name} cannot be read: {why}")  # type: ignore[no-any-return]


def _matches(name: str, patterns: Any) -> bool:
    patterns = [patterns] if isinstance(patterns, str) else patterns or ()
    return any(fnmatch.fnmatch(name, pattern + "*" * pattern.endswith("/")) for pattern in patterns)


def link_files(source: str, target: Any) -> None:
    """Shows each file under `source` under `target` too, unless it has one of that name."""
    for top, _, names in os.walk(source):
        os.makedirs(folder := os.path.join(target, os.path.relpath(top, source)), exist_ok=True)
        for name in names:
            if not os.path.lexists(os.path.join(folder, name)):
                os.symlink(os.path.abspath(os.path.join(top, name)), os.path.join(folder, name))


class Hub:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._snapshots: dict[tuple[str, str], Snapshot] = {}

    def snapshot(self, name: Any, revision: Any = None, cache_dir: Any = None, **_: Any) -> Snapshot:
        from huggingface_hub import constants

        key = str(name), str(revision or "main")
        if key not in self._snapshots:
            cache = os.path.abspath(os.path.expanduser(cache_dir or constants.HF_HUB_CACHE))
            self._snapshots[key] = Snapshot(self._session, *key, cache, tempfile.mkdtemp())
        return self._snapshots[key]

    def fetched(self, name: str, filename: str) -> str | None:
        paths = (each.path(filename) for each in self._snapshots.values() if each.name == name)
        return next(filter(None, paths), None)


def _is_model(options: dict[str, Any]) -> bool:
    return options.get("repo_type") in (None, "model")


def install(session: Session) -> Hub:
    hub = Hub(session)
    after_import("huggingface_hub.file_download", lambda module: _serve_files(hub, module))
    after_import("huggingface_hub._snapshot_download", lambda module: _serve_snapshots(hub, module))
    after_import("huggingface_hub.hf_api", lambda module: _serve_listings(hub, module))
    return hub


def _serve_files(hub: Hub, module: Any) -> None:
    @replaces(module, "hf_hub_download")
    def _(download: Any, repo_id: str, filename: str, **options: Any) -> Any:
        if not _is_model(options):
            return download(repo_id, filename, **options)
        name, local = os.path.join(options.get("subfolder") or "", filename), options.get("local_dir")
        if local and os.path.isfile(os.path.join(local, name)):
            return os.path.join(local, name)
        snapshot = hub.snapshot(repo_id, **options)
        snapshot.fetch([name])
        if not snapshot.path(name):
            raise snapshot.error(name)
        if local:
            link_files(snapshot.folder, local)
        return os.path.join(local or snapshot.folder, name)

    @replaces(module, "try_to_load_from_cache")
    def _(load: Any, repo_id: str, filename: str, *args: Any, **options: Any) -> Any:
        return hub.fetched(repo_id, filename) or load(repo_id, filename, *args, **options)


def _serve_snapshots(hub: Hub, module: Any) -> None:
    @replaces(module, "snapshot_download")
    def _(download: Any, repo_id: str, **options: Any) -> Any:
        if not _is_model(options):
            return download(repo_id, **options)
        snapshot, local = hub.snapshot(repo_id, **options), options.get("local_dir")
        snapshot.fetch_matching(options.get("allow_patterns"), options.get("ignore_patterns"))
        if not snapshot.names() and not (local and os.path.isdir(local)):
            raise snapshot.error("the snapshot")
        if local:
            link_files(snapshot.folder, local)
        return str(local or snapshot.folder)


def _serve_listings(hub: Hub, module: Any) -> None:
    @replaces(module.HfApi, "list_repo_files")
    def _(list_files: Any, api: Any, repo_id: str, **options: Any) -> Any:
        return hub.snapshot(repo_id, **options).names() if _is_model(options) else list_files(api, repo_id, **options)

    @replaces(module.HfApi, "file_exists")
    def _(_exists: Any, api: Any, repo_id: str, filename: str, **options: Any) -> bool:
        return filename in api.list_repo_files(repo_id, **options)

    module.list_repo_files, module.file_exists = module.api.list_repo_files, module.api.file_exists
