"""From other tools' config files to job keys."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from msgspec.structs import asdict, replace

from gpuprobe.errors import InputError
from gpuprobe.job.allocator import with_allocator
from gpuprobe.job.conflicts import TRAINING_KEYS
from gpuprobe.job.document import Document, read_document
from gpuprobe.job.environment import readable_command, variables_of
from gpuprobe.job.foreign import accelerate, axolotl, deepspeed, llama_factory, llama_factory_v1, peft, trl
from gpuprobe.job.foreign.facts import Facts, Rank
from gpuprobe.job.foreign.section import Opener, Section
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import ENGINES, Job, Lora, Tool, TrainingConfigs

# A file belongs to the first tool that has one of its keys. The Trainer's keys are the least its own.
_TOOLS = (peft, accelerate, axolotl, llama_factory, deepspeed, trl)
_READERS = {"trl": trl, "axolotl": axolotl, "llama-factory": llama_factory, "llama-factory-v1": llama_factory_v1}
_ONLY_IN_JOBS = {"model", "memory", "from"}
_HALVES = ("fp16", "bf16")
# Facts -> the job key that they go into.
_PART_OF = dict.fromkeys(("weights", "autocast"), "precision") | {"adapters": "lora"}


def looks_foreign(document: Document) -> bool:
    """Whether a file given as the job is another tool's, and not a job with a mistake in it."""
    tool, section = _tool(document), Section(document)
    if tool in (None, llama_factory_v1):
        return tool is not None
    return all(isinstance(section.raw(key), dict) for key in section.names() & _ONLY_IN_JOBS)


def with_settings_from(documents: Sequence[Document], own: Mapping[str, Any], job: Job) -> Job:
    """`job`, which has the keys in `own` and no others, completed from these configs."""
    return job_from_facts(read_facts(documents, own, job), documents)


def read_facts(
    documents: Sequence[Document],
    own: Mapping[str, Any],
    job: Job,
    opener: Opener = read_document,
    known: tuple[Tool, str] | None = None,
) -> Facts:
    """`opener` reads the files that these ones name. `known` is the last file's tool and method, from its command."""
    tools = [_tool(document) for document in documents]
    facts = Facts(job, own)
    if known:
        facts.tool, facts.method = known
        tools[-1] = _READERS[facts.tool]
    facts.has_deepspeed_file = deepspeed in tools
    for tool, document in zip(tools, documents, strict=True):
        if tool is None:
            raise InputError(
                "is not a config of the Trainer, TRL, axolotl, LLaMA-Factory, accelerate, DeepSpeed or PEFT",
                file=document.file,
            )
        tool.read(Section(document, opener=opener), facts)
    _split_global_batch(facts)
    return facts


def _tool(document: Document) -> ModuleType | None:
    if not isinstance(document.data, dict):
        return None
    section = Section(document)
    names = section.names()
    if any(isinstance(section.raw(half), dict) for half in _HALVES):
        return deepspeed
    if llama_factory_v1.is_config(names):
        return llama_factory_v1
    # A script's own arguments may borrow a name from a tool that has no model or batch of that spelling.
    script = bool(names & {"model_name_or_path", "per_device_train_batch_size"})
    for tool in _TOOLS:
        if names & tool.MARKS and (not script or _extends_trainer(tool, names)):
            return tool
    section.flatten(trl.is_group)
    return trl if section.names() & trl.MARKS else None


def _extends_trainer(tool: ModuleType, names: set[str]) -> bool:
    # Alone, `stage` or `template` could be any script's, and LLaMA-Factory's defaults would lower the estimate.
    return tool is trl or (tool is llama_factory and (len(names & tool.MARKS) > 1 or "finetuning_type" in names))


def _split_global_batch(facts: Facts) -> None:
    """DeepSpeed derives whichever of the micro-batch and the accumulation is not given."""
    if not (whole := facts.found.get("global_batch")):
        return
    ranks = facts.world_size
    batch = facts.found.get("batch_size")
    known = "batch_size" in facts.own or (batch is not None and batch.rank is not Rank.DEFAULT)
    given, derived = ("batch_size", "gradient_accumulation") if known else ("gradient_accumulation", "batch_size")
    if known and facts.value(derived):
        return
    size = max(1, -(-whole.value // (ranks * (facts.value(given) or 1))))
    if size > KEYS[derived].json_schema["maximum"]:
        raise InputError("is too large", file=whole.place.file, line=whole.place.line, key="train_batch_size")
    facts.found[derived] = whole._replace(value=size)
    facts.note(f"{derived} {size}: {whole.origin} over {ranks} GPU{'s' * (ranks > 1)}", unless=derived)


def job_from_facts(facts: Facts, documents: Sequence[Document], checkpoint_type: str | None = None) -> Job:
    lora = _lora(facts)
    inferring = facts.value("task") == "infer" or facts.value("framework") in ENGINES
    idle = {*TRAINING_KEYS, "sharding", "offload"} if inferring else set()
    found = {name: fact for name, fact in facts.found.items() if name not in idle}
    values = {name: fact.value for name, fact in found.items() if name in KEYS}
    places = {name: found[name].place for name in values}
    adapters = bool(facts.own.get("lora", lora))
    precisions = {} if inferring else _precisions(facts, adapters)
    precision = precisions.get(checkpoint_type or "") or _precision(facts, facts.value("weights"), adapters, inferring)
    values |= {"lora": lora, "precision": precision}
    if not inferring:
        deepspeed.account_for_overlap(facts, facts.own.get("precision", precision))
    places |= {key: found[name].place for name, key in _PART_OF.items() if name in found}
    if "sharding" in facts.own and "offload" in values:
        values["offload"] = _offload_under(facts.own["sharding"], values["offload"])
    assumed = [
        fact.origin
        for name, fact in found.items()
        if fact.rank is Rank.DEFAULT and fact.origin and not facts.settled(_PART_OF.get(name, name))
    ]
    values = {key: _overlay(value, facts.own[key]) if key in facts.own else value for key, value in values.items()}
    job = replace(
        facts.job,
        **values,
        places=places | facts.job.places,
        recipe=replace(_recipe(facts, documents), precisions=precisions, checkpoint_type=checkpoint_type),
        assumptions=tuple(dict.fromkeys((*assumed, *facts.assumptions))),
        unmodelled=tuple(facts.unmodelled),
        only_adds=frozenset(setting for setting, adds in facts.unmodelled.items() if adds),
    )
    return job if job.memory else _with_variables(job, facts)


def _overlay(imported: object, own: object) -> object:
    """The job's own value, with the fields that it leaves out taken from its files."""
    if isinstance(imported, dict) and isinstance(own, dict):
        return imported | own
    if isinstance(imported, Lora) and isinstance(own, Lora):
        return replace(imported, **{name: value for name, value in asdict(own).items() if value is not None})
    return own


def _recipe(facts: Facts, documents: Sequence[Document]) -> TrainingConfigs:
    def path(section: Section | None) -> str | None:
        return os.path.abspath(section.document.file) if section else None

    return TrainingConfigs(
        files=tuple(os.path.abspath(document.file) for document in documents),
        own=dict(facts.own),
        tool=facts.tool,
        file=path(facts.trainer),
        launcher_file=path(facts.launcher),
        method=facts.method,
        unmodelled=tuple(facts.unmodelled),
        loads_on_host=facts.loads_on_host,
    )


def _with_variables(job: Job, facts: Facts) -> Job:
    """The job with the allocator that its variables select, those that its files and its tool set among them."""
    environ = variables_of(job) | {name: value for name, (value, _) in facts.variables.items()}
    origins = {name: origin for name, (_, origin) in facts.variables.items()}
    # A tool sets variables in its own launcher, which `accelerate launch` and torchrun go round.
    command = readable_command(job)
    goes_round = command.launcher not in (None, "srun") if command else facts.launcher is not None
    # LLaMA-Factory refuses DeepSpeed without torchrun.
    distributed = job.world_size > 1 or bool(facts.deepspeed)
    added = {} if goes_round else tool_variables(facts.tool, job, environ, distributed=distributed)
    return with_allocator(
        job, environ | added, origins | {name: f"the {name} that {facts.tool} sets" for name in added}
    )


def tool_variables(tool: Tool | None, job: Job, environ: Mapping[str, str], *, distributed: bool) -> dict[str, str]:
    """What a tool's own command adds to `environ`."""
    if tool == "axolotl":
        return axolotl.variables(environ, job.versions.get("torch"))
    return llama_factory.variables(environ, distributed=distributed) if tool and tool.startswith("llama") else {}


def _offload_under(sharding: str | None, offload: tuple[str, ...]) -> tuple[str, ...]:
    """What is left of a file's offloading when the job changes the sharding."""
    if sharding in ("zero3", "fsdp"):
        return offload
    return tuple(part for part in offload if part == "optimizer" and sharding in ("zero1", "zero2"))


def _lora(facts: Facts) -> Lora | None:
    if not facts.value("adapters"):
        return None
    rank, targets, dropout = (facts.value(f"lora_{field}") for field in ("rank", "targets", "dropout"))
    return Lora(rank=rank, targets=targets, dropout=dropout or None)


def _precisions(facts: Facts, adapters: bool) -> dict[str, Any]:
    """The precision for each type that the checkpoint may have. Empty unless the model is loaded in that type."""
    if facts.value("weights") != "checkpoint" or "precision" in facts.own:
        return {}
    return {stored: _precision(facts, stored, adapters, inferring=False) for stored in ("fp32", *_HALVES)}


def _precision(facts: Facts, weights: str | None, adapters: bool, inferring: bool) -> str | None:
    autocast = facts.value("autocast")
    half = autocast if autocast in _HALVES else None
    if inferring:
        return weights if weights in ("fp32", *_HALVES) else half
    if facts.value("deepspeed"):
        # Its engine casts the model itself, and keeps an fp32 copy of whatever is trained.
        return f"{'pure' if adapters else 'mixed'}-{half}" if half else _loaded_as(weights, adapters)
    if half and not adapters and facts.value("sharding") in ("fsdp", "zero1", "zero2", "zero3"):
        # accelerate gives FSDP's trainable shards fp32 whatever they were loaded in.
        return f"mixed-{half}"
    if weights in _HALVES:
        return f"pure-{weights}"
    if weights == "checkpoint" and half and facts.tool == "llama-factory":
        return str(half)  # Its older releases load the type that they compute in, and most checkpoints have that type.
    if weights in ("fp32", "checkpoint"):
        return f"amp-{half}" if half else "fp32"
    return half


def _loaded_as(weights: str | None, adapters: bool) -> str | None:
    if weights in _HALVES and adapters:
        return f"pure-{weights}"
    return "fp32" if weights else None
