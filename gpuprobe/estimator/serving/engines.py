"""The serving engines. To add one, write a module or package that meets `Engine`, and register it here."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from msgspec import Struct

from gpuprobe.job.spec import Framework, Job

if TYPE_CHECKING:
    from gpuprobe.estimator.serving.invocation import Invocation
    from gpuprobe.footprint import Footprint
    from gpuprobe.snapshot import Device


class Engine(Protocol):
    """What an engine's module, or its `ENGINE`, defines.

    `invocation` is None for a job that gives a model and keys, and no command.
    """

    def read_command(self, job: Job, invocation: Invocation | None) -> Job:
        """The job with `gpus`, `nodes`, `batch_size` and `seq_len` as the command gives them. Reads no model."""

    def gpus_named(self, invocation: Invocation) -> tuple[str, ...] | None:
        """The GPUs that the engine's own flags pick, by UUID or by place among the visible ones."""

    def footprint(
        self,
        job: Job,
        invocation: Invocation | None,
        *,
        device: Device,
        layers: bool,
        progress: Callable[[str], None] | None,
    ) -> Footprint:
        """The footprint on `device`, with `on_device` set."""

    def adjustable(self, job: Job, invocation: Invocation | None, footprint: Footprint) -> frozenset[str]:
        """The job keys that `with_settings` can change."""

    def with_settings(self, job: Job, invocation: Invocation | None, settings: dict[str, Any]) -> Job:
        """The job with those keys changed, in its command too."""

    def alternatives(
        self, job: Job, invocation: Invocation | None, footprint: Footprint, device: Device
    ) -> Iterator[tuple[Job, str]]:
        """Other changed jobs worth suggesting, each with a summary."""


class Registration(Struct, frozen=True, kw_only=True):
    """How to recognise an engine without importing it."""

    framework: Framework
    module: str
    # The words that start it. The first is a program's base name, or a module that `python -m` runs.
    programs: tuple[tuple[str, ...], ...]
    # Its official container images, without a tag -> the words that the image's entry point puts first.
    images: dict[str, tuple[str, ...]] = {}
    # A first argument by which an entry point chooses the program -> that program.
    entry_switches: dict[str, str] = {}
    # Endings of the model files that only this engine reads.
    model_suffixes: tuple[str, ...] = ()

    def load(self) -> Engine:
        module = importlib.import_module(f"{__package__}.{self.module}")
        return cast(Engine, getattr(module, "ENGINE", module))

    def official_image(self, image: str) -> str | None:
        """Which of `images` this is, on its own registry or a mirror."""
        return next((name for name in self.images if f"/{image}".endswith(f"/{name}")), None)

    def entry_point(self, image: str) -> tuple[str, ...]:
        return self.images.get(self.official_image(image) or "", ())

    def program_in(self, words: Sequence[str]) -> tuple[str, ...] | None:
        """Which of `programs` the words start with."""
        return next((program for program in self.programs if tuple(words[: len(program)]) == program), None)


ENGINES = (
    Registration(
        framework="vllm",
        module="vllm",
        programs=(
            ("vllm", "serve"),
            ("vllm.entrypoints.cli.main", "serve"),
            ("vllm.entrypoints.openai.api_server",),
            ("vllm.entrypoints.api_server",),
        ),
        images={"vllm/vllm-openai": ("vllm", "serve"), "vllm/vllm-openai-rocm": ("vllm", "serve"), "rocm/vllm": ()},
    ),
    Registration(
        framework="sglang",
        module="sglang",
        programs=(("sglang.launch_server",), ("sglang_router.launch_server",), ("sglang", "serve")),
        images={"lmsysorg/sglang": ()},
    ),
    Registration(
        framework="llama.cpp",
        module="llama_cpp.engine",
        programs=(
            ("llama-server",),
            ("llama-cli",),
            ("llama-completion",),
            *(("llama", tool) for tool in ("serve", "server", "cli", "completion")),
            ("ollama", "run"),
        ),
        images={"ggml-org/llama.cpp": ("llama-server",), "ggerganov/llama.cpp": ("llama-server",)},
        entry_switches={"--server": "llama-server", "--run": "llama-cli"},
        model_suffixes=(".gguf",),
    ),
)
