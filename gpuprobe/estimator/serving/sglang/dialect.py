"""How SGLang reads its flags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server.additions import without_towers
from gpuprobe.estimator.serving.server.dialect import MOST_GPUS, Dialect, Draft, Names
from gpuprobe.estimator.serving.server.flags import Flags
from gpuprobe.estimator.serving.server.setup import Allotment, Setup
from gpuprobe.estimator.serving.server.split import Split, even_split
from gpuprobe.estimator.serving.sglang.budget import allot
from gpuprobe.estimator.serving.sglang.options import LARGER_BATCHES, has_no_graphs
from gpuprobe.estimator.serving.sglang.syntax import SYNTAX
from gpuprobe.snapshot import Device
from gpuprobe.versions import Version

_DEFAULT_DRAFT_TOKENS = 4


class Sglang(Dialect):
    title, library, current, syntax = "SGLang", "sglang", "1.0.1", SYNTAX
    names = Names(
        seq_len="context-length",
        batch_size="max-running-requests",
        memory_fraction="mem-fraction-static",
        tensor_parallel="tp-size",
        pipeline_parallel="pp-size",
        kv_cache_dtype="kv-cache-dtype",
        data_parallel="dp-size",
        model="model-path",
        overrides="json-model-override-args",
        adapter_slots="max-loras-per-batch",
        partition_variable="SGLANG_PP_LAYER_PARTITION",
    )
    default_adapter_slots = 8
    small_cache = "fp8_e5m2"

    def split(self, flags: Flags) -> tuple[Split, int]:
        """With data-parallel attention, the replicas divide the tensor-parallel GPUs among them."""
        tensor, stages, replicas = self.parallel_sizes(flags)
        shared = replicas if flags.switch("enable-dp-attention") else 1
        sharing = flags.count("attn-dp-size") or shared
        if tensor % sharing:
            name = "attn-dp-size" if flags.has("attn-dp-size") else "dp-size"
            raise flags.error(name, f"must divide --tp-size {tensor} under data-parallel attention")
        attention = tensor // sharing
        split = replace(
            even_split(tensor, stages),
            attention=attention,
            embedding=tensor if sharing == 1 else 1,
            head=attention if flags.switch("enable-dp-lm-head") else tensor,
            mlp=flags.count("moe-dense-tp-size") or tensor,
            tower=1 if flags.switch("mm-enable-dp-encoder") else attention,
            whole_experts=flags.switch("enable-ep-moe") or (flags.count("ep-size") or 1) > 1,
        )
        return split, tensor * stages * replicas // shared

    def gpus_named(self, flags: Flags) -> tuple[str, ...] | None:
        first, step = flags.count("base-gpu-id", least=0) or 0, flags.count("gpu-id-step") or 1
        here = min(self.split(flags)[1] // (flags.count("nnodes") or 1), MOST_GPUS)
        return tuple(str(first + step * rank) for rank in range(here)) if (first, step) != (0, 1) else None

    def draft(self, flags: Flags) -> Draft | None:
        if (algorithm := flags.text("speculative-algorithm")) is None:
            return None
        tokens = flags.count("speculative-num-draft-tokens") or _DEFAULT_DRAFT_TOKENS
        return Draft(tokens, algorithm.upper() != "NGRAM" and (flags.text("speculative-draft-model-path") or True))

    def quantizes_by_layer(self, release: Version) -> bool:
        """https://github.com/sgl-project/sglang/blob/v1.0.1/python/sglang/srt/layers/quantization/fp8.py#L743"""
        return False

    def adjust(self, model: Model, flags: Flags) -> Model:
        return without_towers(model) if flags.switch("language-only") else model

    def allot(self, setup: Setup, device: Device) -> Allotment:
        return allot(setup, device)

    def unmodelled_variables(self, environ: Mapping[str, str]) -> Iterator[str]:
        name = "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"
        if environ.get(name, "").lower() in ("1", "true"):
            yield name

    def savings(self, setup: Setup) -> Iterator[tuple[dict[str, object], str]]:
        if not has_no_graphs(setup.flags, "decode"):
            names = ["decode-cuda-graph", "prefill-cuda-graph"] if setup.release >= LARGER_BATCHES else ["cuda-graph"]
            yield {f"disable-{name}": True for name in names}, "capture no CUDA graphs, which slows decoding"
        if setup.model.decoder.experts and setup.split.experts > 1 and not setup.split.whole_experts:
            yield {"ep-size": setup.split.experts}, "give each GPU whole experts"
