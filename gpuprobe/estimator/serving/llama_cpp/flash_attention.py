"""Where `-fa auto` ends up off, because a stock CUDA or HIP build has no kernel for the model's cache.

The rules are those of ggml_cuda_get_best_fattn_kernel in ggml/src/ggml-cuda/fattn.cu.
"""

from __future__ import annotations

from msgspec.structs import replace

from gpuprobe.estimator.serving.llama_cpp.server import Server
from gpuprobe.snapshot import Device

# The size of a head's key -> that of its value.
_HEAD_SIZES = {size: size for size in (40, 64, 72, 80, 96, 112, 128, 256, 512)} | {192: 128, 320: 256, 576: 512}
_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
_LATER_TYPES = ("q4_1", "q5_0", "q5_1")


def resolve_flash_attention(server: Server, device: Device) -> Server:
    """The server as it runs on this card."""
    settings = server.settings
    automatic = settings.flash_attention and settings.flash_attention_yields and settings.gpu_layers != 0
    if not automatic or device.vendor not in ("nvidia", "amd") or not (cause := _unsupported(server)):
        return server
    lacks = f"a stock CUDA or HIP build has no flash attention for {cause}"
    if settings.value_type.block_elements > 1:
        return replace(server, changing=(*server.changing, f"quantized values, since {lacks} and then refuses them"))
    note = f"{lacks}, so {server.engine} will turn it off, which takes more memory"
    return replace(server, settings=replace(settings, flash_attention=False), warnings=(*server.warnings, note))


def _unsupported(server: Server) -> str | None:
    settings, model = server.settings, server.model
    types = {settings.key_type.name, settings.value_type.name}
    later = settings.build.attends_over_mixed_types
    for cache in (cache for cache in model.caches if cache.kind != "recurrent"):
        if _HEAD_SIZES.get(cache.key_size) != (cache.value_size or model.latent_rank):
            return f"heads of {cache.key_size}"
        if not types.issubset(_TYPES + _LATER_TYPES * later) or (len(types) > 1 and not later):
            return f"{settings.key_type.name} keys with {settings.value_type.name} values"
    return None
