"""What vLLM holds on one GPU beside its cache, as its profiling run would measure it.

https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/v1/worker/gpu_model_runner.py#L5721
"""

from __future__ import annotations

from msgspec import Struct

from gpuprobe.backends.nvidia import compute_capability
from gpuprobe.backends.vendor import Allowance
from gpuprobe.estimator.serving.server import working
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.split import Stage
from gpuprobe.estimator.serving.vllm import releases
from gpuprobe.estimator.serving.vllm.options import Options, media_limit
from gpuprobe.snapshot import Device
from gpuprobe.units import GIB, MIB

# Bytes for each logit, beside the logit. Sampling holds an fp32 copy, probabilities and noise. Sorting first holds the
# copy, sorted values and int64 indices, and the sort's own second set of those and its int64 input.
_SAMPLING_BYTES, _SORTING_BYTES = 12, 36
# The top-p kernel keeps a row of fp32 logits for each multiprocessor. This is an H100's number.
_KERNEL_ROWS = 132
# Latent attention is profiled as expanding eight contexts, up to this many tokens.
_LATENT_CONTEXTS, _MOST_LATENT_TOKENS = 8, 64 * 1024
# MXFP4 kernels want whole tiles: vllm/model_executor/layers/fused_moe/oracle/mxfp4.py in 0.19.0.
_HIDDEN_TILE, _WIDTH_TILE, _ROCM_WIDTH_TILE = 256, 128, 256
# Their data-centre cards.
_HOPPER_AND_BLACKWELL = (90, 100, 103)
_PIXELS_PER_TOKEN = 28 * 28
# Videos have positions beyond their tokens, so a multimodal rotary table is longer by this factor.
_MULTIMODAL_STRETCH = 4

# The rest are allowances, from start-up logs. Loaded kernels and cuBLAS's workspace:
_LIBRARIES, _LARGER_LIBRARIES = 160 * MIB, 288 * MIB
# What tensor parallelism takes during the first pass over fast links.
_FIRST_COLLECTIVES = 420 * MIB
# Scratch that ROCm has mapped while vLLM profiles. It differs by as much between builds.
_RADEON_SCRATCH, _INSTINCT_SCRATCH = 2816 * MIB, GIB
# MXFP4 experts are repacked while the originals are held, and land in freed blocks of other sizes, whose rest is lost.
# vLLM logged 1.6 and 1.8 GiB as "reserved but unallocated" for gpt-oss-20b on two H100s and on one. How that grows with
# the model is not known.
_GAP_SHARE, _LARGEST_GAPS = 1 / 3, 2 * GIB
_ENCODER_ERROR = 0.3


class Profile(Struct, frozen=True, kw_only=True):
    weights: int
    # The peak of a full batch, and of the warm-up that follows the cache's making.
    activations: int
    warm_up: int
    # Of those, the buffers that stay allocated between passes.
    kept: int
    libraries: int
    collectives: int
    graphs: Allowance
    # Counted against the cache, but given back.
    scratch: int
    # Taken from the card, but never counted.
    gaps: int
    error: int


def profile(setup: Setup, options: Options, stage: Stage, device: Device) -> Profile:
    decoder, split, release = setup.model.decoder, setup.split, setup.release
    tokens, itemsize = options.batch_tokens, options.itemsize
    forward = working.forward_bytes(decoder, split, tokens, itemsize)
    latent_tokens = min(_LATENT_CONTEXTS * options.context, _MOST_LATENT_TOKENS)
    forward += latent_tokens * decoder.expanded_latent // split.attention * itemsize
    workspace = working.expert_workspace(decoder, split, tokens, itemsize)
    mxfp4 = setup.model.quantization == "mxfp4"
    capability = compute_capability(device) or 0
    # Hopper's and Blackwell's MXFP4 kernels allocate as they go.
    kept = (
        workspace if release >= releases.KEEPS_WORKSPACE and not (mxfp4 and capability in _HOPPER_AND_BLACKWELL) else 0
    )
    forward += workspace - kept
    # Hidden states and residuals pass between stages.
    kept += 2 * tokens * decoder.hidden * itemsize * (split.stages > 1)
    sampler = _sampler(setup, options) if stage.last and decoder.generates else 0
    encoding, encoded = _encoder(setup, options) if stage.first else (0, 0)
    language = max(forward, sampler + tokens * decoder.hidden * itemsize)
    activations = kept + encoded + max(encoding, language)

    collectives = _collectives(setup, capability) if working.has_fast_links(device) else 0
    scratch = 0 if device.vendor != "amd" else _INSTINCT_SCRATCH if working.is_instinct(device) else _RADEON_SCRATCH
    leaves_gaps = mxfp4 and capability == 90 and releases.LEAVES_GAPS <= release < releases.AVOIDS_GAPS
    allocator = setup.environ.get("PYTORCH_CUDA_ALLOC_CONF") or setup.environ.get("PYTORCH_ALLOC_CONF", "")
    leaves_gaps = leaves_gaps and "expandable_segments:True" not in allocator
    padding = 0
    if mxfp4:
        width_tile = _ROCM_WIDTH_TILE if device.vendor == "amd" else _WIDTH_TILE
        padding = working.expert_padding(decoder, split, stage, _HIDDEN_TILE, width_tile)
    error = working.ACTIVATIONS_ERROR * activations + _ENCODER_ERROR * encoding + collectives / 2 + scratch
    return Profile(
        weights=_weights(setup, options, stage) + padding,
        activations=activations,
        warm_up=kept + sampler,
        kept=kept,
        libraries=_LARGER_LIBRARIES if release >= releases.LARGER_LIBRARIES else _LIBRARIES,
        collectives=collectives,
        graphs=working.graph_bytes(decoder, stage, options.graphs),
        scratch=scratch,
        gaps=min(_LARGEST_GAPS, round(_GAP_SHARE * (stage.expert_bytes + padding))) if leaves_gaps else 0,
        error=round(error) + working.weights_error(setup.model, stage),
    )


def _weights(setup: Setup, options: Options, stage: Stage) -> int:
    """What "Model loading took", which includes the buffers that the model makes."""
    model, itemsize = setup.model, options.itemsize
    rotary = model.rotary_elements * (_MULTIMODAL_STRETCH if model.multimodal_positions else 1)
    buffers = rotary * itemsize + working.absorbed_projections(model, setup.split, stage, itemsize)
    if model.encoder:  # Features that enter at deeper layers wait in buffers of a batch's size.
        buffers += options.batch_tokens * (model.encoder.output_elements - model.decoder.hidden) * itemsize
    return stage.weight_bytes - min(setup.offload_bytes, stage.layer_bytes) + buffers


def _sampler(setup: Setup, options: Options) -> int:
    vocabulary, rows = setup.model.decoder.vocabulary, options.requests
    # Speculative decoding also runs its rejection sampler, on two rows a request.
    logits = rows * vocabulary * (2 if setup.draft_tokens else 1)
    if setup.release < releases.SAMPLES_WITHOUT_SORTING:
        return logits * (options.itemsize + _SORTING_BYTES)
    return logits * (options.itemsize + _SAMPLING_BYTES) + min(rows, _KERNEL_ROWS) * vocabulary * 4


def _encoder(setup: Setup, options: Options) -> tuple[int, int]:
    """The vision tower's peak on the most images that a step can take, and the size of its output."""
    encoder, flags = setup.model.encoder, setup.flags
    if encoder is None or flags.switch("skip-mm-profiling"):
        return 0, 0
    image, video = encoder.image_tokens, encoder.video_tokens
    if isinstance(pixels := flags.mapping("mm-processor-kwargs").get("max_pixels"), int):
        image = max(1, min(image, pixels // _PIXELS_PER_TOKEN))
        video = video * image // encoder.image_tokens
    item = max(image, 0 if media_limit(flags, "video") == 0 else min(video, options.context))
    each_request = max(1, min(media_limit(flags, "image") or options.context, options.context // item))
    tokens = item * max(1, min(options.batch_tokens // item, options.requests * each_request))
    return tokens * encoder.working_elements * options.itemsize, tokens * encoder.output_elements * options.itemsize


def _collectives(setup: Setup, capability: int) -> int:
    split = setup.split
    if split.experts == 1 or (split.tensor == 1 and setup.model.decoder.experts is None):
        return 0
    fuses = setup.release >= releases.FUSES_ALL_REDUCE and capability in _HOPPER_AND_BLACKWELL
    fuses = fuses and split.stages == 1 and split.experts == split.tensor and not setup.flags.switch("enforce-eager")
    return _FIRST_COLLECTIVES + working.FUSED_ALL_REDUCE * fuses
