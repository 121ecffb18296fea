"""What follows the last layer: logits or labels, and the loss."""

from __future__ import annotations

from gpuprobe.estimator.config.builder import Builder
from gpuprobe.estimator.config.linear import adapted, is_quantized, is_target, linear, product, unpacked, weight
from gpuprobe.estimator.config.lora_targets import OTHER
from gpuprobe.estimator.config.pointwise import activation, norm
from gpuprobe.estimator.core.autograd import Parameter, Value
from gpuprobe.estimator.core.timeline import LOGITS

# torchtune's number of chunks. LitGPT's 128 tokens come to as many at a thousand tokens, and to less beyond.
_CHUNKS = 8
# TRL's fused head works on a tile of this many tokens and words.
# https://github.com/huggingface/trl/blob/v1.20.0/trl/kernels/chunked_logprob.py
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
# Sampling holds the last logits in fp32, a processed copy, and their probabilities.
_SAMPLING_COPIES = 3


def head(b: Builder, x: Value, embedding: Parameter | None, *, scored: bool, samples: int = 0) -> Value:
    """`scored` says that there are labels. `samples` is how many sequences get their next token."""
    a = b.architecture
    if a.head in ("language", "masked"):
        return _vocabulary_head(b, x, embedding, scored, samples)
    output = x
    if a.head in a.pooled_heads or (a.head == "sequence" and a.body == "vision"):
        output = b.op((x,), b.batch * a.hidden, x.itemsize)
    if a.head in a.pooled_heads:
        b.in_classifier = a.pools_in_head and a.head != "none"
        output = linear(b, output, a.hidden, a.hidden, True, *(() if b.in_classifier else (OTHER,)))
    if a.head == "none":
        b.keep(x)
        return b.op((x, output), 1, 4)
    b.in_classifier = True
    bias = a.head == "token" or a.body != "decoder"
    if a.head == "token" or a.body == "encoder":
        output = b.dropout(output, a.residual_dropout or a.body == "decoder")
    logits = b.keep(linear(b, output, a.embedding_width or a.hidden, a.labels, bias))
    b.hold(x)
    return _cross_entropy(b, logits) if scored else logits


def _vocabulary_head(b: Builder, x: Value, embedding: Parameter | None, scored: bool, samples: int) -> Value:
    a, profile = b.architecture, b.profile
    width, hidden = a.embedding_width or a.hidden, x
    if a.head == "masked":
        x = norm(b, activation(b, linear(b, x, width, width, True, OTHER)))
    if a.body == "encoder-decoder" and a.tied:
        x = b.scale(x)
    rows = -(-a.vocabulary // b.settings.tensor_parallel)
    matrix = embedding if embedding and a.tied else weight(b, rows, width, profile.quantizes_head)
    bias = (b.parameter(rows),) if a.head_bias else ()
    if a.head == "masked" and not a.tied:
        # The head keeps a bias of its own, which only tying makes the decoder's.
        b.parameter(rows).needs_gradient = False
    if samples and not profile.all_logits:
        (x,) = b.split(x, samples * width)
    # Both need the head's own weight, so neither can serve a head with an adapter.
    if scored and b.settings.loss in ("chunked", "fused") and not is_target(b, "head"):
        return _piecewise_loss(b, x, matrix, bias)
    logits = product(b, x, matrix, bias, LOGITS)
    if is_target(b, "head"):
        logits = adapted(b, x, logits, width, matrix.shape[0])
    if matrix.shape[0] < a.vocabulary:
        logits = b.op((logits,), x.count // width * a.vocabulary, logits.itemsize, part=LOGITS)
    if a.caps_logits:
        logits = b.scale(b.op((b.scale(logits),), logits.count, logits.itemsize, saves_output=True, part=LOGITS))
    is_decoder = a.body == "decoder"
    if profile.fp32_logits and is_decoder:
        logits = b.cast(logits, 4)
    output = logits
    if samples:
        sampling = (samples * a.vocabulary * 4,) * _SAMPLING_COPIES
        output = b.op((logits,), samples, 8, scratch=sampling)
    elif scored and b.settings.loss == "none":
        output = b.op((logits,), 1, 4)
    elif scored:
        widened = b.cast(logits, 4) if profile.widens_loss and is_decoder else logits
        # One sample's logits are shifted without a copy. In training, the backward pass needs as much as the copy.
        shifts = profile.shifts_logits and is_decoder and b.batch > 1 and not b.training
        output = _cross_entropy(b, b.scale(widened) if shifts else widened)
        b.hold(*([widened] if shifts else []))
    b.keep(logits)
    b.hold(hidden)
    return output


def _cross_entropy(b: Builder, logits: Value) -> Value:
    log_probabilities = b.op((logits,), logits.count, logits.itemsize, saves_output=True, part=LOGITS)
    if b.settings.autocast:
        log_probabilities = b.cast(log_probabilities, 4)
    return b.op((log_probabilities,), 1, 4, (log_probabilities,))


def _piecewise_loss(b: Builder, x: Value, matrix: Parameter, bias: tuple[Value, ...]) -> Value:
    vocabulary, width = matrix.shape
    count = x.count // width * vocabulary
    x = b.cast(x, b.compute)
    unpacking = unpacked(b, matrix.count) if is_quantized(matrix) else ()
    cast = matrix if unpacking else b.cast(matrix, b.compute)
    # Each piece's gradient for the weight is added to the sum so far.
    partial = (cast.nbytes,) if cast.needs_gradient else ()
    if b.settings.loss == "fused":
        # Liger's kernel takes as many logits at a time as the input has elements, and works out gradients at once.
        # TRL's takes a tile, and sums both gradients in fp32 during the backward pass. This covers either.
        tile = min(x.count // width, _TILE_TOKENS) * min(vocabulary, _TILE_WORDS) * b.compute
        scratch = min(count, 2 * x.count) * b.compute, *partial, *unpacking
        backward = (tile, x.nbytes, *partial, *unpacking)
        return b.op((x, cast, *bias), 1, 4, keeps=(x.nbytes, *partial), scratch=scratch, backward=backward)
    wide = 4 if b.profile.widens_loss or b.settings.autocast else b.compute
    piece = -(-count // _CHUNKS)
    # The logits and their log-probabilities are all kept. Only the gradients come a piece at a time.
    for _ in range(_CHUNKS):
        b.keep(b.op((), piece, b.compute, part=LOGITS))
    keeps = (piece * wide,) * _CHUNKS + (piece * b.compute,) * _CHUNKS * b.architecture.caps_logits
    backward = (piece * wide, piece * wide, *partial, *unpacking)
    return b.op((x, cast, *bias), 1, 4, b.factors(x, cast), keeps=keeps, scratch=unpacking, backward=backward)
