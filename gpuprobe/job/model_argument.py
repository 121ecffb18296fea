"""Tells a model that is given in the job file's place from a job file, and from a job file's mistyped name."""

from __future__ import annotations

import os
import re

from gpuprobe.errors import InputError
from gpuprobe.job.document import read_document
from gpuprobe.text import decode, did_you_mean, fold

# Weights are among them, so that the error for those comes from the estimator, which says what to name instead.
_BINARY_SUFFIXES = (
    ".gguf", ".onnx", ".keras", ".h5", ".hdf5", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".caffemodel",
    ".weights", ".params",
)  # fmt: skip
_TEXT_SUFFIXES = (".prototxt", ".cfg")
# Keys of a Hugging Face config, a Keras model and an MXNet symbol.
_JSON_MODEL_KEY = r'"(?:model_type|architectures|class_name)"\s*:|"(?:arg_)?nodes"\s*:\s*\['
_JOB_KEYS = {"model", "memory", "from", "command", "basemodel", "modelnameorpath"}
_HEAD_BYTES = 2**16

_HUB_PAGE = r"(?:https://)?(?:huggingface\.co|hf\.co)/.+"
# After the name may come a revision, or the quantization of a GGUF repository.
_HUB_ID = r"(?:(?P<owner>\w[\w.-]*)/)?(?P<name>\w[\w.-]*)(?:[@:]\w[\w./-]*)?"
_CALLABLE = r"(?:.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*"
# An ending such as .yaml, or a slip for it. Model names have dots too, but digits or dashes beside them.
_FILE_ENDING = r"(?i).*(?:\.[a-z]{0,11}|\.h5|\.hdf5|\.json5|\Wya?ml)"


def model_named(argument: str, *, has_settings: bool) -> str | None:
    """The job's `model` when `argument` names a model, or None when it is to be read as a job file.

    `has_settings` says that other keys come with it, without which a bare word is more likely a mistyped file.
    Raises InputError for a missing file that has a similar name beside it.
    """
    if os.path.isdir(argument):
        return os.path.abspath(argument)
    if os.path.lexists(argument):
        return os.path.abspath(argument) if os.path.isfile(argument) and _is_model_file(argument) else None
    if re.fullmatch(_HUB_PAGE, argument) or re.fullmatch(_CALLABLE, argument):
        return argument
    hub_id = None if re.fullmatch(_FILE_ENDING, argument) else re.fullmatch(_HUB_ID, argument, re.ASCII)
    if hub_id and hub_id["owner"] and not os.path.isdir(hub_id["owner"]):
        return argument
    similar = _similar_file(argument)
    if hub_id and has_settings and not similar:
        return argument
    hint = "; if it is a model's id, add its settings, as in --set batch_size=1" if hub_id else ""
    if similar or hint:
        raise InputError(f"cannot be read: No such file or directory{similar or hint}", file=argument)
    return None


def _is_model_file(path: str) -> bool:
    name = path.lower()
    if name.endswith(_BINARY_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    if head.startswith(b"GGUF"):
        return True
    if not (name.endswith(_TEXT_SUFFIXES) or (name.endswith(".json") and re.search(_JSON_MODEL_KEY, decode(head)))):
        return False
    try:
        data = read_document(path).data
    except InputError:
        return True
    return not (isinstance(data, dict) and _JOB_KEYS.intersection(map(fold, data)))


def _similar_file(path: str) -> str:
    """`; did you mean ...` for a job file beside `path`, or nothing."""
    folder, name = os.path.split(path)
    try:
        names = [each for each in os.listdir(folder or ".") if each.lower().endswith((".yaml", ".yml", ".json"))]
    except (OSError, ValueError):
        return ""
    same_stem = [each for each in names if fold(os.path.splitext(each)[0]) == fold(os.path.splitext(name)[0])]
    return f"; did you mean '{min(same_stem)}'?" if same_stem else did_you_mean(name, names)
