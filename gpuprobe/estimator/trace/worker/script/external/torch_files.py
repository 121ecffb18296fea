"""`torch.load` gives hollow tensors, and `torch.save` writes none of their data."""

from __future__ import annotations

import os
import sys
import threading
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

from ..imports import after_import
from ..session import Session
from .patching import replaces

# A tensor this small is read, since it may be a step count, a generator's state or a packed setting.
LARGEST_READ = 8 << 10
# Whole numbers may be tokens or lengths, which decide shapes. They are read, up to this much in all.
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, getattr(torch, "uint16", None), torch.bool)
_MOST_READ = 512 << 20
# The content of a file that stands for weights which were not downloaded.
NOT_DOWNLOADED = b"gpuprobe: these weights were not downloaded\n"


class AbsentWeights(OrderedDict):  # type: ignore[type-arg]
    """A state dict that was not downloaded. A model that loads it keeps its own hollow weights."""

    handed_out = False

    def __missing__(self, key: Any) -> Any:
        return self


class _Loading(threading.local):
    mapped = False
    bytes_read = 0


_loading = _Loading()


class _Archive:
    """Passes on to torch's reader or writer all but the records of tensors' data."""

    def __init__(self, archive: Any, device: Any) -> None:
        self._archive, self._device = archive, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        # torch knows the record's type here, but does not pass it on.
        is_whole = sys._getframe(1).f_locals.get("dtype") in _WHOLE_NUMBERS
        is_wanted = nbytes <= LARGEST_READ or (is_whole and _loading.bytes_read + nbytes <= _MOST_READ)
        if not (is_wanted and self._archive.has_record(name)):
            return self._device.empty([nbytes], torch.uint8, mapped=_loading.mapped)
        _loading.bytes_read += nbytes
        with self._device.real():
            return self._archive.get_storage_from_record(name, nbytes, kind)

    def write_record(self, name: str, data: Any, nbytes: int) -> None:
        if name.startswith("data/"):
            # Before torch 2.3 this is given the address.
            block = self._device.ledger.find_storage(
                SimpleNamespace(data_ptr=lambda: data) if type(data) is int else data
            )
            if block and not (block.known and nbytes <= _MOST_READ >> 4):
                return
        self._archive.write_record(name, data, nbytes)


def install(session: Session) -> None:
    serialization, device = torch.serialization, session.device
    for opener in (serialization._open_zipfile_reader, serialization._open_zipfile_writer_buffer):
        opener.__enter__ = lambda self: _Archive(self.file_like, device)
    _place_storages(device)
    _skip_downloads(session)

    @replaces(serialization, "save", torch)
    def _(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("_use_new_zipfile_serialization", None)  # The old format cannot leave the data out.
        if not isinstance(f, (str, os.PathLike)):
            return save(obj, f, *args[:2], **kwargs)  # type: ignore[no-any-return]
        with open(f, "wb") as file:
            return save(obj, file, *args[:2], **kwargs)  # type: ignore[no-any-return]

    @replaces(serialization, "load", torch)
    def _(load: Any, f: Any, map_location: Any = None, *args: Any, mmap: Any = None, **kwargs: Any) -> Any:
        if isinstance(f, (str, os.PathLike)) and is_placeholder(f):
            return _absent(session, os.path.basename(f), map_location)
        _loading.mapped = bool(mmap)
        return load(f, map_location, *args, **kwargs)


def is_placeholder(path: Any) -> bool:
    with open(path, "rb") as file:
        return file.read(len(NOT_DOWNLOADED)) == NOT_DOWNLOADED


def _place_storages(device: Any) -> None:
    """A checkpoint records which GPU each storage was on, and loading puts it there again."""

    def tag(storage: Any) -> str | None:
        block = device.ledger.find_storage(storage)
        return f"cuda:{block.gpu}" if block and block.gpu is not None else None

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        with device.real():
            tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        with device.showing_devices():
            return tensor.to(location).untyped_storage()

    def to_gpu(storage: Any, device: Any = None, *_: Any, **__: Any) -> Any:
        return restore(storage, f"cuda:{device}" if type(device) is int else str(device or "cuda"))

    torch.serialization.register_package(1, tag, restore)
    torch.UntypedStorage.cuda = to_gpu


def _absent(session: Session, name: str, map_location: Any) -> AbsentWeights:
    AbsentWeights.handed_out = True
    session.assume(f"{name} is not downloaded, and was taken to match the model that loads it")
    if str(map_location).startswith("cuda"):
        session.leave_out(f"{name}, which is not downloaded and is loaded straight onto the GPU", only_adds=True)
    return AbsentWeights()


def _skip_downloads(session: Session) -> None:
    @replaces(torch.hub, "load_state_dict_from_url")
    def _(load: Any, url: str, model_dir: Any = None, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("file_name") or os.path.basename(url.partition("?")[0])
        if os.path.exists(os.path.join(model_dir or os.path.join(torch.hub.get_dir(), "checkpoints"), name)):
            return load(url, model_dir, map_location, *args, **kwargs)
        return _absent(session, name, map_location)

    after_import("torch.utils.model_zoo", lambda zoo: setattr(zoo, "load_url", torch.hub.load_state_dict_from_url))

    @replaces(torch.nn.Module, "load_state_dict")
    def _(load: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Renaming its keys turns absent weights into a plain, empty dict.
        if AbsentWeights.handed_out and not state_dict:
            state_dict = module.state_dict()
            for name, tensor in state_dict.items():
                if getattr(tensor, "is_meta", False):
                    state_dict[name] = session.device.empty(tensor.shape, tensor.dtype)
        return load(module, state_dict, *args, **kwargs)
