"""The `Engine` of a server: its footprint on a card, and its command with changes."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.invocation import Invocation
from gpuprobe.estimator.serving.server.dialect import Dialect
from gpuprobe.estimator.serving.server.flags import with_flags
from gpuprobe.estimator.serving.server.reading import FLAG_KEYS, Reading
from gpuprobe.estimator.serving.server.report import Footprints
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.split import even_split, split_problems
from gpuprobe.estimator.serving.server.working import lacks_bfloat16
from gpuprobe.footprint import Footprint, Progress
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device

# Shares that advice tries. Above the last, too little is left for the context and graphs.
_SHARES = [hundredths / 100 for hundredths in range(1, 98)]
_CONTEXT_STEP = 1024


class Server:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def read_command(self, job: Job, invocation: Invocation | None) -> Job:
        if invocation is None:
            return job
        given = self._keys_of(Reading(self._dialect, job, invocation))
        ignored = [key for key, value in given.items() if getattr(job, key) not in (None, value or 1)]
        ignored += [
            key for key in ("precision", "quantization", "new_tokens", "lora", "model_args") if getattr(job, key)
        ]
        notes = (
            f"`{key}` is not used, since the command decides it; give {self._dialect.title} its flag" for key in ignored
        )
        return replace(job, **given, warnings=tuple(dict.fromkeys((*job.warnings, *notes))))

    def gpus_named(self, invocation: Invocation) -> tuple[str, ...] | None:
        return self._dialect.gpus_named(Reading(self._dialect, Job(), invocation).flags)

    def _keys_of(self, reading: Reading) -> dict[str, Any]:
        """The job keys that a command decides."""
        flags, names = reading.flags, self._dialect.names
        assert reading.invocation is not None
        split, total = self._dialect.split(flags)
        replicas = flags.count(names.data_parallel) or 1
        nodes = flags.count("nnodes") or -(-replicas // (flags.count("data-parallel-size-local", least=0) or replicas))
        if nodes == 1 and flags.text("distributed-executor-backend") == "ray":
            nodes = reading.invocation.command.nodes or reading.job.nodes or 1
        if total % nodes:
            raise flags.error("nnodes", f"{total} GPUs cannot be divided among {nodes} hosts")
        return {
            "gpus": total // nodes,
            "nodes": nodes,
            "tensor_parallel": split.tensor,
            "pipeline_parallel": split.stages,
            "seq_len": self._dialect.context(flags),
            "batch_size": flags.count(names.batch_size),
            "memory_fraction": flags.number(names.memory_fraction, most=1),
            "kv_cache_dtype": flags.text(names.kv_cache_dtype),
        }

    def footprint(
        self, job: Job, invocation: Invocation | None, *, device: Device, layers: bool, progress: Progress | None
    ) -> Footprint:
        reading = Reading(self._dialect, job, invocation)
        return Footprints(reading, reading.setup(progress), layers=layers).on(device)

    def adjustable(self, job: Job, invocation: Invocation | None, footprint: Footprint) -> frozenset[str]:
        return frozenset({*FLAG_KEYS, "gpus", "nodes", *(() if invocation else ("precision", "quantization"))})

    def with_settings(self, job: Job, invocation: Invocation | None, settings: dict[str, Any]) -> Job:
        """A new count of GPUs comes with the parallelism that uses them."""
        settings = {key: KEYS[key].parse(value) for key, value in settings.items()}
        reading, names = Reading(self._dialect, job, invocation), self._dialect.names
        flags: dict[str, object] = {}
        if settings.keys() & {"gpus", "nodes"}:
            gpus, nodes = settings.get("gpus") or job.gpus or 1, settings.get("nodes") or job.nodes or 1
            tensor, stages, replicas = self._parallelism(reading, gpus, nodes, settings.get("tensor_parallel"))
            settings = settings | {"tensor_parallel": tensor, "pipeline_parallel": stages}
            flags = {names.data_parallel: replicas, "nnodes": nodes}
        if invocation is None:
            return replace(job, **settings)
        if other := settings.keys() - {*FLAG_KEYS, "gpus", "nodes"}:
            raise InputError(f"cannot be set in a command of {self._dialect.title}", key=min(other))
        flags = {getattr(names, key): settings[key] for key in FLAG_KEYS if key in settings} | flags
        counts = (names.tensor_parallel, names.pipeline_parallel, names.data_parallel, "nnodes")
        needed = {
            name: value for name, value in flags.items() if value != 1 or name not in counts or reading.flags.has(name)
        }
        return self._with_flags(job, invocation, needed)

    def _parallelism(self, reading: Reading, gpus: int, nodes: int, tensor: int | None) -> tuple[int, int, int]:
        """Tensor parallelism within a host as far as the model divides, and a pipeline beyond. Replicas stay."""
        flags, total = reading.flags, gpus * nodes
        replicas = math.gcd(flags.count(self._dialect.names.data_parallel) or 1, total)
        split, taken = self._dialect.split(flags)
        each = total if taken == split.tensor * split.stages else total // replicas
        model = reading.model()
        sizes = (size for size in range(min(gpus, each), 0, -1) if gpus % size == each % size == 0)
        tensor = tensor or next(size for size in sizes if not any(split_problems(model, even_split(size))))
        if each % tensor:
            raise InputError(f"{each} GPUs cannot be used in groups of {tensor}", key="tensor_parallel")
        return tensor, each // tensor, replicas if each < total else math.gcd(replicas, tensor)

    def _with_flags(self, job: Job, invocation: Invocation, flags: dict[str, object]) -> Job:
        arguments = with_flags(invocation.arguments, self._dialect.syntax, flags)
        keys = self._keys_of(Reading(self._dialect, job, replace(invocation, arguments=arguments)))
        recounted = (keys["gpus"], keys["nodes"]) != (job.gpus, job.nodes)
        counts = {"gpus": keys["gpus"], "nodes": keys["nodes"]} if recounted else {}
        return replace(job, **keys, command=invocation.rebuild(arguments, **counts))

    def alternatives(
        self, job: Job, invocation: Invocation | None, footprint: Footprint, device: Device
    ) -> Iterator[tuple[Job, str]]:
        dialect = self._dialect
        setup = Reading(dialect, job, invocation).setup()
        if context := self._safe_context(setup, device):
            changed = self.with_settings(job, invocation, {"seq_len": context})
            yield changed, f"a context of {context:,} tokens, which leaves room for the estimate's error"
        if share := self._nearest_share(setup, device):
            changed = self.with_settings(job, invocation, {"memory_fraction": share})
            yield changed, f"let {dialect.title} take {share:.0%} of the card"
        has_fp8 = not lacks_bfloat16(device)  # Kernels for both came with the same generation of cards.
        if has_fp8 and dialect.small_cache[:3] not in (job.kv_cache_dtype or ""):
            changed = self.with_settings(job, invocation, {"kv_cache_dtype": dialect.small_cache})
            yield changed, "keep the cache in 8 bits, which can change the output slightly"
        if has_fp8 and not setup.model.quantization:
            summary = "quantize the weights to FP8, which can change the output slightly"
            if invocation:
                yield self._with_flags(job, invocation, {"quantization": "fp8"}), summary
            else:
                yield replace(job, quantization="fp8"), summary
        if invocation:
            for flags, summary in dialect.savings(setup):
                yield self._with_flags(job, invocation, flags), summary

    def _safe_context(self, setup: Setup, device: Device) -> int | None:
        """A round context whose cache is sure to fit, where the job's does not and the longest is tight."""

        def is_tight(context: int) -> bool:
            result = self._dialect.allot(replace(setup, context=context), device)
            return bool(result.refusals) or (result.spare_bytes or 0) < result.cache_error

        longest = self._dialect.allot(setup, device).max_context or 0
        if not 0 < longest < (setup.context or setup.model.default_context) or not is_tight(longest):
            return None
        return _CONTEXT_STEP * bisect.bisect_left(range(_CONTEXT_STEP, longest, _CONTEXT_STEP), True, key=is_tight)

    def _nearest_share(self, setup: Setup, device: Device) -> float | None:
        """The share nearest to the job's at which the server starts with its stated error to spare, or else at all."""

        def side(with_error: bool, share: float) -> int:
            """-1 for a share that is too small, 1 for one that is too large, and 0 for one that will do."""
            result = self._dialect.allot(replace(setup, fraction=share), device)
            if result.refusals:
                return -1 if result.refusals[0].code == "kv_cache" else 1
            if sum(result.parts.values()) + result.total_error * with_error > (device.available_bytes or 0):
                return 1
            return (
                -1 if with_error and result.spare_bytes is not None and result.spare_bytes < result.cache_error else 0
            )

        for with_error in (True, False):
            key = partial(side, with_error)
            least = bisect.bisect_left(_SHARES, 0, key=key)
            if shares := _SHARES[least : bisect.bisect_right(_SHARES, 0, least, key=key)]:
                return min(shares, key=lambda share: abs(share - (setup.fraction or 1)))
        return None
