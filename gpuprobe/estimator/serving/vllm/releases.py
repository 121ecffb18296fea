"""The releases in which vLLM's use of memory changed.

Not every release was read, so a change may be a release or two off: https://github.com/vllm-project/vllm/tags
"""

CURRENT = "0.35.0"

# vllm/engine/arg_utils.py: the V1 engine, with prefill in chunks and batch defaults that depend on the card.
V1_ENGINE = (0, 8)
# vllm/v1/worker/gpu_worker.py: the share must be free at start, and others' memory no longer counts against it.
CHECKS_FREE_MEMORY = (0, 9, 1)
# vllm/v1/core/kv_cache_utils.py: windowed layers keep only their window.
HYBRID_CACHE = (0, 9, 1)
# vllm/model_executor/models/registry.py
DROPS_MLLAMA = (0, 11)
# vllm/v1/worker/gpu_worker.py: NCCL starts before memory is measured, and so falls outside the share.
COMMUNICATOR_OUTSIDE_SHARE = (0, 11)
# vllm/config/vllm.py: decoding has whole graphs beside the piecewise ones.
WHOLE_GRAPHS = (0, 11)
# vllm/v1/worker/workspace.py: the experts' buffers are kept between passes.
KEEPS_WORKSPACE = (0, 13)
# vllm/envs.py: chunked layers keep only their chunk. vllm/utils/torch_utils.py: a checkpoint can set the cache's type.
HYBRID_CHUNKS = CHECKPOINT_CACHE_TYPE = (0, 16)
# vllm/model_executor/layers/quantization/fp8.py: a plain checkpoint's layers reach the GPU one at a time.
QUANTIZES_BY_LAYER = (0, 16)
# vllm/v1/sample/ops/topk_topp_sampler.py: top-p no longer sorts the logits.
SAMPLES_WITHOUT_SORTING = (0, 17)
# vllm/config/vllm.py: all-reduce is fused with the norm on Hopper and Blackwell.
FUSES_ALL_REDUCE = (0, 17)
# Seen in its logs: more is taken outside PyTorch.
LARGER_LIBRARIES = (0, 18)
# vllm/config/compilation.py: whole graphs need a block of recurrent state for every request of a batch.
CHECKS_STATE_BLOCKS = (0, 19)
# Seen in its logs: repacked MXFP4 experts leave gaps, until gpu_worker.py stops the allocator splitting blocks at load.
LEAVES_GAPS, AVOIDS_GAPS = (0, 19), (0, 21)
# vllm/config/cache.py and vllm/envs.py: the default share is 0.92, and CUDA graphs come out of it.
GRAPHS_IN_SHARE = (0, 20)
# vllm/v1/core/kv_cache_utils.py: the tokens that it logs are those of the full-length requests that fit.
TOKENS_BY_REQUEST = (0, 21)
# vllm/v1/worker/gpu_worker.py, and vllm/config/vllm.py: a window also keeps a second batch's tokens.
ROCM_GRAPHS_IN_SHARE = TWO_BATCHES_IN_FLIGHT = (0, 27)
# vllm/engine/arg_utils.py, where prefix caching also becomes the default for models with attention and states.
LARGER_BATCH_ON_LARGEST_CARDS = CACHES_STATES = (0, 28)
# vllm/model_executor/layers/quantization/fp8.py no longer refuses experts that split inside a block of scales.
SPLITS_SCALE_BLOCKS = (0, 30)
# vllm/v1/worker/extensible_kv_cache.py: the cache is sized last, from what is free, and the share is only a cap.
EXTENSIBLE_CACHE = (0, 34)
