"""SGLang's flags from 0.4.10 to 1.0: https://github.com/sgl-project/sglang/blob/v0.5.10/python/sglang/srt/server_args.py"""

from gpuprobe.estimator.serving.server.flags import Syntax

SYNTAX = Syntax(
    values="""
        model-path|model config revision json-model-override-args dtype quantization context-length
        mem-fraction-static max-running-requests max-total-tokens chunked-prefill-size max-prefill-tokens
        kv-cache-dtype swa-full-tokens-ratio max-mamba-cache-size mamba-full-memory-ratio mamba-ssm-dtype
        tp-size|tensor-parallel-size|tp pp-size|pipeline-parallel-size|pp dp-size|data-parallel-size|dp
        ep-size|expert-parallel-size|ep moe-dense-tp-size nnodes attention-backend cpu-offload-gb
        attn-dp-size|attention-data-parallel-size cuda-graph-backend-decode cuda-graph-backend-prefill
        cuda-graph-max-bs|cuda-graph-max-bs-decode cuda-graph-bs|cuda-graph-bs-decode
        lora-paths max-loras-per-batch max-lora-rank base-gpu-id gpu-id-step
        speculative-algorithm speculative-draft-model-path|speculative-draft-model speculative-num-draft-tokens
    """,
    switches="""
        enable-dp-attention enable-dp-lm-head enable-ep-moe disable-cuda-graph disable-radix-cache enable-lora
        disable-prefill-cuda-graph|disable-piecewise-cuda-graph disable-hybrid-swa-memory enable-multimodal
        language-only|language-model-only|disable-multimodal mm-enable-dp-encoder disable-decode-cuda-graph
        enable-flashinfer-allreduce-fusion
    """,
    harmless="""
        host port *-port *api-key *ssl-* *http* grpc-* fastapi-* allow* *-timeout random-seed served-model-name
        *template* *tool-* reasoning-parser *tokenizer* trust-* *sampling-* grammar-backend constrained-* log-*
        *-log-* *-logging *metric* *bucket* enable-trace otlp-* show-time-cost crash-dump-folder enable-cache-report
        stream-* *warmup* file-storage-path download-dir load-format model-loader-extra-config weight-loader-*
        is-embedding weight-version device node-rank *-init-addr numa-node sleep-on-idle gc-*
        schedule* *priority* radix-eviction-* load-balance-method max-queued-requests page-size kv-events-config
        num-continuous-decode-steps disable-overlap-schedule enable-mixed-chunk disable-custom-all-reduce
        enable-p2p-check disable-cuda-graph-padding disable-chunked-prefix-cache disable-shared-experts-fusion
        *-attention-backend *-gemm-backend moe-runner-backend triton-attention-* *flashinfer-autotune
        enable-torch-compile torch-compile-max-bs enable-memory-saver enable-hierarchical-cache enable-hicache
        hicache-* enable-custom-logit-processor enable-nan-detection disable-outlines-disk-cache lora-backend
        lora-target-modules max-loaded-loras speculative-num-steps speculative-eagle-topk speculative-accept-*
        speculative-ngram-* disable-fast-image-processor limit-mm-data-per-request mamba-scheduler-strategy
        mamba-radix-cache-strategy mamba-track-interval
        model-impl linear-attn-* mamba-backend nsa-*-backend dsa-*-backend *-gemm-runner-backend enable-tf32-matmul
        flashinfer-mla-disable-ragged flashinfer-mxfp4-moe-precision enable-fused-qk-norm-rope collect-tokens-histogram
        speculative-attention-mode speculative-moe-runner-backend speculative-draft-load-format enable-strict-thinking
        *prefill-delayer* prefill-max-requests enable-dynamic-chunking pp-max-micro-batch-size retraction-policy
        incremental-streaming-output strip-thinking-cache *-cpu-backup quantization-param-path lora-eviction-policy
        image-processor-backend mm-*-worker-num media-url-* enable-cudagraph-gc model-checksum use-ray router-*
    """,
    adding="""
        enable-symm-mem enable-nccl-nvls enable-mscclpp enable-eplb eplb-* ep-num-redundant-experts deepep-*
        *-allreduce-fusion enable-two-batch-overlap enable-fp32-lm-head enable-return-* enable-piecewise-cuda-graph
    """,
)
