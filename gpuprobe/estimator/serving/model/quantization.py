"""What a quantized linear layer takes, and which layers a checkpoint's settings quantize.

The formats: https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/model_executor/layers/quantization
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.model.spec import Part, Weight


class Format(NamedTuple):
    bits: int
    # The inputs and outputs that share a scale. With 0 inputs, a whole row does.
    group: int = 0
    rows: int = 1
    scale_bytes: int = 4
    zero_points: bool = False

    def size(self, outputs: int, inputs: int) -> int:
        scales = -(-outputs // self.rows) * -(-inputs // (self.group or inputs))
        return (outputs * inputs + scales * self.zero_points) * self.bits // 8 + scales * self.scale_bytes


FP8 = Format(8)
MXFP4 = Format(4, group=32, scale_bytes=1)
NVFP4 = Format(4, group=16, scale_bytes=1)
# The engines expand bitsandbytes' doubly quantized scales as they load.
NF4 = Format(4, group=64)
INT4 = Format(4, group=128, scale_bytes=2, zero_points=True)
_MXFP8 = Format(8, group=32, scale_bytes=1)
_MODELOPT = {"FP8": FP8, "MXFP8": _MXFP8, "NVFP4": NVFP4, "MXFP4": MXFP4, "W4A16": INT4, "W4A8": INT4, "INT8": FP8}
_QUARK = {"fp8_e4m3": FP8, "int8": FP8, "fp4": MXFP4, "int4": INT4, "uint4": INT4}
_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "exclude",
    "llm_int8_skip_modules",
)
# What checkpoints put before `layers`.
_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "backbone.")
_PREFIX = r"^(?:\w+\.)*?(?:model|language_model|backbone|transformer)\.(?=layers\.|lm_head)"
# A repeated group, or many repeats, can make matching take for ever.
_SLOW_PATTERN = r"\)[*+{]|(?:[*+][^*+|]*){6}"


class UnknownFormatError(Exception):
    """The settings name a way to store weights that is not described here."""


class Names:
    """A list of modules, as names, parts of names, globs or `re:` patterns."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in map(str, entries):
            if entry.startswith("re:"):
                self._patterns.append(_compile(entry[3:]))
            elif "*" in entry.rstrip("*"):
                self._patterns.append(re.compile(fnmatch.translate(f"*{entry}*")))
            else:
                self._plain.add(re.sub(_PREFIX, "", entry).rstrip(".*"))

    def __contains__(self, name: str) -> bool:
        words = name.split(".")
        parts = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        if self._plain and not self._plain.isdisjoint(parts):
            return True
        spellings = (name, *(prefix + name for prefix in _PREFIXES))
        return any(pattern.match(spelling) for pattern in self._patterns for spelling in spellings)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        if not re.search(_SLOW_PATTERN, pattern):
            return re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        pass
    raise UnknownFormatError(f"the layer pattern {pattern[:60]!r}")


class Scheme(NamedTuple):
    # The first rule whose names match applies. None for names matches every layer; None for a format leaves it alone.
    rules: Sequence[tuple[Names | None, Format | None]]
    only: Part | None = None
    head: bool = False

    def apply(self, weights: Iterable[Weight]) -> tuple[Weight, ...]:
        return tuple(self._quantized(weight) for weight in weights)

    def _quantized(self, weight: Weight) -> Weight:
        if weight.matrix is None or weight.stored_bytes is not None or self.only not in (None, weight.part):
            return weight
        if weight.part == "head" and not self.head:
            return weight
        form = next((form for names, form in self.rules if names is None or weight.name in names), None)
        if form is None:
            return weight
        outputs, inputs = weight.matrix
        return replace(weight, stored_bytes=weight.elements // (outputs * inputs) * form.size(outputs, inputs))


def everywhere(form: Format, only: Part | None = None) -> Scheme:
    return Scheme([(None, form)], only)


def method_of(settings: Config) -> str | None:
    """The name of a `quantization_config`'s method, or None when it is empty."""
    if settings.has("quant_algo"):
        return "modelopt" if settings.word("quant_algo") else None
    implied = "bitsandbytes" if settings.has("load_in_4bit|load_in_8bit") else "unnamed" if settings.fields else ""
    return settings.word("quant_method", implied).lower().replace("_", "-") or None


def stored_cache_dtype(settings: Config) -> str | None:
    fp8 = settings.word("kv_cache_quant_algo").upper() == "FP8" or "FP8" in str(settings.raw("kv_cache_scheme"))
    scheme = settings.raw("kv_cache_scheme")
    return "fp8" if fp8 or (isinstance(scheme, dict) and scheme.get("num_bits") == 8) else None


def scale_block(settings: Config, method: str | None) -> int:
    """The channels that share one scale: an FP8 block's side, or an AWQ or GPTQ group."""
    if method in ("awq", "gptq"):
        return _format(settings, method).group or 1
    return _blocks(8, settings, "weight_block_size").rows


def read_scheme(settings: Config, method: str) -> Scheme:
    """The scheme of a `quantization_config`, or of hf_quant_config.json's `quantization`."""
    skipped = [entry for key in _SKIP_LISTS for entry in settings.items(key)]
    skipped += [f"re:{key[2:]}" for key in map(str, settings.mapping("dynamic")) if key.startswith("-:")]
    skipped += [key for key, own in settings.mapping("extra_config").items() if _bits(own) >= 16]
    rules: list[tuple[Names | None, Format | None]] = [(Names(skipped), None)]
    if method == "compressed-tensors":
        rules += _compressed_rules(settings.section("config_groups"))
    elif method == "modelopt" and settings.word("quant_algo") == "MIXED_PRECISION":
        rules += _modelopt_rules(settings.mapping("quantized_layers"))
    else:
        rules.append((None, _format(settings, method)))
    return Scheme(rules, "experts" if method == "mxfp4" else None, head=settings.flag("lm_head"))


def _bits(settings: object) -> int:
    bits = settings.get("bits") if isinstance(settings, dict) else None
    return bits if isinstance(bits, int) else 0


def _format(settings: Config, method: str) -> Format:
    if method in ("awq", "gptq", "auto-round", "gptq-marlin", "awq-marlin"):
        group = max(0, settings.size("group_size|q_group_size", 128, least=-1))
        zero_points = method.startswith("awq") or not settings.flag("sym", True)
        return Format(settings.size("bits|w_bit", 4, most=16), group, scale_bytes=2, zero_points=zero_points)
    if method in ("fp8", "fbgemm-fp8", "w8a8-int8", "w8a8-fp8"):
        return _blocks(8, settings, "weight_block_size")
    if method == "bitsandbytes":
        return FP8 if settings.flag("load_in_8bit") else NF4
    if method == "modelopt":
        return _modelopt_format(settings.word("quant_algo"))
    if method == "quark":
        method = settings.section("global_quant_config").section("weight").word("dtype", method)
    if form := ({"mxfp4": MXFP4, "mxfp8": _MXFP8} | _QUARK).get(method):
        return form
    raise UnknownFormatError(f"quantization {method[:40]}")


def _blocks(bits: int, settings: Config, key: str) -> Format:
    sides = [str(side).removesuffix(".0") for side in settings.items(key) or [1, 0]]
    if len(sides) != 2 or not all(side.isdecimal() and len(side) < 10 for side in sides) or not int(sides[0]):
        raise settings.error(key, "expected two sizes")
    return Format(bits, group=int(sides[1]), rows=int(sides[0]))


def _modelopt_format(algorithm: str) -> Format:
    words = algorithm.upper().split("_")
    if form := _MODELOPT.get(words[-1]) or _MODELOPT.get(words[0]):
        return form
    raise UnknownFormatError(f"quantization {algorithm[:40]}")


def _modelopt_rules(layers: dict[str, object]) -> list[tuple[Names | None, Format | None]]:
    by_algorithm: dict[str, list[str]] = {}
    for name, own in layers.items():
        by_algorithm.setdefault(str(own.get("quant_algo") if isinstance(own, dict) else own), []).append(name)
    return [(Names(names), _modelopt_format(algorithm)) for algorithm, names in by_algorithm.items()]


def _compressed_rules(groups: Config) -> list[tuple[Names | None, Format | None]]:
    rules: list[tuple[Names | None, Format | None]] = []
    for name in groups.as_written:
        group = groups.section(name.lower())
        weights, targets = group.section("weights"), group.items("targets")
        bits, size = weights.size("num_bits", 16, most=32), max(0, weights.size("group_size", 0, least=-1))
        if weights.word("type") == "float":
            form = Format(bits, size, scale_bytes=1) if size else _blocks(bits, weights, "block_structure")
        else:
            form = Format(bits, size, scale_bytes=2, zero_points=not weights.flag("symmetric", True))
        rules.append((None if "Linear" in targets else Names(targets), form if bits < 16 else None))
    if not rules:
        raise UnknownFormatError("compressed-tensors without config_groups")
    return sorted(rules, key=lambda rule: rule[0] is None)
