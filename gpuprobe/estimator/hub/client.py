"""Requests to the hub for one repository, all under one deadline."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gpuprobe.errors import CannotTellError, GpuprobeError, InputError
from gpuprobe.estimator.hub.cache import Repository, cache_folder
from gpuprobe.units import KIB, format_size, parse_duration

TIMEOUT_VARIABLE = "GPUPROBE_HUB_TIMEOUT"
_DEFAULT_TIMEOUT = "20s"
_CONNECTIONS = 8
_CHUNK = 64 * KIB

T = TypeVar("T")
U = TypeVar("U")


class HubError(CannotTellError):
    """The hub is off limits or out of reach, or it refused, or it took too long."""


class NotOnHubError(InputError):
    """The hub has no such repository or revision."""


class Client:
    """The timeout covers all the time that this object's calls spend waiting, taken together."""

    def __init__(self, repository: Repository, environ: Mapping[str, str]) -> None:
        self.repository = repository
        self._environ = environ
        self._endpoint = environ.get("HF_ENDPOINT", "").rstrip("/") or None
        # With None, huggingface_hub looks for a stored login.
        self._token = (environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN") or "").strip() or None
        try:
            self._timeout = parse_duration(environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT)
        except ValueError as error:
            raise InputError(str(error), key=TIMEOUT_VARIABLE) from None
        self._timeout = self._left = min(self._timeout, threading.TIMEOUT_MAX)

    @property
    def offline(self) -> bool:
        setting = self._environ.get("HF_HUB_OFFLINE") or self._environ.get("TRANSFORMERS_OFFLINE") or ""
        return setting.upper() in ("1", "ON", "YES", "TRUE")

    def download(self, name: str, limit: int) -> str | None:
        """Fetches a file of at most `limit` bytes into the cache, and gives its path. None if there is no such file."""
        return self._run(lambda name: self._download(name, limit), [name])[0]

    def list_files(self) -> dict[str, int]:
        """Each file's path in the repository -> its size."""
        return self._run(self._list_files, [self.repository])[0]

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """The bytes of each (file, start, length), fetched side by side. They are fewer at the end of a file."""
        return self._run(lambda wanted: self._read_range(*wanted), ranges)

    def _run(self, request: Callable[[T], U], arguments: Sequence[T]) -> list[U]:
        """huggingface_hub retries for minutes, so requests run in daemon threads that can be left behind."""
        if self.offline:
            raise self._failure("HF_HUB_OFFLINE is set; connect")
        # Importing is slow on a cold disk, and is not the hub's time.
        import huggingface_hub.file_download  # noqa: F401

        results: dict[int, U] = {}
        failures: list[Exception] = []
        waiting = iter(list(enumerate(arguments)))
        started = time.monotonic()
        deadline = started + self._left

        def work() -> None:
            for index, argument in waiting:
                if failures or time.monotonic() >= deadline:
                    return
                try:
                    results[index] = request(argument)
                except Exception as error:  # Its HTTP library has changed between releases, and so have these types.
                    failures.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in arguments[:_CONNECTIONS]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._left -= time.monotonic() - started
        if failures:
            raise self._explain(failures[0]) from None
        if len(results) < len(arguments):
            raise self._failure(f"the hub did not answer within {self._timeout:g} s; retry or raise {TIMEOUT_VARIABLE}")
        return [results[index] for index in range(len(arguments))]

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository.name, name, revision=self.repository.revision, endpoint=self._endpoint)

    def _download(self, name: str, limit: int) -> str | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download

        try:
            # Unlike the download, this fails at once when the hub is busy.
            size = get_hf_file_metadata(self._url(name), token=self._token, timeout=self._timeout).size
        except errors.EntryNotFoundError:
            return None
        if size and size > limit:
            raise InputError(f"is larger than the limit of {format_size(limit)}", file=f"{self.repository.name}/{name}")
        path = hf_hub_download(
            self.repository.name,
            name,
            revision=self.repository.revision,
            cache_dir=cache_folder(self._environ),
            token=self._token,
            endpoint=self._endpoint,
        )
        return str(path)

    def _list_files(self, repository: Repository) -> dict[str, int]:
        from huggingface_hub import HfApi

        api = HfApi(endpoint=self._endpoint, token=self._token)
        info = api.model_info(repository.name, revision=repository.revision, files_metadata=True, timeout=self._timeout)
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def _read_range(self, name: str, start: int, length: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        headers = build_hf_headers(token=self._token)
        headers |= {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with self._stream(self._url(name), headers) as (response, chunks):
            if response.status_code == 416:
                return b""
            hf_raise_for_status(response)
            if start and response.status_code != 206:
                raise self._failure("the hub does not serve parts of files; download it")
            data = bytearray()
            for chunk in chunks:
                data += chunk
                if len(data) >= length:
                    break
        return bytes(data[:length])

    @contextlib.contextmanager
    def _stream(self, url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
        """A response whose body is unread, since a server that ignores Range sends the whole file."""
        from huggingface_hub.utils import get_session  # type: ignore[attr-defined]

        session: Any = get_session()
        if callable(session.stream):
            with session.stream("GET", url, headers=headers, timeout=self._timeout) as response:
                yield response, response.iter_bytes(_CHUNK)
        else:  # huggingface_hub before 1.0 uses requests.
            with session.get(url, headers=headers, timeout=self._timeout, stream=True) as response:
                yield response, response.iter_content(_CHUNK)

    def _failure(self, why: str) -> HubError:
        return HubError(f"{self.repository.name} is not in the Hugging Face cache, and {why}")

    def _explain(self, error: Exception) -> GpuprobeError:
        from huggingface_hub import errors

        name = self.repository.name
        if isinstance(error, GpuprobeError):
            return error
        if isinstance(error, errors.GatedRepoError):
            return HubError(f"{name} is gated: accept its terms at https://huggingface.co/{name} and set HF_TOKEN")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return NotOnHubError(
                f"{name} is not a file or folder, nor a model on the hub; if it is private, set HF_TOKEN"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return NotOnHubError(f"{name} has no revision {self.repository.revision}")
        responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
        status = next((response.status_code for response in responses if response is not None), None)
        if status in (401, 403):
            return self._failure("the hub refused it; if it is gated or private, set HF_TOKEN")
        if status:
            return self._failure(f"the hub answered {status}; retry")
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        return self._failure(f"it cannot be fetched ({reason}); retry")
