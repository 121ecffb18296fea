"""vLLM's flags from 0.8 to 0.35: https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/engine/arg_utils.py"""

from gpuprobe.estimator.serving.server.flags import Syntax

SYNTAX = Syntax(
    values="""
        model config revision hf-token hf-overrides rope-scaling dtype quantization|q runner task convert
        max-model-len max-num-seqs max-num-batched-tokens performance-mode
        gpu-memory-utilization|device-memory-utilization kv-cache-memory-bytes num-gpu-blocks-override
        kv-cache-dtype block-size mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-mode cpu-offload-gb
        tensor-parallel-size|tp pipeline-parallel-size|pp data-parallel-size|dp data-parallel-size-local|dpl
        decode-context-parallel-size|dcp nnodes|n distributed-executor-backend mm-encoder-tp-mode device-ids
        compilation-config|cc|O optimization-level max-cudagraph-capture-size cudagraph-capture-sizes|cuda-graph-sizes
        limit-mm-per-prompt mm-processor-kwargs max-loras max-lora-rank
        speculative-config|sc spec-method spec-model spec-tokens
    """,
    switches="""
        enforce-eager enable-expert-parallel|ep enable-chunked-prefill enable-prefix-caching enable-lora
        enable-extensible-kv-cache disable-hybrid-kv-cache-manager disable-sliding-window language-model-only
        skip-mm-profiling
    """,
    harmless="""
        host port uds root-path api-* asc *ssl-* allow* h11-* grpc* headless* middleware sse-* *-timeout* seed
        served-model-name *chat-template* response-role *tool* *reasoning* *tokenize* trust-* *generation-config
        guided-* structured-outputs-config logits-processor* *logprobs* log-* *-log *-log-* logging-* enable-logging-*
        *metrics* otlp-* collect-* aggregate-* *-docs enable-request-id-headers enable-force-include-usage
        enable-prompt-tokens-details enable-server-load-tracking return-tokens-as-token-ids tokens-only fingerprint-*
        stream-interval watchdog-config download-dir load-format config-format code-revision ignore-patterns
        safetensors-* model-loader-extra-config max-parallel-loading-workers use-tqdm-on-load swap-space device
        schedul* async-scheduling preemption-mode num-scheduler-steps *partial-prefills long-prefill-* max-num-queued-*
        prefix-caching-hash-algo kv-events-config kv-offloading-* calculate-kv-scales max-seq-len-to-capture
        attention-backend attention-config ac moe-backend linear-backend mamba-backend *-prefill-backend
        enable-flashinfer-autotune disable-cascade-attn disable-custom-all-reduce disable-async-output-proc
        disable-frontend-multiprocessing use-v2-block-manager enable-sleep-mode rope-theta *pooler-config numa-*
        master-* node-rank r data-parallel-address data-parallel-backend data-parallel-rpc-port data-parallel-rank
        data-parallel-start-rank *-lb dpa dpb dpp dpn dpr dpe dph lora-modules lora-dtype max-cpu-loras
        fully-sharded-loras mm-processor-cache-* mm-shm-* disable-mm-preprocessor-cache disable-chunked-mm-input
        mm-encoder-attn-backend media-io-kwargs interleave-mm-strings enable-prompt-embeds enable-mm-embeds
        model-impl worker-extension-cls io-processor-plugin renderer-num-workers pt-load-map-location
        shuffle-safetensors-files enable-ep-weight-filter fail-on-environ-validation jit-monitor-* ray-workers-*
        *-nvtx-tracing custom-histogram-buckets data-parallel-supervisor-port dp-supervisor-* dp-sync-interval
        disable-nccl-for-dp-synchronization expert-placement-strategy dcp-comm-backend *-interleave-size
        multi-step-stream-outputs max-num-scheduled-tokens prefix-cache-retention-interval kv-sharing-fast-prefill
        kda-decode-backend sparse-indexer-topk-backend mamba-ssu-algorithm *-stochastic-rounding *-philox-rounds
        lora-target-modules specialize-active-lora default-mm-loras mm-hasher-algorithm video-pruning-* anthropic-*
        return-sampling-mask
    """,
    adding="""
        kv-transfer-config ec-transfer-config weight-transfer-config enable-eplb eplb-* num-redundant-experts enable-dbo
        dbo-* all2all-backend mm-ipc-gpu-memory-gb enable-prompt-adapter lora-extra-vocab-size profiler-config
    """,
)
