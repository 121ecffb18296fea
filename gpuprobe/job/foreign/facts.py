"""What a job's files say, gathered before it is turned into job keys.

A fact is a job key, or one of these, which only several files together can turn into one:

    weights       the type that the model is loaded in: fp32, fp16, bf16, or `checkpoint` for the file's own
    autocast      fp16, bf16, or fp32 for none
    deepspeed     true when DeepSpeed's engine runs the step
    global_batch  samples in one optimizer step, over all GPUs
    overlapped_bucket  elements in DeepSpeed's reduce bucket, when overlap_comm doubles it
    adapters      true for LoRA, with lora_rank, lora_targets and lora_dropout
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from gpuprobe.job.foreign.section import Section
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job, Place, Tool
from gpuprobe.job.values import Parser


class Rank(IntEnum):
    DEFAULT = 0  # What the tool does when its file is silent.
    FALLBACK = 1  # Written, but a trainer's own file overrides it, as with a launcher's settings.
    WRITTEN = 2


class Fact(NamedTuple):
    value: Any
    rank: Rank
    place: Place
    # The setting that gave it; for a default, the assumption to list.
    origin: str


class Facts:
    def __init__(self, job: Job, own: Mapping[str, Any]) -> None:
        """`job` has only its own keys so far, and `own` is those that it gave."""
        self.job = job
        self.own = own
        self.found: dict[str, Fact] = {}
        # Fact -> every setting that gave it, the overridden ones too.
        self.sources: dict[str, list[tuple[Section, str]]] = {}
        self.assumptions: list[str] = []
        # Each unmodelled setting -> whether it can only add to the need.
        self.unmodelled: dict[str, bool] = {}
        # The variables that a file or its tool sets -> the value, and who sets it.
        self.variables: dict[str, tuple[str, str]] = {}
        self.has_deepspeed_file = False
        # The sections that advice may edit, where the job has them.
        self.trainer: Section | None = None
        self.launcher: Section | None = None
        self.deepspeed: Section | None = None
        self.tool: Tool | None = None
        self.method = "sft"
        self.loads_on_host = False

    def value(self, name: str) -> Any:
        """The job's own word, or else its files'."""
        if name in self.own:
            return self.own[name]
        return self.found[name].value if name in self.found else None

    def put(self, name: str, value: object, section: Section, key: str, rank: Rank = Rank.WRITTEN) -> None:
        """Among equals, the later file wins."""
        if value is None:
            return
        self.sources.setdefault(name, []).append((section, key))
        before = self.found.get(name)
        if before and before.rank > rank:
            return
        fact = self.found[name] = Fact(value, rank, section.place(key), section.label(key))
        if before and before.rank is not Rank.DEFAULT and before.value != value and before.place != fact.place:
            self.note(f"{fact.origin} overrides {before.origin}", unless=name)

    def copy(
        self, name: str, section: Section, *keys: str, parse: Parser | None = None, rank: Rank = Rank.WRITTEN
    ) -> None:
        """A setting that means just what ours does, under any of its names."""
        parse = parse or KEYS[name].parse
        chosen = section.first(*keys) if self.settled(name) else section.agreed(parse, *keys)
        self.put(name, section.get(chosen, parse), section, chosen, rank)
        others = (key for key in keys if key != chosen and section.get(key, str) is not None)
        self.sources.setdefault(name, []).extend((section, key) for key in others)

    def default(self, name: str, value: object, section: Section, assumption: str = "") -> None:
        """A value of None only lists the assumption, and gives way to another tool's default."""
        if name not in self.found or self.found[name].value is None:
            self.found[name] = Fact(value, Rank.DEFAULT, Place(section.document.file), assumption)

    def note(self, assumption: str, *, unless: str = "") -> None:
        if not self.settled(unless):
            self.assumptions.append(assumption)

    def cannot_model(self, section: Section, key: str, what: str, *, unless: str = "", adds: bool = False) -> None:
        """`unless` is the job key that replaces this setting. `adds` says that it cannot lower the need."""
        if not self.settled(unless):
            self.unmodelled[f"{section.label(key)}: {what}"] = adds

    @property
    def world_size(self) -> int:
        return int((self.value("gpus") or 1) * (self.value("nodes") or 1))

    def settled(self, key: str) -> bool:
        if key.startswith("lora") and "lora" in self.own:
            lora = self.own["lora"]
            return lora is None or getattr(lora, key.removeprefix("lora_"), None) is not None
        return key in self.own
