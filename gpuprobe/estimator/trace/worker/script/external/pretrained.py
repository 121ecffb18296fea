"""`from_pretrained` for a model whose weights are not at hand: a checkpoint's header is made from its config.

The library then loads that checkpoint with its own code, so casts, quantizing and placement count as they really would.
"""

from __future__ import annotations

import copy
import glob
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...faults import Untraceable
from ...libraries.mxfp4 import as_stored
from ..imports import after_import
from ..session import Session
from . import safetensors_files
from .hub import Hub, link_files
from .patching import replaces
from .torch_files import is_placeholder

# Takes a model's class, the folder with its config, and `from_pretrained`'s options, which it may change.
# Gives the tensors that its checkpoint would hold, on the meta device.
Skeleton = Callable[[Any, str, "dict[str, Any]"], "dict[str, Any]"]

_WEIGHT_FILES = ("*.safetensors", "*model*.bin", "*.index*.json")
_NOT_CONFIG = ("dtype", "torch_dtype", "quantization_config", "attn_implementation", "config")
_ZERO_CONFIG = "_hf_deepspeed_config_weak_ref"


def install(session: Session, hub: Hub) -> None:
    def follow(model_class: Any, stem: str, skeleton: Skeleton) -> None:
        @replaces(model_class, "from_pretrained")
        def _(load: Any, cls: Any, pretrained_model_name_or_path: Any = None, *args: Any, **options: Any) -> Any:
            name = pretrained_model_name_or_path
            folder = None if options.get("gguf_file") else _folder_without_weights(hub, name, stem, options)
            if folder is None:
                return load(cls, name, *args, **options)
            session.assume(f"{name} has no weights here, so it was sized from its config")
            made = _with_header(folder, f"{stem}.safetensors", skeleton(cls, folder, options))
            for option in ("subfolder", "variant", "use_safetensors", "revision"):
                options.pop(option, None)
            loaded = load(cls, made, *args, **options)
            if stem == "model" and not isinstance(loaded, tuple):  # Trainers load a reference model by this name.
                loaded.name_or_path = loaded.config.name_or_path = str(name)
            return loaded

    after_import("transformers.modeling_utils", lambda module: follow(module.PreTrainedModel, "model", _transformer))
    after_import("transformers.utils.hub", _skip_template_listing)
    after_import("transformers.tokenization_utils_base", lambda module: _check_tokenizers(session, module))
    after_import(
        "diffusers.models.modeling_utils",
        lambda module: follow(module.ModelMixin, "diffusion_pytorch_model", _diffuser),
    )
    after_import("diffusers.pipelines.pipeline_utils", lambda module: _serve_pipelines(hub, module))
    after_import("timm.models._builder", _skip_timm_downloads)


def _folder_without_weights(hub: Hub, name: Any, stem: str, options: dict[str, Any]) -> str | None:
    """The folder with the model's config, if neither it nor the hub has weights to give."""
    if not name or os.path.isfile(name):
        return None
    subfolder = options.get("subfolder") or ""
    if os.path.isdir(name):
        folder = os.path.join(name, subfolder)
    else:
        snapshot = hub.snapshot(name, options.get("revision"), options.get("cache_dir"))
        folder = os.path.join(snapshot.folder, subfolder)
        snapshot.fetch([os.path.join(subfolder, "config.json")])
        if not _has_weights(folder):
            wanted = ("generation_config.json", f"{stem}*.safetensors", f"{stem}.safetensors.index*.json")
            snapshot.fetch_matching([os.path.join(subfolder, pattern) for pattern in wanted])
    return folder if os.path.isfile(os.path.join(folder, "config.json")) and not _has_weights(folder) else None


def _weight_files(folder: str) -> list[str]:
    return [path for pattern in _WEIGHT_FILES for path in glob.glob(os.path.join(glob.escape(folder), pattern))]


def _has_weights(folder: str) -> bool:
    """Whether a whole checkpoint is there. A clone without Git LFS has pointers, and a download may be half done."""
    for path in _weight_files(folder):
        if path.endswith(".json"):
            with open(path, "rb") as file:
                shards = set(json.load(file).get("weight_map", {}).values())
            if shards and all(_is_checkpoint(os.path.join(folder, shard)) for shard in shards):
                return True
        elif "-of-" not in os.path.basename(path) and _is_checkpoint(path):
            return True
    return False


def _is_checkpoint(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if path.endswith(".safetensors"):
        return safetensors_files.header_length(path) is not None
    with open(path, "rb") as file:
        return not (file.read(7) == b"version" or is_placeholder(path))


def _with_header(folder: str, name: str, tensors: dict[str, Any]) -> str:
    """A new folder with links to the model's small files, and a checkpoint that holds no data."""
    link_files(folder, made := tempfile.mkdtemp())
    for path in _weight_files(made):
        os.remove(path)
    safetensors_files.write(os.path.join(made, name), tensors, {"format": "pt"}, {})
    return made


def _read_config(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, "config.json"), "rb") as file:
        return json.load(file)  # type: ignore[no-any-return]


def _stored(model: Any) -> dict[str, Any]:
    """A model's tensors, with one name for each that is tied."""
    first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {
        name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if first_names[id(tensor)] == name
    }


def _transformer(cls: Any, folder: str, options: dict[str, Any]) -> dict[str, Any]:
    from transformers import PretrainedConfig

    if not isinstance(config := options.get("config"), PretrainedConfig):
        config = cls.config_class.from_pretrained(config or folder)
    given, config = config, copy.deepcopy(config)
    for key, value in options.items():
        if key not in _NOT_CONFIG and hasattr(config, key):
            setattr(config, key, value)
    config._attn_implementation = "eager"
    fields = _read_config(folder)
    quantization = fields.get("quantization_config")
    named = (part.get(key) for part in (fields, fields.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    dtype = getattr(
        torch, next((name for name in named if isinstance(name, str)), "float16" if quantization else "float32")
    )
    with torch.device("meta"), _without_zero3():
        model = cls(config).to(dtype)
        if quantization and quantization.get("quant_method", "bitsandbytes") == "bitsandbytes":
            _quantize_on_load(given, quantization, options)
        elif quantization:
            _replace_layers(model, quantization, dtype)
    return as_stored(_stored(model))


@contextmanager
def _without_zero3() -> Iterator[None]:
    """Under ZeRO-3, a model that is made of other models shards them as it builds them. A checkpoint is whole."""
    module = sys.modules.get("transformers.integrations.deepspeed")
    variables = vars(module) if module else {}
    before, variables[_ZERO_CONFIG] = variables.get(_ZERO_CONFIG), None
    try:
        yield
    finally:
        variables[_ZERO_CONFIG] = before


def _quantize_on_load(config: Any, quantization: dict[str, Any], options: dict[str, Any]) -> None:
    """bitsandbytes ends with the same tensors whether it reads them or makes them."""
    from transformers import BitsAndBytesConfig

    options["config"] = copy.deepcopy(config)
    vars(options["config"]).pop("quantization_config", None)
    options["quantization_config"] = BitsAndBytesConfig.from_dict(quantization)


def _replace_layers(model: Any, quantization: dict[str, Any], dtype: Any) -> None:
    """Gives the model the layers that a checkpoint quantized in this way was saved from."""
    from transformers.quantizers import AutoHfQuantizer

    dense = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    try:
        # A backend chooses the kernel, which may need a GPU, and changes nothing that is stored.
        stored = {key: value for key, value in quantization.items() if key != "backend"}
        quantizer = AutoHfQuantizer.from_config(stored, pre_quantized=True)
        quantizer.preprocess_model(
            model=model, dtype=dtype, device_map=None, keep_in_fp32_modules=[], config=model.config
        )
        problem = "its layers were left as they are"
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    else:
        if dense != {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}:
            return
    method = quantization.get("quant_method")
    raise Untraceable(
        None, f"the model's {method} weights are not here, and cannot be sized from its config ({problem})"
    )


def _diffuser(cls: Any, folder: str, options: dict[str, Any]) -> dict[str, Any]:
    fields = _read_config(folder)
    if fields.get("quantization_config"):
        raise Untraceable(None, f"the quantized weights of {folder} are not here, and cannot be sized from its config")
    overrides = {key: value for key, value in options.items() if key in fields}
    with torch.device("meta"):
        # Its config does not say how the weights are stored. They are cast as they load, on the host.
        return _stored(cls.from_config(fields | overrides))


def _serve_pipelines(hub: Hub, module: Any) -> None:
    @replaces(module.DiffusionPipeline, "download")
    def _(_download: Any, _cls: Any, pretrained_model_name: Any, **options: Any) -> str:
        snapshot = hub.snapshot(pretrained_model_name, options.get("revision"), options.get("cache_dir"))
        snapshot.fetch_matching(["model_index.json", "*/*"], ["*.bin", "*.non_ema.*"])
        if not snapshot.path("model_index.json"):
            raise snapshot.error("model_index.json")
        return snapshot.folder


def _skip_template_listing(module: Any) -> None:
    """Listing a tokenizer's extra chat templates would fetch the whole repository."""
    replaces(module, "list_repo_templates")(lambda *_, **__: [])


def _check_tokenizers(session: Session, module: Any) -> None:
    """transformers 5 makes an empty tokenizer from a folder with only a config, and every text then has no length."""

    def checked(call: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        if "_gpuprobe_checked" not in vars(tokenizer):
            vars(tokenizer)["_gpuprobe_checked"] = True
            if tokenizer.name_or_path and len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
                session.leave_out(f"the length of the texts, since {tokenizer.name_or_path} has no tokenizer files")
        return call(tokenizer, *args, **kwargs)

    for name in ("__call__", "encode"):
        replaces(module.PreTrainedTokenizerBase, name)(checked)


def _skip_timm_downloads(module: Any) -> None:
    """timm loads weights into a finished model on the host, so those from elsewhere change nothing on the GPU."""

    @replaces(module, "load_pretrained")
    def _(load: Any, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any) -> None:
        source = pretrained_cfg or getattr(model, "pretrained_cfg", None) or {}
        if source.get("file") or source.get("state_dict") or not (source.get("url") or source.get("hf_hub_id")):
            load(model, pretrained_cfg, *args, **kwargs)
