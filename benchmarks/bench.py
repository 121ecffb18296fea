"""gpuprobe beside its peers on one NVML stand-in, as the Markdown table in docs/performance.md.

`python -m benchmarks.bench [PART...]` runs some of the parts, or all. A miss is marked, and is not an error.
"""

from __future__ import annotations

import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks import dry_runs, fleet
from benchmarks.exporters import AS_PROMETHEUS, NVITOP_VERSION, PLAIN, Exporter, gpuprobe_exporter, nvitop_exporter
from benchmarks.processes import Holders, compile_gpuprobe, cpu_seconds, pss_bytes
from gpuprobe.admit.planning import COMMON_CARDS
from gpuprobe.units import GIB, MIB
from tests.rigs.nvml import NvmlRig, card
from tests.serving.llama_cpp import models as gguf_models
from tests.support import ROOT

_BARE_PYTHON = [sys.executable, "-c", "import pynvml; pynvml.nvmlInit()"]
_PREFLIGHT = [str(Path(sys.executable).with_name("gpuprobe")), "preflight"]
_PREFLIGHT_RUNS = 31


class Row(NamedTuple):
    figure: str
    ours: float
    theirs: float | None
    unit: str
    beside: str = ""
    # The highest ratio that meets the target; with nothing beside it, the highest figure.
    most: float | None = None

    def markdown(self) -> str:
        def amount(value: float) -> str:
            return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {self.unit}".strip()

        judged = self.ours if self.theirs is None else self.ours / self.theirs
        beside, ratio = ("", "") if self.theirs is None else (f"{amount(self.theirs)}, {self.beside}", f"{judged:.2f}")
        target = met = ""
        if self.most is not None:
            target = f"≤ {self.most:.3g}{f' {self.unit}' if self.theirs is None else ''}"
            met = "yes" if judged <= self.most else "**no**"
        return f"| {' | '.join((self.figure, amount(self.ours), beside, ratio, target, met))} |"


class Steady(NamedTuple):
    """An exporter's cost at one scrape a second."""

    cpu_seconds_a_minute: float
    pss_mib: float
    scrape_ms: float
    series: int


@contextmanager
def busy_host(cards: int, processes: int) -> Iterator[NvmlRig]:
    """Cards whose sensors change at every poll, with real processes spread over them."""
    with tempfile.TemporaryDirectory() as folder:
        rig = NvmlRig(folder, [card(index, free=20 * GIB) for index in range(cards)])
        with Holders(rig) as holders:
            for number in range(processes):
                rig.cards[number % cards].processes[holders.start()] = 256 * MIB
            rig.set_driver(drift=True)
            yield rig


def steady_costs(exporters: Sequence[Exporter], seconds: int) -> list[Steady]:
    for _ in range(3):
        time.sleep(1)
        for exporter in exporters:
            exporter.scrape_seconds()
    before, started = [cpu_seconds(exporter.pid) for exporter in exporters], time.monotonic()
    scrapes: list[list[float]] = [[] for _ in exporters]
    for second in range(seconds):
        for turn, exporter in enumerate(exporters):
            scrapes[turn].append(exporter.scrape_seconds())
            time.sleep(max(0, started + second + (turn + 1) / len(exporters) - time.monotonic()))
    minutes = (time.monotonic() - started) / 60
    spent = [cpu_seconds(exporter.pid) - cpu for exporter, cpu in zip(exporters, before, strict=True)]
    return [
        Steady(cpu / minutes, pss_bytes(exporter.pid) / MIB, median(times) * 1000, exporter.series())
        for exporter, cpu, times in zip(exporters, spent, scrapes, strict=True)
    ]


def scrape_times(exporters: Sequence[Exporter], request: bytes, count: int) -> list[list[float]]:
    """Milliseconds. The exporters take turns, at random moments, so that some scrapes meet a poll."""
    pauses = random.Random(0)
    times: list[list[float]] = [[] for _ in exporters]
    for _ in range(count):
        for exporter, own in zip(exporters, times, strict=True):
            time.sleep(pauses.uniform(0.001, 0.007))
            own.append(exporter.scrape_seconds(request) * 1000)
    return times


def serve() -> Iterator[Row]:
    with busy_host(8, 8) as rig, gpuprobe_exporter(rig) as first, nvitop_exporter(rig) as second:
        ours, theirs = steady_costs((first, second), 60)
        scrapes = scrape_times((first, second), AS_PROMETHEUS, 2000)
        plain = scrape_times((first, second), PLAIN, 300)
    peer = "nvitop-exporter"
    yield Row("scrape, median", median(scrapes[0]), median(scrapes[1]), "ms", peer, 0.25)
    our_tail, their_tail = (quantiles(times, n=100)[98] for times in scrapes)
    yield Row("scrape, 99th percentile", our_tail, their_tail, "ms", peer, 0.25)
    yield Row("scrape, median at one a second", ours.scrape_ms, theirs.scrape_ms, "ms", peer, 0.25)
    yield Row("scrape, median as plain text", median(plain[0]), median(plain[1]), "ms", peer, 0.25)
    yield Row("CPU a minute", ours.cpu_seconds_a_minute, theirs.cpu_seconds_a_minute, "s", peer, 0.6)
    yield Row("memory (PSS)", ours.pss_mib, theirs.pss_mib, "MiB", peer, 1.2)
    yield Row("series", ours.series, theirs.series, "", peer)


def preflight() -> Iterator[Row]:
    with busy_host(8, 8) as rig:
        environ = os.environ | rig.env | {"GPUPROBE_STATE_DIR": str(rig.folder / "leases")}
        (rig.folder / "job.yaml").write_text("memory: 12GiB\n")
        too_large = [*_PREFLIGHT, str(ROOT / "examples" / "llama-lora.yaml"), "--set", "batch_size=64"]
        advised = subprocess.run([*too_large, "--json"], env=environ, capture_output=True, text=True)
        if '"summary"' not in advised.stdout:
            raise RuntimeError(f"the job should be rejected with advice: {advised.stdout}{advised.stderr}")
        hopeless = [*_PREFLIGHT, str(ROOT / "examples" / "llama-full.yaml"), "--gpu", "RTX 4090"]
        vllm = [
            *_PREFLIGHT,
            "--",
            "vllm",
            "serve",
            str(ROOT / "examples" / "llama-8b"),
            "--gpu-memory-utilization=0.22",
        ]
        llama = [*_PREFLIGHT, "--", "llama-server", "-m", _large_gguf(rig.folder), "-c", "4096", "-ngl", "99"]
        declared_job = [*_PREFLIGHT, str(rig.folder / "job.yaml")]
        commands = ((_BARE_PYTHON, 0), (declared_job, 0), (too_large, 1), (hopeless, 1), (vllm, 1), (llama, 0))
        rounds = [[_run_ms(*command, environ) for command in commands] for _ in range(_PREFLIGHT_RUNS)]
    bare, declared, estimated, combined, serving, gguf = map(median, zip(*rounds, strict=True))
    yield Row("`preflight` with `memory:`", declared, bare, "ms", "bare Python", 3.5)
    yield Row("`preflight` of an 8B config, with advice", estimated, bare, "ms", "bare Python", 6)
    yield Row("the same on a what-if card where no single change helps", combined, bare, "ms", "bare Python", 6)
    yield Row("`preflight -- vllm serve`, with advice", serving, bare, "ms", "bare Python", 5)
    yield Row("`preflight -- llama-server`, 250,000 tokens", gguf, bare, "ms", "bare Python", 5)


def _large_gguf(folder: Path) -> str:
    """A file with no weights, whose header is as long as a current model's."""
    letters = random.Random(0)
    words = ["".join(letters.choices("abcdefg", k=letters.randint(1, 12))) for _ in range(250_000)]
    fields, tensors = gguf_models.describe("qwen3moe", block_count=94, context_length=262144)
    merges = [f"{letters.choice(words)} {letters.choice(words)}" for _ in range(450_000)]
    fields |= {
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [1] * len(words),
        "tokenizer.ggml.merges": merges,
    }
    gguf_models.write(folder / "large.gguf", fields, tensors, "qwen3moe")
    return str(folder / "large.gguf")


def plan() -> Iterator[Row]:
    command = [
        _PREFLIGHT[0],
        "plan",
        str(ROOT / "examples" / "llama-full.yaml"),
        "--set",
        "gradient_checkpointing=true",
    ]
    command += [word for name in COMMON_CARDS for word in ("--gpu", name)]
    large = ["hidden_size=8192", "intermediate_size=28672", "num_hidden_layers=80", "num_attention_heads=64"]
    for name, changes in (("8B", []), ("70B", large)):
        words = [*command, *(word for change in changes for word in ("--set", f"model_args.{change}"))]
        seconds = median(_run_ms(words, 0, dict(os.environ)) for _ in range(5)) / 1000
        yield Row(f"`plan` of a full {name} fine-tune on {len(COMMON_CARDS)} cards", seconds, None, "s", most=2)


def _run_ms(command: list[str], status: int, environ: dict[str, str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, env=environ, capture_output=True)
    elapsed = time.perf_counter() - started
    if done.returncode != status:
        raise RuntimeError(f"{command} gave status {done.returncode}: {done.stderr.decode()}")
    return elapsed * 1000


def dry_run() -> Iterator[Row]:
    vision, language = dry_runs.resnet(), dry_runs.qlora()
    yield Row("dry run of ResNet-50", vision.seconds, vision.import_seconds, "s", "its imports", 3)
    yield Row("dry run of 8B QLoRA", language.seconds, language.import_seconds, "s", "its imports", 4)
    yield Row("the same: memory (RSS)", language.resident_gib, None, "GiB", most=2)
    yield Row("the same again, from the cache", language.cached_seconds, None, "s", most=1)


def scale() -> Iterator[Row]:
    with (
        busy_host(8, 8) as small_rig,
        busy_host(64, 1000) as large_rig,
        gpuprobe_exporter(small_rig) as first,
        gpuprobe_exporter(large_rig) as second,
    ):
        small, large = steady_costs((first, second), 31)
    name, beside, growth = "64 devices, 1,000 processes", "8 devices", large.series / small.series
    yield Row(f"{name}: series", large.series, small.series, "", beside)
    yield Row(f"{name}: scrape, median", large.scrape_ms, small.scrape_ms, "ms", beside, growth)
    yield Row(f"{name}: CPU a minute", large.cpu_seconds_a_minute, small.cpu_seconds_a_minute, "s", beside, growth)
    yield Row(f"{name}: memory (PSS)", large.pss_mib, small.pss_mib, "MiB", beside, growth)


def fleet_preflight() -> Iterator[Row]:
    for job, cost in fleet.measure().items():
        figure = f"preflight of {fleet.HOSTS:,} hosts, CPU: {job}"
        yield Row(figure, cost.cpu_seconds, None, "s", most=fleet.TARGET_CPU_SECONDS)


PARTS = {
    "serve": serve,
    "preflight": preflight,
    "plan": plan,
    "dry-run": dry_run,
    "scale": scale,
    "fleet": fleet_preflight,
}


def main(names: Sequence[str]) -> None:
    if not set(names) <= set(PARTS):
        sys.exit(f"the parts are {', '.join(PARTS)}")
    compile_gpuprobe()
    load = os.getloadavg()[0]
    print("| figure | gpuprobe | beside | ratio | target | met |\n|---|--:|---|--:|---|---|", flush=True)
    for name in names or PARTS:
        for row in PARTS[name]():
            print(row.markdown(), flush=True)
    print(
        f"\nMeasured on {os.cpu_count()} {platform.machine()} cores with a load of {load:.1f} at the start, "
        f"Python {platform.python_version()}, nvitop-exporter {NVITOP_VERSION}."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
