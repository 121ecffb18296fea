"""From a model's name to its description: the config for its caches, and the checkpoint's headers for its weights."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.core.config_fields import Config, read_config
from gpuprobe.estimator.hub.cache import WEIGHT_SUFFIXES
from gpuprobe.estimator.hub.client import HubError, NotOnHubError
from gpuprobe.estimator.hub.files import HubFiles, ModelFiles, open_model
from gpuprobe.estimator.serving.model import mistral, quantization
from gpuprobe.estimator.serving.model.decoder import read_decoder
from gpuprobe.estimator.serving.model.families import FAMILIES, UNLISTED
from gpuprobe.estimator.serving.model.positions import read_positions
from gpuprobe.estimator.serving.model.spec import Decoder, Model, Weight
from gpuprobe.estimator.serving.model.towers import read_towers
from gpuprobe.job.spec import Job

_CONFIG, _MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_REMEMBERED = 8
# Advice sizes one model many times.
_models: dict[tuple[object, ...], Model] = {}


class Source(Struct, frozen=True, kw_only=True):
    # As it was written, and where it would be on this machine.
    name: str
    path: str
    revision: str | None = None
    overrides: dict[str, Any] = {}
    environ: Mapping[str, str]


def load_model(source: Source, job: Job, progress: Callable[[str], None] | None = None) -> Model:
    files, path = _find(source, job, progress)
    on_disk = files.local_sizes() if files else {}
    stamp = os.stat(path)
    key = (path, stamp.st_mtime_ns, stamp.st_size, repr(source.overrides), *on_disk.items())
    if key not in _models:
        if len(_models) >= _REMEMBERED:
            _models.clear()
        _models[key] = _describe(_open_config(path, source.overrides, job), files, job)
    return _models[key]


def _find(source: Source, job: Job, progress: Callable[[str], None] | None) -> tuple[ModelFiles | None, str]:
    """The model's files, if they are known, and the path of its config."""
    if source.name.lower().endswith(".gguf") or "gguf:" in source.name.lower():
        raise CannotTellError(f"GGUF files are sized only for llama.cpp, not for {job.framework}")
    if os.path.isfile(source.path):
        if source.path.lower().endswith(WEIGHT_SUFFIXES):
            raise job.error("model", f"{source.path} holds weights; name the model's folder")
        folder, name = os.path.split(source.path)
        return ModelFiles(folder) if name in (_CONFIG, mistral.PARAMS) else None, source.path
    if "://" in source.name and not source.name.startswith("https://"):
        raise CannotTellError(f"{source.name} cannot be read; name a folder that holds its {_CONFIG}")
    name = source.path if os.path.isdir(source.path) else source.name
    folder = job.folder if job.model else "."
    files = open_model(name, folder=folder, revision=source.revision, environ=source.environ, progress=progress)
    if files is None:
        raise job.error("model", f"there is no file or folder {source.path}")
    try:
        path = files.fetch(_CONFIG) or files.fetch(mistral.PARAMS)
    except NotOnHubError as error:
        raise job.error("model", error.problem) from None
    except HubError as error:
        raise CannotTellError(f"{error}, or name a folder that holds its {_CONFIG}") from None
    if path is None:
        raise job.error("model", f"{files.label} has no {_CONFIG}")
    return files, path


def _open_config(path: str, overrides: Mapping[str, Any], job: Job) -> Config:
    fields, text = read_config(path)
    if os.path.basename(path) == mistral.PARAMS:
        fields = mistral.as_config(fields)
    return Config(fields, overrides, path, text, job)


def _describe(config: Config, files: ModelFiles | None, job: Job) -> Model:
    whole = config.section("thinker_config", inherits=True) if config.mapping("thinker_config") else config
    text = next((whole.section(key, inherits=True) for key in _TEXT_SECTIONS if whole.mapping(key)), whole)
    name = _family_name(config, text)
    if config.flag("is_encoder_decoder"):
        raise CannotTellError(f"{name} is an encoder-decoder model, whose serving is not modelled")
    if name not in FAMILIES and any("loop" in key or key == "total_ut_steps" for key in (name, *text.fields)):
        raise CannotTellError(f"{name} runs its layers several times, and the cache of that is not known")
    family = FAMILIES.get(name, UNLISTED)
    text.fields = family.defaults | text.fields
    # A wrapper and its language model can disagree, and released checkpoints that do have a head of their own.
    said = [each.flag("tie_word_embeddings") for each in (text, config) if each.raw("tie_word_embeddings") is not None]
    tied = all(said) if said else family.tied
    try:
        decoder = read_decoder(text, name, family, tied=tied)
    except InputError as error:
        if name in FAMILIES:
            raise
        raise CannotTellError(f"the family {name!r} is not known, and its config differs: {error}") from None
    towers, encoder = read_towers(whole, name, decoder.hidden)
    described = (*decoder.weights, *towers)

    stored, why_not = _stored_weights(files, decoder)
    if name not in FAMILIES and not (stored and _has_plain_attention(stored, decoder)):
        raise CannotTellError(f"the family {name!r} is not known, and {why_not or 'its layers are of another kind'}")
    packed = any(weight.stored_bytes and weight.part in ("mlp", "experts") for weight in stored)
    settings = _quantization_settings(config, text, files, job, fetch=packed)
    method = quantization.method_of(settings) or ("unnamed" if packed else None)
    weights, unmodelled = stored or described, []
    if not stored and whole.section("vision_config").has("architecture"):
        unmodelled.append("a vision tower from timm, without the checkpoint's headers")
    if method and not stored:
        try:
            weights = quantization.read_scheme(settings, method).apply(described)
        except quantization.UnknownFormatError as error:
            unmodelled.append(f"{error}, without the checkpoint's headers")
    positions = read_positions(text, decoder, rotary=family.positions == "rotary")
    return Model(
        decoder=decoder,
        weights=weights,
        parameters=sum(weight.elements for weight in (stored if stored and not method else described)),
        from_headers=bool(stored),
        dtype=config.word("dtype|torch_dtype") or text.word("dtype|torch_dtype") or "float32",
        default_context=positions.default_context,
        longest_context=positions.longest_context,
        rotary_elements=positions.rotary_elements,
        multimodal_positions=positions.multimodal,
        encoder=encoder,
        quantization=method,
        scale_block=quantization.scale_block(settings, method),
        cache_dtype=quantization.stored_cache_dtype(settings),
        state_dtype=text.word("mamba_ssm_cache_dtype|mamba_ssm_dtype") or None,
        draft_layers=text.size("num_nextn_predict_layers|mtp_num_hidden_layers", 0, least=0),
        assumptions=(f"the weights are sized from the config, since {why_not}",) if why_not else (),
        unmodelled=tuple(unmodelled),
    )


def _family_name(config: Config, text: Config) -> str:
    names = [each.word("model_type").lower().removesuffix("_model").removesuffix("_text") for each in (text, config)]
    if not any(names):
        raise config.error("model_type", "is missing")
    # A wrapper such as LLaVA leaves the type out when its language model is Llama.
    return names[0] or (names[1] if names[1] in FAMILIES or not names[1].startswith("llava") else "llama")


def _stored_weights(files: ModelFiles | None, decoder: Decoder) -> tuple[tuple[Weight, ...], str | None]:
    """The checkpoint's weights, or none and the reason."""
    absent = "there is no whole safetensors checkpoint"
    if not files or not (isinstance(files, HubFiles) or any(".safetensors" in name for name in files.local_sizes())):
        return (), absent
    from gpuprobe.estimator.hub.safetensors import checkpoint_tensors
    from gpuprobe.estimator.serving.model.checkpoint import checkpoint_weights

    try:
        tensors = checkpoint_tensors(files)
    except (HubError, NotOnHubError) as error:
        return (), f"the checkpoint cannot be had ({str(error).partition('cache, and ')[2] or error})"
    if not tensors:
        return (), absent
    weights = checkpoint_weights(tensors, decoder)
    if len({weight.layer for weight in weights} - {None}) < decoder.layers:
        return (), "the checkpoint lacks some of its layers"
    return weights, None


def _has_plain_attention(weights: tuple[Weight, ...], decoder: Decoder) -> bool:
    """Whether the checkpoint bears out the caches that were read from the config of a family that is not listed."""
    if any(weight.part == "recurrent" for weight in weights):
        return False
    for cache in decoder.caches:
        own = [weight for weight in weights if weight.layer == cache.layer]
        if cache.kind == "latent":
            # Some families attend twice in a layer.
            found = len({weight.name.partition("kv_a_proj")[0] for weight in own if "kv_a_proj" in weight.name}) == 1
        else:
            keys = [weight.matrix[0] for weight in own if weight.part == "key_value" and weight.matrix]
            # A packed matrix holds one or two values in each byte.
            packed = [weight.elements // decoder.hidden for weight in own if weight.name.endswith("k_proj.weight")]
            keys = keys or [rows * values for rows in packed for values in (1, 2)]
            fused = any(re.search(r"qkv|query_key_value|k_proj", weight.name) for weight in own)
            indexed = any("index" in weight.name for weight in own)
            found = not indexed and (cache.heads * cache.key_size in keys if keys else fused)
        if not found:
            return False
    return True


def _quantization_settings(config: Config, text: Config, files: ModelFiles | None, job: Job, *, fetch: bool) -> Config:
    for holder in (config, text):
        for key in ("quantization_config", "compression_config"):
            if holder.mapping(key):
                settings = holder.section(key)
                return settings.section("quantization") if settings.mapping("quantization") else settings
    with contextlib.suppress(HubError):
        if files and (path := files.fetch(_MODELOPT_CONFIG) if fetch else files.local(_MODELOPT_CONFIG)):
            return _open_config(path, {}, job).section("quantization")
    return config.section("quantization_config")
