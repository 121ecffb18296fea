"""Imports point one way, and the commands that stand before every launch load nothing heavy."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.support import ROOT

SOURCE = ROOT / "gpuprobe"
# A part may import the parts of lower layers, and none of its own layer. Top-level values are below them all.
LAYERS = [
    {"job"},
    {"probe", "estimator", "leases"},
    {"admit", "explain"},
    {"serve", "launch"},
    {"api"},
    {"cli", "__init__"},
    {"__main__"},
]


def layer_of(part):
    return next((height for height, parts in enumerate(LAYERS) if part in parts), -1)


def imported_modules(path):
    """Each as the list of its parts after `gpuprobe`."""
    tree = ast.parse(path.read_text())
    tree.body = [
        each for each in tree.body if not (isinstance(each, ast.If) and ast.unparse(each.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{name}" for name in names]
        yield from (name.split(".")[1:] for name in names if name.startswith("gpuprobe."))


def test_imports_point_down():
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), imported[0])
        for path in SOURCE.rglob("*.py")
        for imported in imported_modules(path)
    }
    assert ("cli", "api") in edges
    assert [(a, b) for a, b in edges if a != b and layer_of(b) >= max(layer_of(a), 0)] == []


def test_the_ways_of_sizing_know_the_core_and_not_each_other():
    edges = {
        (path.relative_to(SOURCE).parts[1].removesuffix(".py"), imported[1])
        for path in (SOURCE / "estimator").rglob("*.py")
        for imported in imported_modules(path)
        if imported[0] == "estimator"
    }
    allowed = {(way, shared) for way in ("config", "trace", "graph", "serving") for shared in ("core", "hub")}
    assert ("config", "core") in edges
    assert [(a, b) for a, b in edges - allowed if a not in (b, "dispatch")] == []


def test_the_worker_needs_no_gpuprobe_in_the_jobs_interpreter():
    files = list((SOURCE / "estimator/trace/worker").rglob("*.py"))
    assert files
    assert [path.name for path in files if any(imported_modules(path))] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. Those for type checking alone do not."""
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    graph = {
        name: {each for parts in imported_modules(path) for each in (".".join(parts), ".".join(parts[:-1]))} & {*paths}
        for name, path in paths.items()
    }
    assert "serve.tls" in graph["serve.web_config"] or "serve.web_config" in graph["serve.tls"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("job", ["declared.yaml", "llama-full.yaml", "-- vllm serve llama-8b"])
def test_preflight_loads_nothing_heavy(job):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gpuprobe",
        "preflight",
        "--gpu",
        "T4",
        *job.split(),
    ]
    report = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True).stderr
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in report.splitlines()}
    assert "msgspec" in loaded
    assert not loaded & {"torch", "numpy", "rich", "huggingface_hub", "prometheus_client", "pyopencl", "pynvml", "ssl"}
