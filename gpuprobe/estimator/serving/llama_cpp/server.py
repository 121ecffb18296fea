"""Everything that one run of llama.cpp loads, read from its options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.serving.llama_cpp import flags
from gpuprobe.estimator.serving.llama_cpp.builds import OLDEST_BUILD
from gpuprobe.estimator.serving.llama_cpp.files import local_header
from gpuprobe.estimator.serving.llama_cpp.gguf import Header
from gpuprobe.estimator.serving.llama_cpp.model import Model, load_model, prediction_model
from gpuprobe.estimator.serving.llama_cpp.options import Options
from gpuprobe.estimator.serving.llama_cpp.projector import projector_usage
from gpuprobe.estimator.serving.llama_cpp.settings import Settings, draft_settings
from gpuprobe.estimator.serving.llama_cpp.usage import Usage

# The default of --spec-draft-n-max (common/common.h).
_DRAFT_TOKENS = 3


class Server(Struct, frozen=True, kw_only=True):
    engine: str = "llama.cpp"
    model: Model
    settings: Settings
    draft: tuple[Model, Settings] | None = None
    projector: Usage = Usage()
    projector_on_gpu: bool = True
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Settings that are not modelled: those that can only add to the need, and the rest.
    adding: tuple[str, ...] = ()
    changing: tuple[str, ...] = ()


def load_server(options: Options, settings: Settings, environ: Mapping[str, str], path: Callable[[str], str]) -> Server:
    """`path` gives where a file that the options name is on this machine."""
    environ = dict(environ)
    if token := options.text("-hft"):
        environ["HF_TOKEN"] = token
    if options.switch("--offline") or environ.get("LLAMA_OFFLINE") == "1":
        environ["HF_HUB_OFFLINE"] = "1"
    header, projector = _main_headers(options, environ, path)
    names = [name for option in options.every("--lora") for name in option.value.split(",")]
    names += [name.rpartition(":")[0] for option in options.every("--lora-scaled") for name in option.value.split(",")]
    overridden = tuple(entry for option in options.every("--override-kv") for entry in option.value.split(","))
    model = _model(header, tuple(local_header(path(name)) for name in names), overridden)
    if model.architecture == "grok":  # llama.cpp turns it off for this architecture.
        settings = replace(settings, flash_attention=False)
    _check_cache_types(model, settings)

    draft = None
    if repository := options.text("-hfd"):
        draft = _hub_headers(repository, None, environ, projector=False)[0]
    elif file := options.text("-md"):
        draft = local_header(path(file))
    drafting = (_model(draft), draft_settings(options, settings)) if draft else None
    speculation = {kind for option in options.every("--spec-type") for kind in option.value.split(",")}
    if not draft and "draft-mtp" in speculation and (predictor := prediction_model(model)):
        speculation.remove("draft-mtp")
        drafting = predictor, draft_settings(options, settings)
        settings = replace(settings, draft_states=options.number("--spec-draft-n-max") or _DRAFT_TOKENS)
    image_tokens = max(0, options.number("--image-max-tokens", -1) or 0)
    flash_attention = settings.flash_attention
    return Server(
        model=model,
        settings=settings,
        draft=drafting,
        projector=projector_usage(projector, image_tokens, flash_attention=flash_attention) if projector else Usage(),
        projector_on_gpu=options.switch("--mmproj-offload", default=True) and options.text("-dev") != "none",
        warnings=tuple(f"llama.cpp refuses {flag}=VALUE; write a space in place of the =" for flag in options.joined),
        adding=_adding(options, sorted(speculation)),
        changing=_changing(options, settings, environ),
    )


def _main_headers(
    options: Options, environ: Mapping[str, str], path: Callable[[str], str]
) -> tuple[Header, Header | None]:
    given = options.text("--mmproj")
    wanted = options.switch("--mmproj-auto", default=True)
    projector = local_header(path(given)) if given and wanted else None
    others = options.every(*(flag.spellings[0] for flag in flags.OTHER_SOURCES))
    if repository := options.text("-hf"):
        header, beside = _hub_headers(repository, options.text("-hff"), environ, projector=wanted and not given)
        return header, projector or beside
    if file := options.text("-m"):
        return local_header(path(file)), projector
    if others:
        raise CannotTellError(f"the model of {others[0].written} cannot be read before launch; give it with -m or -hf")
    raise CannotTellError("the command names no model, so the server would load them on request; add -m or -hf")


def _hub_headers(
    name: str, file: str | None, environ: Mapping[str, str], *, projector: bool
) -> tuple[Header, Header | None]:
    # Imported here, since a model on disk needs none of the hub's code.
    from gpuprobe.estimator.serving.llama_cpp.repositories import hub_headers

    return hub_headers(name, file, environ, projector=projector)


@lru_cache(maxsize=8)
def _model(header: Header, adapters: tuple[Header, ...] = (), overridden: tuple[str, ...] = ()) -> Model:
    """`overridden` has the entries of --override-kv. Only whole numbers bear on memory."""
    metadata = dict(header.metadata)
    for entry in overridden:
        key, _, value = entry.partition("=int:")
        if value.isdecimal() and len(value) <= 10:
            metadata[key] = int(value)
    return load_model(replace(header, metadata=metadata), adapters)


def _check_cache_types(model: Model, settings: Settings) -> None:
    """llama.cpp refuses to start with these (src/llama-context.cpp: llama_init_from_model)."""
    if settings.value_type.block_elements > 1 and not settings.flash_attention:
        raise InputError(f"a {settings.value_type.name} cache needs flash attention; add -fa on", key="-ctv")
    for cache in model.caches:
        for flag, kind, size in (
            ("-ctk", settings.key_type, cache.key_size),
            ("-ctv", settings.value_type, cache.value_size),
        ):
            if size % kind.block_elements and settings.flash_attention:
                problem = f"{kind.name} has blocks of {kind.block_elements}, which do not divide this model's heads"
                raise InputError(f"{problem} of {size}", key=flag)


def _adding(options: Options, kinds: list[str]) -> tuple[str, ...]:
    """`kinds` are the values of --spec-type that nothing has been counted for."""
    listed = [option.written for option in options.every(*(flag.spellings[0] for flag in flags.ADDING))]
    return (*listed, *(f"--spec-type {kind}" for kind in kinds if kind.startswith("draft-") and kind != "draft-simple"))


def _changing(options: Options, settings: Settings, environ: Mapping[str, str]) -> tuple[str, ...]:
    found = [f"{word[:60]}, which is not a known flag of llama.cpp" for word in options.unknown]
    found += [option.written for option in options.every(*(flag.spellings[0] for flag in flags.CHANGING))]
    if settings.gpus > 1 and options.text("-sm") == "tensor":
        found.append("--split-mode tensor")
    if settings.splits_rows and not settings.build.splits_rows:
        found.append("--split-mode row, which later builds refuse")
    if "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in environ:
        found.append("GGML_CUDA_ENABLE_UNIFIED_MEMORY, which lets buffers overflow into host RAM")
    if settings.build.number < OLDEST_BUILD:
        found.append(f"llama.cpp b{settings.build.number}, which is older than b{OLDEST_BUILD}")
    return tuple(found)
