"""From a job, with a command or with keys, to the setup of its server."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.invocation import Invocation
from gpuprobe.estimator.serving.model.load import Source, load_model
from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server import additions
from gpuprobe.estimator.serving.server.dialect import Dialect
from gpuprobe.estimator.serving.server.flags import Flags, with_flags
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.split import layers_per_stage
from gpuprobe.footprint import Progress
from gpuprobe.job.spec import Job
from gpuprobe.units import GIB
from gpuprobe.versions import installed_versions, parse_version

# The job keys that have a flag in `Names`.
FLAG_KEYS = ("seq_len", "batch_size", "memory_fraction", "tensor_parallel", "pipeline_parallel", "kv_cache_dtype")
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_DEFAULT_ADAPTER_RANK = 16
_MOST_OFFLOAD_GIB = 2**20


class Reading:
    """One job, as one server reads it. A job's keys are turned into the flags that they stand for."""

    def __init__(self, dialect: Dialect, job: Job, invocation: Invocation | None) -> None:
        self.dialect, self.job, self.invocation = dialect, job, invocation
        self.flags = Flags(invocation.arguments if invocation else self._key_flags(), dialect.syntax, self._locate)

    @property
    def environ(self) -> Mapping[str, str]:
        return self.invocation.environ if self.invocation else os.environ

    def _key_flags(self) -> tuple[str, ...]:
        job, names = self.job, self.dialect.names
        given = {getattr(names, key): getattr(job, key) for key in FLAG_KEYS}
        given[names.seq_len] = job.seq_len and job.seq_len + (job.new_tokens or 0)
        given |= {"dtype": job.precision and _DTYPES[job.precision[-4:]], "quantization": job.quantization}
        if job.lora:
            given |= {"enable-lora": True, "max-lora-rank": job.lora.rank, names.adapter_slots: 1}
        return with_flags((), self.dialect.syntax, {name: value for name, value in given.items() if value})

    def _locate(self, written: str) -> str:
        if self.invocation:
            return self.invocation.path(written)
        return os.path.abspath(os.path.join(self.job.folder, os.path.expanduser(written)))

    def release(self) -> tuple[str, str | None]:
        """The server's release, and where that was found unless the job gave it."""
        library, invocation = self.dialect.library, self.invocation
        if parse_version(given := self.job.versions.get(library)) and given:
            return given, None
        if invocation and invocation.container:
            # Another maker's tag is its own release's number, unless it names the engine.
            own = "^v?|" if invocation.engine.official_image(invocation.container.image) else ""
            pattern = rf"(?:{own}{library}[_-]v?)(\d{{1,4}}(?:\.\d{{1,4}})+)"
            if tagged := re.search(pattern, invocation.container.tag or ""):
                return tagged[1], "the image's tag"
        else:
            python = self.job.python or (invocation.command.python if invocation else shutil.which(library))
            if python and (installed := installed_versions(python, [library]).get(library)):
                return installed, "as installed"
        return self.dialect.current, "the current release; `versions` names another"

    def model(self, progress: Progress | None = None) -> Model:
        """The model as its checkpoint has it."""
        flags, names = self.flags, self.dialect.names
        named = flags.text(names.model)
        name = self.job.model or (flags.positional if flags.positional_is_certain or not named else named)
        if not (name := name or self.dialect.default_model):
            raise InputError("is missing", key=f"--{names.model}")
        overrides = {**flags.mapping(names.overrides), **({} if self.invocation else self.job.model_args)}
        if scaling := flags.mapping("rope-scaling"):
            overrides["rope_scaling"] = scaling
        return self._load(name, flags.text("revision"), overrides, progress)

    def _load(self, name: str, revision: str | None, overrides: dict[str, object], progress: Progress | None) -> Model:
        environ = dict(self.environ)
        # Without a value, the flag means the stored login.
        if self.flags.words("hf-token"):
            environ["HF_TOKEN"] = self.flags.words("hf-token")[0]
        source = Source(name=name, path=self._locate(name), revision=revision, overrides=overrides, environ=environ)
        return load_model(source, self.job, progress)

    def setup(self, progress: Progress | None = None) -> Setup:
        dialect, flags, names = self.dialect, self.flags, self.dialect.names
        release = parse_version(self.release()[0])
        assert release is not None
        split, draft = dialect.split(flags)[0], dialect.draft(flags)
        context, requests = dialect.context(flags), flags.count(names.batch_size)
        fraction = flags.number(names.memory_fraction, most=1)
        stored = dialect.adjust(self.model(progress), flags)
        model = additions.quantized_at_load(stored, flags.text("quantization"))
        # A job's `quantization` stands for a checkpoint that is quantized already.
        to_fp8 = self.invocation and not stored.quantization and "fp8" in (model.quantization or "")
        if flags.switch("enable-lora", flags.has("lora-paths")):
            slots = flags.count(names.adapter_slots) or dialect.default_adapter_slots
            model = additions.with_adapters(model, slots, flags.count("max-lora-rank") or _DEFAULT_ADAPTER_RANK)
        if draft and draft.source:
            guesser = None if draft.source is True else self._load(draft.source, None, {}, progress)
            model = additions.with_draft(model, guesser)
        return Setup(
            flags=flags,
            environ=self.environ,
            release=release,
            model=model,
            plain_model=stored if to_fp8 and not dialect.quantizes_by_layer(release) else None,
            split=split,
            stage_layers=self._stage_layers(model.decoder.layers, split.stages),
            context=context,
            requests=requests,
            fraction=fraction,
            must_hold=None if self.invocation else requests or 1,
            offload_bytes=round(GIB * (flags.number("cpu-offload-gb", most=_MOST_OFFLOAD_GIB, zero=True) or 0)),
            draft_tokens=draft.tokens if draft else 0,
        )

    def _stage_layers(self, layers: int, stages: int) -> tuple[int, ...]:
        name = self.dialect.names.partition_variable
        if stages == 1 or not (listed := self.environ.get(name)):
            return tuple(layers_per_stage(layers, stages))
        counts = tuple(int(count) for count in listed.split(",") if count.strip().isdecimal() and len(count) < 9)
        if len(counts) != stages or sum(counts) != layers:
            raise InputError(f"expected {stages} numbers that add up to the model's {layers} layers", key=name)
        return counts
