"""How vLLM reads its flags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server.additions import without_head, without_towers
from gpuprobe.estimator.serving.server.dialect import Dialect, Draft, Names
from gpuprobe.estimator.serving.server.flags import Flags
from gpuprobe.estimator.serving.server.setup import Allotment, Setup
from gpuprobe.estimator.serving.server.split import Split, even_split
from gpuprobe.estimator.serving.vllm import releases
from gpuprobe.estimator.serving.vllm.budget import allot
from gpuprobe.estimator.serving.vllm.options import fits_context_itself, media_limit
from gpuprobe.estimator.serving.vllm.syntax import SYNTAX
from gpuprobe.snapshot import Device
from gpuprobe.versions import Version

_POOLING = ("pooling", "embed", "embedding", "classify", "score", "reward")


class Vllm(Dialect):
    title, library, current, syntax = "vLLM", "vllm", releases.CURRENT, SYNTAX
    names = Names(
        seq_len="max-model-len",
        batch_size="max-num-seqs",
        memory_fraction="gpu-memory-utilization",
        tensor_parallel="tensor-parallel-size",
        pipeline_parallel="pipeline-parallel-size",
        kv_cache_dtype="kv-cache-dtype",
        data_parallel="data-parallel-size",
        model="model",
        overrides="hf-overrides",
        adapter_slots="max-loras",
        partition_variable="VLLM_PP_LAYER_PARTITION",
    )
    default_model = "Qwen/Qwen3-0.6B"
    default_adapter_slots = 1
    small_cache = "fp8"

    def context(self, flags: Flags) -> int | None:
        return None if fits_context_itself(flags) else super().context(flags)

    def split(self, flags: Flags) -> tuple[Split, int]:
        tensor, stages, replicas = self.parallel_sizes(flags)
        split = replace(
            even_split(tensor, stages),
            # Replicas share their experts.
            experts=tensor * replicas,
            whole_experts=flags.switch("enable-expert-parallel"),
            tower=1 if flags.text("mm-encoder-tp-mode") == "data" else tensor,
        )
        return split, tensor * stages * replicas

    def gpus_named(self, flags: Flags) -> tuple[str, ...] | None:
        return tuple(gpu for word in flags.words("device-ids") for gpu in word.split(",")) or None

    def draft(self, flags: Flags) -> Draft | None:
        config = flags.mapping("speculative-config")
        method = str(flags.text("spec-method") or config.get("method") or "")
        model = flags.text("spec-model") or config.get("model")
        if not method and not model:
            return None
        tokens = flags.count("spec-tokens") or config.get("num_speculative_tokens") or 1
        if not isinstance(tokens, int) or not 0 < tokens <= 1024:
            raise flags.error("speculative-config", "num_speculative_tokens must be a whole number from 1 to 1,024")
        if "ngram" in f"{method} {model}" or method == "suffix":
            return Draft(tokens, False)
        return Draft(tokens, True if "mtp" in method or not model else str(model))

    def quantizes_by_layer(self, release: Version) -> bool:
        return release >= releases.QUANTIZES_BY_LAYER

    def adjust(self, model: Model, flags: Flags) -> Model:
        if any(flags.text(name) in _POOLING for name in ("runner", "task", "convert")):
            model = without_head(model)
        takes_video = model.decoder.family.startswith(("qwen", "glm"))
        no_media = media_limit(flags, "image") == 0 and (media_limit(flags, "video") == 0 or not takes_video)
        return without_towers(model) if no_media or flags.switch("language-model-only") else model

    def allot(self, setup: Setup, device: Device) -> Allotment:
        return allot(setup, device)

    def unmodelled_variables(self, environ: Mapping[str, str]) -> Iterator[str]:
        if environ.get("VLLM_ALL2ALL_BACKEND"):  # Its kernels have buffers of their own.
            yield "VLLM_ALL2ALL_BACKEND"
        if environ.get("VLLM_USE_V1") == "0":
            yield "VLLM_USE_V1=0"

    def savings(self, setup: Setup) -> Iterator[tuple[dict[str, object], str]]:
        if not setup.flags.switch("enforce-eager"):
            yield {"enforce-eager": True}, "capture no CUDA graphs, which slows decoding"
        if setup.model.encoder:
            yield {"limit-mm-per-prompt": '{"image":0,"video":0}'}, "serve text only"
        if setup.model.decoder.experts and setup.split.experts > 1 and not setup.split.whole_experts:
            yield {"enable-expert-parallel": True}, "give each GPU whole experts"
