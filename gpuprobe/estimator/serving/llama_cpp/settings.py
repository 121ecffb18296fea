"""What llama.cpp's options decide about one model's memory, with the defaults of common/common.h filled in."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.serving.llama_cpp.builds import Build
from gpuprobe.estimator.serving.llama_cpp.options import Option, Options
from gpuprobe.estimator.serving.llama_cpp.tensor_types import CACHE_TYPES, F16, TensorType
from gpuprobe.units import MIB, round_up

# GPUs are numbered from 0, and the host comes last in a list of devices.
HOST = -1
ALL_LAYERS = 999
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE_MLP = r"\.ffn_(up|down|gate)\."
# A cache's cells are a multiple of this (src/llama-context.cpp).
CELL_MULTIPLE = 256
MOST_SLOTS = 256
_MOST_GPUS = 16
_SERVER_SLOTS = 4
_OLD_CONTEXT = 4096
_DEVICE = re.compile(r"(?:CUDA|ROCm|Vulkan|SYCL|MUSA|MTL)(\d{1,2})", re.ASCII)


class Override(Struct, frozen=True):
    """Tensors whose names match go to this device, wherever their layer is."""

    pattern: str
    device: int = HOST
    # The blocks that it applies to. None is every tensor.
    blocks: range | None = None


class Settings(Struct, frozen=True, kw_only=True):
    build: Build = Build()
    # The tokens of all slots together. None is unset, and 0 is the model's own.
    context: int | None = None
    slots: int = 1
    # The further recurrent states that each slot keeps, so as to take back drafted tokens.
    draft_states: int = 0
    # Whether the slots share one cache.
    unified: bool = False
    micro_batch: int = 512
    # Whether every token's output is wanted, as it is for embeddings.
    all_outputs: bool = False
    flash_attention: bool = True
    # Whether the engine turns that off where the GPU has no kernel for it.
    flash_attention_yields: bool = False
    key_type: TensorType = F16
    value_type: TensorType = F16
    cache_on_gpu: bool = True
    # Whether weights in host RAM are copied to a GPU to process a prompt.
    copies_weights: bool = True
    full_windows: bool = False
    # None is unset.
    gpu_layers: int | None = None
    gpus: int = 1
    # Each GPU's share of the layers. Empty for equal shares.
    split: tuple[float, ...] = ()
    # Whether the rows of each matrix are shared out in that way too.
    splits_rows: bool = False
    overrides: tuple[Override, ...] = ()
    # The memory that the engine's own fitting leaves free on each GPU. Empty when it is off.
    margins: tuple[int, ...] = ()
    least_context: int = 4096

    @property
    def streams(self) -> int:
        """How many separate caches there are."""
        return 1 if self.unified else self.slots

    def cells(self, trained_context: int) -> int:
        """The tokens that each separate cache holds."""
        total = round_up(self.context or trained_context, CELL_MULTIPLE)
        return round_up(max(1, total // self.streams), CELL_MULTIPLE)


def read_settings(options: Options, build: Build, *, server: bool, gpus: int | None) -> Settings:
    """`gpus` is the number in view, for options that do not say how many to use."""
    slots = options.number("-np", -1)
    if (option := options.last("-np")) and not 0 < abs(option.number(-1)) <= MOST_SLOTS:
        raise option.error(f"is not a number of slots from 1 to {MOST_SLOTS}")
    automatic = server and build.chooses_slots and slots in (None, -1)
    context = options.number("-c")
    devices, split = gpus_in_use(options, gpus)
    settings = Settings(
        build=build,
        context=_OLD_CONTEXT if context is None and not build.fits_itself else context,
        slots=_SERVER_SLOTS if automatic else max(slots or 1, 1),
        unified=automatic or options.switch("-kvu"),
        micro_batch=_micro_batch(options),
        all_outputs=options.switch("--embeddings") or options.switch("--rerank"),
        flash_attention=options.switch("-fa", default=build.offloads_by_default),
        flash_attention_yields=options.is_automatic("-fa"),
        key_type=_cache_type(options.last("-ctk")),
        value_type=_cache_type(options.last("-ctv")),
        cache_on_gpu=options.switch("-kvo", default=True),
        copies_weights=bool(devices) and options.switch("--op-offload", default=True),
        full_windows=options.switch("--swa-full"),
        gpu_layers=_gpu_layers(options.last("-ngl"), build) if devices else 0,
        gpus=max(1, len(devices)),
        split=split,
        splits_rows=options.text("-sm") == "row" and len(devices) > 1,
        overrides=tuple(_overrides(options.every("-ot", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn"), devices)),
        least_context=options.number("--fit-ctx", 1) or Settings().least_context,
    )
    fits = devices and build.fits_itself and options.switch("--fit", default=True)
    return replace(settings, margins=_margins(options.last("--fit-target"), settings.gpus)) if fits else settings


def draft_settings(options: Options, main: Settings) -> Settings:
    """The draft model's settings. Its context is None where it follows the main model's."""
    on_gpu = options.text("-devd") != "none"
    return replace(
        main,
        context=options.number("-cd") or None,
        key_type=_cache_type(options.last("-ctkd")),
        value_type=_cache_type(options.last("-ctvd")),
        copies_weights=main.copies_weights and on_gpu,
        gpu_layers=_gpu_layers(options.last("-ngld"), main.build) if on_gpu and options.text("-dev") != "none" else 0,
        overrides=tuple(_overrides(options.every("-otd", "-cmoed", "-ncmoed"), gpus_in_use(options, main.gpus)[0])),
    )


def _micro_batch(options: Options) -> int:
    batch, micro_batch = options.number("-b", 1) or 2048, options.number("-ub")
    return min(batch, Settings().micro_batch if micro_batch is None else micro_batch or batch)


def _cache_type(option: Option | None) -> TensorType:
    return CACHE_TYPES[option.choice(CACHE_TYPES)] if option else F16


def _gpu_layers(option: Option | None, build: Build) -> int | None:
    if option and option.value != "auto" and (count := -2 if option.value == "all" else option.number(-2)) != -1:
        return ALL_LAYERS if count < 0 else count
    return None if build.offloads_by_default else 0


def gpus_in_use(options: Options, in_view: int | None) -> tuple[list[int | None], tuple[float, ...]]:
    """The numbers in the names of the GPUs that get layers (None for a name with none), and their shares."""
    shares = _numbers(option) if (option := options.last("-ts")) else []
    shares = shares if any(shares) else []
    named = [number for each in options.every("-ot") for number in map(int, _DEVICE.findall(each.value))]
    devices: list[int | None] = [*range(max(len(shares) or in_view or 1, max(named, default=0) + 1))]
    if listed := options.text("-dev"):
        names = [] if listed == "none" else listed.split(",")[:_MOST_GPUS]
        devices = [int(found[1]) if (found := _DEVICE.fullmatch(name.strip())) else None for name in names]
    if (option := options.last("-sm")) and option.choice(("none", "layer", "row", "tensor")) == "none":
        main = options.number("-mg", -1) or 0
        return ([] if main < 0 or not devices else devices[main : main + 1] or [main]), ()
    shares = (shares + [0.0] * len(devices))[: len(devices)]
    return devices, tuple(shares) if any(shares) else ()


def _numbers(option: Option) -> list[float]:
    try:
        numbers = [float(word) for word in re.split(r"[,/]+", option.value.strip(",/"))]
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= _MOST_GPUS or not all(0 <= number < 2**31 for number in numbers):
        raise option.error(f"is not a list of up to {_MOST_GPUS} numbers, such as 3,1")
    return numbers


def _margins(option: Option | None, gpus: int) -> tuple[int, ...]:
    given = _numbers(option) if option else []
    mebibytes = given * gpus if len(given) == 1 else given + [1024] * gpus
    return tuple(math.floor(each) * MIB for each in mebibytes[:gpus])


def _overrides(options: list[Option], devices: list[int | None]) -> Iterator[Override]:
    """In the order written, since a tensor takes the first that matches."""
    for option in options:
        if option.name in ("--cpu-moe", "-cmoed"):
            yield Override(EXPERTS)
        elif option.name in ("-ot", "-otd"):
            yield from (_override(option, entry, devices) for entry in option.value.split(",") if entry)
        elif count := option.number():
            yield Override(_DENSE_MLP if option.name == "--n-cpu-ffn" else EXPERTS, blocks=range(count))


def _override(option: Option, entry: str, devices: list[int | None]) -> Override:
    pattern, _, target = entry.partition("=")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise option.error(f"has a bad pattern: {error}") from None
    if target.startswith("CPU") or target.endswith("_Host"):
        return Override(pattern)
    if not (found := _DEVICE.fullmatch(target)) or int(found[1]) not in devices:
        raise option.error("is not PATTERN=DEVICE, with CPU or a GPU in use such as CUDA0")
    return Override(pattern, devices.index(int(found[1])))
