"""Imports point one way, and the commands that stand before every launch load nothing heavy."""

import ast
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


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{name}" for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith("gpuprobe."))


def test_imports_point_down():
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), imported)
        for path in SOURCE.rglob("*.py")
        for imported in imported_parts(path)
    }
    assert ("cli", "api") in edges
    assert [(a, b) for a, b in edges if a != b and layer_of(b) >= max(layer_of(a), 0)] == []


@pytest.mark.parametrize("job", ["declared.yaml", "llama-full.yaml"])
def test_preflight_loads_nothing_heavy(job):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gpuprobe",
        "preflight",
        ROOT / "examples" / job,
        "--gpu",
        "T4",
    ]
    report = subprocess.run(command, capture_output=True, text=True).stderr
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in report.splitlines()}
    assert "yaml" in loaded
    assert not loaded & {"torch", "numpy", "rich", "huggingface_hub", "prometheus_client", "pyopencl", "pynvml", "ssl"}
