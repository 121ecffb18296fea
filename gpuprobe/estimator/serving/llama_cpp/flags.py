"""The flags of llama-server and llama-cli: those in common/arg.cpp, and the later ones at commit f5e6915c2."""

from __future__ import annotations

from msgspec import Struct


class Flag(Struct, frozen=True):
    # The first is the name by which the flag is looked up and written.
    spellings: tuple[str, ...]
    # The words that follow it.
    values: int
    # Spellings that turn a switch off.
    negations: tuple[str, ...] = ()
    # What follows LLAMA_ARG_ in the variable that sets it.
    variable: str | None = None


def _valued(spellings: str, variable: str | None = None) -> Flag:
    return Flag(tuple(spellings.split()), 1, (), variable)


def _switch(spellings: str, variable: str | None = None, negations: str = "") -> Flag:
    return Flag(tuple(spellings.split()), 0, tuple(negations.split()), variable)


MODELLED = (
    _valued("-m --model", "MODEL"),
    _valued("-hf -hfr --hf-repo", "HF_REPO"),
    _valued("-hff --hf-file", "HF_FILE"),
    _valued("-hft --hf-token"),
    _switch("--offline", "OFFLINE"),
    _valued("-c --ctx-size", "CTX_SIZE"),
    _valued("-b --batch-size", "BATCH"),
    _valued("-ub --ubatch-size", "UBATCH"),
    _valued("-np --parallel", "N_PARALLEL"),
    _switch("-kvu --kv-unified", "KV_UNIFIED", "-no-kvu --no-kv-unified"),
    _valued("-fa --flash-attn", "FLASH_ATTN"),
    _valued("-ctk --cache-type-k", "CACHE_TYPE_K"),
    _valued("-ctv --cache-type-v", "CACHE_TYPE_V"),
    _switch("-kvo --kv-offload", "KV_OFFLOAD", "-nkvo --no-kv-offload"),
    _switch("--op-offload", None, "--no-op-offload"),
    _switch("--swa-full", "SWA_FULL"),
    _switch("--embeddings --embedding", "EMBEDDINGS"),
    _switch("--rerank --reranking", "RERANKING"),
    _valued("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS"),
    _valued("-ot --override-tensor", "OVERRIDE_TENSOR"),
    _switch("--cpu-moe -cmoe", "CPU_MOE"),
    _valued("--n-cpu-moe -ncmoe", "N_CPU_MOE"),
    _valued("--n-cpu-ffn -ncffn", "N_CPU_FFN"),
    _valued("-dev --device", "DEVICE"),
    _valued("-sm --split-mode", "SPLIT_MODE"),
    _valued("-ts --tensor-split", "TENSOR_SPLIT"),
    _valued("-mg --main-gpu", "MAIN_GPU"),
    _valued("--fit -fit", "FIT"),
    _valued("--fit-target -fitt", "FIT_TARGET"),
    _valued("--fit-ctx -fitc", "FIT_CTX"),
    _valued("--override-kv"),
    _valued("--lora"),
    _valued("--lora-scaled"),
    _valued("--mmproj -mm", "MMPROJ"),
    _switch("--mmproj-auto", "MMPROJ_AUTO", "--no-mmproj --no-mmproj-auto"),
    _switch("--mmproj-offload", "MMPROJ_OFFLOAD", "--no-mmproj-offload"),
    _valued("--image-max-tokens", "IMAGE_MAX_TOKENS"),
    _valued("-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL"),
    _valued("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "SPEC_DRAFT_HF_REPO"),
    _valued("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "N_GPU_LAYERS_DRAFT"),
    _valued("-cd --ctx-size-draft --spec-draft-ctx-size", "SPEC_DRAFT_CTX_SIZE"),
    _valued("-ctkd --cache-type-k-draft --spec-draft-type-k", "SPEC_DRAFT_CACHE_TYPE_K"),
    _valued("-ctvd --cache-type-v-draft --spec-draft-type-v", "SPEC_DRAFT_CACHE_TYPE_V"),
    _valued("-otd --override-tensor-draft --spec-draft-override-tensor"),
    _switch("-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "SPEC_DRAFT_CPU_MOE"),
    _valued("-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe", "SPEC_DRAFT_N_CPU_MOE"),
    _valued("-devd --device-draft --spec-draft-device"),
    _valued("--spec-type", "SPEC_TYPE"),
    _valued("--spec-draft-n-max", "SPEC_DRAFT_N_MAX"),
)
# These change memory in ways that are not modelled: the first by adding to it, the second either way.
ADDING = (
    _valued("--mmproj-url -mmu", "MMPROJ_URL"),
    _valued("--model-vocoder -mv"),
    _valued("--hf-repo-v -hfv -hfrv", "HF_REPO_V"),
    _valued("--hf-file-v -hffv", "HF_FILE_V"),
    _valued("--moe-cache-mib", "MOE_CACHE_MIB"),
    _valued("--moe-cache-cpu-share", "MOE_CACHE_CPU_SHARE"),
    _valued("--shard --ple", "SHARD"),
)
CHANGING = (
    _valued("--rpc", "RPC"),
    _valued("--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT"),
    _valued("--spec-draft-n-ubatch", "SPEC_DRAFT_N_UBATCH"),
)
# These name a model that cannot be looked at before launch.
OTHER_SOURCES = (
    _valued("--model-url -mu", "MODEL_URL"),
    _valued("--docker-repo -dr", "DOCKER_REPO"),
    _valued("--models-dir", "MODELS_DIR"),
    _valued("--models-preset", "MODELS_PRESET"),
    _valued("--server-base"),
    _switch(
        """--gpt-oss-20b-default --gpt-oss-120b-default --embd-gemma-default --vision-gemma-4b-default
        --vision-gemma-12b-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
        --fim-qwen-30b-default --fim-qwen-7b-spec --fim-qwen-14b-spec"""
    ),
)
# The rest leave GPU memory alone. They are listed so that an unknown flag stands out, and a value is not read as one.
_NEUTRAL = (
    _valued(
        """-t --threads -tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb
        --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch --numa -lm --load-mode
        -lzm --lazy-mode -co --color -lcs --lookup-cache-static -lcd --lookup-cache-dynamic -n --predict --n-predict
        --keep -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -cpent
        --checkpoint-every-n-tokens -cram --cache-ram --cache-reuse -dt --defrag-thold -p --prompt -sys --system-prompt
        -f --file -sysf --system-prompt-file -bf --binary-file -ptc --print-token-count --prompt-cache -r
        --reverse-prompt --in-prefix --in-suffix -o --output --output-file --samplers -s --seed --sampler-seq
        --sampling-seq --temp --temperature --top-k --top-p --min-p --top-nsigma --top-n-sigma --xtc-probability
        --xtc-threshold --typical --typical-p --repeat-last-n --repeat-penalty --presence-penalty --frequency-penalty
        --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-target
        --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr --mirostat-ent -l --logit-bias
        --grammar --grammar-file -j --json-schema -jf --json-schema-file --pooling --embd-normalize --rope-scaling
        --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor
        --yarn-beta-slow --yarn-beta-fast -gan --grp-attn-n -gaw --grp-attn-w --image --audio --video
        --image-min-tokens --mtmd-batch-max-tokens --video-fps --video-timestamp-interval --video-ffmpeg-dir
        --control-vector --control-vector-scaled -a --alias --tags --host --port --path --cors-origins --cors-methods
        --cors-headers --api-prefix --ui-config --webui-config --ui-config-file --webui-config-file --tools
        --tools-runtime --mcp-servers-config --mcp-servers-json --connect-code --api-key --api-key-file --ssl-key-file
        --ssl-cert-file -to --timeout --sse-ping-interval --threads-http --slot-save-path --media-path --models-max
        --models-memory-margin --reasoning-format -rea --reasoning --reasoning-effort --reasoning-budget
        --reasoning-budget-message --chat-template --chat-template-file --chat-template-kwargs -sps
        --slot-prompt-similarity --sleep-idle-seconds --log-file --log-prompts-dir --log-colors -lv --verbosity
        --log-verbosity --tts-lang --tts-voice --spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd
        --threads-batch-draft --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range -Crd --cpu-range-draft
        --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio --prio-draft --spec-draft-poll --poll-draft
        --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft --spec-draft-cpu-strict-batch --cpu-strict-batch-draft
        --spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch --poll-batch-draft
        --spec-draft-n-min --draft --draft-n --draft-max --draft-min --draft-n-min --spec-draft-p-split --draft-p-split
        --spec-draft-p-min --draft-p-min --spec-draft-sampling --spec-synth-len --spec-synth-rates
        --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-simple-size-n
        --spec-ngram-simple-size-m --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m
        --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m
        --spec-ngram-map-k4v-min-hits --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits"""
    ),
    _switch(
        """-h --help --usage --version --license -cl --cache-list --completion-bash --list-devices --verbose-prompt
        --display-prompt --no-display-prompt --cache-idle-slots --no-cache-idle-slots --context-shift
        --no-context-shift --perf --no-perf --show-timings --no-show-timings -e --escape --no-escape --prompt-cache-all
        --prompt-cache-ro -sp --special -cnv --conversation -no-cnv --no-conversation -st --single-turn -i
        --interactive -if --interactive-first -mli --multiline-input --in-prefix-bos --warmup --no-warmup --spm-infill
        --ignore-eos -bs --backend-sampling --repack -nr --no-repack --no-host --mlock --mmap --no-mmap -dio
        --direct-io -ndio --no-direct-io --check-tensors -cb --cont-batching -nocb --no-cont-batching --reuse-port
        --cors-credentials --no-cors-credentials --ui --webui --no-ui --no-webui --ui-mcp-proxy --webui-mcp-proxy
        --no-ui-mcp-proxy --no-webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools -ag
        --agent -no-ag --no-agent --connect --cache-prompt --no-cache-prompt --metrics --props --slots --no-slots
        --media-allow-private-urls --models-autoload --no-models-autoload --jinja --no-jinja --reasoning-preserve
        --no-reasoning-preserve --skip-chat-parsing --no-skip-chat-parsing --prefill-assistant --no-prefill-assistant
        --lora-init-without-apply --simple-io --log-disable --log-jsonl --no-log-jsonl -v --verbose --log-verbose
        --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --spec-default
        --spec-draft-backend-sampling --no-spec-draft-backend-sampling --tts-use-guide-tokens"""
    ),
    Flag(("--control-vector-layer-range", "--spec-draft-replace", "--spec-replace"), 2),
)
FLAGS = (*MODELLED, *ADDING, *CHANGING, *OTHER_SOURCES, *_NEUTRAL)
BY_SPELLING = {spelling: flag for flag in FLAGS for spelling in (*flag.spellings, *flag.negations)}
